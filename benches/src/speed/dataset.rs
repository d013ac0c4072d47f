//! The keys that the workloads use, and their expected values.

use std::sync::LazyLock;

use anyhow::Result;
use redis::{Connection, Script};

use crate::clients::Text;

pub const KEYS: usize = 100_000;
/// The items of [`LIST`], and the fields of [`HASH`]: the first keys and values.
pub const ITEMS: usize = 100;
pub const LIST: Text = "list";
pub const HASH: Text = "hash";
const SCRIPT: Text = "return redis.call('GET', KEYS[1])";

/// Each key has a unique 64-byte value, so a reply delivered to the wrong caller is detected.
pub struct Dataset {
    pub keys: Vec<Text>,
    pub values: Vec<Text>,
    pub script_sha: Text,
}

pub static DATASET: LazyLock<Dataset> = LazyLock::new(|| Dataset {
    keys: (0..KEYS).map(|n| &*format!("key:{n:06}").leak()).collect(),
    values: (0..KEYS).map(|n| &*format!("{n:v>64}").leak()).collect(),
    script_sha: Script::new(SCRIPT).get_hash().to_owned().leak(),
});

/// A large value, made only by the workloads that use it.
pub struct Blob {
    pub key: Text,
    pub value: LazyLock<Text>,
}

pub static BLOB_64_KIB: Blob =
    Blob { key: "64KiB", value: LazyLock::new(|| build_filler(64 << 10)) };
pub static BLOB_1_MIB: Blob = Blob { key: "1MiB", value: LazyLock::new(|| build_filler(1 << 20)) };
pub static BLOB_10_MB: Blob =
    Blob { key: "10MB", value: LazyLock::new(|| build_filler(10_000_000)) };

pub static BITS_IN_1_MIB: LazyLock<usize> =
    LazyLock::new(|| BLOB_1_MIB.value.bytes().map(|byte| byte.count_ones() as usize).sum());

fn build_filler(length: usize) -> Text {
    ('a'..='z').cycle().take(length).collect::<String>().leak()
}

pub fn seed(master: &mut Connection) -> Result<()> {
    let Dataset { keys, values, .. } = &*DATASET;
    let pairs: Vec<_> = keys.iter().zip(values).collect();
    let mut pipeline = redis::pipe();
    for chunk in pairs.chunks(1000) {
        pipeline.mset(chunk);
    }
    for blob in [&BLOB_64_KIB, &BLOB_1_MIB, &BLOB_10_MB] {
        pipeline.set(blob.key, *blob.value);
    }
    pipeline.rpush(LIST, &values[..ITEMS]).hset_multiple(HASH, &pairs[..ITEMS]);
    Ok(pipeline.cmd("SCRIPT").arg("LOAD").arg(SCRIPT).exec(master)?)
}

//! One call of each kind, with the check of its reply.

use std::ops::Deref;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::dataset::{
    BITS_IN_1_MIB, BLOB_1_MIB, BLOB_10_MB, BLOB_64_KIB, DATASET, HASH, ITEMS, KEYS, LIST,
};
use crate::clients::{Commands, Text};

/// Most workloads keep to this many keys, so that cache misses in the harness stay out of the figures.
pub const HOT_KEYS: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Workload {
    Get,
    /// Over all keys.
    Set,
    /// Nine `GET`s to a `SET`, over all keys.
    Mixed,
    DurableSet {
        replicas: u16,
    },
    Lrange,
    Hgetall,
    Mget(usize),
    Pipeline(usize),
    Transaction,
    Script,
    Get64KiB,
    Get10Mb,
    Set10Mb,
    Bitcount,
}

impl Workload {
    /// Makes call number `call_index`, and fails if its reply is wrong.
    pub async fn call<C: Commands>(self, client: &mut C, call_index: usize) -> Result<()> {
        let data = &*DATASET;
        let index = match self {
            // A prime stride visits every key, in an order that no cache predicts.
            Self::Set | Self::Mixed => call_index * 7919 % KEYS,
            _ => call_index % HOT_KEYS,
        };
        let (key, value) = (data.keys[index], data.values[index]);
        let is_equal = |reply: C::Bytes, expected: Text| *reply == *expected.as_bytes();

        let is_correct = match self {
            Self::Get => is_equal(client.get(key).await?, value),
            // The written tenth shifts with each pass, so that every key is both read and written.
            Self::Mixed if !(call_index + call_index / KEYS).is_multiple_of(10) => {
                is_equal(client.get(key).await?, value)
            }
            Self::Set | Self::Mixed => return client.set(key, value).await,
            Self::DurableSet { replicas } => return client.set_durably(key, value, replicas).await,
            Self::Set10Mb => return client.set(BLOB_10_MB.key, &BLOB_10_MB.value).await,
            Self::Lrange => are_equal(&client.lrange(LIST).await?, &data.values[..ITEMS]),
            Self::Hgetall => {
                let fields = client.hgetall(HASH).await?;
                let mut expected = data.keys.iter().zip(&data.values).take(ITEMS);
                fields.len() == ITEMS
                    && expected.all(|(field, value)| {
                        fields.get(*field).is_some_and(|actual| **actual == *value.as_bytes())
                    })
            }
            Self::Mget(count) => are_equal(
                &client.mget(&data.keys[index..][..count]).await?,
                &data.values[index..][..count],
            ),
            Self::Pipeline(count) => {
                let replies = client.pipeline(&data.keys[index..][..count]).await?;
                are_equal(&replies, &data.values[index..][..count])
            }
            Self::Transaction => is_equal(client.transaction(key, value).await?, value),
            Self::Script => is_equal(client.evalsha(data.script_sha, key).await?, value),
            Self::Get64KiB => is_equal(client.get(BLOB_64_KIB.key).await?, &BLOB_64_KIB.value),
            Self::Get10Mb => is_equal(client.get(BLOB_10_MB.key).await?, &BLOB_10_MB.value),
            Self::Bitcount => client.bitcount(BLOB_1_MIB.key).await? == *BITS_IN_1_MIB,
        };
        ensure!(is_correct, "wrong reply to {self:?}");
        Ok(())
    }
}

fn are_equal(replies: &[impl Deref<Target = [u8]>], expected: &[Text]) -> bool {
    replies.iter().map(Deref::deref).eq(expected.iter().map(|text| text.as_bytes()))
}

//! Decoding is independent of chunk boundaries, and matches the redis crate.

#![no_main]

use actix_redis_sentinel::{fuzzing::decode, redis};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&size, bytes)) = input.split_first() else { return };
    let whole = decode([bytes]);
    let split = decode(bytes.chunks(usize::from(size) + 1));
    // Compared as text, because a NaN equals nothing.
    assert_eq!(format!("{whole:?}"), format!("{split:?}"));

    if let Some([actual, ..]) = whole.as_deref()
        && let Ok(expected) = redis::parse_redis_value(bytes)
    {
        assert_eq!(format!("{actual:?}"), format!("{expected:?}"));
    }
});

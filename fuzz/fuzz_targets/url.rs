//! Any text gives a `Config` or an error of kind `Config`, and either can be printed.

#![no_main]

use std::hint::black_box;

use actix_redis_sentinel::{Config, ErrorKind};

libfuzzer_sys::fuzz_target!(|text: &str| {
    for prefix in ["", "redis+sentinel://", "redis+sentinel://host/name?"] {
        let parsed = format!("{prefix}{text}").parse::<Config>();
        black_box(format!("{parsed:?}"));
        assert!(parsed.err().is_none_or(|error| error.kind() == ErrorKind::Config));
    }
});

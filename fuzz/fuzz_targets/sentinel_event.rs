//! No payload causes a panic, or is parsed as an event about a master that it does not name.

#![no_main]

use actix_redis_sentinel::fuzzing::is_sentinel_event;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (channel, payload) = text.split_once('\n').unwrap_or(("+sdown", text));
    if is_sentinel_event(channel, payload, "mymaster") {
        assert!(payload.split(' ').any(|word| word == "mymaster"));
    }
});

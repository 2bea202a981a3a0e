//! A duration that is read can be written and read back, added to a clock, and added to another.

#![no_main]

use std::time::{Duration, Instant};

use snigate::internals::{format_duration, parse_duration};

libfuzzer_sys::fuzz_target!(|text: &str| {
    match parse_duration(text) {
        Ok(duration) => {
            assert_eq!(parse_duration(&format_duration(duration)), Ok(duration));
            // A connection's attempts get three times `connectTimeout`.
            assert!(Instant::now().checked_add(3 * duration).is_some());
            if let Ok(longer) = parse_duration(&format!("1s{text}")) {
                assert_eq!(longer, duration + Duration::from_secs(1));
            }
        }
        Err(error) => assert!(!error.to_string().contains(char::is_control)),
    }
});

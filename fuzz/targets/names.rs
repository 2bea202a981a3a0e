//! Names and addresses read back as they are shown, and a written name is one that a hello can carry.

#![no_main]

use std::fmt::{Debug, Display};

use snigate::internals::{HostPort, Hostname, ListenAddr, NamePattern, Target};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(name) = Hostname::from_wire(bytes) {
        assert!(name.as_str().bytes().all(|byte| byte.is_ascii_graphic() && !byte.is_ascii_uppercase()));
        assert!(name.parents().all(|parent| !parent.is_empty()));
    }
    let Ok(text) = str::from_utf8(bytes) else { return };

    reads_back(text, str::parse::<ListenAddr>);
    reads_back(text, |text| {
        text.parse().map(|HostPort { host, port }| Target { host, port: port.unwrap_or(443) })
    });
    if let Some(NamePattern::Exact(name)) = reads_back(text, NamePattern::parse) {
        assert_eq!(Hostname::from_wire(name.as_str().to_uppercase().as_bytes()).as_ref(), Ok(&name));
        assert!(NamePattern::Exact(name.clone()).with_wider().all(|wider| wider.matches(Some(&name))));
    }
});

fn reads_back<T: Display + Debug + PartialEq, E: Display>(
    text: &str,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Option<T> {
    let value = parse(text).map_err(|error| assert!(!error.to_string().contains(char::is_control))).ok()?;
    assert_eq!(parse(&value.to_string()).ok().as_ref(), Some(&value), "{text:?}");
    Some(value)
}

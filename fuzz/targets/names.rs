//! Names and addresses read back as they are shown, and a written name is one that a hello can carry. What is worked
//! out about a pattern holds for a name that it matches, and a template makes only host names of it.

#![no_main]

use std::fmt::{Debug, Display};
use std::net::IpAddr;

use snigate::internals::{
    AskedName, Effort, HostPort, Hostname, ListenAddr, NamePattern, NameRegex, NameRegexSet, Target,
};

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

    // The lines are a pattern, a name, an endpoint and a second pattern.
    let mut lines = text.lines();
    let [pattern, name, endpoint, other] = std::array::from_fn(|_| lines.next().unwrap_or_default());
    let Ok(regex) = NameRegex::parse(pattern).map_err(assert_printable) else { return };
    assert!(regex.sample().is_none_or(|sample| regex.is_match(sample)));
    let Ok(name) = Hostname::from_wire(name.as_bytes()) else { return };
    check_pattern(&regex, &name, NameRegex::parse(other).ok());
    check_template(&regex, &name, endpoint);
});

fn check_pattern(regex: &NameRegex, name: &Hostname, other: Option<NameRegex>) {
    let is_match = regex.is_match(name.as_str());
    assert_eq!(NameRegexSet::new([regex]).matching(name.as_str())[..] == [0], is_match);
    assert_eq!(regex.groups(name.as_str()).is_some(), is_match);
    let own = NamePattern::Regex(regex.clone());
    assert!(!is_match || own.with_wider().all(|wider| wider.matches(Some(name))));

    let effort = &Effort::default();
    let others = NamePattern::Exact(name.clone())
        .with_wider()
        .chain(other.map(NamePattern::Regex))
        .collect::<Vec<_>>();
    for other in others.iter().filter(|other| other.matches(Some(name))) {
        assert!(if is_match {
            other.may_overlap(regex, effort)
        } else {
            !other.is_covered_by(regex, effort)
        });
    }
}

fn check_template(regex: &NameRegex, name: &Hostname, endpoint: &str) {
    let Ok(HostPort { host, .. }) = HostPort::parse_endpoint(endpoint) else { return };
    let Some((template, groups)) = host.template().zip(regex.groups(name.as_str())) else { return };
    let asked = AskedName { name: Some(name.as_str()), groups };
    if let Ok(host) = template.host_for(&asked) {
        assert!(host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)));
        assert!(Hostname::from_wire(host.as_bytes()).is_ok());
        assert!(template.fixed_address().is_some() || host.parse::<IpAddr>().is_err());
    }
    assert!(matches!(template.port_for(&asked, &[9093]), Ok(None | Some(9093)) | Err(_)));
}

fn assert_printable(error: impl Display) {
    assert!(!error.to_string().contains(char::is_control));
}

fn reads_back<T: Display + Debug + PartialEq, E: Display>(
    text: &str,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Option<T> {
    let value = parse(text).map_err(assert_printable).ok()?;
    assert_eq!(parse(&value.to_string()).ok().as_ref(), Some(&value), "{text:?}");
    Some(value)
}

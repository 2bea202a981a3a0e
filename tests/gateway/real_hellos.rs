//! First flights of real clients route as their index says, and arrive byte for byte.

use std::collections::BTreeSet;
use std::path::Path;
use std::{env, fs};

use serde::Deserialize;
use serde_json::json;

use crate::harness::*;

/// The ids that the routes tell apart, in the order of their rules.
const PROTOCOLS: [&str; 6] = ["acme-tls/1", "postgresql", "proto1", "proto-013-example", "h2", "http/1.1"];

/// The most that the records of one hello may take.
const RECORDS_LIMIT: usize = 128 * KIB;

#[test]
fn captured_hellos_are_routed_and_arrive_unchanged() {
    replay(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/hellos"));
}

#[test]
#[ignore = "needs SNIGATE_PUBLIC_HELLOS: a folder of other projects' hellos, with an index.json"]
fn public_hellos_are_routed_and_arrive_unchanged() {
    let folder = env::var_os("SNIGATE_PUBLIC_HELLOS").expect("SNIGATE_PUBLIC_HELLOS is not set");
    replay(Path::new(&folder));
}

#[derive(Deserialize)]
struct Entry {
    file: String,
    sni: Option<String>,
    alpn: Vec<String>,
    hello_end: usize,
}

impl Entry {
    fn host(&self) -> Option<String> {
        let name = self.sni.as_ref()?;
        Some(name.trim_end_matches('.').to_lowercase())
    }

    /// The index of the rule that should take this hello; the last has no ALPN condition.
    fn rule(&self) -> usize {
        let offered = |id: &&str| self.alpn.iter().any(|own| own == id);
        let first = PROTOCOLS.iter().position(offered);
        first.unwrap_or(PROTOCOLS.len())
    }
}

fn replay(folder: &Path) {
    let index = fs::read(folder.join("index.json")).unwrap();
    let entries: Vec<Entry> = serde_json::from_slice(&index).unwrap();
    assert!(!entries.is_empty(), "the index lists no hello");

    // A route for each name, a rule for each protocol, and a backend for each rule in use.
    let hosts: BTreeSet<_> = entries.iter().map(Entry::host).collect();
    let hosts = Vec::from_iter(hosts);
    let target = |entry: &Entry| {
        let route = hosts.binary_search(&entry.host()).unwrap();
        format!("backend-{route}-{}", entry.rule())
    };
    let targets: BTreeSet<_> = entries.iter().map(target).collect();
    let backends: Vec<_> = targets.iter().map(|name| Backend::named(name)).collect();
    let wrong = Backend::named("wrong");
    let mut manifests = yaml![
        Manifest::ingress("edge").spec("extraAlpn", &PROTOCOLS[..4]),
        site("wrong", "*", wrong.address),
    ];
    for (name, backend) in targets.iter().zip(&backends) {
        manifests += &yaml![Manifest::deployment(name, [backend.address])];
    }
    for (number, host) in hosts.iter().enumerate() {
        manifests += &yaml![route(number, host.as_deref(), &targets)];
    }
    let gateway = Gateway::start(manifests);

    let mut not_tls = 0;
    for entry in &entries {
        let flight = fs::read(folder.join(&entry.file)).unwrap();
        if flight[0] != 22 {
            gateway.open(&flight).expect_hang_up();
            not_tls += 1;
            continue;
        }
        for (framing, bytes) in framings(&flight, entry.hello_end) {
            let client = gateway.open(&bytes);
            let file = &entry.file;
            assert_eq!(client.greeting(), Some(target(entry)), "{file}, {framing}");
            client.fin();
            client.expect_rest(&bytes, End::Fin);
        }
    }
    gateway.wait_for_outcome("not_tls", not_tls);
}

fn route(number: usize, host: Option<&str>, targets: &BTreeSet<String>) -> Manifest {
    let rules = (0..=PROTOCOLS.len()).map(|index| {
        let mut rule = host.map_or_else(|| Rule::matching(json!([{"noSni": true}])), Rule::host);
        if let Some(id) = PROTOCOLS.get(index) {
            rule = rule.alpn(&[id]);
        }
        let target = targets.get(&format!("backend-{number}-{index}"));
        rule.to(target.map_or("wrong", String::as_str))
    });
    Manifest::route(&format!("route-{number}"), rules)
}

/// The flight as it was recorded, and with its hello in small records.
fn framings(flight: &[u8], hello_end: usize) -> Vec<(String, Vec<u8>)> {
    let (mut framed, early_data) = flight.split_at(hello_end);
    let mut message = Vec::new();
    while let [_, _, _, high, low, rest @ ..] = framed {
        let (payload, next) = rest.split_at(u16::from_be_bytes([*high, *low]).into());
        message.extend_from_slice(payload);
        framed = next;
    }

    let mut framings = vec![("as recorded".to_owned(), flight.to_vec())];
    for size in [1, 3, 100] {
        let hello = records(&message, size);
        assert!(hello.len() <= RECORDS_LIMIT, "too large to re-frame");
        let name = format!("in records of {size}");
        framings.push((name, [&hello, early_data].concat()));
    }
    framings
}

//! The time to load manifests, compile them and look a route up, as the table grows and among many patterns.

use std::hint::black_box;

use criterion::{BatchSize, Bencher, BenchmarkId, Criterion, criterion_group, criterion_main};
use snigate::internals::{AlpnList, Hello, Hostname, Index, Model, compile, load};

const PATTERNS: usize = 1000;

/// Each route has an exact name and a wildcard.
fn manifests(routes: usize) -> String {
    manifests_with(routes, |n| format!("sniHost: [t{n}.example.com, '*.t{n}.example.com']"))
}

fn manifests_with(routes: usize, match_of: impl Fn(usize) -> String) -> String {
    let backend = "apiVersion: lowops.manifests.v1\nkind: DeploymentConfig\nmetadata: {name: app}\n\
                   spec: {endpoints: [\"127.0.0.1:9443\"]}\n";
    let route = |n| {
        let condition = match_of(n);
        format!(
            "---
apiVersion: lowops.manifests.v1
kind: TlsRoute
metadata:
  name: tenant-{n}
spec:
  rules:
    - matches:
        - {condition}
      action:
        destinations:
          - deploymentConfig: app
"
        )
    };
    backend.to_owned() + &(0..routes).map(route).collect::<String>()
}

fn model(manifests: &str) -> Model {
    let (model, diagnostics) = load(manifests.as_bytes());
    model.unwrap_or_else(|| panic!("the manifests are refused: {diagnostics}"))
}

/// Ten letters that no other number has. Numbered labels would share most of their states in an automaton.
fn word(n: usize) -> String {
    // This has no factor in common with 26, so no two numbers give one remainder.
    const STRIDE: u128 = 87_245_901_338_477;
    let number = (n as u128 + 1) * STRIDE;
    (0..10).map(|place| char::from(b'a' + (number / 26u128.pow(place) % 26) as u8)).collect()
}

/// Looks each of the names up in turn, so that a large table isn't served from the cache.
fn look_up(bencher: &mut Bencher, index: &Index, names: impl Iterator<Item = String>, is_found: bool) {
    let hello = |name: String| Hello {
        name: Some(Hostname::parse(&name).expect("the name is valid")),
        alpn: AlpnList::from_ids([&b"h2"[..], b"http/1.1"]),
    };
    let hellos: Vec<Hello> = names.map(hello).collect();
    assert!(hellos.iter().all(|hello| index.lookup(hello, None).is_ok() == is_found));
    let mut hellos = hellos.iter().cycle();
    bencher.iter(|| hellos.next().map(|hello| index.lookup(black_box(hello), None)));
}

fn lookup(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("lookup");
    for routes in [10, 50_000] {
        let index = Index::build(&model(&manifests(routes))).remove(0);
        for (kind, prefix, found) in [("exact", "t", true), ("wildcard", "a.b.t", true), ("miss", "x", false)]
        {
            group.bench_function(BenchmarkId::new(kind, routes), |bencher| {
                look_up(bencher, &index, (0..routes).map(|n| format!("{prefix}{n}.example.com")), found);
            });
        }
    }
}

/// In each table, the patterns differ only where `WORD` stands.
fn patterns(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("patterns");
    for (kind, condition, name) in [
        ("exact", "sniHost: www.WORD.example.com", "www.WORD.example.com"),
        ("prefix", r"sniRegex: 'WORD\.[a-z0-9-]+\.example\.com'", "WORD.www.example.com"),
        ("suffix", r"sniRegex: '[a-z0-9-]+\.WORD\.example\.com'", "www.WORD.example.com"),
        ("middle", r"sniRegex: '[a-z0-9-]+\.WORD\.[a-z0-9-]+\.com'", "www.WORD.example.com"),
    ] {
        let filled = |text: &str, n| text.replace("WORD", &word(n));
        let index = Index::build(&model(&manifests_with(PATTERNS, |n| filled(condition, n)))).remove(0);
        // A name that misses does so at its last byte.
        for (outcome, end) in [("hit", ""), ("miss", "x")] {
            group.bench_function(BenchmarkId::new(kind, outcome), |bencher| {
                look_up(bencher, &index, (0..PATTERNS).map(|n| filled(name, n) + end), end.is_empty());
            });
        }
    }
}

fn reload(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("reload");
    group.sample_size(10);
    for routes in [1_000, 10_000] {
        let text = manifests(routes);
        let model = model(&text);
        group.bench_function(BenchmarkId::new("load", routes), |bencher| {
            bencher.iter(|| load(black_box(text.as_bytes())))
        });
        group.bench_function(BenchmarkId::new("compile", routes), |bencher| {
            bencher.iter_batched(|| model.clone(), compile, BatchSize::LargeInput);
        });
    }
}

criterion_group!(benches, lookup, patterns, reload);
criterion_main!(benches);

//! The time to load manifests, compile them and look a route up, as the table grows.

use std::hint::black_box;

use criterion::{BatchSize, BenchmarkId, Criterion, criterion_group, criterion_main};
use snigate::internals::{AlpnList, Hello, Hostname, Index, Model, compile, load};

/// Each route has an exact name and a wildcard.
fn manifests(routes: usize) -> String {
    let backend = "apiVersion: lowops.manifests.v1\nkind: DeploymentConfig\nmetadata: {name: app}\n\
                   spec: {endpoints: [\"127.0.0.1:9443\"]}\n";
    let route = |n| {
        format!(
            "---
apiVersion: lowops.manifests.v1
kind: TlsRoute
metadata:
  name: tenant-{n}
spec:
  rules:
    - matches:
        - sniHost: [t{n}.example.com, \"*.t{n}.example.com\"]
      action:
        destinations:
          - deploymentConfig: app
"
        )
    };
    backend.to_owned() + &(0..routes).map(route).collect::<String>()
}

fn model(routes: usize) -> Model {
    load(manifests(routes).as_bytes()).0.expect("the manifests are valid")
}

fn lookup(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("lookup");
    for routes in [10, 50_000] {
        let index = Index::build(&model(routes)).remove(0);
        for (kind, prefix, found) in [("exact", "t", true), ("wildcard", "a.b.t", true), ("miss", "x", false)]
        {
            // Every route in turn, so that a large table isn't served from the cache.
            let hello = |n| Hello {
                name: Hostname::parse(&format!("{prefix}{n}.example.com")).ok(),
                alpn: AlpnList::from_ids([&b"h2"[..], b"http/1.1"]),
            };
            let hellos: Vec<Hello> = (0..routes).map(hello).collect();
            assert!(hellos.iter().all(|hello| index.lookup(hello, None).is_ok() == found));
            let mut hellos = hellos.iter().cycle();
            group.bench_function(BenchmarkId::new(kind, routes), |bencher| {
                bencher.iter(|| hellos.next().map(|hello| index.lookup(black_box(hello), None)));
            });
        }
    }
}

fn reload(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("reload");
    group.sample_size(10);
    for routes in [1_000, 10_000] {
        let text = manifests(routes);
        let model = model(routes);
        group.bench_function(BenchmarkId::new("load", routes), |bencher| {
            bencher.iter(|| load(black_box(text.as_bytes())))
        });
        group.bench_function(BenchmarkId::new("compile", routes), |bencher| {
            bencher.iter_batched(|| model.clone(), compile, BatchSize::LargeInput);
        });
    }
}

criterion_group!(benches, lookup, reload);
criterion_main!(benches);

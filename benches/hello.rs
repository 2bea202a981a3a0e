//! The time to read real ClientHellos.

use std::hint::black_box;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use snigate::internals::HelloReader;

const HELLOS: [(&str, &[u8]); 4] = [
    ("curl", include_bytes!("../tests/hellos/curl-debian.bin")),
    ("chromium", include_bytes!("../tests/hellos/chromium-1.bin")),
    ("four records", include_bytes!("../tests/hellos/openssl36-frag512.bin")),
    ("18 KB", include_bytes!("../tests/hellos/openssl30-over16k.bin")),
];

fn parse(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("hello");
    for (name, bytes) in HELLOS {
        assert!(matches!(HelloReader::default().read(bytes), Ok(Some(_))));
        group.throughput(Throughput::Bytes(bytes.len() as u64));
        group.bench_function(name, |bencher| bencher.iter(|| HelloReader::default().read(black_box(bytes))));
    }
}

criterion_group!(benches, parse);
criterion_main!(benches);

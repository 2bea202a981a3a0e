//! The time to import a list of names, with the check of the result, as the list grows.

use criterion::{BenchmarkId, Criterion, SamplingMode, criterion_group, criterion_main};
use snigate::internals::import;

/// The names are spread over this many backends.
const BACKENDS: usize = 1000;

fn lines(count: usize, line: impl Fn(usize, String) -> String) -> String {
    (0..count).map(|n| line(n, format!("10.0.{}.{}:443", n % BACKENDS / 250, n % 250 + 1)) + "\n").collect()
}

fn nginx(names: usize) -> String {
    let map = lines(names, |n, address| format!("t{n}.example.com {address};"));
    format!(
        "stream {{ map $ssl_preread_server_name $to {{\n{map}}}\n\
         server {{ listen 443; ssl_preread on; proxy_pass $to; }} }}"
    )
}

fn haproxy(names: usize) -> String {
    let rules = lines(names, |n, _| {
        format!("use_backend b{} if {{ req.ssl_sni -i t{n}.example.com }}", n % BACKENDS)
    });
    let backends = lines(BACKENDS, |n, address| format!("backend b{n}\nserver a {address}"));
    format!(
        "frontend tls\nbind :443\ntcp-request inspect-delay 5s\n\
         tcp-request content accept if {{ req.ssl_hello_type 1 }}\n{rules}{backends}"
    )
}

fn sniproxy(names: usize) -> String {
    let table = lines(names, |n, address| format!(r"^t{n}\\.example\\.com$ {address}"));
    format!("listener 443 {{\nprotocol tls\n}}\ntable {{\n{table}}}\n")
}

fn importing(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("import");
    group.sample_size(10).sampling_mode(SamplingMode::Flat);
    for (proxy, write) in
        [("nginx", nginx as fn(usize) -> String), ("haproxy", haproxy), ("sniproxy", sniproxy)]
    {
        for names in [10_000, 100_000] {
            let file = write(names);
            group.bench_function(BenchmarkId::new(proxy, names), |bencher| {
                bencher.iter(|| {
                    let (manifests, report) = import(file.as_bytes(), None);
                    assert_eq!(
                        manifests.map(|it| it.matches(".example.com").count()),
                        Some(names),
                        "{report}"
                    );
                });
            });
        }
    }
}

criterion_group!(benches, importing);
criterion_main!(benches);

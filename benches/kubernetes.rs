//! With 5,000 TLSRoutes, each to a Service of its own: the time until an endpoint change is live,
//! and the gateway's peak memory. It needs what the Kubernetes tests do.

#[macro_use]
#[allow(unused, reason = "the tests use the rest")]
#[path = "../tests/gateway/harness/mod.rs"]
mod harness;
#[allow(unused, reason = "the tests use the rest")]
#[path = "../tests/gateway/kubernetes/cluster.rs"]
mod cluster;

use std::time::Instant;

use cluster::*;
use harness::*;

const ROUTES: usize = 5000;
const BATCH: usize = 125;
const CHANGES: usize = 9;

fn main() {
    if let Some(mut rerun) = namespace::rerun() {
        return assert!(rerun.status().unwrap().success());
    }
    let cluster = Cluster::start();
    let backends = ["even", "odd"].map(|name| (name, Backend::named_at(pod_address(), name)));
    cluster.apply(&[edge(&[listener("all", 443, None)])]);
    for first in (0..ROUTES).step_by(BATCH) {
        let tenant = |number| {
            let [service, slice] = service(&format!("default/t{number}"), backends[1].1.address);
            [
                service,
                slice,
                tls_route(&format!("default/t{number}"), &format!("t{number}.test"), &format!("t{number}")),
            ]
        };
        cluster.apply(&(first..first + BATCH).flat_map(tenant).collect::<Vec<_>>());
    }
    let started = Instant::now();
    let gateway = cluster.replica(1, &[]);
    println!("ready after {:.1?}", started.elapsed());
    // Status is written oldest first.
    wait_long("status", || !cluster.get("default", &format!("tlsroute/t{}", ROUTES - 1))["status"].is_null());
    println!("status written after {:.1?}", started.elapsed());

    // From before kubectl starts, so its own time counts too.
    let mut times = Vec::from_iter(backends.iter().cycle().take(CHANGES).map(|(name, backend)| {
        let started = Instant::now();
        cluster.apply(&service("default/t7", backend.address)[1..]);
        gateway.wait_until_served_by("t7.test", name);
        started.elapsed()
    }));
    times.sort();
    println!(
        "an endpoint change is live after {:.0?} (median), {:.0?} at most",
        times[CHANGES / 2],
        times[CHANGES - 1]
    );
    let status = std::fs::read_to_string(gateway.process.proc("status")).unwrap();
    for line in status.lines().filter(|line| line.starts_with("VmHWM") || line.starts_with("VmRSS")) {
        println!("{line}");
    }
}

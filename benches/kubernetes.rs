//! With 5,000 TLSRoutes, each to a Service of its own: the time until an endpoint change is live,
//! the cost of changes that no route uses, and the gateway's peak memory. It needs what the Kubernetes tests do.

#[macro_use]
#[allow(unused, reason = "the tests use the rest")]
#[path = "../tests/gateway/harness/mod.rs"]
mod harness;
#[allow(unused, reason = "the tests use the rest")]
#[path = "../tests/gateway/kubernetes/cluster.rs"]
mod cluster;

use std::process::Command;
use std::time::{Duration, Instant};

use cluster::*;
use harness::*;

const ROUTES: usize = 5000;
const BATCH: usize = 125;
const CHANGES: usize = 21;
const PROXY: ([u8; 4], u16) = ([127, 0, 0, 1], 8001);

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

    // Through a proxy that is already running, since kubectl's own start takes longer than what is measured.
    let _proxy = Process::spawn(
        Command::new("kubectl")
            .args(["proxy", "--port=8001", "--kubeconfig"])
            .arg(cluster.home.join("admin")),
    );
    wait_until("the proxy", || is_listening(PROXY.into()));
    let mut times = Vec::from_iter(backends.iter().cycle().take(CHANGES).map(|(name, backend)| {
        let started = Instant::now();
        set_port("t7", backend.address.port());
        gateway.wait_until_served_by("t7.test", name);
        started.elapsed()
    }));
    times.sort();
    println!(
        "an endpoint change is live after {:.0?} (median), {:.0?} at most",
        times[CHANGES / 2],
        times[CHANGES - 1]
    );
    cluster.apply(&service("default/unused", pod_address()));
    std::thread::sleep(Duration::from_secs(3));
    let started = Instant::now();
    let before = gateway.process.cpu_time();
    for change in 1..=200 {
        set_port("unused", change);
        std::thread::sleep((Duration::from_millis(100) * change.into()).saturating_sub(started.elapsed()));
    }
    let share = (gateway.process.cpu_time() - before).div_duration_f64(started.elapsed());
    println!("ten changes a second to an unused slice take {:.2}% of a core", 100.0 * share);
    let status = std::fs::read_to_string(gateway.process.proc("status")).unwrap();
    for line in status.lines().filter(|line| line.starts_with("VmHWM") || line.starts_with("VmRSS")) {
        println!("{line}");
    }
}

fn set_port(slice: &str, port: u16) {
    let server = Peer::connect(PROXY.into());
    let patch = format!(r#"{{"ports":[{{"name":"https","port":{port}}}]}}"#);
    server.send(format!(
        "PATCH /apis/discovery.k8s.io/v1/namespaces/default/endpointslices/{slice} HTTP/1.1\r\nHost: 127.0.0.1\r\n\
         Content-Type: application/merge-patch+json\r\nContent-Length: {}\r\n\r\n{patch}",
        patch.len()
    ));
    server.expect("HTTP/1.1 200");
}

//! Balancing, DNS, resting and health checks.

mod unix_sockets;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Value, json};

use crate::harness::*;

const HOST: &str = "shop.test";

fn shop(deployment: Manifest) -> String {
    yaml![Manifest::route("shop", [Rule::host(HOST).to("shop")]), deployment]
}

fn checked(endpoints: &[SocketAddr], protocol: &str) -> String {
    let check =
        json!({"protocol": protocol, "interval": "50ms", "healthyThreshold": 1, "unhealthyThreshold": 2});
    shop(Manifest::deployment("shop", endpoints).spec("healthCheck", check))
}

fn state(gateway: &Gateway, address: SocketAddr) -> Value {
    let status = gateway.json("/status");
    let mut endpoints = status["endpoints"].as_array().unwrap().iter();
    endpoints
        .find(|endpoint| endpoint["address"] == address.to_string())
        .map_or(Value::Null, |found| found["state"].clone())
}

fn with_dns(dns: &Nameserver, endpoint: &str) -> Gateway {
    Gateway::options().args(&["--nameserver", &dns.address.to_string()]).start(site("shop", HOST, endpoint))
}

#[test]
fn round_robin_takes_turns_through_a_reload() {
    let backends = ["a", "b", "c"].map(Backend::named);
    let manifests = shop(Manifest::deployment("shop", backends.iter().map(|backend| backend.address)));
    let gateway = Gateway::start(&manifests);
    assert_eq!([(); 4].map(|()| gateway.who_serves(HOST)), ["a", "b", "c", "a"]);
    gateway.reload(manifests + &site("blog", "blog.test", backends[0].address));
    assert_eq!(gateway.who_serves(HOST), "b");
}

#[test]
fn least_connections_avoids_the_busy_endpoint() {
    let [a, b] = ["a", "b"].map(Backend::named);
    let deployment = |endpoints: &[SocketAddr]| {
        shop(Manifest::deployment("shop", endpoints).spec("balance", "leastConnections"))
    };
    let gateway = Gateway::start(deployment(&[a.address]));
    let hold = || {
        let client = gateway.open(Hello::to(HOST).bytes());
        (client.greeting().unwrap(), client)
    };
    let _first = [(); 3].map(|()| hold());
    gateway.reload(deployment(&[a.address, b.address]));
    assert_eq!([(); 3].map(|()| hold()).map(|(name, _)| name), ["b"; 3]);
}

#[test]
fn source_hash_moves_only_the_clients_of_a_removed_endpoint() {
    let backends = ["a", "b", "c"].map(Backend::named);
    let first = |count: usize| {
        shop(
            Manifest::deployment("shop", backends[..count].iter().map(|backend| backend.address))
                .spec("balance", "sourceHash"),
        )
    };
    let gateway = Gateway::start(first(3));
    let homes =
        || (1..=60).map(|client| gateway.who_serves_from([127, 0, 7, client], HOST)).collect::<Vec<_>>();
    let before = homes();
    assert_eq!(homes(), before);
    assert!(["a", "b", "c"].iter().all(|name| before.iter().any(|home| home == name)), "{before:?}");
    gateway.reload(first(2));
    assert!(before.iter().zip(homes()).all(|(old, new)| if old == "c" {
        new == "a" || new == "b"
    } else {
        *old == new
    }));
}

#[test]
fn a_killed_endpoint_fails_no_new_connection_and_is_rested_until_it_is_back() {
    let address = free_address();
    let doomed = Backend::named_at(address, "doomed");
    let steady = Backend::named("steady");
    let gateway = Gateway::start(shop(Manifest::deployment("shop", [address, steady.address])));
    gateway.wait_until_served_by(HOST, "doomed");
    drop(doomed);
    let traffic = [(); 2].map(|()| Traffic::connections(gateway.address, HOST));
    assert!((0..100).all(|_| gateway.who_serves(HOST) == "steady"));
    let connects = |result| gateway.metric("snigate_upstream_connects_total", &[("result", result)]);
    assert!((1..connects("ok") / 4).contains(&connects("error")), "it wasn't rested");
    wait_for("a rest", json!("resting"), || state(&gateway, address));

    let _back = Backend::named_at(address, "back");
    gateway.wait_until_served_by(HOST, "back");
    traffic.into_iter().for_each(Traffic::finish);
    assert_eq!(gateway.metric("snigate_upstream_connect_seconds_count", &[]), connects("ok"));
}

#[test]
fn a_sole_endpoint_is_tried_even_while_it_rests() {
    let address = free_address();
    let gateway = Gateway::start(site("shop", HOST, address));
    assert_eq!(gateway.who_serves(HOST), "nobody");
    let _backend = Backend::named_at(address, "up");
    assert_eq!(gateway.who_serves(HOST), "up");
}

#[test]
fn a_tcp_check_follows_an_endpoint_down_and_up_and_its_verdict_survives_a_reload() {
    let address = free_address();
    let steady = Backend::named("steady");
    let gateway = Gateway::start(checked(&[address, steady.address], "tcp"));
    gateway.wait_for_metric("snigate_endpoints", &[("state", "unhealthy")], 1);
    gateway.reload(
        checked(&[address, steady.address], "tcp")
            .replace("unhealthyThreshold: 2", "unhealthyThreshold: 999"),
    );
    assert_eq!(state(&gateway, address), "unhealthy");
    assert!((0..10).all(|_| gateway.who_serves(HOST) == "steady"));
    assert_eq!(gateway.metric("snigate_upstream_connects_total", &[("result", "error")]), 0);

    let _back = Backend::named_at(address, "back");
    gateway.wait_until_served_by(HOST, "back");
}

#[test]
fn a_tls_check_wants_tls_and_takes_any_certificate() {
    let plain = Backend::named("plain");
    let secure = tls::backend(tls::Authority::generate().server("other.test"), "");
    let gateway = Gateway::start(checked(&[plain.address, secure.address], "tls"));
    wait_for("the verdict", json!("unhealthy"), || state(&gateway, plain.address));
    wait_for("the other verdict", json!("healthy"), || state(&gateway, secure.address));
}

#[test]
fn checks_of_a_removed_backend_stop() {
    let counting = || {
        let count = Arc::new(AtomicUsize::new(0));
        let counter = count.clone();
        (Backend::scripted(move |_| _ = counter.fetch_add(1, Relaxed)), move || count.load(Relaxed))
    };
    let [(old, old_checks), (new, new_checks)] = [counting(), counting()];
    let gateway = Gateway::start(checked(&[old.address], "tcp"));
    wait_until("checks", || old_checks() > 0);
    gateway.reload(checked(&[new.address], "tcp"));
    wait_until("checks of the new one", || new_checks() > 3);
    let settled = old_checks();
    wait_until("more of them", || new_checks() > 10);
    assert_eq!(old_checks(), settled);
}

#[test]
fn dns_is_followed_and_its_last_answer_outlives_the_resolver() {
    let port = free_address().port();
    let _backends = [(2, "two"), (3, "three")]
        .map(|(host, name)| Backend::named_at(([127, 0, 9, host], port).into(), name));
    let dns = Nameserver::start();
    let gateway = with_dns(&dns, &format!("shop.internal:{port}"));
    assert_eq!(gateway.who_serves(HOST), "nobody");
    assert_eq!(gateway.json("/status")["endpoints"][0]["state"], "unresolved");

    dns.answer("shop.internal", &[[127, 0, 9, 2], [127, 0, 9, 3]]);
    gateway.wait_until_served_by(HOST, "two");
    gateway.wait_until_served_by(HOST, "three");
    dns.answer("shop.internal", &[[127, 0, 9, 3]]);
    gateway.wait_for_metric("snigate_endpoints", &[], 1);
    dns.fail();
    assert_eq!([(); 2].map(|()| gateway.who_serves(HOST)), ["three"; 2]);
}

#[test]
fn the_hosts_file_is_asked_before_the_network() {
    let dns = Nameserver::start();
    let backend = Backend::named("shop");
    let gateway = with_dns(&dns, &format!("localhost:{}", backend.address.port()));
    assert_eq!(gateway.who_serves(HOST), "shop");
    assert_eq!(dns.queries(), 0);
}

#[test]
#[ignore = "needs unshare, and the right to make a mount namespace"]
fn search_domains_and_hosts_entries_are_honoured() {
    let dns = Nameserver::start();
    let backend = Backend::named("shop");
    dns.answer("shop.corp.test", &[[127, 0, 0, 1]]);
    let port = backend.address.port();
    let folder = Folder::with(yaml![
        site("shop", HOST, format!("shop:{port}")),
        site("blog", "blog.test", format!("listed:{port}"))
    ]);
    folder.write("resolv.conf", "nameserver 127.0.0.1\nsearch other.test corp.test\n");
    folder.write("hosts", "127.0.0.1 listed\n");
    let address = free_address();
    let script = format!(
        "mount --bind resolv.conf /etc/resolv.conf && mount --bind hosts /etc/hosts && \
         exec \"$0\" run --admin off --listen {address} --nameserver {}",
        dns.address
    );
    let mut unshare = std::process::Command::new("unshare");
    let _gateway = Process::spawn(unshare.current_dir(folder.path("")).args([
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        &script,
        BINARY,
    ]));
    wait_until("the gateway", || is_listening(address));
    assert_eq!([HOST, "blog.test"].map(|host| Gateway::who_answers(address, &Hello::to(host))), ["shop"; 2]);
}

#[test]
fn the_error_of_an_abandoned_dial_does_not_touch_the_next_one() {
    let ((silent, _filler), live) = (Backend::unresponsive(), Backend::manual());
    // The timeout passes before the first SYN is repeated, which is after a second.
    let deployment =
        Manifest::deployment("shop", [silent.address, live.address]).spec("connectTimeout", "950ms");
    let gateway = Gateway::options().workers(1).start(shop(deployment));
    let syn_sent = format!("0100007F:{:04X} 02 ", silent.address.port());
    let hello = Hello::to(HOST).bytes();
    let client = gateway.open(&hello);
    gateway.wait_for_metric("snigate_active_connections", &[], 1);
    // One batch then holds the client's event, which starts the second dial, and the first dial's error.
    gateway.process.while_stopped(|| {
        client.send("early");
        drop(silent);
        wait_until("the first dial to be refused", || {
            !std::fs::read_to_string("/proc/net/tcp").unwrap().contains(&syn_sent)
        });
    });
    let server = live.accept();
    server.expect(hello);
    server.expect("early");
    client.deliver(b"later", &server);
    server.deliver(b"answer", &client);
}

#[test]
fn a_connection_tries_only_some_of_thousands_of_dead_endpoints() {
    let dead: Vec<_> = (0..3000).map(|_| free_address()).collect();
    let gateway = Gateway::start(shop(Manifest::deployment("shop", dead)));
    assert_eq!(gateway.who_serves(HOST), "nobody");
    gateway.wait_for_outcome("connect_failed", 1);
    assert_eq!(gateway.metric("snigate_upstream_connects_total", &[]), 32);
}

#[test]
fn the_one_live_endpoint_among_a_dozen_dead_ones_is_found() {
    let live = Backend::named("live");
    let endpoints = (0..12).map(|_| free_address()).chain([live.address]);
    let gateway = Gateway::start(shop(Manifest::deployment("shop", endpoints)));
    assert_eq!([(); 5].map(|()| gateway.who_serves(HOST)), ["live"; 5]);
}

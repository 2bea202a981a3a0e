//! Known traffic, and what the metrics, the admin address and both logs say of it.

use std::net::SocketAddr;
use std::time::Duration;
use std::{fs, thread};

use serde_json::{Value, json};

use super::data;
use crate::harness::*;

/// A gateway that has seen every outcome but `drained`, and has two connections open.
struct Scene {
    gateway: Gateway,
    variables: Vec<(&'static str, String)>,
    _open: [(Peer, Peer); 2],
    _servers: (Backend, (Backend, Peer), Nameserver),
}

/// A hello of 200 bytes, with its record's header.
fn sized(hello: Hello) -> Vec<u8> {
    hello.padded_to(195).bytes()
}

#[track_caller]
fn link(address: SocketAddr, hello: Hello, backend: &Backend) -> (Peer, Peer) {
    let client = Peer::connect(address);
    let hello = sized(hello);
    client.send(&hello);
    let server = backend.accept();
    server.expect(hello);
    (client, server)
}

#[track_caller]
fn exchange((client, server): &(Peer, Peer), bytes_in: usize, bytes_out: usize) {
    server.deliver(&noise(bytes_out), client);
    client.deliver(&noise(bytes_in), server);
}

/// Sends `bytes`, and waits for the gateway to end the connection.
#[track_caller]
fn be_refused(client: Peer, bytes: impl AsRef<[u8]>) {
    client.try_send(bytes);
    client.rest();
}

impl Scene {
    fn play() -> Self {
        let live = Backend::manual();
        let mute = Backend::unresponsive();
        let nameserver = Nameserver::start();
        let [hasty, proxied, narrow, dead, sick] = [(); 5].map(|()| free_address());
        let ingresses = [("hasty", hasty), ("proxied", proxied), ("narrow", narrow)];
        let endpoints = [("live", live.address), ("mute", mute.0.address), ("dead", dead), ("sick", sick)];
        let mut variables: Vec<_> = ingresses
            .into_iter()
            .chain(endpoints)
            .map(|(name, address)| (name, address.to_string()))
            .collect();
        let manifests = data::text("traffic.yaml", &variables);
        let gateway = Gateway::options()
            .args(&["--access-log", "log", "--log-format", "json", "--drain-timeout", "0s"])
            .args(&["--nameserver", &nameserver.address.to_string()])
            .start(manifests.replace("weight: 40", "weight: 50"));
        gateway.reload(&manifests);
        gateway.reload_refused(yaml![manifests, Manifest::deployment("bad", ["a:b:c"])]);
        let address = gateway.address;

        let closed = link(address, Hello::to("Shop.test").alpn(&["h2", "a\nb"]), &live);
        exchange(&closed, 1000, 5000);
        let client = closed.0.stream.local_addr().unwrap();
        drop(closed);
        let reset = link(address, Hello::to("shop.test"), &live);
        exchange(&reset, 3, 7);
        reset.0.reset();
        reset.1.expect_hang_up();
        link(address, Hello::to("idle.test"), &live).0.expect_hang_up();

        for host in ["other.test", "dead.test", "mute.test"] {
            be_refused(Peer::connect(address), sized(Hello::to(host)));
        }
        drop(Peer::connect(address));
        be_refused(Peer::connect(address), "SSH-2.0-test\r\n");
        be_refused(Peer::connect(address), Hello::to("a.test").names(&[b"b.test"]).bytes());
        be_refused(Peer::connect(address), [22, 3, 1, 0x40, 0, 1, 0xff, 0xff, 0xff]);
        be_refused(Peer::connect_from([127, 0, 0, 9], address), sized(Hello::to("shop.test")));
        be_refused(Peer::connect(hasty), [22]);
        be_refused(Peer::connect(proxied), sized(Hello::to("shop.test")));

        let open =
            [link(narrow, Hello::to("held.test"), &live), link(address, Hello::to("shop.test"), &live)];
        exchange(&open[0], 11, 13);
        be_refused(Peer::connect(narrow), sized(Hello::to("held.test")));
        gateway.wait_for_metric("snigate_connections_total", &[], 14);

        variables.extend([
            ("listen", address.to_string()),
            ("admin", gateway.admin.to_string()),
            ("client", client.to_string()),
            ("pid", gateway.process.id().to_string()),
            ("version", env!("CARGO_PKG_VERSION").to_owned()),
            ("limit", gateway.json("/status")["connectionLimit"].to_string()),
        ]);
        Self { gateway, variables, _open: open, _servers: (live, mute, nameserver) }
    }
}

#[test]
fn metrics_count_what_they_did() {
    let scene = Scene::play();
    let gateway = &scene.gateway;
    data::wait_for_metrics(gateway, "metrics.txt", &scene.variables);

    // A rest may be over before the scrape.
    wait_for("an endpoint that rests", 1, || {
        gateway.who_serves("dead.test");
        gateway.metric("snigate_endpoints", &[("deployment_config", "dead"), ("state", "resting")])
    });
    gateway.reload(data::text("traffic.yaml", &scene.variables));
    gateway.wait_for_metric("snigate_config_stale", &[], 0);
    data::assert_holds("", &json!({"config": {"error": null}}), &gateway.json("/status"));
}

#[test]
fn the_admin_address_and_status_answer_as_they_did() {
    let scene = Scene::play();
    let gateway = &scene.gateway;
    let expected = data::value("admin.yaml", &scene.variables);
    data::wait_until_holds("", &expected, || {
        expected.as_object().unwrap().keys().map(|path| (path, gateway.json(path))).collect::<Value>()
    });
    let status = run(snigate().args(["status", "--json", "--admin", &gateway.admin.to_string()]));
    data::assert_holds("status --json", &expected["/status"], &status.exits(0).json());

    let first = gateway.json("/connections?limit=1");
    let second = gateway.json(&format!("/connections?limit=1&after={}", first["next"]));
    data::assert_holds(
        "the last page",
        &json!({"connections": [{"id": "<integer>"}], "next": null}),
        &second,
    );
    assert_ne!(first["connections"][0]["id"], second["connections"][0]["id"]);

    let paths = ["/", "/healthz", "/readyz", "/metrics", "/status?limit=x", "/no-such-route"];
    assert_eq!(paths.map(|path| gateway.status_of(path)), [200, 200, 200, 200, 400, 404]);
}

#[test]
fn only_readiness_fails_after_a_stop_signal() {
    let gateway =
        Gateway::options().args(&["--shutdown-delay", "1h"]).start(site("a", "a.test", free_address()));
    gateway.process.signal(Signal::TERM);
    wait_for("/readyz", 503, || gateway.status_of("/readyz"));
    assert_eq!((gateway.status_of("/healthz"), &gateway.json("/status")["ready"]), (200, &json!(false)));
}

#[test]
fn both_logs_keep_their_keys() {
    let mut scene = Scene::play();
    let gateway = &mut scene.gateway;
    gateway.wait_for_metric("snigate_endpoints", &[("deployment_config", "sick"), ("state", "unhealthy")], 1);
    gateway.wait_for_log("lost.test");
    gateway.process.signal(Signal::TERM);
    gateway.wait_for_log(r#""connections":"#);
    // A second signal ends the drain.
    gateway.process.signal(Signal::TERM);
    assert_eq!(gateway.process.wait().code(), Some(0));

    let lines = data::json_lines(&fs::read_to_string(gateway.folder.path("log")).unwrap());
    data::assert_holds("the access log", &data::value("access-log.yaml", &scene.variables), &lines);
    data::wait_for_log(&gateway.process, "traffic", &scene.variables);
}

#[test]
fn what_the_logs_leave_out_is_counted() {
    let gateway = Gateway::options()
        .args(&["--log-format", "json", "--access-log", "/dev/full"])
        .start(site("a", "a.test", free_address()));
    let mut sent = 0;
    wait_until("a count of suppressed messages", || {
        gateway.who_serves("other.test");
        sent += 1;
        // The count comes after ten seconds, and a trickle is enough for it.
        thread::sleep(Duration::from_millis(100));
        gateway.process.stderr().lines().any(|line| line.contains("suppressed") && line.contains("no_route"))
    });
    data::wait_for_log(&gateway.process, "flood", &[]);
    gateway.wait_for_metric("snigate_access_log_dropped_total", &[], sent);
}

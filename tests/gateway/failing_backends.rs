//! Endpoints that refuse, drop packets, or accept and close.

mod unanswered;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use serde_json::{Value, json};

use crate::harness::*;

const HOST: &str = "shop.test";
const EARLY_DATA: u16 = 42;

fn shop(deployment: Manifest) -> String {
    yaml![Manifest::route("shop", [Rule::host(HOST).to("shop")]), deployment]
}

/// With one worker, the first connection goes to the first endpoint.
fn start(deployment: Manifest) -> Gateway {
    Gateway::options().workers(1).start(shop(deployment))
}

fn endpoint(gateway: &Gateway, address: SocketAddr) -> Value {
    let status = gateway.json("/status");
    let mut endpoints = status["endpoints"].as_array().unwrap().iter();
    endpoints.find(|endpoint| endpoint["address"] == address.to_string()).unwrap().clone()
}

#[track_caller]
fn wait_for_state(gateway: &Gateway, address: SocketAddr, state: &str) {
    wait_for("the endpoint's state", json!(state), || endpoint(gateway, address)["state"].clone());
}

fn closing() -> Backend {
    Backend::scripted(drop)
}

#[test]
fn no_client_fails_beside_endpoints_that_fail_in_any_way() {
    for balance in ["roundRobin", "leastConnections"] {
        let ((silent, _filler), closing, resetting) =
            (Backend::unresponsive(), closing(), Backend::scripted(Peer::reset));
        let working = Backend::named("working");
        let endpoints = [free_address(), silent.address, closing.address, resetting.address, working.address];
        // A client that waited for the timeout would outlast the test's patience.
        let deployment = Manifest::deployment("shop", endpoints).spec("connectTimeout", "5m");
        let gateway = start(deployment.spec("balance", balance));
        assert_eq!([(); 20].map(|()| gateway.who_serves(HOST)), ["working"; 20]);
    }
}

#[test]
fn a_dead_endpoint_rests_with_its_error_until_a_background_connect_succeeds() {
    let dead = free_address();
    let gateway = start(Manifest::deployment("shop", [dead]));
    assert_eq!(gateway.who_serves(HOST), "nobody");
    let first = endpoint(&gateway, dead);
    assert!(first["error"].as_str().unwrap().contains("refused"), "{first}");
    for _ in 0..2 {
        let before = endpoint(&gateway, dead)["errorAt"].clone();
        wait_until("another try", || {
            let now = endpoint(&gateway, dead);
            assert_eq!(now["state"], "resting");
            now["errorAt"] != before
        });
    }
    assert_eq!(gateway.metric("snigate_endpoints", &[("state", "resting")]), 1);

    let _back = Backend::named_at(dead, "back");
    wait_for_state(&gateway, dead, "healthy");
    assert_eq!(endpoint(&gateway, dead)["error"], Value::Null);
}

#[test]
fn an_overtaken_endpoint_is_tried_in_the_background_and_gets_no_byte() {
    let ((silent, _filler), working) = (Backend::unresponsive(), Backend::named("working"));
    let gateway = start(
        Manifest::deployment("shop", [silent.address, working.address]).spec("connectTimeout", "600ms"),
    );
    assert_eq!(gateway.who_serves(HOST), "working");
    wait_for_state(&gateway, silent.address, "resting");

    let _filler = silent.accept();
    silent.accept().expect_rest("", End::Fin);
    wait_for_state(&gateway, silent.address, "healthy");
}

#[test]
fn source_hash_races_no_other_endpoint() {
    let ((first, _a), (second, _b)) = (Backend::unresponsive(), Backend::unresponsive());
    let deployment =
        Manifest::deployment("shop", [first.address, second.address]).spec("connectTimeout", "900ms");
    let gateway = start(deployment.spec("balance", "sourceHash"));
    let _client = gateway.open(Hello::to(HOST).bytes());
    wait_until("the first connect to time out", || {
        let open = gateway.json("/status")["endpoints"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|each| each["activeConnections"] == 1)
            .count();
        let timeouts = gateway.metric("snigate_upstream_connects_total", &[("result", "timeout")]);
        assert!(open < 2 || timeouts > 0, "both were dialled at once");
        timeouts > 0
    });
}

#[test]
fn an_endpoint_that_accepts_and_closes_rests_until_it_answers_a_hello() {
    let is_up = Arc::new(AtomicBool::new(false));
    let up = is_up.clone();
    let flaky = Backend::scripted(move |peer| {
        if up.load(Relaxed) {
            peer.try_send("up\n");
            peer.rest();
        }
    });
    let working = Backend::named("working");
    let gateway = start(Manifest::deployment("shop", [flaky.address, working.address]));
    assert_eq!(gateway.who_serves(HOST), "working");
    wait_for_state(&gateway, flaky.address, "resting");
    assert!(endpoint(&gateway, flaky.address)["error"].as_str().unwrap().contains("doesn't answer a hello"));

    is_up.store(true, Relaxed);
    wait_for_state(&gateway, flaky.address, "healthy");
}

#[test]
fn a_hello_that_endpoints_close_on_reaches_three_and_rests_none() {
    let poison = Hello::to(HOST).extension(0x7777, b"poison").bytes();
    let poisoned = Arc::new(AtomicUsize::new(0));
    let tried = Arc::new(AtomicUsize::new(0));
    let backends = [(); 5].map(|()| {
        let poison = poison.clone();
        let poisoned = poisoned.clone();
        let tried = tried.clone();
        Backend::scripted(move |peer| {
            let length = peer.receive(5);
            if peer.receive(usize::from(u16::from_be_bytes([length[3], length[4]]))) == poison[5..] {
                poisoned.fetch_add(1, Relaxed);
            } else {
                peer.try_send("fine\n");
                peer.rest();
                tried.fetch_add(1, Relaxed);
            }
        })
    });
    let gateway = start(Manifest::deployment("shop", backends.each_ref().map(|backend| backend.address)));
    gateway.open(&poison).expect_hang_up();
    assert_eq!(poisoned.load(Relaxed), 3);

    wait_for("the gateway's own hellos", 3, || tried.load(Relaxed));
    gateway.wait_for_metric("snigate_endpoints", &[("state", "healthy")], 5);
}

#[test]
fn nothing_but_a_bare_hello_is_sent_twice() {
    let hello = Hello::to(HOST).bytes();
    let early = Hello::to(HOST).extension(EARLY_DATA, b"").bytes();
    for (flight, later, retries) in [
        (hello.clone(), "", false),
        (early, "", true),
        ([&hello[..], b"request"].concat(), "", true),
        (hello, "request", true),
    ] {
        let first = Backend::manual();
        let second = Backend::manual();
        let gateway =
            start(Manifest::deployment("shop", [first.address, second.address]).spec("retryHello", retries));
        let client = gateway.open(&flight);
        let server = first.accept();
        server.expect(&flight);
        client.deliver(later.as_bytes(), &server);
        drop(server);
        client.expect_hang_up();
        second.assert_not_dialled();
    }
}

#[test]
fn a_retried_hello_gets_its_proxy_header_and_postgres_preamble_again() {
    const SSL_REQUEST: &[u8] = b"\0\0\0\x08\x04\xd2\x16\x2f";
    let backends = [Backend::manual(), Backend::manual()];
    let hello = Hello::to(HOST).bytes();
    let deployment = Manifest::deployment("shop", backends.each_ref().map(|backend| backend.address));
    let ingress = Manifest::ingress("edge").spec("postgres", true);
    let gateway =
        Gateway::options().workers(1).start(yaml![ingress, shop(deployment.spec("proxyProtocol", "v1"))]);
    let client = gateway.open(SSL_REQUEST);
    client.expect("S");
    client.send(&hello);
    let from = client.stream.local_addr().unwrap();
    let to = gateway.address;
    let accept = |backend: &Backend| {
        let server = backend.accept();
        server.expect(format!("PROXY TCP4 {} {} {} {}\r\n", from.ip(), to.ip(), from.port(), to.port()));
        server.expect(SSL_REQUEST);
        server.send("S");
        server.expect(&hello);
        server
    };
    drop(accept(&backends[0]));
    accept(&backends[1]).deliver(b"server hello", &client);
}

#[test]
fn a_client_that_resets_during_the_dial_frees_its_slot() {
    let ((silent, _filler), working) = (Backend::unresponsive(), Backend::named("working"));
    let gateway = Gateway::start(yaml![
        Manifest::ingress("edge").spec("maxConnections", 5),
        shop(Manifest::deployment("shop", [silent.address]).spec("connectTimeout", "5m")),
        site("other", "other.test", working.address),
    ]);
    let clients = [(); 5].map(|()| gateway.open(Hello::to(HOST).bytes()));
    wait_for("five dials", json!(5), || endpoint(&gateway, silent.address)["activeConnections"].clone());
    for client in clients {
        client.reset();
    }
    gateway.wait_for_outcome("reset", 5);
    assert_eq!(gateway.who_serves("other.test"), "working");
}

#[test]
fn one_tenants_dead_endpoints_hold_up_neither_clients_nor_anothers_checks() {
    let ((silent, _filler), address) = (Backend::unresponsive(), free_address());
    // Each backend has its own check of the one address, and each such check lasts until its timeout.
    let dead = (0..400).map(|n| {
        let name = format!("dead{n}");
        let deployment =
            Manifest::deployment(&name, [silent.address]).spec("healthCheck", json!({"timeout": "5m"}));
        let route = Manifest::route(&name, [Rule::host(&format!("{name}.test")).to(&name)]);
        yaml![route.meta("namespace", "careless"), deployment.meta("namespace", "careless")]
    });
    let check = json!({"interval": "50ms", "healthyThreshold": 1, "unhealthyThreshold": 1});
    let careful = shop(Manifest::deployment("shop", [address]).spec("healthCheck", check));
    let gateway =
        Gateway::options().workers(1).ulimit("-n 384").start(dead.fold(careful, |all, one| yaml![all, one]));

    wait_for_state(&gateway, address, "unhealthy");
    let _backend = Backend::named_at(address, "shop");
    wait_for_state(&gateway, address, "healthy");
    let open = [(); 50].map(|()| gateway.open(Hello::to(HOST).bytes()));
    assert!(open.iter().all(|client| client.greeting().as_deref() == Some("shop")));
}

#[test]
fn a_short_interval_warns_and_a_wrong_retry_hello_is_an_error() {
    let deployment = || Manifest::deployment("shop", ["127.0.0.1:1"]);
    for (deployment, code, message) in [
        (deployment().spec("healthCheck", json!({"interval": "1ms"})), 0, "counts as 50ms"),
        (deployment().spec("retryHello", "sometimes"), 1, "is not true or false"),
        (deployment().spec("retryhello", false), 1, "did you mean `retryHello`?"),
    ] {
        Folder::with(shop(deployment)).check().exits(code).says(message);
    }
}

/// Reads a hello in one record, and says whether it holds `text`.
fn hello_has(peer: &Peer, text: &str) -> Option<bool> {
    let mut stream = &peer.stream;
    let mut hello = [0; 4096];
    let len = std::io::Read::read(&mut stream, &mut hello).ok().filter(|len| *len > 0)?;
    Some(String::from_utf8_lossy(&hello[..len]).contains(text))
}

#[test]
fn a_name_that_no_endpoint_serves_rests_none() {
    let silences = Arc::new(AtomicUsize::new(0));
    let backends = [(); 2].map(|()| {
        let silences = silences.clone();
        Backend::scripted(move |peer| match hello_has(&peer, "www.") {
            Some(true) => _ = peer.try_send("www\n"),
            Some(false) => {}
            None => _ = silences.fetch_add(1, Relaxed),
        })
    });
    let deployment = Manifest::deployment("shop", backends.each_ref().map(|backend| backend.address));
    let gateway =
        Gateway::start(yaml![Manifest::route("shop", [Rule::host("*.test").to("shop")]), deployment]);
    // The gateway's last step is a connection on which it sends nothing, and a second round shows that the first has ended.
    wait_until("two rounds of tries at each", || {
        assert_eq!(gateway.who_serves("other.test"), "nobody");
        assert_eq!(gateway.metric("snigate_endpoints", &[("state", "resting")]), 0);
        silences.load(Relaxed) >= 4
    });
    assert_eq!(gateway.open(Hello::to("www.test").bytes()).greeting().as_deref(), Some("www"));
}

#[test]
fn an_endpoint_that_reads_and_closes_rests_if_another_answers_the_same_hello() {
    let deaf = Backend::scripted(|peer| _ = hello_has(&peer, ""));
    let working = Backend::named("working");
    let gateway = start(Manifest::deployment("shop", [deaf.address, working.address]));
    assert_eq!(gateway.who_serves(HOST), "working");
    wait_for_state(&gateway, deaf.address, "resting");
}

#[test]
fn a_slow_endpoint_that_gave_way_for_want_of_a_descriptor_is_tried_again() {
    let ((slow, _a), (silent, _b)) = (Backend::unresponsive(), Backend::unresponsive());
    let deployment =
        Manifest::deployment("shop", [slow.address, silent.address]).spec("connectTimeout", "3s");
    // This leaves two descriptors for racing.
    let gateway = Gateway::options().workers(1).ulimit("-n 128").start(shop(deployment));
    let clients = [(); 8].map(|()| gateway.open(Hello::to(HOST).bytes()));
    wait_until("connects to give way", || {
        gateway.metric("snigate_upstream_connects_total", &[("result", "timeout")]) >= 6
    });
    let address = slow.address;
    drop(slow);
    let _awake = Backend::named_at(address, "awake");
    assert!(clients.iter().all(|client| client.greeting().as_deref() == Some("awake")));
}

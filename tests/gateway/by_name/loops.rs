//! Names that lead back to the gateway through a relay, as they may through NAT.

use std::io;
use std::net::Shutdown;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use super::*;
use crate::plain_http::get;
use crate::quic::wire::{Udp, initial};

/// A relay gives up after this many connections, so that a loop that isn't found still ends.
const MOST_LAPS: usize = 150;

/// Passes connections from `address` on to `target`, and counts them.
fn relay(address: SocketAddr, target: SocketAddr) -> (Backend, Arc<AtomicUsize>) {
    let laps = Arc::new(AtomicUsize::new(0));
    let counted = laps.clone();
    let backend = Backend::scripted_at(address, move |near| {
        if counted.fetch_add(1, SeqCst) >= MOST_LAPS {
            return;
        }
        let far = Peer::connect(target);
        let pass = |from: &Peer, to: &Peer| {
            let _ = io::copy(&mut &from.stream, &mut &to.stream);
            let _ = to.stream.shutdown(Shutdown::Both);
        };
        std::thread::scope(|scope| {
            scope.spawn(|| pass(&near, &far));
            pass(&far, &near);
        });
    });
    (backend, laps)
}

#[track_caller]
fn assert_loop_was_denied(gateway: &Gateway) {
    let line = logged_where(gateway, |line| line["outcome"] == "denied");
    assert!(line["reason"].as_str().unwrap().contains("loop"), "{line}");
    gateway.wait_for_metric("snigate_active_connections", &[], 0);
}

#[test]
fn a_hello_goes_round_once() {
    let address = free_address();
    let dns = all_names_at(address);
    let gateway = start(&dns, sites(sni_at(address)));
    let (relay, laps) = relay(address, gateway.address);
    let hello = hello(HOST);
    gateway.open(&hello).rest();
    assert_loop_was_denied(&gateway);
    assert_eq!(laps.load(SeqCst), 1);

    // The hello is forgotten with its connection.
    drop(relay);
    let _server = Backend::named_at(address, "server");
    wait_for("the same hello", "server".to_owned(), || fate_of(&gateway, 1, gateway.address, &hello));
}

#[test]
fn a_quic_hello_goes_round_once() {
    let relay = Udp::backend();
    let dns = all_names_at(relay.address());
    let gateway =
        start(&dns, yaml![every_protocol(free_address()), sites(sni_at(relay.address()).spec("quic", true))]);
    let opening = initial(b"in a loop", HOST);
    Udp::client(1, gateway.address).send(&opening);
    relay.expect(&opening);
    let back = Udp::client(2, gateway.address);
    back.send(&opening);
    back.expect_close();
    assert_denied(ending(&gateway, back.address()), "loop");
    assert_eq!(relay.drain(), 0);
}

#[test]
fn a_request_goes_round_a_bounded_number_of_times() {
    let [address, http] = [(); 2].map(|()| free_address());
    let dns = all_names_at(address);
    let rule = to_named().action("httpPort", address.port());
    let gateway = start(&dns, yaml![every_protocol(http), route(rule), sni_at(address)]);
    let (_relay, laps) = relay(address, http);
    fate_of(&gateway, 2, http, get(HOST, "/"));
    assert_loop_was_denied(&gateway);
    assert_eq!(laps.load(SeqCst), 101);
}

#[test]
fn only_unanswered_requests_count_and_whatever_their_bodies() {
    let server = Backend::manual();
    let http = free_address();
    let dns = all_names_at(server.address);
    let rule = to_named().action("httpPort", server.address.port());
    let gateway = start(&dns, yaml![every_protocol(http), route(rule), sni_at(server.address)]);
    let post =
        |sent| format!("POST / HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: 999\r\n\r\n{}", "x".repeat(sent));
    let link = |client, sent| {
        let client = Peer::connect_from([127, 0, 0, client], http);
        client.send(post(sent));
        (client, server.accept())
    };
    let held = Vec::from_iter((0..100).map(|sent| link(2, sent)));
    assert_denied(fate_of(&gateway, 2, http, post(100)), "loop");
    link(3, 0);
    held[0].1.deliver(b"HTTP/1.1 100 Continue\r\n\r\n", &held[0].0);
    wait_until("the answer to be counted", || {
        gateway.metric("snigate_bytes_total", &[("direction", "out")]) > 0
    });
    link(2, 0);
}

/// The relay's address may be one that a guard admits, as a router's is.
#[test]
fn what_comes_back_gets_no_other_rule() {
    let [tls, plain, http, inner] = [(); 4].map(|()| free_address());
    let dns = all_names_at(tls);
    let from = |client| Rule::matching(json!([{"sniHost": HOST, "client": client}]));
    let rules = [
        from("127.0.0.2").to("named").action("httpPort", plain.port()),
        from("127.0.0.1").to("inner").action("httpPort", inner.port()).action("http", json!({"paths": "/"})),
    ];
    let server = Backend::listen(inner, 8);
    let backends = yaml![sni_at(tls), Manifest::deployment("inner", [inner])];
    let gateway = start(&dns, yaml![every_protocol(http), Manifest::route("sites", rules), backends]);
    let _relays = [relay(tls, gateway.address), relay(plain, http)];
    fate_of(&gateway, 2, gateway.address, hello(HOST));
    fate_of(&gateway, 2, http, get(HOST, "/"));
    gateway.wait_for_outcome("denied", 2);
    assert_loop_was_denied(&gateway);
    server.assert_not_dialled();
}

#[test]
fn a_short_hello_is_known_again_whatever_follows_it_and_at_a_forward_too() {
    let server = Backend::manual();
    let [plain, inner] = [(); 2].map(|()| free_address());
    let behind = Backend::listen(inner, 8);
    let dns = all_names_at(server.address);
    let forward = Manifest::ingress("plain")
        .spec("listen", [plain.to_string()])
        .spec("forward", json!({"deploymentConfig": "inner"}));
    let backend = Manifest::deployment("inner", [inner]);
    let gateway =
        start(&dns, yaml![Manifest::ingress("default"), forward, backend, sites(sni_at(server.address))]);
    let hello = Hello::to(HOST).bytes();
    let _first = (gateway.open(&hello), server.accept());
    assert_denied(fate_of(&gateway, 2, gateway.address, [&hello[..], b"\x16\x03\x03"].concat()), "loop");
    assert_denied(fate_of(&gateway, 2, plain, &hello), "loop");
    assert_eq!(behind.accept().rest().0, b"");
}

//! What is shown of an endpoint that accepts and answers no hello, and of one that nothing is known of.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::Value;

use super::{HOST, endpoint, hello_has, shop, start, wait_for_state};
use crate::hand_over::Service;
use crate::harness::*;

#[track_caller]
fn assert_shown_as_failing(gateway: &Gateway, backend: &Backend, cause: &str) {
    wait_for_state(gateway, backend.address, "failing");
    let shown = endpoint(gateway, backend.address);
    assert!(shown["error"].as_str().unwrap().contains(cause), "{shown}");
    gateway.ask(&["status", HOST]).exits(1).prints(cause);
    let count = |state| gateway.metric("snigate_endpoints", &[("state", state)]);
    assert_eq!([count("healthy"), count("failing")], [0, 1]);
}

#[test]
fn a_sole_endpoint_that_closes_is_failing_until_it_answers() {
    for close in [drop, Peer::reset] {
        let backend = Backend::manual();
        let gateway = start(Manifest::deployment("shop", [backend.address]));
        let (client, server) = gateway.link(HOST, &backend);
        close(server);
        client.expect_hang_up();
        assert_shown_as_failing(&gateway, &backend, "closes them without answering");

        let (client, server) = gateway.link(HOST, &backend);
        server.deliver(b"answer", &client);
        wait_for_state(&gateway, backend.address, "healthy");
        gateway.ask(&["status", HOST]).exits(0);
    }
}

#[test]
fn a_sole_endpoint_that_is_silent_is_failing_until_it_answers() {
    let backend = Backend::manual();
    let gateway = start(Manifest::deployment("shop", [backend.address]).spec("connectTimeout", "600ms"));
    let (client, server) = gateway.link(HOST, &backend);
    assert_shown_as_failing(&gateway, &backend, "a hello got no answer");

    server.deliver(b"late answer", &client);
    wait_for_state(&gateway, backend.address, "healthy");
}

#[test]
fn silence_counts_when_the_client_gives_up_first() {
    for leave in [drop, Peer::reset] {
        let backend = Backend::manual();
        let deployment = Manifest::deployment("shop", [backend.address]).spec("connectTimeout", "1h");
        let gateway = start(deployment);
        let (client, _server) = gateway.link(HOST, &backend);
        wait_until("the client to have waited", || {
            gateway.json("/connections")["connections"][0]["durationMs"].as_u64() > Some(1500)
        });
        leave(client);
        assert_shown_as_failing(&gateway, &backend, "a hello got no answer");
    }
}

#[test]
fn hellos_that_deserve_no_answer_leave_a_working_endpoint_healthy() {
    let backend = Backend::scripted(|peer| {
        if hello_has(&peer, "poison") == Some(false) {
            peer.try_send("fine\n");
        }
    });
    let gateway = start(Manifest::deployment("shop", [backend.address]));
    assert_eq!(gateway.open(Hello::to(HOST).bytes()).greeting().unwrap(), "fine");
    let poison = || gateway.open(Hello::to(HOST).alpn(&["poison"]).bytes()).expect_hang_up();

    for _ in 0..2 {
        poison();
        assert_eq!(endpoint(&gateway, backend.address)["state"], "healthy");
    }
    poison();
    gateway.wait_for_log("endpoint is failing");
    wait_for_state(&gateway, backend.address, "healthy");
}

#[test]
fn a_failing_endpoint_stays_so_through_an_upgrade_and_needs_no_client_to_recover() {
    let is_up = Arc::new(AtomicBool::new(false));
    let up = is_up.clone();
    let backend = Backend::scripted(move |peer| {
        if hello_has(&peer, "").is_some() && up.load(Relaxed) {
            peer.try_send("up\n");
        }
    });
    let mut service =
        Service::start(Gateway::options(), shop(Manifest::deployment("shop", [backend.address])));
    assert_eq!(service.gateway.who_serves(HOST), "nobody");
    service.upgrade();
    assert_shown_as_failing(&service.gateway, &backend, "closes them");

    is_up.store(true, Relaxed);
    wait_for_state(&service.gateway, backend.address, "healthy");
}

#[test]
fn an_endpoint_that_was_never_dialled_nor_checked_is_untried() {
    let backends = ["used", "idle"].map(Backend::named);
    let [used, idle] = backends.each_ref().map(|backend| backend.address);
    let mut service = Service::start(Gateway::options(), shop(Manifest::deployment("shop", [used, idle])));
    let gateway = &service.gateway;
    gateway.ask(&["status", HOST]).exits(0).prints(&format!("{used} untried"));
    gateway.ask(&["status"]).exits(0).prints("untried");
    assert_eq!(gateway.metric("snigate_untried_endpoints", &[]), 2);
    assert_eq!(gateway.metric("snigate_endpoints", &[("state", "healthy")]), 2);

    assert_eq!(gateway.who_serves(HOST), "used");
    service.wait_for_open(0);
    service.upgrade();

    let untried = [used, idle].map(|address| endpoint(&service.gateway, address)["untried"].take());
    assert_eq!(untried, [Value::Null, true.into()]);
    service.gateway.ask(&["status", HOST]).prints(&format!("{used} healthy"));
}

//! Endpoints that are silent, slow, or lack the client's version.

use std::net::SocketAddr;

use serde_json::json;
use snigate::internals::{QuicVersion, client_initial};

use super::wire::*;
use crate::hand_over::Service;
use crate::harness::*;

const ID: &[u8] = b"backend1";
const OPENING: &[u8] = b"12345678";

fn backends(count: usize) -> Vec<Udp> {
    (0..count).map(|_| Udp::at(([127, 0, 0, 1], 0).into())).collect()
}

/// No test outlasts this backend's `connectTimeout`.
fn patient(name: &str, endpoints: &[Udp]) -> Manifest {
    deployment(name, endpoints.iter().map(Udp::address)).spec("connectTimeout", "1m")
}

fn to(backend: Manifest) -> String {
    yaml![ingress(), Manifest::route("shop", [Rule::host(HOST).to("shop")]), backend]
}

#[track_caller]
fn answer(backend: &Udp, seen: SocketAddr, client: &Udp) {
    backend.send_to(seen, &long(2, b"", ID, 30));
    client.expect(&long(2, b"", ID, 30));
    assert_eq!(client.chat(ID, backend), seen);
}

#[test]
fn the_shortest_timeouts_cost_only_their_own_clients() {
    let backends = backends(2);
    let backend = deployment("shop", backends.iter().map(Udp::address)).spec("connectTimeout", "1ns");
    let gateway = Gateway::start(to(backend));
    Udp::client(1, gateway.address).send(&initial(OPENING, HOST));
    gateway.wait_for_outcome("connect_failed", 1);
}

#[test]
fn every_endpoint_is_tried_within_hello_timeout_and_the_client_hears_only_the_first_to_answer() {
    for (count, hello_timeout) in [(2, "5s"), (3, "10s"), (60, "5s")] {
        let backends = backends(count);
        let gateway = Gateway::start(yaml![
            ingress().spec("helloTimeout", hello_timeout),
            Manifest::route("shop", [Rule::host(HOST).to("shop")]),
            patient("shop", &backends),
        ]);
        let client = Udp::client(1, gateway.address);
        let sockets = gateway.process.descriptors("socket");
        client.send(&initial(OPENING, HOST));
        let seen: Vec<_> = backends.iter().map(|backend| backend.expect(&initial(OPENING, HOST))).collect();
        gateway.process.while_stopped(|| {
            for (number, (backend, seen)) in (0..).zip(backends.iter().zip(&seen)) {
                (0..2).for_each(|_| backend.send_to(*seen, &long(2, b"", &[number; 8], 30)));
            }
        });
        let (first, _) = client.receive();
        client.expect(&first);
        let winner = (0..count).find(|at| first == long(2, b"", &[*at as u8; 8], 30)).unwrap();
        assert_eq!(client.chat(&[winner as u8; 8], &backends[winner]), seen[winner]);
        wait_until("the others' sockets to close", || gateway.process.descriptors("socket") <= sockets + 1);
        let listed = &gateway.json("/connections")["connections"][0];
        assert_eq!(listed["endpoint"], json!(backends[winner].address()));
        assert_eq!(listed["attempts"], count);
        assert_eq!(gateway.metric("snigate_endpoints", &[("state", "resting")]), 0);
    }
}

#[test]
fn silence_is_passed_over_for_a_standby_and_under_source_hash_and_a_slow_endpoint_can_still_win() {
    let backends = backends(3);
    let with_standby = yaml![
        ingress(),
        Manifest::route("shop", [Rule::host(HOST).to("shop").to("spare").marked("standby")]),
        patient("shop", &backends[..2]),
        patient("spare", &backends[2..]),
    ];
    for manifests in [with_standby, to(patient("shop", &backends).spec("balance", "sourceHash"))] {
        let gateway = Gateway::start(manifests);
        for winner in [0, 2] {
            let client = Udp::client(1, gateway.address);
            client.send(&initial(OPENING, HOST));
            let seen: Vec<_> = backends.iter().map(|backend| backend.receive().1).collect();
            answer(&backends[winner], seen[winner], &client);
        }
    }
}

#[test]
fn with_no_descriptor_to_spare_a_racer_takes_the_place_of_the_oldest() {
    let backends = backends(5);
    // This limit leaves one socket for racers.
    let gateway = Gateway::options().workers(1).ulimit("-n 100").start(to(patient("shop", &backends)));
    let sockets = gateway.process.descriptors("socket");
    Udp::client(1, gateway.address).send(&initial(OPENING, HOST));
    backends.iter().for_each(|backend| _ = backend.receive());
    wait_until("two attempts at most", || gateway.process.descriptors("socket") <= sockets + 2);
    assert_eq!(gateway.metric("snigate_active_connections", &[]), 1);
}

#[test]
fn early_data_goes_only_to_the_endpoint_that_answers() {
    let backends = backends(2);
    let gateway = Gateway::start(to(patient("shop", &backends)));
    let client = Udp::client(1, gateway.address);
    let early = [50, 60, 70].map(|len| long(1, OPENING, b"", len));
    let hello = initial(OPENING, HOST);
    client.send(&early[0]);
    client.send(&[&hello[..], &early[1]].concat());
    client.send(&early[2]);
    let padded = [hello, vec![0; early[1].len()]].concat();
    let seen: Vec<_> = backends.iter().map(|backend| backend.expect(&padded)).collect();
    backends[1].send_to(seen[1], &long(2, b"", ID, 30));
    client.receive();
    early.iter().for_each(|packet| _ = backends[1].expect(packet));
    client.chat(ID, &backends[1]);
    assert_eq!(backends[0].drain(), 0);
}

#[test]
fn a_sole_endpoint_gets_early_data_at_once() {
    let backend = Udp::backend();
    let gateway = Gateway::start(shop(ingress(), backend.address()));
    let flight = [initial(OPENING, HOST), long(1, OPENING, b"", 50)].concat();
    Udp::client(1, gateway.address).send(&flight);
    backend.expect(&flight);
}

#[test]
fn an_upgrade_ties_no_client_to_a_silent_endpoint() {
    let backends = backends(2);
    let mut service = Service::start(Gateway::options(), to(patient("shop", &backends)));
    let client = Udp::client(1, service.gateway.address);
    client.send(&initial(OPENING, HOST));
    backends.iter().for_each(|backend| _ = backend.receive());
    service.upgrade();
    client.send(&initial(OPENING, HOST));
    let seen: Vec<_> = backends.iter().map(|backend| backend.receive().1).collect();
    answer(&backends[1], seen[1], &client);
}

#[test]
fn after_a_backends_version_negotiation_the_next_hello_is_judged_afresh() {
    let backend = Udp::backend();
    let gateway = Gateway::start(shop(ingress(), backend.address()));
    // A second hello has other bytes than the first.
    let first_hello = Hello::to(HOST).alpn(&["h3", "other"]).message();
    let in_version_2 =
        |number, data| client_initial(QuicVersion::V2, OPENING, number, &crypto(0, data)).unwrap();
    let negotiation = [&[0xc0, 0, 0, 0, 0, 0, 8], OPENING, &[0, 0, 0, 1]].concat();
    for (done, (id, host)) in (1..).zip([(OPENING, HOST), (b"a new id", HOST), (OPENING, "other.test")]) {
        let client = Udp::client(1, gateway.address);
        client.send(&in_version_2(0, &first_hello));
        backend.send_to(backend.receive().1, &negotiation);
        client.expect(&negotiation);
        gateway.wait_for_outcome("closed", done);
        // A part of the first hello that was sent again crosses the answer.
        client.send(&in_version_2(1, &first_hello[..60]));
        client.send(&initial(id, host));
        match host {
            HOST => answer(&backend, backend.expect(&initial(id, host)), &client),
            _ => client.expect_close(),
        }
    }
    assert_eq!((backend.drain(), gateway.metric(DROPPED, &[])), (0, 0));
}

//! `docs/examples/openshift.yaml`, before stand-ins for a cluster's nodes.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use crate::draining::wait_for_state;
use crate::harness::namespace::on;
use crate::harness::*;
use crate::http_checks::Responder;
use crate::manual::read;

const EXAMPLE: &str = "docs/examples/openshift.yaml";
const API: u8 = 2;
const APPS: u8 = 3;
const BOOTSTRAP: u8 = 10;
const CONTROL_PLANE: [u8; 3] = [11, 12, 13];
const ROUTERS: [u8; 2] = [21, 22];

fn at(machine: u8, port: u16) -> SocketAddr {
    ([10, 0, 0, machine], port).into()
}

/// Every address of the example is on loopback then.
fn make_network() {
    run(on(None, "ip").args(["address", "add", "10.0.0.1/24", "dev", "lo"])).exits(0);
}

/// Answers every request with `status` and the machine's number.
fn https(machine: u8, port: u16, status: &'static str) -> Backend {
    let config = tls::Authority::generate().server("node.test");
    tls::backend_at(at(machine, port), config, status, machine.to_string())
}

/// The machines that answer some connections to `address`.
#[track_caller]
fn serving(address: SocketAddr, host: &str) -> Vec<u8> {
    let answer = |_| tls::fetch(address, host, tls::trusting_client()).unwrap().parse().unwrap();
    BTreeSet::from_iter((0..12).map(answer)).into_iter().collect()
}

#[test]
fn the_example_has_no_warning() {
    Folder::with(read(EXAMPLE)).snigate(&["check", "--strict"]).exits(0);
}

#[test]
#[ignore = "needs a network namespace"]
fn the_api_moves_from_the_bootstrap_node_to_the_nodes_that_are_ready() {
    if !is_isolated() {
        return;
    }
    make_network();
    let _bootstrap = [6443, 22623].map(|port| https(BOOTSTRAP, port, "200 OK"));
    let gateway = Gateway::start(read(EXAMPLE));
    assert_eq!(serving(at(API, 6443), "api.ocp.example.com"), [BOOTSTRAP]);
    assert_eq!(serving(at(API, 22623), "api-int.ocp.example.com"), [BOOTSTRAP]);

    let [stopping, _second, _third] = CONTROL_PLANE.map(|node| https(node, 6443, "200 OK"));
    let _config_servers = CONTROL_PLANE.map(|node| https(node, 22623, "200 OK"));
    for node in CONTROL_PLANE {
        wait_for_state(&gateway, at(node, 6443), "healthy");
        wait_for_state(&gateway, at(node, 22623), "healthy");
    }
    assert_eq!(serving(at(API, 6443), "api.ocp.example.com"), CONTROL_PLANE);
    assert_eq!(serving(at(API, 6443), "10.0.0.2"), CONTROL_PLANE);
    assert_eq!(serving(at(API, 22623), "api-int.ocp.example.com"), CONTROL_PLANE);
    let outsider = Peer::connect_from([10, 7, 0, 1], at(API, 22623));
    assert!(tls::handshake(outsider, "api-int.ocp.example.com", &[], tls::trusting_client()).is_err());

    drop(stopping);
    let _stopping = https(CONTROL_PLANE[0], 6443, "500 Internal Server Error");
    wait_for_state(&gateway, at(CONTROL_PLANE[0], 6443), "unhealthy");
    assert_eq!(serving(at(API, 6443), "api.ocp.example.com"), CONTROL_PLANE[1..]);
}

#[test]
#[ignore = "needs a network namespace"]
fn applications_are_served_on_both_ports_by_a_router_that_is_ready() {
    if !is_isolated() {
        return;
    }
    make_network();
    let _secure = ROUTERS.map(|node| https(node, 443, "200 OK"));
    let _plain = ROUTERS.map(|node| {
        let responder = Responder::at(at(node, 80));
        responder.set_answer(&format!("HTTP/1.1 200 {node}\n"));
        responder
    });
    let checks = ROUTERS.map(|node| Responder::at(at(node, 1936)));
    let gateway = Gateway::start(read(EXAMPLE));
    let host = "console.apps.ocp.example.com";
    let assert_plain_goes_to = |source: [u8; 4], node: u8| {
        let client = Peer::connect_from(source, at(APPS, 80));
        client.send(format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n"));
        assert_eq!(client.greeting().unwrap(), format!("HTTP/1.1 200 {node}"));
    };

    for client in (100..116).map(|machine| [10, 0, 0, machine]) {
        let secure = Peer::connect_from(client, at(APPS, 443));
        let mut secure = tls::handshake(secure, host, &[], tls::trusting_client()).unwrap();
        assert_plain_goes_to(
            client,
            String::from_utf8(tls::get(&mut secure).unwrap()).unwrap().parse().unwrap(),
        );
    }

    let [first] = serving(at(APPS, 443), host)[..] else { panic!("one client reached several routers") };
    let index = ROUTERS.iter().position(|&node| node == first).unwrap();
    assert_eq!(checks[index].request()[0], "GET /healthz/ready HTTP/1.1");
    checks[index].set_status(503);
    wait_for_state(&gateway, at(first, 443), "unhealthy");
    assert_eq!(serving(at(APPS, 443), host), [ROUTERS[1 - index]]);
    for machine in 100..116 {
        assert_plain_goes_to([10, 0, 0, machine], ROUTERS[1 - index]);
    }
}

//! Running short of descriptors.

use std::time::Duration;
use std::{fs, thread};

use crate::harness::*;

const HOST: &str = "shop.test";
const LIMIT: usize = 64;

fn start_limited(backend: &Backend) -> Gateway {
    let options = Gateway::options().workers(1).ulimit(&format!("-n {LIMIT}"));
    options.start(site("shop", HOST, backend.address))
}

#[test]
fn a_full_gateway_keeps_its_flows_and_its_admin_address_and_recovers() {
    let backend = Backend::manual();
    let gateway = start_limited(&backend);
    let (client, server) = gateway.link(HOST, &backend);

    let crowd: Vec<_> = (0..LIMIT).map(|_| gateway.open([22])).collect();

    let refused = || gateway.metric("snigate_connections_total", &[("outcome", "over_limit")]);
    wait_until("a connection to be refused", || refused() > 0);
    server.deliver(&noise(MIB), &client);

    drop(crowd);
    gateway.wait_for_metric("snigate_connections_total", &[], LIMIT as u64);
    let (client, server) = gateway.link(HOST, &backend);
    server.deliver(b"back again", &client);
}

#[test]
fn when_accept_fails_the_gateway_backs_off_keeps_its_flows_and_recovers() {
    let backend = Backend::manual();
    let gateway = Gateway::start(site("shop", HOST, backend.address));
    let (client, server) = gateway.link(HOST, &backend);
    let hello = Hello::to(HOST).bytes();

    let (waiting, _scraper) = gateway.process.while_out_of_descriptors(|| {
        let waiting = gateway.open(&hello);
        let scraper = Peer::connect(gateway.admin);
        scraper.send("GET /metrics HTTP/1.0\r\n\r\n");

        // A busy loop would take a good part of the window even on a loaded machine.
        let window = Duration::from_secs(1);
        let before = gateway.process.cpu_time();
        thread::sleep(window);
        let used = gateway.process.cpu_time() - before;
        assert!(used < window / 10, "used {used:?} of CPU in {window:?}");

        backend.assert_not_dialled();
        client.deliver(b"still here", &server);
        (waiting, scraper)
    });

    // No new connection arrives to wake it.
    let its_server = backend.accept();
    its_server.expect(hello);
    its_server.deliver(b"back again", &waiting);
    assert_eq!(gateway.status_of("/readyz"), 200);
}

#[test]
fn a_bulk_flow_is_copied_when_no_pipe_can_be_had() {
    let backend = Backend::manual();
    let gateway = Gateway::start(site("shop", HOST, backend.address));
    let (client, server) = gateway.link(HOST, &backend);

    gateway.process.while_out_of_descriptors(|| {
        server.deliver(&noise(8 * MIB), &client);
        client.deliver(&noise(8 * MIB), &server);
    });
}

/// With a pipe each, stalled flows would take four descriptors in place of two.
#[test]
fn pipes_do_not_crowd_out_connections() {
    let backend = Backend::manual();
    let gateway = start_limited(&backend);
    let pipes_at_rest = gateway.process.descriptors("pipe");

    let stall = |_| {
        let (client, server) = gateway.link(HOST, &backend);
        let taken = server.fill(flood());
        (client, server, taken)
    };
    let flows: Vec<_> = (0..LIMIT / 5).map(stall).collect();

    let pipe_ends = gateway.process.descriptors("pipe") - pipes_at_rest;
    assert!(pipe_ends < flows.len(), "{pipe_ends} descriptors went to pipes");
    for (client, server, taken) in flows {
        server.fin();
        client.expect_rest(taken, End::Fin);
    }
}

#[test]
fn the_soft_limit_is_raised() {
    let options = Gateway::options().ulimit(&format!("-S -n {LIMIT}"));
    let gateway = options.start(site("shop", HOST, free_address()));

    let limits = fs::read_to_string(gateway.process.proc("limits")).unwrap();
    let (_, values) = limits.split_once("Max open files").unwrap();
    let soft: usize = values.split_whitespace().next().unwrap().parse().unwrap();

    assert!(soft > LIMIT, "the soft limit is still {soft}");
}

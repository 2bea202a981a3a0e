//! Shutting down.

use std::time::{Duration, Instant};

use crate::harness::*;

const HOST: &str = "shop.test";

on_every_path!(established_connections_finish_during_a_drain, what_outlasts_the_drain_is_reset,);

fn start(path: RelayPath, args: &[&str]) -> (Gateway, Backend) {
    let backend = Backend::manual();
    let options = Gateway::options().relay(path).args(args);
    (options.start(site("shop", HOST, backend.address)), backend)
}

#[track_caller]
fn begin_drain(gateway: &Gateway) {
    gateway.process.signal(Signal::TERM);
    wait_until("accepting to stop", || !is_listening(gateway.address));
}

#[test]
fn a_gateway_without_connections_exits_at_once() {
    for signal in [Signal::TERM, Signal::INT] {
        let (mut gateway, _backend) = start(RelayPath::Splice, &["--drain-timeout", "1h"]);
        gateway.process.signal(signal);
        assert_eq!(gateway.process.wait().code(), Some(0));
    }
}

fn established_connections_finish_during_a_drain(path: RelayPath) {
    let (mut gateway, backend) = start(path, &["--drain-timeout", "0s"]);
    let (client, server) = gateway.link(HOST, &backend);

    begin_drain(&gateway);

    assert_eq!(gateway.status_of("/readyz"), 503);
    assert_eq!(gateway.status_of("/healthz"), 200);
    client.deliver(&noise(MIB), &server);
    client.fin();
    server.expect_rest("", End::Fin);
    let reply = server.fill(flood());
    server.fin();
    client.expect_rest(reply, End::Fin);
    assert_eq!(gateway.process.wait().code(), Some(0));
}

/// A process that just exits sends FINs, and the cut streams would look whole.
fn what_outlasts_the_drain_is_reset(path: RelayPath) {
    let (mut gateway, backend) = start(path, &["--drain-timeout", "300ms"]);
    let (client, server) = gateway.link(HOST, &backend);
    let (stalled, its_server) = gateway.link(HOST, &backend);
    its_server.fill(flood());
    let start = Instant::now();

    gateway.process.signal(Signal::TERM);

    client.expect_rest("", End::Reset);
    assert!(start.elapsed() >= Duration::from_millis(300), "cut early");
    server.expect_rest("", End::Reset);
    assert_eq!(gateway.process.wait().code(), Some(0));
    assert_eq!(stalled.rest().1, End::Reset);
}

#[test]
fn a_hello_begun_before_the_drain_is_served() {
    let (gateway, backend) = start(RelayPath::Splice, &["--drain-timeout", "1h"]);
    let hello = Hello::to(HOST).bytes();
    let client = gateway.open(&hello[..10]);
    gateway.wait_for_metric("snigate_active_connections", &[], 1);

    begin_drain(&gateway);
    client.send(&hello[10..]);

    backend.accept().expect(hello);
}

#[test]
fn a_second_signal_ends_the_drain() {
    let (mut gateway, backend) = start(RelayPath::Splice, &["--drain-timeout", "1h"]);
    let (client, server) = gateway.link(HOST, &backend);
    begin_drain(&gateway);

    gateway.process.signal(Signal::INT);

    gateway.process.wait();
    client.expect_rest("", End::Reset);
    server.expect_rest("", End::Reset);
}

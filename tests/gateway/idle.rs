//! The idle clock cuts what is idle, with a reset, and nothing else.

use std::thread;
use std::time::{Duration, Instant};

use crate::harness::*;

const HOST: &str = "shop.test";

/// For tests that only wait to be cut.
const SHORT: Duration = Duration::from_millis(300);

/// For tests with something to do before that: longer than a loaded machine keeps a thread waiting.
const LONG: Duration = Duration::from_millis(800);

on_every_path!(
    an_idle_connection_is_reset_at_both_ends,
    a_one_way_stream_is_not_idle,
    a_slow_reader_of_a_full_queue_is_not_idle,
    a_reader_that_stopped_is_idle,
    half_closed_connections_do_not_pile_up,
    a_reset_waits_for_a_stalled_reader_only_until_it_is_idle,
);

fn start(path: RelayPath, timeout: Duration) -> (Gateway, Backend) {
    // Made on first use, which on a loaded machine can take longer than the timeout.
    flood();
    let backend = Backend::manual();
    let timeout = format!("{}ms", timeout.as_millis());
    let gateway = Gateway::options().relay(path).start(yaml![
        Manifest::route("shop", [Rule::host(HOST).to("shop").idle_timeout(&timeout)]),
        Manifest::deployment("shop", [backend.address]),
    ]);
    (gateway, backend)
}

fn an_idle_connection_is_reset_at_both_ends(path: RelayPath) {
    let (gateway, backend) = start(path, LONG);
    let (client, server) = gateway.link(HOST, &backend);
    server.deliver(&noise(MIB), &client);

    let before_last_byte = Instant::now();
    client.deliver(b"last", &server);

    client.expect_rest("", End::Reset);
    assert!(before_last_byte.elapsed() >= LONG, "cut early");
    server.expect_rest("", End::Reset);
    gateway.wait_for_outcome("idle_timeout", 1);
}

fn a_one_way_stream_is_not_idle(path: RelayPath) {
    let (gateway, backend) = start(path, LONG);
    let (uploader, sink) = gateway.link(HOST, &backend);
    let (downloader, source) = gateway.link(HOST, &backend);
    let (half_closed, its_source) = gateway.link(HOST, &backend);
    half_closed.fin();

    let start = Instant::now();
    while start.elapsed() < LONG * 2 {
        uploader.deliver(b"up", &sink);
        source.deliver(&noise(64 * KIB), &downloader);
        its_source.deliver(b"down", &half_closed);
        thread::sleep(Duration::from_millis(40));
    }

    sink.deliver(b"thanks", &uploader);
    downloader.deliver(b"thanks", &source);
}

/// The socket turns writable only when a third of its queue has gone, so for as long as this reader
/// is slow, the gateway sees no event and moves no byte itself.
fn a_slow_reader_of_a_full_queue_is_not_idle(path: RelayPath) {
    let (gateway, backend) = start(path, LONG);
    let (client, server) = gateway.link(HOST, &backend);
    let mut unread = server.fill(flood());
    server.fin();

    // With offload the queue may be short, since the gateway holds none of it.
    let start = Instant::now();
    let sip_len = (unread.len() / 50).min(16 * KIB);
    while start.elapsed() < LONG * 2 {
        let sip = unread.split_off(..sip_len).expect("more to read");
        client.expect(sip);
        thread::sleep(Duration::from_millis(35));
    }

    client.expect_rest(unread, End::Fin);
}

fn a_reader_that_stopped_is_idle(path: RelayPath) {
    let (gateway, backend) = start(path, SHORT);
    let (client, server) = gateway.link(HOST, &backend);

    assert!(!server.try_send(flood()), "no back-pressure");

    gateway.wait_for_outcome("idle_timeout", 1);
    assert_eq!(client.rest().1, End::Reset);
}

fn half_closed_connections_do_not_pile_up(path: RelayPath) {
    let (gateway, backend) = start(path, SHORT);
    let sockets = || gateway.process.descriptors("socket");
    let at_rest = sockets();

    let half_close = |round| {
        let (client, server) = gateway.link(HOST, &backend);
        if round % 2 == 0 { &client } else { &server }.fin();
        (client, server)
    };
    let _still_open: Vec<_> = (0..40).map(half_close).collect();

    gateway.wait_for_outcome("idle_timeout", 40);
    wait_until("the sockets to be closed", || sockets() <= at_rest);
}

fn a_reset_waits_for_a_stalled_reader_only_until_it_is_idle(path: RelayPath) {
    let (gateway, backend) = start(path, LONG);
    let (client, server) = gateway.link(HOST, &backend);
    server.fill(flood());

    server.reset();

    gateway.wait_for_metric("snigate_connections_total", &[], 1);
    assert_eq!(client.rest().1, End::Reset);
}

#[test]
fn a_rule_overrides_the_timeout_of_its_ingress() {
    let backend = Backend::manual();
    let rules = [
        Rule::host("never.test").to("shop").idle_timeout("0s"),
        Rule::host("longer.test").to("shop").idle_timeout("1h"),
        Rule::host("empty.test").to("shop").idle_timeout(""),
        Rule::host("unset.test").to("shop"),
    ];
    let gateway = Gateway::start(yaml![
        Manifest::ingress("edge").spec("idleTimeout", "300ms"),
        Manifest::route("shop", rules),
        Manifest::deployment("shop", [backend.address]),
    ]);
    let kept = ["never.test", "longer.test"].map(|host| gateway.link(host, &backend));
    let cut = ["empty.test", "unset.test"].map(|host| gateway.link(host, &backend));

    for (client, _server) in cut {
        client.expect_rest("", End::Reset);
    }
    for (client, server) in kept {
        client.deliver(b"still here", &server);
    }
}

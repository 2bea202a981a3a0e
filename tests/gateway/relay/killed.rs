//! The death of the process never makes a cut stream look whole.

use super::*;
use crate::hand_over::Service;

on_every_path!(
    unfinished_streams_are_reset,
    so_are_idle_ones,
    so_they_are_after_an_upgrade,
    so_they_are_after_a_failed_upgrade
);

fn unfinished_streams_are_reset(path: RelayPath) {
    let (gateway, backend) = start(path);
    let links = Vec::from_iter((0..10).map(|_| gateway.link(HOST, &backend)));
    for (at, (client, server)) in links.iter().enumerate() {
        server.deliver(&noise(20 * KIB + at * 100 * KIB), client);
        client.deliver(b"request", server);
    }
    let (downloader, source) = gateway.link(HOST, &backend);
    source.fill(flood());
    gateway.kill();
    for end in links.into_iter().flat_map(<[Peer; 2]>::from).chain([source]) {
        end.expect_rest("", End::Reset);
    }
    assert_eq!(downloader.rest().1, End::Reset);
}

fn so_are_idle_ones(path: RelayPath) {
    is_reset_after(path, |_| ());
}

fn so_they_are_after_an_upgrade(path: RelayPath) {
    is_reset_after(path, Service::upgrade);
}

fn so_they_are_after_a_failed_upgrade(path: RelayPath) {
    is_reset_after(path, |service| {
        // It has room to start, but not for the sockets that it is then sent.
        service.install(&format!(r#"ulimit -n 100; exec {BINARY} "$@""#));
        service.main.signal(Signal::USR2);
        service.gateway.wait_for_log("the upgrade failed");
        service.gateway.wait_for_log("no room for the connections");
        service.wait_for_open(60);
    });
}

fn is_reset_after(path: RelayPath, event: impl FnOnce(&mut Service)) {
    let backend = Backend::manual();
    let mut service = Service::start(Gateway::options().relay(path), site("shop", HOST, backend.address));
    let links = Vec::from_iter((0..60).map(|_| service.gateway.link(HOST, &backend)));
    for (client, server) in &links {
        server.deliver(b"part of an answer", client);
    }
    // Small exchanges are guarded once they are a second old.
    wait_until("the connections to age", || {
        let open = service.gateway.json("/connections");
        open["connections"].as_array().unwrap().iter().all(|each| each["durationMs"].as_u64() > Some(1500))
    });
    event(&mut service);
    service.main.signal(Signal::KILL);
    for end in links.into_iter().flat_map(<[Peer; 2]>::from) {
        end.expect_rest("", End::Reset);
    }
}

#[test]
fn a_stream_that_was_passed_on_whole_still_arrives() {
    let (gateway, backend) = start(RelayPath::Splice);
    let (client, server) = gateway.link(HOST, &backend);
    // More than the client's buffer takes, so that the tail waits in the gateway's socket.
    let answer = noise(160 * KIB);
    server.send(&answer);
    server.fin();
    let port = format!(":{:04X}", client.stream.local_addr().unwrap().port());
    wait_until("the gateway's socket to have its FIN queued", || {
        const FIN_WAIT_1: &str = "04";
        let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
        table.lines().any(|line| line.contains(&format!("{port} {FIN_WAIT_1} ")))
    });
    gateway.kill();
    client.expect_rest(answer, End::Fin);
}

//! The client's address, into the gateway and out of it.

use std::net::SocketAddr;
use std::process::Command;

use serde_json::json;

use crate::harness::*;

const HOST: &str = "shop.test";
const V2: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";

fn v2(command: u8, family: u8, body: &[u8]) -> Vec<u8> {
    [V2, &[0x20 | command, family], &(body.len() as u16).to_be_bytes(), body].concat()
}

fn v1_line(client: SocketAddr, server: SocketAddr) -> String {
    format!("PROXY TCP4 {} {} {} {}\r\n", client.ip(), server.ip(), client.port(), server.port())
}

fn trusting() -> Manifest {
    Manifest::ingress("edge").spec("acceptProxyProtocol", "127.0.0.1")
}

fn towards(endpoint: SocketAddr, version: &str) -> String {
    yaml![
        Manifest::route("shop", [Rule::host(HOST).to("shop")]),
        Manifest::deployment("shop", [endpoint]).spec("proxyProtocol", version)
    ]
}

#[test]
fn version_2_carries_the_unmapped_addresses_and_the_name() {
    let backend = Backend::manual();
    let port = free_address().port();
    let gateway = Gateway::start(yaml![
        Manifest::ingress("edge").listen([format!(":{port}")]),
        towards(backend.address, "v2")
    ]);
    let client = Peer::connect_from([127, 0, 0, 5], ([127, 0, 0, 6], port).into());
    let hello = Hello::to("Shop.Test").bytes();
    client.send(&hello);

    let ports = [client.stream.local_addr().unwrap().port(), port].map(u16::to_be_bytes).concat();
    let server = backend.accept();
    server.expect(v2(1, 0x11, &[&[127, 0, 0, 5, 127, 0, 0, 6][..], &ports, b"\x02\0\x09shop.test"].concat()));
    server.expect(&hello);
    gateway.wait_for_metric("snigate_bytes_total", &[("direction", "in")], hello.len() as u64);
}

#[test]
fn an_inbound_header_is_believed_however_it_is_split() {
    let backend = Backend::manual();
    let gateway = Gateway::start(yaml![trusting(), towards(backend.address, "v1")]);
    let with_tlvs =
        v2(1, 0x11, &[&[192, 0, 2, 1, 192, 0, 2, 2, 0, 1, 0, 2][..], b"\xea\0\x03abc\x04\0\0"].concat());
    for (header, passed_on) in [
        (with_tlvs, Some("TCP4 192.0.2.1 192.0.2.2")),
        (b"PROXY TCP6 2001:db8::1 2001:db8::2 1 2\r\n".into(), Some("TCP6 2001:db8::1 2001:db8::2")),
        (b"PROXY TCP6 ::ffff:192.0.2.1 ::ffff:192.0.2.2 1 2\r\n".into(), Some("TCP4 192.0.2.1 192.0.2.2")),
        (
            b"PROXY TCP6 ::ffff:192.0.2.1 2001:db8::2 1 2\r\n".into(),
            Some("TCP6 ::ffff:192.0.2.1 2001:db8::2"),
        ),
        // nginx names the family of a client that another proxy has passed to it, and leaves its own address as it is.
        (b"PROXY TCP6 2001:db8::7 127.0.0.1 1 2\r\n".into(), Some("TCP6 2001:db8::7 ::ffff:127.0.0.1")),
        (b"PROXY TCP4 192.0.2.1 ::1 1 2\r\n".into(), Some("TCP6 ::ffff:192.0.2.1 ::1")),
        (b"PROXY TCP4 192.0.2.1 ::ffff:192.0.2.2 1 2\r\n".into(), Some("TCP4 192.0.2.1 192.0.2.2")),
        (b"PROXY UNKNOWN\r\n".into(), None),
        (v2(0, 0, &[]), None),
        (v2(0, 0x11, &[192, 0, 2, 1, 192, 0, 2, 2, 0, 1, 0, 2]), None),
    ] {
        let client = Peer::connect(gateway.address);
        let hello = Hello::to(HOST).bytes();
        header.chunks(1).for_each(|byte| client.send(byte));
        client.send(&hello);
        let own = v1_line(client.stream.local_addr().unwrap(), gateway.address);
        let server = backend.accept();
        server.expect(passed_on.map_or(own, |addresses| format!("PROXY {addresses} 1 2\r\n")));
        server.expect(hello);
    }
}

#[test]
fn only_trusted_peers_send_a_header_and_they_must() {
    let backend = Backend::named("shop");
    let gateway = Gateway::start(yaml![trusting(), site("shop", HOST, backend.address)]);
    assert_eq!(gateway.who_serves(HOST), "nobody");
    gateway.wait_for_outcome("bad_proxy_header", 1);

    let stranger = Peer::connect_from([127, 0, 0, 9], gateway.address);
    stranger.send("PROXY TCP4 10.0.0.1 10.0.0.2 1 2\r\n");
    stranger.expect_hang_up();
    gateway.wait_for_outcome("not_tls", 1);
    assert_eq!(gateway.who_serves_from([127, 0, 0, 9], HOST), "shop");

    gateway.open(v2(0, 0, &[])).fin();
    gateway.wait_for_outcome("no_hello", 1);
}

#[test]
fn guards_judge_the_client_in_the_header() {
    let backend = Backend::named("shop");
    let ingress = trusting().spec("allow", "2001:db8::/32").spec("maxConnectionsPerClient", 1);
    let gateway = Gateway::start(yaml![ingress, site("shop", HOST, backend.address)]);
    let clients = ["2001:db8::1", "2001:db8::2", "2001:db8:1::1", "2001:db9::1"].map(|client| {
        let client = gateway.open(
            [format!("PROXY TCP6 {client} ::1 1 2\r\n").into_bytes(), Hello::to(HOST).bytes()].concat(),
        );
        (client.greeting().is_some(), client)
    });
    assert_eq!(clients.each_ref().map(|(served, _)| *served), [true, false, true, false]);
    gateway.wait_for_outcome("over_limit", 1);
    gateway.wait_for_outcome("denied", 1);
}

#[test]
fn health_checks_send_the_header_too() {
    let backend = Backend::manual();
    let deployment = Manifest::deployment("shop", [backend.address])
        .spec("proxyProtocol", "v1")
        .spec("healthCheck", json!({"interval": "50ms"}));
    let _gateway = Gateway::start(yaml![Manifest::route("shop", [Rule::host(HOST).to("shop")]), deployment]);
    let check = backend.accept();
    check.expect_rest(v1_line(check.stream.peer_addr().unwrap(), backend.address), End::Fin);
}

/// A proxy from `listen` to `to`, which reads a header if `receives`, and sends one of `version`.
type Start =
    fn(folder: &Folder, listen: SocketAddr, to: SocketAddr, receives: bool, version: &str) -> Command;

fn haproxy(folder: &Folder, listen: SocketAddr, to: SocketAddr, receives: bool, version: &str) -> Command {
    let accept = if receives { "accept-proxy" } else { "" };
    let send = if version == "v1" { "send-proxy" } else { "send-proxy-v2 proxy-v2-options crc32c" };
    folder.write(
        "peer.conf",
        format!("global\n maxconn 10\nlisten relay\n bind {listen} {accept}\n server next {to} {send}\n"),
    );
    let mut command = Command::new("haproxy");
    command.arg("-f").arg(folder.path("peer.conf"));
    command
}

/// nginx sends only version 1.
fn nginx(folder: &Folder, listen: SocketAddr, to: SocketAddr, receives: bool, _: &str) -> Command {
    let accept = if receives { "proxy_protocol; set_real_ip_from 127.0.0.0/8" } else { "" };
    let config = format!(
        "load_module /usr/lib/nginx/modules/ngx_stream_module.so; daemon off; master_process off; pid peer.pid; events {{}}
         stream {{ server {{ listen {listen} {accept}; proxy_pass {to}; proxy_protocol on; }} }}"
    );
    folder.write("peer.conf", config);
    let mut command = Command::new("nginx");
    command.args(["-e", "stderr", "-c", "peer.conf", "-p"]).arg(folder.path(""));
    command
}

/// Client, peer, gateway, peer, backend: the client's address has to cross both peers.
fn assert_address_crosses(start: Start, version: &str) {
    // It names itself with the header that it got, and so answers the peers' own probes harmlessly.
    let backend = Backend::scripted(|peer| {
        let mut line = String::new();
        let _ = std::io::BufRead::read_line(&mut std::io::BufReader::new(&peer.stream), &mut line);
        peer.try_send(line);
    });
    let front = free_address();
    let back = free_address();
    let folders = [Folder::empty(), Folder::empty()];
    let gateway = Gateway::start(yaml![trusting(), towards(back, version)]);
    let _front = Process::spawn(&mut start(&folders[0], front, gateway.address, false, version));
    let _back = Process::spawn(&mut start(&folders[1], back, backend.address, true, "v1"));
    wait_until("the peers", || is_listening(front) && is_listening(back));

    let client = Peer::connect_from([127, 0, 0, 77], front);
    client.send(Hello::to(HOST).bytes());
    let header = client.greeting().unwrap();
    let words: Vec<_> = header.split(' ').collect();
    assert_eq!(
        [words[2], words[4]],
        ["127.0.0.77", &client.stream.local_addr().unwrap().port().to_string()],
        "{header}"
    );
}

#[test]
#[ignore = "needs haproxy"]
fn haproxy_on_both_sides() {
    assert_address_crosses(haproxy, "v1");
    assert_address_crosses(haproxy, "v2");
}

#[test]
#[ignore = "needs nginx with its stream module"]
fn nginx_on_both_sides() {
    assert_address_crosses(nginx, "v1");
    assert_address_crosses(nginx, "v2");
}

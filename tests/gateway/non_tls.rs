//! `nonTls`: other protocols on a TLS port.

mod clients;
mod entries;
mod programs;

use serde_json::{Value, json};

use crate::harness::*;
use crate::plain_http::assert_logged;

const HOST: &str = "shop.test";
const BANNER: &str = "SSH-2.0-client\r\n";
const HEADER: &str = "PROXY TCP4 192.0.2.1 192.0.2.2 1 2\r\n";
const V2: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
const SSL_REQUEST: &[u8] = b"\0\0\0\x08\x04\xd2\x16\x2f";
const ENDED: &str = "snigate_connections_total";

fn edge() -> Manifest {
    Manifest::ingress("edge").spec("nonTls", json!({"deploymentConfig": "ssh"}))
}

fn edge_after(silence: &str) -> Manifest {
    Manifest::ingress("edge").spec("nonTls", json!({"deploymentConfig": "ssh", "afterSilence": silence}))
}

fn ssh(backend: &Backend) -> Manifest {
    Manifest::deployment("ssh", [backend.address])
}

fn local_probe() -> Vec<u8> {
    [V2, b"\x20\0\0\0"].concat()
}

#[test]
fn other_protocols_go_to_it_and_tls_goes_by_name() {
    let backend = Backend::manual();
    let shop = Backend::named("shop");
    let manifests = yaml![edge(), ssh(&backend), site("shop", HOST, shop.address)];
    let gateway = Gateway::options().args(&["--access-log", "log"]).start(manifests);
    let client = gateway.open(BANNER);
    let server = backend.accept();
    server.expect(BANNER);
    client.deliver(&noise(MIB), &server);
    server.deliver(&noise(MIB), &client);
    drop((client, server));
    let expected = json!({
        "protocol": "tcp", "route": "edge:nonTls", "sni": null, "deploymentConfig": "ssh",
        "endpoint": backend.address, "outcome": "closed", "bytesIn": BANNER.len() + MIB, "bytesOut": MIB,
    });
    assert_logged(&gateway, 0, expected);
    assert_eq!(gateway.metric(ENDED, &[("route", "edge:nonTls")]), 1);
    assert!(gateway.json("/status")["routes"].to_string().contains("edge:nonTls"));

    // Some of these begin as a PROXY header does, and the last is OpenVPN's.
    for first in
        [&b"x"[..], b"\0", b"POST / HTTP/1.1\r\n", b"PROPFIND /", b"\r\nhello", b"\0\x0e\x38\x01\x02"]
    {
        let client = gateway.open(first);
        let server = backend.accept();
        client.fin();
        server.expect_rest(first, End::Fin);
    }

    // Shadowsocks begins with random bytes, of which the first may be a kind of TLS record.
    for kind in 20..=24 {
        let first = [&[kind][..], &[0x9c; 49]].concat();
        let _client = gateway.open(&first);
        backend.accept().expect(first);
    }

    assert_eq!(gateway.who_serves(HOST), "shop");
    for unrouted in [Hello::to("other.test"), Hello::nameless()] {
        assert_eq!(Gateway::who_answers(gateway.address, &unrouted), "nobody");
    }
    backend.assert_not_dialled();
}

#[test]
fn its_port_replaces_the_endpoints_own() {
    let backend = Backend::manual();
    let setting = json!({"deploymentConfig": "ssh", "port": backend.address.port()});
    let gateway = Gateway::start(yaml![
        Manifest::ingress("edge").spec("nonTls", setting),
        Manifest::deployment("ssh", ["127.0.0.1:1"])
    ]);
    let _client = gateway.open(BANNER);
    backend.accept().expect(BANNER);
}

#[test]
fn nothing_that_looks_like_tls_or_a_proxy_header_goes_there() {
    let backend = Backend::manual();
    let shop = Backend::named("shop");
    let gateway =
        Gateway::options().workers(1).start(yaml![edge(), ssh(&backend), site("shop", HOST, shop.address)]);
    let mut flights = Vec::from_iter((20..=24).map(|kind| vec![kind, 3, 3, 0, 2, 2, 40]));
    flights.extend([
        [&[22, 9, 9], &Hello::to(HOST).bytes()[3..]].concat(),
        Hello::to(HOST).bytes()[..20].to_vec(),
        Hello::to(HOST).raw(&[0]).bytes(),
        include_bytes!("../hellos/java17-sslv2hello.bin").to_vec(),
        format!("{HEADER}{BANNER}").into_bytes(),
        [local_probe(), BANNER.into()].concat(),
    ]);
    let mut count = 0;
    for flight in &flights {
        for cut in [flight.len(), 1, 3] {
            let (client, (start, rest)) = (Peer::connect(gateway.address), flight.split_at(cut));
            client.send(start);
            // One worker has read the start by the time that it has served a later client.
            assert_eq!(gateway.who_serves(HOST), "shop");
            client.try_send(rest);
            drop(client);
            count += 1;
            gateway.wait_for_metric(ENDED, &[("route", "")], count);
        }
    }
    backend.assert_not_dialled();
}

#[test]
fn nothing_after_an_ssl_request_goes_there() {
    let backend = Backend::manual();
    let ingress = edge_after("1s").spec("postgres", true).spec("helloTimeout", "2s");
    let gateway = Gateway::start(yaml![ingress, ssh(&backend)]);
    for next in [BANNER, ""] {
        let client = gateway.open(SSL_REQUEST);
        client.expect("S");
        client.send(next);
        client.expect_hang_up();
    }
    gateway.wait_for_outcome("not_tls", 1);
    gateway.wait_for_outcome("hello_timeout", 1);
    backend.assert_not_dialled();

    let _client = gateway.open(BANNER);
    backend.accept().expect(BANNER);
}

#[test]
fn a_server_that_speaks_first_is_reached_after_the_silence() {
    let backend = Backend::manual();
    for sends_header in [false, true] {
        let deployment = if sends_header { ssh(&backend).spec("proxyProtocol", "v1") } else { ssh(&backend) };
        let gateway = Gateway::start(yaml![edge_after("50ms"), deployment]);
        let client = Peer::connect(gateway.address);
        let server = backend.accept();
        if sends_header {
            let from = client.stream.local_addr().unwrap();
            let to = gateway.address;
            server.expect(format!("PROXY TCP4 {} {} {} {}\r\n", from.ip(), to.ip(), from.port(), to.port()));
        }
        server.deliver(b"220 ready\r\n", &client);
        client.deliver(b"QUIT\r\n", &server);
        drop((client, server));
        gateway.wait_for_outcome("closed", 1);
    }
}

#[test]
fn silence_leads_there_only_if_asked_and_never_in_mid_hello() {
    let backend = Backend::manual();
    let gateway = Gateway::start(yaml![edge().spec("helloTimeout", "100ms"), ssh(&backend)]);
    Peer::connect(gateway.address).expect_hang_up();
    gateway.wait_for_outcome("hello_timeout", 1);

    gateway.reload(yaml![edge_after("1s").spec("helloTimeout", "2s"), ssh(&backend)]);
    Peer::connect(gateway.address).fin();
    gateway.wait_for_outcome("no_hello", 1);
    gateway.open([22]).expect_hang_up();
    gateway.wait_for_outcome("hello_timeout", 2);
    backend.assert_not_dialled();
}

#[test]
fn behind_a_balancer_the_client_is_passed_on_and_a_probe_is_not() {
    let backend = Backend::manual();
    let ingress = edge_after("50ms")
        .spec("acceptProxyProtocol", "127.0.0.1")
        .spec("helloTimeout", "1s")
        .spec("deny", "192.0.2.9");
    let gateway = Gateway::start(yaml![ingress, ssh(&backend).spec("proxyProtocol", "v1")]);
    for (count, unserved) in (1..).zip([
        local_probe(),
        Vec::new(),
        BANNER.into(),
        format!("{HEADER}{HEADER}").into(),
        format!("PROXY TCP4 192.0.2.9 192.0.2.2 1 2\r\n{BANNER}").into(),
    ]) {
        gateway.open(unserved).expect_hang_up();
        gateway.wait_for_metric(ENDED, &[], count);
        backend.assert_not_dialled();
    }

    for first in [BANNER, ""] {
        let client = gateway.open(format!("{HEADER}{first}"));
        let server = backend.accept();
        server.expect(format!("{HEADER}{first}"));
        server.deliver(b"SSH-2.0-server\r\n", &client);
    }
}

#[test]
fn it_never_leads_to_a_backend_of_an_enforced_host() {
    let backend = Backend::manual();
    // The gateway probes the TLS endpoint, so the plain port is another.
    let setting = json!({"deploymentConfig": "shop", "port": backend.address.port()});
    let open = yaml![
        Manifest::ingress("edge").spec("nonTls", setting),
        Manifest::route("shop", [Rule::host(HOST).to("shop")]).meta("namespace", "dev"),
        Manifest::deployment("shop", ["127.0.0.1:1"])
    ];
    let gateway = Gateway::options().stateful().start(&open);
    let _client = gateway.open(BANNER);
    backend.accept().expect(BANNER);

    gateway.reload(yaml![open, Domain::new("shop", HOST).enforced().alone()]);
    gateway.open(BANNER).expect_hang_up();
    gateway.wait_for_outcome("not_tls", 1);
    backend.assert_not_dialled();
    gateway.folder.check().exits(0).says("nonTls").says("enforced");
}

#[test]
fn it_is_an_error_where_it_gets_round_a_rules_guards() {
    let with = |rule: Rule| {
        let deployment = Manifest::deployment("ssh", ["127.0.0.1:22"]);
        Folder::with(yaml![edge(), Manifest::route("shop", [rule]), deployment])
    };
    let rule = Rule::host(HOST).to("ssh");
    with(rule.clone()).snigate(&["check", "--strict"]).exits(0);
    with(rule.action("allow", "10.0.0.0/8")).check().exits(1).says("nonTls").says("is kept from");
}

#[test]
fn a_wrong_value_is_an_error() {
    let wrong: [(Value, &str); 6] = [
        (json!({"deploymentConfig": "ssh", "afterSilence": "soon"}), "soon"),
        (json!({"deploymentConfig": "missing"}), "missing"),
        (json!({"port": 22}), "deploymentConfig"),
        (json!({"deploymentConfig": "ssh", "port": 0}), "port"),
        (json!({"deploymentConfig": "ssh", "prot": 22}), "prot"),
        (json!(true), "nonTls"),
    ];
    for (setting, cause) in wrong {
        let ingress = Manifest::ingress("edge").spec("nonTls", setting);
        Folder::with(yaml![ingress, Manifest::deployment("ssh", ["127.0.0.1:22"])])
            .check()
            .exits(1)
            .says(cause);
    }
}

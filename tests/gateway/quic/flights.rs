//! First flights: real ones, unusual ones, and those that are refused.

use std::path::Path;

use serde_json::{Value, json};

use super::wire::*;
use crate::harness::*;

fn to_shop() -> Manifest {
    Manifest::route("shop", [Rule::host(HOST).to("shop")])
}

fn route_as_indexed(index: &Path) {
    let flights: Vec<Value> = serde_json::from_slice(&std::fs::read(index).unwrap()).unwrap();
    assert_eq!(flights.len(), 5);
    for flight in flights {
        let backend = Udp::backend();
        let host = flight["sni"].as_str().unwrap();
        let rule = Rule::host(host).alpn(&[flight["alpn"][0].as_str().unwrap()]).to("site");
        let gateway = Gateway::start(yaml![
            ingress(),
            Manifest::route("site", [rule]),
            deployment("site", [backend.address()])
        ]);
        let unhex = |hex: &Value| data_encoding::HEXLOWER.decode(hex.as_str().unwrap().as_bytes()).unwrap();
        let datagrams: Vec<_> = flight["datagrams"].as_array().unwrap().iter().map(unhex).collect();
        let client = Udp::client(1, gateway.address);
        datagrams.iter().for_each(|datagram| client.send(datagram));
        for datagram in &datagrams {
            assert!(backend.receive().0 == *datagram, "{}", flight["name"]);
        }
        assert_eq!(gateway.metric("snigate_active_connections", &[]), 1);
    }
}

#[test]
fn captured_flights_route_as_their_index_says_and_arrive_unchanged() {
    route_as_indexed(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/quic/captured.json"));
}

#[test]
#[ignore = "needs other projects' captures, in the folder that SNIGATE_PUBLIC_QUIC names"]
fn public_flights_do_too() {
    route_as_indexed(&Path::new(&std::env::var("SNIGATE_PUBLIC_QUIC").unwrap()).join("public.json"));
}

#[test]
fn an_unknown_name_is_refused_for_each_datagram_and_counted_once() {
    let gateway = Gateway::start(shop(ingress(), free_address()));
    let client = Udp::client(1, gateway.address);
    for _ in 0..3 {
        client.send(&initial(b"12345678", "other.test"));
        client.expect_close();
    }
    gateway.wait_for_outcome("no_route", 1);
    let refused = &gateway.json("/host?name=other.test")["failures"][0];
    assert_eq!((&refused["protocol"], &refused["alpn"]), (&json!("quic"), &json!(["h3"])));
}

#[test]
fn only_a_full_sized_datagram_of_an_unknown_version_is_answered() {
    let gateway = Gateway::start(shop(ingress(), free_address()));
    let client = Udp::client(1, gateway.address);
    let of_version =
        |version: u8, len| [&[0xc0, 0, 0, 0, version, 1, b'd', 1, b's'][..], &vec![0; len]].concat();
    for unanswered in
        [of_version(9, 100), of_version(0, 1300), of_version(1, 1300), vec![0xff], vec![0x40; 1200]]
    {
        client.send(&unanswered);
    }
    client.send(&of_version(9, 1300));
    client.expect(b"\xc0\0\0\0\0\x01s\x01d\0\0\0\x01\x6b\x33\x43\xcf");
    gateway.wait_for_metric(DROPPED, &[], 5);
    assert_eq!((client.drain(), gateway.metric("snigate_connections_total", &[])), (0, 0));
}

#[test]
fn a_hello_cannot_be_changed_before_or_after_it_is_routed() {
    let backend = Udp::backend();
    let gateway = Gateway::start(shop(ingress(), backend.address()));
    let client = Udp::client(1, gateway.address);
    let honest = hello(HOST);
    let other = hello("bank.test");
    client.send(&sealed(b"11111111", 0, &crypto(1, &other[1..])));
    client.send(&sealed(b"11111111", 1, &crypto(0, &honest)));
    client.expect_close();
    gateway.wait_for_outcome("bad_hello", 1);

    let id = b"backend1";
    client.begin(HOST, id, &backend);
    let changed = sealed(b"opening:backend1", 1, &crypto(0, &other));
    for dropped in 1..=2 {
        client.send(&changed);
        client.chat(id, &backend);
        gateway.wait_for_metric(DROPPED, &[("reason", "unreadable")], dropped);
    }
    // An Initial behind a packet of the session is still judged as the new connection that it is.
    client.send(&[long(2, id, b"", 20), initial(b"22222222", "bank.test")].concat());
    client.expect_close();
    client.chat(id, &backend);
}

#[test]
fn after_a_retry_the_same_hello_reaches_the_same_endpoint_and_another_does_not() {
    let backend = Udp::backend();
    let gateway =
        Gateway::start(shop(ingress(), backend.address()) + &route("bank", "bank.test", backend.address()));
    for host in [HOST, "bank.test"] {
        let client = Udp::client(1, gateway.address);
        client.send(&initial(b"12345678", HOST));
        let (_, seen) = backend.receive();
        backend.send_to(seen, &long(3, b"", b"retry id", 30));
        client.receive();
        client.send(&initial(b"retry id", host));
        if host == HOST {
            assert_eq!(backend.expect(&initial(b"retry id", host)), seen);
        } else {
            client.expect_close();
        }
    }
    gateway.wait_for_outcome("bad_hello", 1);
    assert_eq!(backend.drain(), 0);
}

#[test]
fn a_refused_port_is_passed_over_and_makes_no_endpoint_rest() {
    let backend = Udp::backend();
    let manifests =
        yaml![ingress(), to_shop(), deployment("shop", [free_address(), backend.address(), free_address()])];
    let gateway = Gateway::start(manifests + &route("gone", "gone.test", free_address()));
    for number in 0..12 {
        Udp::client(1, gateway.address).establish(HOST, &[number; 8], &backend);
    }
    assert!(gateway.metric("snigate_upstream_connects_total", &[("result", "error")]) > 0);
    let client = Udp::client(1, gateway.address);
    client.send(&initial(b"12345678", "gone.test"));
    client.expect_close();
    gateway.wait_for_outcome("connect_failed", 1);
    assert_eq!(gateway.metric("snigate_endpoints", &[("state", "healthy")]), 4);
}

#[test]
fn a_client_is_refused_once_every_endpoint_has_been_silent() {
    let silent = [Udp::backend(), Udp::backend()];
    let backend = deployment("shop", silent.iter().map(Udp::address)).spec("connectTimeout", "500ms");
    let gateway = Gateway::start(yaml![ingress(), to_shop(), backend]);
    let client = Udp::client(1, gateway.address);
    client.send(&initial(b"12345678", HOST));
    client.expect_close();
    assert!(silent.iter().all(|backend| backend.drain() > 0));
    gateway.wait_for_metric("snigate_upstream_connects_total", &[("result", "timeout")], 2);
}

#[test]
fn a_destination_without_quic_refuses_its_share_and_check_and_explain_say_so() {
    let backend = Udp::backend();
    let rule = Rule::host(HOST).weighted("new", 1).weighted("old", 1);
    let gateway = Gateway::start(yaml![
        ingress(),
        Manifest::route("shop", [rule]),
        deployment("new", [backend.address()])
            .spec("proxyProtocol", "v2")
            .spec("quicWithoutProxyProtocol", true),
        Manifest::deployment("old", [backend.address()]),
    ]);
    let client = Udp::client(1, gateway.address);
    (0..40).for_each(|number| client.send(&initial(&[number; 8], HOST)));
    let counts = || {
        [
            gateway.metric("snigate_active_connections", &[]),
            gateway.metric("snigate_connections_total", &[("outcome", "connect_failed")]),
        ]
    };
    wait_until("every flight to be routed", || counts().iter().sum::<u64>() == 40);
    assert!(counts().iter().all(|count| *count > 0));
    gateway.folder.check().exits(0).says("a client that draws `old` is refused");
    for answer in [
        gateway.folder.snigate(&["explain", HOST, "--quic"]),
        gateway.ask(&["explain", HOST, "--quic", "--live"]),
    ] {
        answer.exits(0).prints("ALPN h3, over QUIC").prints("takes no QUIC").prints("idle timeout  2m");
    }
}

#[test]
fn an_enforced_host_a_denied_client_and_a_proxy_are_refused() {
    let backend = Udp::backend();
    let guarded =
        ingress().spec("deny", json!(["127.0.0.2"])).spec("acceptProxyProtocol", json!(["127.0.0.3"]));
    let bank = Domain::new("bank", "bank.test").enforced().at(backend.address());
    let gateway = Gateway::options().builtin_ca().start(shop(guarded, backend.address()) + &bank);
    for (source, host) in [(1, "bank.test"), (2, HOST), (3, HOST)] {
        let client = Udp::client(source, gateway.address);
        client.send(&initial(b"12345678", host));
        client.expect_close();
    }
    gateway.wait_for_outcome("denied", 2);
    gateway.wait_for_outcome("bad_proxy_header", 1);
    gateway.ask(&["explain", "bank.test", "--quic", "--live"]).exits(1);
    assert_eq!(backend.drain(), 0);
}

#[test]
fn proxy_protocol_with_quic_is_an_error() {
    let backend = deployment("shop", ["127.0.0.1:1"]).spec("proxyProtocol", "v2");
    let folder = Folder::with(yaml![ingress(), to_shop(), backend]);
    folder.check().exits(1).says("add `quicWithoutProxyProtocol: true`");
}

#[test]
fn h3_needs_quic_on_the_ingress() {
    let manifests = yaml![
        Manifest::route("shop", [Rule::host(HOST).alpn(&["h3"]).to("shop")]),
        deployment("shop", ["127.0.0.1:1"])
    ];
    Folder::with(&manifests).check().exits(1).says("HTTP/3 needs `quic: true` on the ingress");
    Folder::with(format!("{}{manifests}", ingress())).check().exits(0);
    let without = Folder::with(site("shop", HOST, "127.0.0.1:1"));
    without.snigate(&["explain", HOST, "--quic"]).exits(1).prints("the ingress doesn't have `quic: true`");
}

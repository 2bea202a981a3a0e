//! Established sessions: shared sockets, rebinding, limits, reloads and upgrades.

use std::io::IoSliceMut;
use std::net::{SocketAddr, UdpSocket};

use serde_json::json;

use super::wire::*;
use crate::hand_over::Service;
use crate::harness::*;

const REBINDINGS: &str = "snigate_quic_rebindings_total";
const ID: &[u8] = b"backend1";

#[test]
fn one_socket_carries_connections_to_different_names() {
    let backends = [Udp::backend(), Udp::backend()];
    let gateway = Gateway::options()
        .workers(4)
        .start(shop(ingress(), backends[0].address()) + &route("bank", "bank.test", backends[1].address()));
    let client = Udp::client(1, gateway.address);
    let connections: Vec<_> = (0..40u8)
        .map(|number| {
            let side = usize::from(number % 2);
            let id = vec![number; 4 + usize::from(number % 3) * 2];
            let seen = client.establish([HOST, "bank.test"][side], &id, &backends[side]);
            (side, id, seen)
        })
        .collect();
    for (side, id, seen) in connections {
        assert_eq!(client.chat(&id, &backends[side]), seen);
    }
}

#[test]
fn a_rebinding_is_followed_on_any_worker_by_the_latest_id_and_from_a_new_socket() {
    let backend = Udp::backend();
    let gateway = Gateway::options().workers(4).start(shop(ingress(), backend.address()));
    let first = Udp::client(1, gateway.address);
    first.establish(HOST, ID, &backend);
    let mut seen = first.chat(b"changed!", &backend);
    let mut left = Vec::new();
    for moves in 1..=3 {
        let moved = Udp::client(1, gateway.address);
        let now_seen = moved.chat(b"changed!", &backend);
        assert_ne!(now_seen, seen);
        seen = moved.chat(b"changed!", &backend);
        assert_eq!(now_seen, seen);
        gateway.wait_for_metric(REBINDINGS, &[], moves);
        assert_eq!(gateway.json("/connections")["connections"][0]["client"], moved.address().to_string());
        left.push(moved);
    }
    // All four paths are in recent use, so none gives way to a fifth.
    Udp::client(1, gateway.address).send(&short(b"changed!", "one too many"));
    gateway.wait_for_metric(DROPPED, &[("reason", "refused")], 1);
    first.chat(b"changed!", &backend);
    Udp::client(1, gateway.address).send(&short(b"migrated", "an id that was never seen"));
    gateway.wait_for_metric(DROPPED, &[("reason", "unknown_id")], 1);
    assert_eq!(gateway.metric("snigate_active_connections", &[]), 1);
}

#[test]
fn a_forged_id_takes_nothing_from_the_client_and_passes_no_guard() {
    let backend = Udp::backend();
    let rule = Rule::host(HOST).to("shop").action("deny", json!(["127.0.0.3"]));
    let gateway = Gateway::options().workers(2).start(yaml![
        ingress().spec("deny", json!(["127.0.0.2"])),
        Manifest::route("shop", [rule]),
        deployment("shop", [backend.address()])
    ]);
    let client = Udp::client(1, gateway.address);
    let seen = client.establish(HOST, ID, &backend);
    let sockets = gateway.process.descriptors("socket");
    for denied in [2, 3] {
        Udp::client(denied, gateway.address).send(&short(ID, "denied"));
    }
    gateway.wait_for_metric(DROPPED, &[("reason", "refused")], 2);
    let forgers: Vec<_> = (0..20).map(|_| Udp::client(4, gateway.address)).collect();
    for forger in &forgers {
        forger.send(&short(ID, "forged"));
        backend.send_to(backend.expect(&short(ID, "forged")), &[0x40; 46]);
        assert_eq!((client.chat(ID, &backend), forger.drain()), (seen, 0));
    }
    // What waited for a forger's address is dropped as the next one takes its path.
    gateway.wait_for_metric(DROPPED, &[("reason", "amplification")], 17);
    wait_until("no more than three other paths", || gateway.process.descriptors("socket") <= sockets + 3);
    assert_eq!(gateway.metric(REBINDINGS, &[]), 0);
}

#[test]
fn a_session_is_listed_counted_logged_and_ends_when_idle_or_cut() {
    let backend = Udp::backend();
    let gateway = Gateway::options()
        .args(&["--access-log=log", "--control=control"])
        .start(shop(ingress(), backend.address()));
    let client = Udp::client(1, gateway.address);
    client.establish(HOST, ID, &backend);
    gateway.ask(&["connections"]).exits(0).prints("quic").prints(HOST);
    gateway.ask(&["connections", "--route=shop", "--cut", "--control=control"]).exits(0);
    gateway.logged("log", 1);
    gateway.reload(shop(ingress().spec("quicIdleTimeout", "1s"), backend.address()));
    client.establish(HOST, b"backend2", &backend);
    let lines = gateway.logged("log", 2);
    assert_eq!(
        [&lines[0]["outcome"], &lines[1]["outcome"], &lines[1]["protocol"]],
        ["cut", "idle_timeout", "quic"]
    );
    let sent = initial(b"opening:backend2", HOST).len() + short(ID, "from the client").len();
    assert_eq!((&lines[1]["bytesIn"], &lines[1]["endpoint"]), (&json!(sent), &json!(backend.address())));
    gateway.wait_for_metric(
        "snigate_bytes_total",
        &[("route", "shop"), ("direction", "in")],
        2 * sent as u64,
    );
}

#[test]
fn limits_count_only_confirmed_sessions() {
    let backend = Udp::backend();
    let gateway = Gateway::start(shop(
        ingress().spec("maxConnectionsPerClient", 1).spec("maxRatePerClient", 2),
        backend.address(),
    ));
    for number in 0..5 {
        Udp::client(1, gateway.address).begin(HOST, &[number; 8], &backend);
    }
    let client = Udp::client(1, gateway.address);
    let late = Udp::client(1, gateway.address);
    late.begin(HOST, b"too late", &backend);
    client.establish(HOST, ID, &backend);
    late.send(&short(b"too late", "an echo"));
    late.send(&initial(b"12345678", HOST));
    late.expect_close();
    gateway.wait_for_outcome("over_limit", 2);
    client.chat(ID, &backend);
}

#[test]
fn udp_is_bound_only_while_quic_is_on_or_a_session_needs_it() {
    let backend = Udp::backend();
    let next = Udp::backend();
    let off = shop(Manifest::ingress("default"), backend.address());
    let gateway = Gateway::options().workers(2).args(&["--control=control"]).start(&off);
    let squatter = UdpSocket::bind(gateway.address).unwrap();
    gateway.reload_refused(shop(ingress(), backend.address()));
    gateway.wait_for_log("this is UDP, for `quic`");
    drop(squatter);
    gateway.reload(shop(ingress().spec("helloTimeout", "9s"), backend.address()));
    let client = Udp::client(1, gateway.address);
    let seen = client.establish(HOST, ID, &backend);
    for manifests in [&off, &shop(ingress(), next.address())] {
        gateway.reload(manifests);
        assert_eq!(client.chat(ID, &backend), seen);
    }
    (0..8).for_each(|number| _ = Udp::client(1, gateway.address).establish(HOST, &[number; 8], &next));
    assert_eq!(client.chat(ID, &backend), seen);
    gateway.reload(&off);
    gateway.ask(&["connections", "--route=shop", "--cut", "--control=control"]).exits(0);
    wait_until("the port to be free", || UdpSocket::bind(gateway.address).is_ok());
}

#[test]
fn sessions_move_in_an_upgrade_with_their_paths_and_handshakes() {
    let backend = Udp::backend();
    let mut service = Service::start(Gateway::options().workers(3), shop(ingress(), backend.address()));
    let address = service.gateway.address;
    let mut sessions: Vec<_> = (0..150)
        .map(|number| {
            let client = Udp::client(1, address);
            let seen = if number % 2 == 0 { Udp::establish } else { Udp::begin }(
                &client,
                HOST,
                &[number; 8],
                &backend,
            );
            (client, [number; 8], seen)
        })
        .collect();
    let moved = Udp::client(1, address);
    let seen = moved.chat(&[0; 8], &backend);
    sessions.push((moved, [0; 8], seen));
    for _ in 0..2 {
        service.upgrade();
        for (client, id, seen) in &sessions {
            assert_eq!(client.chat(id, &backend), *seen);
        }
    }
    Udp::client(1, address).establish(HOST, ID, &backend);
    assert_eq!(service.gateway.metric("snigate_active_connections", &[]), 151);
    assert_eq!(service.gateway.metric("snigate_connections_total", &[]), 0);
}

#[test]
fn a_drain_refuses_new_sessions_and_carries_the_others() {
    let backend = Udp::backend();
    let gateway = Gateway::start(shop(ingress(), backend.address()));
    let client = Udp::client(1, gateway.address);
    client.establish(HOST, ID, &backend);
    gateway.process.signal(Signal::TERM);
    gateway.wait_for_log("no longer accepting");
    client.send(&initial(b"12345678", HOST));
    client.expect_close();
    client.chat(ID, &backend);
}

#[test]
fn replies_leave_from_the_address_that_was_asked_and_ecn_passes_both_ways() {
    for (listen, asked, backend) in
        [("", "127.0.0.9", "[::1]:0"), ("0.0.0.0", "127.0.0.9", "127.0.0.1:0"), ("", "[::1]", "127.0.0.1:0")]
    {
        let backend = Udp::at(backend.parse().unwrap());
        let port = free_address().port();
        let _gateway =
            Gateway::start(shop(ingress().listen([format!("{listen}:{port}")]), backend.address()));
        let asked: SocketAddr = format!("{asked}:{port}").parse().unwrap();
        let client = Udp::at(if asked.is_ipv4() { "127.0.0.1:0" } else { "[::1]:0" }.parse().unwrap());
        // A connected socket takes no datagram from another address.
        client.0.connect(asked).unwrap();
        let seen = client.establish(HOST, ID, &backend);
        for (sender, to, receiver, ecn) in [(&client, asked, &backend, 2), (&backend, seen, &client, 3)] {
            let socket = socket2::SockRef::from(&sender.0);
            let state = quinn::udp::UdpSocketState::new((&receiver.0).into()).unwrap();
            if to.is_ipv4() { socket.set_tos_v4(ecn) } else { socket.set_tclass_v6(ecn) }.unwrap();
            sender.send_to(to, &short(ID, "marked"));
            let mut meta = [quinn::udp::RecvMeta::default()];
            wait_until("a datagram", || {
                state.recv((&receiver.0).into(), &mut [IoSliceMut::new(&mut [0; 99])], &mut meta).is_ok()
            });
            assert_eq!(meta[0].ecn.map(|bits| bits as u32), Some(ecn));
        }
    }
}

#[test]
fn an_answer_that_comes_after_an_upgrade_reaches_its_client() {
    let backend = Udp::backend();
    let mut service = Service::start(Gateway::options(), shop(ingress(), backend.address()));
    let client = Udp::client(1, service.gateway.address);
    client.send(&initial(b"12345678", HOST));
    let (_, seen) = backend.receive();
    service.upgrade();
    backend.send_to(seen, &long(2, b"", ID, 30));
    client.receive();
    assert_eq!(client.chat(ID, &backend), seen);
}

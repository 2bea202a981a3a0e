//! Sessions are counted apart from TCP, and an unconfirmed address is sent only what it has credit for.

use std::time::Instant;

use super::wire::*;
use crate::hand_over::Service;
use crate::harness::*;

const ID: &[u8] = b"backend1";

/// One address that takes both transports.
fn backend() -> (Backend, Udp) {
    let tcp = Backend::named("shop");
    let udp = Udp::at(tcp.address);
    (tcp, udp)
}

fn guarded(field: &str, is_on_rule: bool, endpoint: &Udp) -> String {
    let rule = Rule::host(HOST).to("shop");
    let (ingress, rule) =
        if is_on_rule { (ingress(), rule.action(field, 1)) } else { (ingress().spec(field, 1), rule) };
    yaml![ingress, Manifest::route("shop", [rule]), deployment("shop", [endpoint.address()])]
}

#[track_caller]
fn served_over_tcp(gateway: &Gateway) -> Peer {
    let client = gateway.open(Hello::to(HOST).bytes());
    assert_eq!(client.greeting().as_deref(), Some("shop"));
    client
}

#[track_caller]
fn expect_no_more_sessions(gateway: &Gateway) {
    let client = Udp::client(1, gateway.address);
    client.send(&initial(b"one more", HOST));
    client.expect_close();
}

#[test]
fn each_transport_has_a_limit_to_itself_also_after_an_upgrade() {
    for field in ["maxConnections", "maxConnectionsPerClient"] {
        for (is_on_rule, upgrades) in [(false, false), (true, false), (false, true), (true, true)] {
            let (_tcp, udp) = backend();
            let mut service = Service::start(Gateway::options(), guarded(field, is_on_rule, &udp));
            Udp::client(1, service.gateway.address).establish(HOST, ID, &udp);
            if upgrades {
                service.upgrade();
            }
            expect_no_more_sessions(&service.gateway);
            let _open = served_over_tcp(&service.gateway);
            assert_eq!(service.gateway.who_serves(HOST), "nobody", "{field}");
        }
    }
}

#[test]
fn each_transport_has_a_rate_to_itself() {
    for is_on_rule in [false, true] {
        let (_tcp, udp) = backend();
        let gateway = Gateway::start(guarded("maxRatePerClient", is_on_rule, &udp));
        let started = Instant::now();
        Udp::client(1, gateway.address).establish(HOST, ID, &udp);
        let _open = served_over_tcp(&gateway);
        let more = (0..5).filter(|_| gateway.who_serves(HOST) == "shop").count();
        assert!(more as u64 <= started.elapsed().as_secs());
    }
}

#[test]
fn sessions_leave_tcp_half_of_the_process() {
    let (_tcp, udp) = backend();
    let gateway = Gateway::options().workers(1).ulimit("-n 128").start(shop(ingress(), udp.address()));
    let limit = gateway.json("/status")["connectionLimit"].as_u64().unwrap() as u8;
    let client = Udp::client(1, gateway.address);
    (0..limit / 2).for_each(|number| _ = client.establish(HOST, &[number; 8], &udp));
    expect_no_more_sessions(&gateway);
    let _open: Vec<_> = (0..limit / 2).map(|_| served_over_tcp(&gateway)).collect();
}

#[test]
fn a_large_answer_waits_in_order_for_credit_and_only_so_much_of_it() {
    let backend = Udp::backend();
    let gateway = Gateway::start(shop(ingress(), backend.address()));
    let client = Udp::client(1, gateway.address);
    socket2::SockRef::from(&client.0).set_recv_buffer_size(MIB).unwrap();
    let hello = initial(b"12345678", HOST);
    client.send(&hello);
    let seen = backend.expect(&hello);
    // Two of these fit in the credit of one Initial, and the store has room for 99.
    let part = |number: u8| [long(2, b"", ID, 1300), vec![number]].concat();
    let room = (128 * KIB / part(0).len()) as u8;
    for number in 0..2 + room + 1 {
        backend.send_to(seen, &part(number));
        // The admin's answer comes from the worker, which has read its socket by then.
        if number % 20 == 0 {
            gateway.json("/connections");
        }
    }
    gateway.wait_for_metric(DROPPED, &[("reason", "amplification")], 1);
    (0..2).for_each(|number| _ = client.expect(&part(number)));
    assert_eq!(client.drain(), 0);

    client.send(&hello);
    (2..5).for_each(|number| _ = client.expect(&part(number)));
    assert_eq!(client.drain(), 0);
    client.send(&short(ID, "an echo"));
    (5..2 + room).for_each(|number| _ = client.expect(&part(number)));
    assert_eq!(gateway.metric(DROPPED, &[]), 1);
}

#[test]
fn a_padded_challenge_reaches_a_new_address_once_that_has_sent_again() {
    let backend = Udp::backend();
    let gateway = Gateway::start(shop(ingress(), backend.address()));
    Udp::client(1, gateway.address).establish(HOST, ID, &backend);
    let moved = Udp::client(1, gateway.address);
    moved.send(&short(ID, "a small request"));
    let seen = backend.receive().1;
    backend.send_to(seen, &[0x40; 1200]);
    gateway.json("/connections");
    assert_eq!(moved.drain(), 0);
    (0..2).for_each(|_| moved.send(&short(ID, "a probe")));
    moved.expect(&[0x40; 1200]);
    assert_eq!(gateway.metric(DROPPED, &[]), 0);
}

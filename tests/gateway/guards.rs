//! Who gets in: `allow`, `deny` and the limits on connections.

use crate::harness::*;

const HOST: &str = "shop.test";
const ACTIVE: &str = "snigate_active_connections";

fn guarded(ingress: Manifest) -> (Gateway, Backend) {
    let backend = Backend::named("shop");
    (Gateway::start(yaml![ingress, site("shop", HOST, backend.address)]), backend)
}

fn served(client: Peer) -> Peer {
    client.send(Hello::to(HOST).bytes());
    assert_eq!(client.greeting().as_deref(), Some("shop"));
    client
}

#[test]
fn deny_wins_over_allow() {
    let ingress = Manifest::ingress("edge")
        .spec("allow", ["127.0.1.0/24", "::ffff:127.0.2.1"])
        .spec("deny", "127.0.1.9");
    let (gateway, _backend) = guarded(ingress);
    let sources = [[127, 0, 1, 1], [127, 0, 2, 1], [127, 0, 1, 9], [127, 0, 3, 1]];
    assert_eq!(
        sources.map(|source| gateway.who_serves_from(source, HOST)),
        ["shop", "shop", "nobody", "nobody"]
    );
    gateway.wait_for_outcome("denied", 2);
}

#[test]
fn guards_that_would_mislead_are_reported() {
    let check = |field: &str, value: serde_json::Value| {
        Folder::with(yaml![Manifest::ingress("edge").spec(field, value)]).check()
    };
    check("allow", serde_json::json!([])).exits(1).says("admit nobody");
    check("deny", "10.0.0.0/33".into()).exits(1).says("CIDR");
    check("allow", "10.1.2.3/8".into()).exits(0).says("means all of `10.0.0.0/8`");
    check("maxConnections", 0.into()).exits(1).says("from 1");
}

#[test]
fn max_connections_holds_across_workers_and_reloads() {
    let limited = || Manifest::ingress("edge").spec("maxConnections", 3);
    let (gateway, backend) = guarded(limited());
    let mut held = Vec::from([(); 3].map(|()| served(Peer::connect(gateway.address))));
    gateway.reload(yaml![limited().spec("helloTimeout", "9s"), site("shop", HOST, backend.address)]);
    assert_eq!(gateway.who_serves(HOST), "nobody");
    gateway.wait_for_outcome("over_limit", 1);
    held.pop();
    gateway.wait_until_served_by(HOST, "shop");
}

#[test]
fn one_client_at_its_limit_leaves_the_others_alone() {
    let (gateway, _backend) = guarded(Manifest::ingress("edge").spec("maxConnectionsPerClient", 2));
    let greedy = [127, 0, 4, 1];
    let held = [(); 2].map(|()| served(Peer::connect_from(greedy, gateway.address)));
    assert_eq!(
        [greedy, [127, 0, 4, 2]].map(|source| gateway.who_serves_from(source, HOST)),
        ["nobody", "shop"]
    );
    drop(held);
    wait_for("room", "shop".to_owned(), || gateway.who_serves_from(greedy, HOST));
}

#[test]
fn at_the_limit_the_oldest_stalled_hello_goes_first_on_whichever_worker() {
    let (gateway, _backend) =
        guarded(Manifest::ingress("edge").spec("maxConnections", 8).spec("helloTimeout", "1h"));
    let stall = |count| {
        let client = gateway.open([22, 3]);
        gateway.wait_for_metric(ACTIVE, &[], count);
        client
    };
    let stalled: Vec<_> = (1..=8).map(stall).collect();
    let mut held = Vec::new();
    for (evicted, oldest) in (1..).zip(&stalled) {
        held.push(served(Peer::connect(gateway.address)));
        oldest.expect_hang_up();
        gateway.wait_for_outcome("over_limit", evicted);
    }
    assert_eq!(gateway.who_serves(HOST), "nobody");
}

#[test]
fn stalled_hellos_beyond_the_file_limit_lock_nobody_out() {
    let backend = Backend::named("shop");
    let gateway = Gateway::options().ulimit("-n 256").start(yaml![
        Manifest::ingress("edge").spec("helloTimeout", "1h"),
        site("shop", HOST, backend.address)
    ]);
    let established = served(Peer::connect(gateway.address));
    let mut stalled = std::collections::VecDeque::new();
    for count in 0..3000 {
        stalled.push_front(gateway.open([22, 3, 1]));
        stalled.truncate(200);
        assert!(count % 50 > 0 || gateway.who_serves(HOST) == "shop", "locked out after {count}");
    }
    established.expect(Hello::to(HOST).bytes());
    established.deliver(b"still here", &established);
    assert!(gateway.metric("snigate_connections_total", &[("outcome", "over_limit")]) > 2000);
}

#[test]
fn a_hello_that_straddles_a_reload_is_judged_by_the_new_guards() {
    let ingress = || Manifest::ingress("edge").spec("helloTimeout", "1h");
    let (gateway, backend) = guarded(ingress());
    let hello = Hello::to(HOST).bytes();
    let clients = [1, 2].map(|host| Peer::connect_from([127, 0, 5, host], gateway.address));
    for client in &clients {
        client.send(&hello[..10]);
    }
    gateway.wait_for_metric(ACTIVE, &[], 2);
    gateway.reload(yaml![ingress().spec("deny", "127.0.5.1"), site("shop", HOST, backend.address)]);
    let greetings = clients.map(|client| {
        client.send(&hello[10..]);
        client.greeting()
    });
    assert_eq!(greetings, [None, Some("shop".to_owned())]);
    gateway.wait_for_outcome("denied", 1);
}

//! Who gets in: `allow`, `deny` and the limits on connections, on an ingress and on a rule.

mod nat64;

use serde_json::json;

use crate::harness::*;

const HOST: &str = "shop.test";
const OFFICE: &str = "office.test";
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
    check("allow", "10.1.2.3/8".into()).exits(1).says("means all of 10.0.0.0/8");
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

/// `office.test` has these guards. `shop.test` is public, and a catch-all would take whatever fell through.
fn with_rule(backend: &Backend, guards: &[(&str, serde_json::Value)]) -> String {
    let rule = guards
        .iter()
        .fold(Rule::host(OFFICE).to("shop"), |rule, (field, value)| rule.action(field, value.clone()));
    yaml![
        Manifest::route("office", [rule, Rule::host("*.office.test").to("shop"), Rule::host("*").to("shop")]),
        Manifest::route("shop", [Rule::host(HOST).to("shop")]),
        Manifest::deployment("shop", [backend.address]).spec("checksClient", true)
    ]
}

fn held(gateway: &Gateway, source: [u8; 4], host: &str) -> Peer {
    let client = Peer::connect_from(source, gateway.address);
    client.send(Hello::to(host).bytes());
    assert_eq!(client.greeting().as_deref(), Some("shop"));
    client
}

#[test]
fn one_name_is_for_the_office_and_a_refused_client_falls_to_no_other_rule() {
    let backend = Backend::named("shop");
    let guards = [("allow", "127.0.1.0/24".into()), ("deny", "127.0.1.9".into())];
    let gateway = Gateway::start(yaml![
        Manifest::ingress("edge").spec("deny", "127.0.1.8"),
        with_rule(&backend, &guards)
    ]);
    let sources = [[127, 0, 1, 1], [127, 0, 1, 8], [127, 0, 1, 9], [127, 0, 3, 1]];
    assert_eq!(
        sources.map(|source| gateway.who_serves_from(source, OFFICE)),
        ["shop", "nobody", "nobody", "nobody"]
    );
    assert_eq!(gateway.who_serves_from([127, 0, 3, 1], HOST), "shop");
    gateway.wait_for_metric("snigate_connections_total", &[("route", "office"), ("outcome", "denied")], 2);

    let explain = |client| gateway.folder.snigate(&["explain", OFFICE, "--client", client]);
    explain("::ffff:127.0.1.1")
        .exits(0)
        .prints("127.0.1.1 is allowed")
        .prints("of the rule: allow 127.0.1.0/24; deny 127.0.1.9/32");
    explain("127.0.1.8").exits(1).prints("denied: the ingress");
    explain("127.0.3.1").exits(1).prints("denied: the rule");
    assert!(gateway.json("/explain?host=office.test&client=127.0.3.1")["refusal"].is_string());
    assert_eq!(
        gateway.json("/status?q=office")["routes"][0]["rules"][0]["guards"]["allow"][0],
        "127.0.1.0/24"
    );
}

#[test]
fn a_rules_limit_counts_its_route_from_before_the_limit_and_through_its_removal() {
    let backend = Backend::named("shop");
    let gateway = Gateway::start(with_rule(&backend, &[]));
    let mut open = Vec::from([OFFICE, "a.office.test"].map(|host| held(&gateway, [127, 0, 1, 1], host)));
    gateway.reload(site("shop", HOST, backend.address));
    gateway.reload(with_rule(&backend, &[("maxConnections", 2.into())]));
    assert_eq!([OFFICE, HOST].map(|host| gateway.who_serves(host)), ["nobody", "shop"]);
    gateway.wait_for_outcome("over_limit", 1);
    open.pop();
    gateway.wait_until_served_by(OFFICE, "shop");
}

#[test]
fn a_rules_limit_for_each_client_spares_other_clients_and_routes() {
    let backend = Backend::named("shop");
    let gateway = Gateway::start(with_rule(&backend, &[("maxConnectionsPerClient", 1.into())]));
    let first = held(&gateway, [127, 0, 1, 1], "a.office.test");
    let tries = [([127, 0, 1, 1], OFFICE), ([127, 0, 1, 2], OFFICE), ([127, 0, 1, 1], HOST)];
    assert_eq!(tries.map(|(source, host)| gateway.who_serves_from(source, host)), ["nobody", "shop", "shop"]);
    drop(first);
    wait_for("the client's place", "shop".to_owned(), || gateway.who_serves_from([127, 0, 1, 1], OFFICE));
}

#[test]
fn a_rate_holds_one_client_back_until_it_slows_down() {
    let backend = Backend::named("shop");
    let on_ingress = yaml![Manifest::ingress("edge").spec("maxRatePerClient", 2), with_rule(&backend, &[])];
    for manifests in [on_ingress, with_rule(&backend, &[("maxRatePerClient", 2.into())])] {
        let gateway = Gateway::start(manifests);
        let from = |last| gateway.who_serves_from([127, 0, 1, last], OFFICE);
        assert_eq!([from(1), from(1)], ["shop", "shop"]);
        wait_for("a refusal", "nobody".to_owned(), || from(1));
        gateway.wait_for_outcome("over_limit", 1);
        assert_eq!(from(2), "shop");
        wait_for("the rate to refill", "shop".to_owned(), || from(1));
    }
}

#[test]
fn a_rate_over_a_window_has_a_burst_of_its_count() {
    let backend = Backend::named("shop");
    let on_ingress = |rate: &str| {
        yaml![Manifest::ingress("edge").spec("maxRatePerClient", rate), with_rule(&backend, &[])]
    };
    let on_rule = |rate: &str| with_rule(&backend, &[("maxRatePerClient", rate.into())]);
    for (with, owner) in [(&on_ingress as &dyn Fn(&str) -> String, "ingress"), (&on_rule, "rule")] {
        let gateway = Gateway::start(with("3/60m"));
        let from = |last| gateway.who_serves_from([127, 0, 1, last], OFFICE);
        assert_eq!([1, 1, 1, 1, 2].map(from), ["shop", "shop", "shop", "nobody", "shop"]);
        let shown = || gateway.ask(&["explain", OFFICE, "--live", "--json"]).json()["guards"][owner].take();
        assert_eq!(shown(), json!({"maxRatePerClient": "3/1h"}));
        assert!(gateway.json("/status").to_string().contains(r#""maxRatePerClient":"3/1h""#));
        gateway.folder.write("next/main.yaml", with("3"));
        gateway.ask(&["diff", "--config", "next"]).prints("maxRatePerClient").prints("3/1h");

        gateway.reload(with("3/1s"));
        assert_eq!(from(1), "shop");
        assert_eq!(shown(), json!({"maxRatePerClient": 3}));
    }
}

#[test]
fn a_rates_count_and_window_have_bounds() {
    let check = |ingress: Manifest| Folder::with(yaml![ingress]).check();
    let with = |rate| check(Manifest::ingress("edge").spec("maxRatePerClient", rate));
    for rate in ["1/1ms", "4294967295/24h", "5/1m30s"] {
        with(rate).exits(0);
    }
    for rate in ["0/1s", "-1/1s", "4294967296/1s", "1.5/1s", "/1s", "1/", "1/10", "1/1d", "1/-1s", "1/1s/1s"]
    {
        with(rate).exits(1).says("as in `400/10s`");
    }
    for rate in ["1/0s", "1/999us", "1/24h1s"] {
        with(rate).exits(1).says("from `1ms` to `24h`");
    }
    let astray = Manifest::ingress("edge").spec("target", json!({"maxRatePerClient": "400/10s"}));
    check(astray).exits(1).says("guards nothing here");
}

#[test]
fn a_wrong_rate_is_an_error_in_a_rule_and_on_an_ingress() {
    let backend = Backend::named("shop");
    Folder::with(with_rule(&backend, &[("maxRatePerClient", "10/s".into())]))
        .check()
        .exits(1)
        .says("whole number");
    Folder::with(with_rule(&backend, &[("allowlist", "10.0.0.0/8".into())]))
        .check()
        .exits(1)
        .says("did you mean `allow`");

    let with = |field, value: &str| {
        yaml![Manifest::ingress("edge").spec(field, value), site("shop", HOST, backend.address)]
    };
    let gateway = Gateway::start(with("maxRatePerClient", "10"));
    gateway.reload_refused(with("maxRatePerClient", "10/s"));
    gateway.reload_refused(with("maxRatePerClent", "10"));
    gateway.wait_for_log("did you mean `maxRatePerClient`");
    gateway.reload(with("helloTimeout", "9s"));
}

#[test]
fn a_balancers_probe_is_never_a_refusal_but_its_own_hello_is_judged() {
    const LOCAL: &[u8] = b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0";
    let ingress =
        Manifest::ingress("edge").spec("acceptProxyProtocol", "127.0.0.0/8").spec("allow", "192.0.2.0/24");
    let (gateway, _backend) = guarded(ingress.spec("maxConnections", 1).spec("helloTimeout", "300ms"));
    drop(gateway.open(LOCAL));
    gateway.wait_for_outcome("no_hello", 1);
    gateway.open(LOCAL).expect_hang_up();
    gateway.open([LOCAL, &Hello::to(HOST).bytes()].concat()).expect_hang_up();
    gateway.wait_for_outcome("denied", 1);

    let filler =
        gateway.open([b"PROXY TCP4 192.0.2.1 192.0.2.2 1 2\r\n", &Hello::to(HOST).bytes()[..]].concat());
    assert_eq!(filler.greeting().as_deref(), Some("shop"));
    gateway.open(LOCAL).expect_hang_up();
    gateway.wait_for_outcome("no_hello", 3);
    assert_eq!(gateway.json("/status")["refused"].as_array().unwrap().len(), 1);
}

#[test]
fn one_route_cant_take_the_last_twentieth_of_the_file_limit() {
    let backend = Backend::named("shop");
    let gateway = Gateway::options().workers(1).ulimit("-n 256").start(with_rule(&backend, &[]));
    let limit = gateway.metric("snigate_connection_limit", &[]) as usize;
    let _open: Vec<_> = (0..limit - limit / 20).map(|_| held(&gateway, [127, 0, 1, 1], OFFICE)).collect();
    assert_eq!(gateway.who_serves(OFFICE), "nobody");
    gateway.wait_for_log("last twentieth");
    let _kept: Vec<_> = (0..limit / 20).map(|_| held(&gateway, [127, 0, 1, 1], HOST)).collect();
    gateway.wait_for_metric(ACTIVE, &[], limit as u64);
}

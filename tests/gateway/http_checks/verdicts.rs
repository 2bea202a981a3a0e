//! Who gets clients before a check's first result, and after a failing one.

use std::net::SocketAddr;

use serde_json::{Value, json};

use super::{Responder, check_at, head};
use crate::draining::{HOST, assert_only, endpoint, shop, wait_for_state};
use crate::hand_over::Service;
use crate::harness::*;
use crate::plain_http::get;
use crate::quic::wire;

/// A server, whose checks the test answers by hand.
struct Node {
    server: Backend,
    checks: Backend,
}

/// They have the same two ports, each on a loopback address that is this process's alone.
fn nodes<const N: usize>(names: [&str; N]) -> [Node; N] {
    let served = free_address();
    let checked = free_address();
    let SocketAddr::V4(own) = served else { panic!("{served} is not IPv4") };
    let [_, high, middle, low] = own.ip().octets();
    std::array::from_fn(|at| {
        let ip = [127, high + 65 * at as u8, middle, low];
        Node {
            server: Backend::named_at((ip, served.port()).into(), names[at]),
            checks: Backend::listen((ip, checked.port()).into(), 16),
        }
    })
}

impl Node {
    /// Answers the check that is waiting, and waits for the state that follows.
    #[track_caller]
    fn answer(&self, status: u16, gateway: &Gateway, state: &str) {
        let check = self.checks.accept();
        check.send(head(status));
        check.rest();
        wait_for_state(gateway, self.server.address, state);
    }

    fn state(&self, gateway: &Gateway) -> Value {
        endpoint(gateway, self.server.address)["state"].take()
    }

    /// No second result comes, and no threshold is ever reached.
    fn check(&self) -> Value {
        json!({
            "protocol": "http", "port": self.checks.address.port(), "interval": "1h", "timeout": "1h",
            "healthyThreshold": 9, "unhealthyThreshold": 9,
        })
    }
}

fn deployment(name: &str, nodes: &[&Node]) -> Manifest {
    Manifest::deployment(name, nodes.iter().map(|node| node.server.address))
        .spec("healthCheck", nodes[0].check())
}

#[test]
fn an_added_endpoint_gets_nobody_beside_a_healthy_one_until_its_first_result_which_decides() {
    let [old, good, bad] = nodes(["old", "good", "bad"]);
    let gateway = Gateway::start(shop(deployment("shop", &[&old])));
    old.answer(200, &gateway, "healthy");

    gateway.reload(shop(deployment("shop", &[&old, &good, &bad])));
    assert_eq!([&old, &good, &bad].map(|node| node.state(&gateway)), ["healthy", "unchecked", "unchecked"]);
    assert_eq!(gateway.metric("snigate_endpoints", &[("state", "unchecked")]), 2);
    assert_only(&gateway, "old");

    bad.answer(503, &gateway, "unhealthy");
    good.answer(200, &gateway, "healthy");
    let mut served = [(); 4].map(|()| gateway.who_serves(HOST));
    served.sort();
    assert_eq!(served, ["good", "good", "old", "old"]);
}

#[test]
fn a_new_address_of_a_name_is_unchecked_too() {
    let [old, new] = nodes(["old", "new"]);
    let dns = Nameserver::start();
    let resolve = |nodes: &[&Node]| {
        dns.set(
            "shop.internal",
            Entry::Addresses(nodes.iter().map(|node| node.server.address.ip()).collect()),
        )
    };
    resolve(&[&old]);
    let by_name = Manifest::deployment("shop", [format!("shop.internal.:{}", old.server.address.port())]);
    let options = Gateway::options().args(&["--nameserver", &dns.address.to_string()]);
    let gateway = options.start(shop(by_name.spec("healthCheck", old.check())));
    old.answer(200, &gateway, "healthy");

    resolve(&[&old, &new]);
    wait_for_state(&gateway, new.server.address, "unchecked");
    assert_only(&gateway, "old");
}

#[test]
fn an_unchecked_endpoint_gets_clients_when_no_other_is_healthy() {
    let [sole] = nodes(["sole"]);
    let gateway = Gateway::start(shop(deployment("shop", &[&sole])));
    assert_only(&gateway, "sole");
    gateway.ask(&["status", HOST]).exits(1).prints("unchecked");
    sole.answer(200, &gateway, "healthy");
    gateway.ask(&["status", HOST]).exits(0);

    let [bad, slow] = nodes(["bad", "slow"]);
    gateway.reload(shop(deployment("shop", &[&bad, &slow])));
    bad.answer(503, &gateway, "unhealthy");
    assert_only(&gateway, "slow");
}

#[test]
fn a_client_waits_for_the_first_checks_of_a_primary_and_its_replica() {
    let [primary, replica] = nodes(["primary", "replica"]);
    let gateway = Gateway::start(site("shop", HOST, free_address()));
    gateway.reload(shop(deployment("shop", &[&replica, &primary])));
    let clients = [(); 4].map(|()| gateway.open(Hello::to(HOST).bytes()));
    wait_for("the dials", json!(4), || gateway.json("/connections?route=shop")["total"].take());

    primary.answer(200, &gateway, "healthy");

    assert_eq!(clients.map(|client| client.greeting().unwrap()), ["primary"; 4]);
}

#[test]
fn a_client_waits_for_the_primarys_name_when_only_the_replicas_is_known() {
    let [primary, replica] = nodes(["primary", "replica"]);
    let dns = Nameserver::start();
    dns.set("*", Entry::Silence);
    let endpoints =
        [replica.server.address.to_string(), format!("db.internal.:{}", primary.server.address.port())];
    let deployment = Manifest::deployment("shop", endpoints).spec("connectTimeout", "1h");
    let mut command = snigate();
    command.env("RES_OPTIONS", "timeout:2 attempts:5");
    let options = Gateway::options().command(command).args(&["--nameserver", &dns.address.to_string()]);
    let gateway = options.start(shop(deployment.spec("healthCheck", primary.check())));
    replica.answer(503, &gateway, "unhealthy");
    let client = gateway.open(Hello::to(HOST).bytes());
    wait_for("the dial", json!(1), || gateway.json("/connections?route=shop")["total"].take());

    dns.set("*", Entry::Addresses(vec![primary.server.address.ip()]));
    primary.answer(200, &gateway, "healthy");

    assert_eq!(client.greeting().unwrap(), "primary");
}

#[test]
fn a_healthy_standby_comes_before_an_unchecked_primary() {
    let [main, spare] = nodes(["main", "spare"]);
    let route = Manifest::route("shop", [Rule::host(HOST).to("main").to("spare").marked("standby")]);
    let gateway = Gateway::start(yaml![route, deployment("main", &[&main]), deployment("spare", &[&spare])]);
    spare.answer(200, &gateway, "healthy");
    assert_only(&gateway, "spare");
    main.answer(200, &gateway, "healthy");
    assert_only(&gateway, "main");
}

#[test]
fn a_changed_check_keeps_the_verdict_and_its_first_result_decides_if_it_asks_something_else() {
    let [node] = nodes(["node"]);
    let with = |field: &str, value: &str| {
        let mut check = node.check();
        check[field] = value.into();
        shop(deployment("shop", &[&node]).spec("healthCheck", check))
    };
    let gateway = Gateway::start(with("path", "/"));
    node.answer(200, &gateway, "healthy");

    gateway.reload(with("interval", "2h"));
    node.answer(503, &gateway, "healthy");
    wait_until("the failure", || endpoint(&gateway, node.server.address)["error"].is_string());
    assert_eq!(node.state(&gateway), "healthy");

    gateway.reload(with("path", "/primary"));
    assert_eq!(node.state(&gateway), "healthy");
    node.answer(503, &gateway, "unhealthy");
}

#[test]
fn an_upgrade_keeps_verdicts_and_makes_none_up() {
    let [good, bad, slow] = nodes(["good", "bad", "slow"]);
    let mut service = Service::start(Gateway::options(), shop(deployment("shop", &[&good, &bad, &slow])));
    good.answer(200, &service.gateway, "healthy");
    bad.answer(503, &service.gateway, "unhealthy");
    let _of_the_old_process = slow.checks.accept();

    service.upgrade();

    let gateway = &service.gateway;
    assert_eq!([&good, &bad, &slow].map(|node| node.state(gateway)), ["healthy", "unhealthy", "unchecked"]);
    assert_only(gateway, "good");
    slow.answer(503, gateway, "unhealthy");
}

#[test]
fn a_replica_gets_nobody_when_its_primary_stops() {
    let [primary, replica] = nodes(["primary", "replica"]);
    let gateway = Gateway::start(shop(deployment("shop", &[&primary, &replica])));
    primary.answer(200, &gateway, "healthy");
    replica.answer(503, &gateway, "unhealthy");

    drop(primary);

    assert_only(&gateway, "nobody");
}

#[test]
fn an_unhealthy_endpoint_gets_nobody_by_any_protocol_unless_it_is_a_last_resort() {
    let [address, http, plain] = [(); 3].map(|()| free_address());
    let _servers = [Backend::named_at(address, "tls"), Backend::named_at(http, "http")];
    let udp = wire::Udp::at(address);
    let responder = Responder::at(free_address());
    responder.set_status(503);
    let manifests = |is_last_resort: bool| {
        let mut check = check_at(&responder);
        check["lastResort"] = is_last_resort.into();
        yaml![
            wire::ingress().spec("httpListen", plain.to_string()),
            Manifest::route("shop", [Rule::host(HOST).to("shop").action("httpPort", http.port())]),
            wire::deployment("shop", [address]).spec("healthCheck", check),
        ]
    };
    let gateway = Gateway::start(manifests(false));
    wait_for_state(&gateway, address, "unhealthy");
    let greetings = || {
        let client = Peer::connect(plain);
        client.send(get(HOST, "/"));
        [gateway.who_serves(HOST), client.greeting().unwrap_or_else(|| "nobody".to_owned())]
    };

    assert_eq!(greetings(), ["nobody"; 2]);
    wire::Udp::client(1, gateway.address).send(&wire::initial(b"first id", HOST));
    gateway.wait_for_outcome("connect_failed", 3);
    assert_eq!(gateway.metric("snigate_upstream_connects_total", &[]), 0);
    let reason = "no endpoint passes its health check";
    let status = gateway.json("/status");
    assert_eq!([0, 1, 2].map(|at| status["refused"][at]["reason"].clone()), [reason; 3]);
    gateway.ask(&["status", HOST]).exits(1).prints(&format!("is not served: {reason}")).prints("503");
    let share = || gateway.json(&format!("/explain?host={HOST}"))["destinations"][0]["shareNow"].take();
    assert_eq!(share(), 0.0);

    let next = Folder::with(manifests(true));
    gateway
        .ask(&["diff", "--config", next.path("config").to_str().unwrap()])
        .prints("healthCheck.lastResort");
    gateway.reload(manifests(true));
    assert_eq!(greetings(), ["tls", "http"]);
    let initial = wire::initial(b"other id", HOST);
    wire::Udp::client(2, gateway.address).send(&initial);
    udp.expect(&initial);
    assert_eq!(share(), 1.0);
    gateway.ask(&["status", HOST]).exits(1).prints("unhealthy");
}

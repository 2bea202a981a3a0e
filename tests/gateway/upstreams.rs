//! From a rule's destinations to a connected endpoint.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::harness::*;

const HOST: &str = "shop.test";

/// The one route `shop`, with `rule`.
fn route(rule: Rule) -> Manifest {
    Manifest::route("shop", [rule])
}

/// How many of `connections` each of `names` gets.
fn tally<const N: usize>(gateway: &Gateway, names: [&str; N], connections: usize) -> [usize; N] {
    let answers: Vec<_> = (0..connections).map(|_| gateway.who_serves(HOST)).collect();
    names.map(|name| answers.iter().filter(|answer| *answer == name).count())
}

#[test]
fn destinations_get_their_weighted_shares() {
    let stable = Backend::named("stable");
    let canary = Backend::named("canary");
    // No weight means 100, so the canary's share is a fifth.
    let gateway = Gateway::start(yaml![
        route(Rule::host(HOST).to("stable").weighted("canary", 25)),
        Manifest::deployment("stable", [stable.address]),
        Manifest::deployment("canary", [canary.address]),
    ]);

    let [to_stable, to_canary] = tally(&gateway, ["stable", "canary"], 600);

    assert_eq!(to_stable + to_canary, 600);
    // Six standard deviations around 120.
    assert!((61..=179).contains(&to_canary), "{to_canary} of 600");
}

#[test]
fn a_written_weight_of_zero_means_a_hundred() {
    let zero = Backend::named("zero");
    let full = Backend::named("full");
    let gateway = Gateway::start(yaml![
        route(Rule::host(HOST).weighted("zero", 0).weighted("full", 100)),
        Manifest::deployment("zero", [zero.address]),
        Manifest::deployment("full", [full.address]),
    ]);

    let [to_zero] = tally(&gateway, ["zero"], 100);

    assert!((20..=80).contains(&to_zero), "{to_zero} of 100");
    gateway.wait_for_log("weight");
}

#[test]
fn endpoints_take_turns() {
    let backends = ["a", "b", "c"].map(Backend::named);
    let gateway = Gateway::options().workers(1).start(yaml![
        route(Rule::host(HOST).to("shop")),
        Manifest::deployment("shop", backends.iter().map(|backend| backend.address)),
    ]);

    assert_eq!(tally(&gateway, ["a", "b", "c"], 30), [10, 10, 10]);
}

#[test]
fn the_port_comes_from_the_destination_then_the_endpoint_then_ports() {
    let [own, given, listed] = ["own", "given", "listed"].map(Backend::named);
    let [given_port, listed_port] = [&given, &listed].map(|backend| backend.address.port());
    let rules = [
        Rule::host("given.test").at_port("full", given_port),
        Rule::host("zero.test").at_port("full", 0),
        Rule::host("own.test").to("full"),
        Rule::host("listed.test").to("bare"),
    ];
    // Written by hand to keep the order of `ports`, whose first key is not its lowest.
    let deployment = |name, endpoint| {
        format!(
            "---\napiVersion: lowops.manifests.v1\nkind: DeploymentConfig\n\
             metadata: {{name: {name}}}\nspec:\n  endpoints: ['{endpoint}']\n  \
             ports: {{{listed_port}: tls, {given_port}: other, {}: lowest}}\n",
            free_address().port()
        )
    };
    let gateway = Gateway::start(yaml![
        Manifest::route("shop", rules),
        deployment("full", own.address.to_string()),
        deployment("bare", own.address.ip().to_string()),
    ]);

    assert_eq!(gateway.who_serves("given.test"), "given");
    assert_eq!(gateway.who_serves("zero.test"), "own");
    assert_eq!(gateway.who_serves("own.test"), "own");
    assert_eq!(gateway.who_serves("listed.test"), "listed");
}

#[test]
fn an_endpoint_may_be_a_dns_name() {
    let backend = Backend::named("local");
    let endpoint = format!("localhost:{}", backend.address.port());
    let gateway = Gateway::start(site("shop", HOST, endpoint));

    assert_eq!(tally(&gateway, ["local"], 5), [5]);
}

#[test]
fn a_name_added_by_a_reload_serves_its_first_connection() {
    let old = Backend::named("old");
    let new = Backend::named("new");
    let gateway = Gateway::start(site("shop", HOST, old.address));

    let endpoint = format!("localhost:{}", new.address.port());
    gateway.reload(site("shop", HOST, endpoint));

    assert_eq!(gateway.who_serves(HOST), "new");
}

#[test]
fn without_endpoints_the_manifests_name_is_looked_up() {
    let backend = Backend::named("local");
    let ports = json!({backend.address.port().to_string(): "tls"});
    let gateway = Gateway::start(yaml![
        route(Rule::host(HOST).to("localhost")),
        Manifest::new("DeploymentConfig", "localhost").spec("ports", ports),
    ]);

    assert_eq!(gateway.who_serves(HOST), "local");
}

#[test]
fn a_failed_dial_tries_the_next_endpoint() {
    let alive = Backend::named("alive");
    let gateway = Gateway::start(yaml![
        route(Rule::host(HOST).to("shop")),
        Manifest::deployment("shop", [free_address(), alive.address, free_address()]),
    ]);

    assert_eq!(tally(&gateway, ["alive"], 12), [12]);
}

#[test]
fn a_dead_destination_leaves_its_share_to_the_others() {
    let alive = Backend::named("alive");
    let gateway = Gateway::start(yaml![
        route(Rule::host(HOST).weighted("dead", 99).weighted("alive", 1)),
        Manifest::deployment("dead", [free_address()]),
        Manifest::deployment("alive", [alive.address]),
    ]);

    assert_eq!(tally(&gateway, ["alive"], 12), [12]);
}

#[test]
fn an_unanswered_dial_tries_the_next_endpoint() {
    let (silent, _filler) = Backend::unresponsive();
    let alive = Backend::named("alive");
    let endpoints = [silent.address, alive.address];
    let gateway = Gateway::options().workers(1).start(yaml![
        route(Rule::host(HOST).to("shop")),
        Manifest::deployment("shop", endpoints).spec("connectTimeout", "300ms"),
    ]);

    assert_eq!(tally(&gateway, ["alive"], 2), [2]);
}

#[test]
fn an_unanswered_dial_is_given_its_connect_timeout() {
    let (silent, _filler) = Backend::unresponsive();
    let gateway = Gateway::start(yaml![
        route(Rule::host(HOST).to("shop")),
        Manifest::deployment("shop", [silent.address]).spec("connectTimeout", "200ms"),
    ]);
    let start = Instant::now();

    assert_eq!(gateway.who_serves(HOST), "nobody");

    assert!(start.elapsed() >= Duration::from_millis(200));
    gateway.wait_for_outcome("connect_failed", 1);
}

#[test]
fn a_dead_route_does_not_fall_to_another() {
    let other = Backend::manual();
    let gateway = Gateway::start(yaml![site("shop", HOST, free_address()), site("any", "*", other.address),]);

    assert_eq!(gateway.who_serves(HOST), "nobody");

    let labels = [("route", "shop"), ("outcome", "connect_failed")];
    gateway.wait_for_metric("snigate_connections_total", &labels, 1);
    other.assert_not_dialled();
}

#[test]
fn an_endpoint_that_is_a_listener_is_refused_at_load() {
    let folder = Folder::with(site("shop", HOST, "127.0.0.1:8443"));
    for listen in ["127.0.0.1:8443", ":8443", "0.0.0.0:8443"] {
        let output = folder.snigate(&["check", "--listen", listen]);
        output.exits(1).says("listen");
    }
    let elsewhere = folder.snigate(&["check", "--listen", "127.0.0.1:9443"]);
    elsewhere.exits(0);

    let backend = Backend::named("shop");
    let gateway = Gateway::start(site("shop", HOST, backend.address));
    gateway.reload_refused(site("shop", HOST, gateway.address));
    assert_eq!(gateway.who_serves(HOST), "shop");
}

#[test]
fn a_name_that_resolves_to_a_listener_is_not_dialled() {
    // To the manifest this is a name like any other, unlike `localhost`, which is caught at load.
    const NAME: &str = "here.test";
    let dns = Nameserver::start();
    dns.answer(NAME, &[[127, 0, 0, 1]]);
    let port = free_address().port();
    let address = ([127, 0, 0, 1], port).into();
    let backend = Backend::named("blog");
    // The limit bounds the loop, should there be one.
    let gateway =
        Gateway::options().ulimit("-n 128").args(&["--nameserver", &dns.address.to_string()]).start(yaml![
            Manifest::ingress("edge").listen([address]),
            site("shop", HOST, format!("{NAME}:{port}")),
            site("blog", "blog.test", format!("{NAME}:{}", backend.address.port())),
        ]);

    assert_eq!(Gateway::who_answers(address, &Hello::to("blog.test")), "blog");
    assert_eq!(Gateway::who_answers(address, &Hello::to(HOST)), "nobody");

    gateway.wait_for_outcome("connect_failed", 1);
    gateway.wait_for_metric("snigate_active_connections", &[], 0);
    assert_eq!(gateway.metric("snigate_connections_total", &[("route", "shop")]), 1);
}

#[test]
fn a_dead_endpoints_share_is_spread_over_the_others() {
    let [a, b] = ["a", "b"].map(Backend::named);
    let endpoints = [free_address(), a.address, b.address];
    let gateway =
        Gateway::start(yaml![route(Rule::host(HOST).to("shop")), Manifest::deployment("shop", endpoints)]);
    let [to_a, to_b] = tally(&gateway, ["a", "b"], 300);
    assert!(to_a + to_b == 300 && to_a > 110 && to_b > 110, "{to_a} and {to_b}");
}

//! The admin address and its metrics.

use crate::harness::*;

const HOST: &str = "shop.test";
const CONNECTIONS: &str = "snigate_connections_total";

on_every_path!(bytes_are_counted_exactly_while_the_connection_lives);

#[test]
fn the_admin_address_answers_probes_and_is_read_only() {
    let gateway = Gateway::start(site("shop", HOST, free_address()));

    assert_eq!(gateway.status_of("/healthz"), 200);
    assert_eq!(gateway.status_of("/readyz"), 200);
    assert_eq!(gateway.status_of("/nothing-here"), 404);
    assert_eq!(http(gateway.admin, "POST", "/metrics").unwrap().status, 405);
}

#[test]
fn a_stuck_admin_client_blocks_no_other() {
    let gateway = Gateway::start(site("shop", HOST, free_address()));

    let stuck = Peer::connect(gateway.admin);
    stuck.send("GET /met");

    assert_eq!(gateway.status_of("/metrics"), 200);
}

fn bytes_are_counted_exactly_while_the_connection_lives(path: RelayPath) {
    let backend = Backend::manual();
    let manifests = site("shop", HOST, backend.address);
    let gateway = Gateway::options().relay(path).start(manifests);
    let expect_counted = |direction, bytes: usize| {
        let labels = [("ingress", "default"), ("route", "shop"), ("direction", direction)];
        gateway.wait_for_metric("snigate_bytes_total", &labels, bytes as u64);
    };
    let hello = Hello::to(HOST).bytes().len();
    let (client, server) = gateway.link(HOST, &backend);

    client.deliver(&noise(100), &server);
    server.deliver(&noise(3 * MIB), &client);
    expect_counted("in", hello + 100);
    expect_counted("out", lab::greeting().len() + 3 * MIB);

    server.deliver(&noise(7), &client);
    drop((client, server));
    gateway.wait_for_outcome("closed", 1);
    expect_counted("in", hello + 100);
    expect_counted("out", lab::greeting().len() + 3 * MIB + 7);
}

#[test]
fn a_connection_is_active_until_it_is_counted() {
    let backend = Backend::manual();
    let gateway = Gateway::start(site("shop", HOST, backend.address));
    let ingress = [("ingress", "default")];

    let links: Vec<_> = (0..5).map(|_| gateway.link(HOST, &backend)).collect();
    gateway.wait_for_metric("snigate_active_connections", &ingress, 5);
    assert_eq!(gateway.metric(CONNECTIONS, &[]), 0);

    drop(links);
    gateway.wait_for_metric("snigate_active_connections", &ingress, 0);
    gateway.wait_for_metric(CONNECTIONS, &ingress, 5);
}

#[test]
fn each_connection_has_one_outcome_under_its_full_route_name() {
    let backend = Backend::manual();
    let gateway = Gateway::start(yaml![
        Manifest::ingress("edge"),
        Manifest::route("shop", [Rule::host(HOST).to("shop")]).meta("project", "retail"),
        Manifest::deployment("shop", [backend.address]),
        site("dead", "dead.test", free_address()),
    ]);

    drop(gateway.link(HOST, &backend));
    let (client, server) = gateway.link(HOST, &backend);
    client.reset();
    server.expect_hang_up();
    gateway.open(Hello::to("dead.test").bytes()).rest();
    gateway.open(Hello::to("stranger.test").bytes()).rest();
    gateway.open(Hello::to("bad name").bytes()).rest();
    gateway.open("GET /").rest();
    drop(Peer::connect(gateway.address));

    let expected = [
        ("retail/shop", "closed"),
        ("retail/shop", "reset"),
        ("dead", "connect_failed"),
        ("", "no_route"),
        ("", "bad_hello"),
        ("", "not_tls"),
        ("", "no_hello"),
    ];
    for (route, outcome) in expected {
        let labels = [("ingress", "edge"), ("route", route), ("outcome", outcome)];
        gateway.wait_for_metric(CONNECTIONS, &labels, 1);
    }
    assert_eq!(gateway.metric(CONNECTIONS, &[]), expected.len() as u64);
    gateway.wait_for_metric("snigate_active_connections", &[], 0);
}

#[test]
fn no_label_comes_from_the_wire() {
    let backend = Backend::named("apps");
    let gateway = Gateway::start(site("apps", "*.apps.test", backend.address));

    assert_eq!(gateway.who_serves("from-the-wire.apps.test"), "apps");
    assert_eq!(gateway.who_serves("from-the-wire.test"), "nobody");

    gateway.wait_for_metric(CONNECTIONS, &[], 2);
    let scrape = http(gateway.admin, "GET", "/metrics").unwrap().body;
    assert!(!scrape.contains("from-the-wire"), "{scrape}");
}

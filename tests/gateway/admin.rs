//! The admin address and its metrics.

use crate::hand_over::Service;
use crate::harness::*;
use crate::plain_http::Answer;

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
fn a_web_page_cannot_read_the_admin_address_by_rebinding_its_name() {
    let gateway =
        Gateway::options().args(&["--admin-host=Gateway.Test."]).start(site("shop", HOST, free_address()));
    let ask = |target: &str, hosts: &[&str]| {
        let headers: String = hosts.iter().map(|host| format!("Host: {host}\r\n")).collect();
        Answer::to(&Peer::connect(gateway.admin), format!("GET {target} HTTP/1.1\r\n{headers}\r\n"))
    };

    for host in [
        "192.0.2.1",
        "192.0.2.1:1",
        "[::1]",
        "[2001:db8::1]:9901",
        "localhost",
        "LocalHost.:9901",
        "gateway.test:80",
        "GATEWAY.test.",
    ] {
        assert_eq!(ask("/status", &[host]).status, 200, "{host}");
    }
    for host in [
        "any.example",
        "localhost.any.example",
        "a.localhost",
        "127.0.0.1.any.example:9901",
        "a.gateway.test",
    ] {
        assert_eq!(ask("/status", &[host]).status, 403, "{host}");
    }
    for hosts in
        [&[][..], &[""], &["localhost", "localhost"], &["localhost:80@any.example"], &["localhost.."], &["é"]]
    {
        assert_eq!(ask("/status", hosts).status, 400, "{hosts:?}");
    }
    for (target, status) in [("/status", 200), ("http://any.example/status", 403)] {
        let without_host = format!("GET {target} HTTP/1.0\r\n\r\n");
        assert_eq!(Answer::to(&Peer::connect(gateway.admin), without_host).status, status);
    }
    assert_eq!(ask("http://any.example/status", &["localhost"]).status, 403);
    assert_eq!(ask("http://localhost/status", &["any.example"]).status, 403);
    assert_eq!(ask("http://gateway.test/status", &["gateway.test"]).status, 200);

    for path in ["/", "/status", "/connections", "/drained", "/wait", "/explain", "/host", "/config"] {
        let refusal = ask(path, &["Any.Example:9901"]);
        assert!(refusal.status == 403 && refusal.body.contains("`--admin-host any.example`"), "{refusal:?}");
    }
    for path in ["/metrics", "/healthz", "/readyz"] {
        assert_eq!([ask(path, &["any.example"]).status, ask(path, &[]).status], [200; 2], "{path}");
    }
}

#[test]
fn commands_are_answered_where_the_admin_address_is_written_as_a_name() {
    let folder = Folder::with(site("shop", HOST, free_address()));
    let admin = format!("--admin=localhost:{}", free_address().port());
    let listen = format!("--listen={}", free_address());
    let _gateway = Process::spawn(snigate().current_dir(folder.path("")).args(["run", &listen, &admin]));
    for command in ["wait", "status", "connections"] {
        folder.snigate(&[command, &admin]).exits(0);
    }
}

#[test]
fn the_metrics_address_serves_three_paths_and_stays_open_through_an_upgrade() {
    let metrics = free_address();
    let options = Gateway::options().args(&[&format!("--metrics={metrics}")]);
    let mut service = Service::start(options, site("shop", HOST, free_address()));
    let status = |path| http(metrics, "GET", path).unwrap().status;
    let check = || {
        assert_eq!(["/metrics", "/healthz", "/readyz"].map(status), [200; 3]);
        assert_eq!(
            ["/", "/status", "/connections", "/drained", "/wait", "/explain", "/host", "/config"].map(status),
            [404; 8]
        );
    };
    check();
    std::thread::scope(|scope| {
        let upgrade = scope.spawn(|| service.upgrade());
        while !upgrade.is_finished() {
            assert_eq!(status("/readyz"), 200);
        }
    });
    check();

    let second =
        ["run", "--admin=off", &format!("--listen={}", free_address()), &format!("--metrics={metrics}")];
    service.gateway.folder.snigate(&second).exits(1).says("`--metrics ADDR`");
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

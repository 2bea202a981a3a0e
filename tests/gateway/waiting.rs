//! `snigate wait`

use std::io::Write;

use serde_json::json;

use crate::hand_over::Service;
use crate::harness::*;
use crate::quic::wire::{self, Udp};

const HOST: &str = "shop.test";

on_every_path!(a_drain_is_over_when_the_last_connection_has_ended);

#[test]
fn it_returns_with_the_verdict_on_the_files_as_they_are() {
    let backends = ["a", "b"].map(|name| (name, Backend::named(name)));
    let gateway = Gateway::start(site("shop", HOST, backends[0].1.address));
    for (name, backend) in backends.iter().cycle().skip(1).take(10) {
        gateway.folder.write(Folder::MAIN, site("shop", HOST, backend.address));
        assert_eq!(gateway.json("/wait")["live"], true);
        assert_eq!(gateway.who_serves(HOST), *name);
    }

    let same = site("shop", HOST, backends[0].1.address);
    gateway.folder.write(Folder::MAIN, &same);
    gateway.ask(&["wait"]).exits(0).prints("live: generation 11");

    for _ in 0..2 {
        gateway.folder.write(Folder::MAIN, same.replace("TlsRoute", "TlsRout"));
        gateway.ask(&["wait"]).exits(1).reports("TlsRout").reports("generation 11 is served");
    }
    assert_eq!(gateway.ask(&["wait", "--json"]).exits(1).json()["live"], false);
    gateway.folder.write(Folder::MAIN, &same);
    gateway.ask(&["wait"]).exits(0);
}

#[test]
fn a_skipped_file_is_not_live() {
    let gateway = Gateway::options().args(&["--on-error=skip"]).start(site("shop", HOST, "127.0.0.1:1"));
    gateway.folder.write("config/tenant.yaml", "kind: [");
    gateway.ask(&["wait"]).exits(1).reports("tenant.yaml");
}

#[test]
fn it_gives_up_on_an_open_file_and_on_a_missing_gateway() {
    let gateway = Gateway::start(site("shop", HOST, "127.0.0.1:1"));
    let mut file = std::fs::File::create(gateway.folder.path("config/new.yaml")).unwrap();
    file.write_all(site("new", "new.test", "127.0.0.1:1").as_bytes()).unwrap();
    gateway.ask(&["wait"]).exits(1).reports("still being written");
    drop(file);
    gateway.ask(&["wait"]).exits(0);
    assert_eq!(gateway.json("/status")["routeCount"], 2);

    let admin = free_address().to_string();
    gateway.folder.snigate(&["wait", "--timeout=200ms", "--admin", &admin]).exits(1).says("no verdict");
}

#[test]
fn across_an_upgrade_the_new_process_answers() {
    let gateway = Gateway::options().args(&["--pid-file=pid"]).start(site("shop", HOST, "127.0.0.1:1"));
    let main = Main(gateway.folder.path("pid"));
    for _ in 0..3 {
        let old = gateway.json("/wait")["pid"].clone();
        main.signal(Signal::USR2);
        assert_ne!(gateway.ask(&["wait", "--json"]).exits(0).json()["pid"], old);
    }
}

#[test]
fn it_prints_the_warnings_of_the_load() {
    let gateway = Gateway::start(site("shop", HOST, "127.0.0.1:1"));
    assert_eq!(gateway.ask(&["wait"]).exits(0).stderr, "");

    let route = Manifest::route("blog", [Rule::host("blog.test").weighted("shop", 0)]);
    gateway.folder.write("config/blog.yaml", route.to_string());
    gateway.ask(&["wait"]).exits(0).reports("warning: ").reports("blog.yaml").reports("drain: true");
    let verdict = gateway.ask(&["wait", "--json"]).exits(0).json();
    assert_eq!(verdict["warningCount"], 1);
    assert_eq!(verdict["warnings"], gateway.json("/status")["config"]["warnings"]);
}

#[test]
fn a_failed_upgrade_fails_it_until_the_next_reload_or_upgrade() {
    let mut service = Service::start(Gateway::options(), site("shop", HOST, "127.0.0.1:1"));
    let gateway = &service.gateway;
    service.install("exit 7");
    let fail_upgrade = |count| {
        service.main.signal(Signal::USR2);
        wait_for("failed upgrades", count, || gateway.process.stderr().matches("the upgrade failed").count());
        for _ in 0..2 {
            gateway
                .ask(&["wait"])
                .exits(1)
                .reports("error: the latest upgrade failed")
                .reports("exit status: 7");
        }
    };

    // Files that are saved as part of the same deploy are no later reload.
    gateway.folder.write(Folder::MAIN, site("shop", HOST, "127.0.0.1:2"));
    fail_upgrade(1);
    gateway.folder.write(Folder::MAIN, site("shop", HOST, "127.0.0.1:3"));
    gateway.ask(&["wait"]).exits(0).reports("warning: the latest upgrade failed");

    fail_upgrade(2);
    gateway.expect_reload("ok", |_| service.main.signal(Signal::HUP));
    gateway.ask(&["wait"]).exits(0).reports("warning: the latest upgrade failed");

    fail_upgrade(3);
    gateway.folder.link("snigate", BINARY);
    service.upgrade();
    assert_eq!(service.gateway.ask(&["wait"]).exits(0).stderr, "");
}

/// `wait --drained`, which gives up after a second.
fn drained(gateway: &Gateway, endpoint: impl std::fmt::Display) -> Output {
    gateway.ask(&["wait"]).exits(0);
    gateway.ask(&["wait", "--timeout=1s", &format!("--drained={endpoint}")])
}

fn a_drain_is_over_when_the_last_connection_has_ended(path: RelayPath) {
    let backend = Backend::manual();
    let endpoint = backend.address.to_string();
    let gateway = Gateway::options().relay(path).start(site("shop", HOST, &endpoint));
    drained(&gateway, &endpoint).exits(1).says("is not draining in `shop`");
    drained(&gateway, "192.0.2.1:443").exits(1).says("knows no endpoint `192.0.2.1:443`");
    let link = gateway.link(HOST, &backend);

    let deployment =
        Manifest::deployment("shop", [&endpoint, "192.0.2.1:443"]).spec("drain", [endpoint.as_str()]);
    gateway.reload(yaml![Manifest::route("shop", [Rule::host(HOST).to("shop")]), deployment]);
    let args = ["wait", "--timeout=0s", "--drained", &endpoint, "--admin", &gateway.admin.to_string()];
    let mut waiting = Process::spawn(snigate().args(args));
    wait_until("it to wait", || waiting.stderr().contains("still has 1 connection"));
    drop(link);

    assert!(waiting.wait().success());
    assert!(waiting.stdout().ends_with(&format!("drained: {endpoint}\n")));
    assert_eq!(gateway.ask(&["wait", "--json", "--drained", &endpoint]).exits(0).json()["drained"], true);
}

#[test]
fn plain_http_and_other_protocols_hold_up_a_drain_at_their_own_ports() {
    let http = Backend::manual();
    let ssh = Backend::manual();
    let plain = free_address();
    let endpoint = format!("{}:1", http.address.ip());
    let with = |deployment: Manifest| {
        let ingress = Manifest::ingress("edge")
            .spec("httpListen", [plain.to_string()])
            .spec("nonTls", json!({"deploymentConfig": "shop", "port": ssh.address.port()}));
        let rule = Rule::host(HOST).to("shop").action("httpPort", http.address.port());
        yaml![ingress, Manifest::route("shop", [rule]), deployment]
    };
    let serving = Manifest::deployment("shop", [&endpoint]);
    let draining = serving.clone().spec("drain", [endpoint.as_str()]);
    let removed = Manifest::deployment("shop", ["192.0.2.1:1"]);
    let gateway = Gateway::start(with(serving.clone()));

    for (address, backend, opening) in [
        (plain, &http, format!("GET / HTTP/1.1\r\nHost: {HOST}\r\n\r\n")),
        (gateway.address, &ssh, "SSH-2.0-client\r\n".to_owned()),
    ] {
        let client = Peer::connect(address);
        client.send(&opening);
        let server = backend.accept();
        server.expect(&opening);
        for deployment in [&draining, &removed] {
            gateway.reload(with(deployment.clone()));
            drained(&gateway, &endpoint).exits(1).says("still has 1 connection");
            gateway.ask(&["connections", "--endpoint", &endpoint]).prints("open connections: 1");
        }
        drop((client, server));
        gateway.ask(&["wait", "--drained", &endpoint]).exits(0);
        gateway.reload(with(serving.clone()));
    }
}

#[test]
fn plain_http_holds_up_the_drain_of_an_endpoint_that_was_removed_before_an_upgrade() {
    let tls = Backend::manual();
    let http = Backend::manual();
    let plain = free_address();
    let endpoint = tls.address.to_string();
    let with = |endpoint: &str| {
        let ingress = Manifest::ingress("edge").spec("httpListen", [plain.to_string()]);
        let rule = Rule::host(HOST).to("shop").action("httpPort", http.address.port());
        yaml![ingress, Manifest::route("shop", [rule]), Manifest::deployment("shop", [endpoint])]
    };
    let mut service = Service::start(Gateway::options(), with(&endpoint));
    let link = service.gateway.link(HOST, &tls);
    let client = Peer::connect(plain);
    let request = format!("GET / HTTP/1.1\r\nHost: {HOST}\r\n\r\n");
    client.send(&request);
    let server = http.accept();
    server.expect(&request);

    service.gateway.reload(with("192.0.2.1:1"));
    service.upgrade();

    let gateway = &service.gateway;
    drained(gateway, &endpoint).exits(1).says("still has 2 connections");
    drop(link);
    wait_for("the TLS connection to end", json!(1), || gateway.json("/connections")["total"].take());
    drained(gateway, &endpoint).exits(1).says("still has 1 connection");
    drop((client, server));
    gateway.ask(&["wait", "--drained", &endpoint]).exits(0);
}

#[test]
fn a_quic_session_holds_up_a_drain() {
    let backend = Udp::backend();
    let endpoint = backend.address().to_string();
    let gateway =
        Gateway::options().args(&["--control=control"]).start(wire::shop(wire::ingress(), backend.address()));
    Udp::client(1, gateway.address).establish(HOST, b"backend1", &backend);

    let deployment = wire::deployment("shop", [&endpoint]).spec("drain", [endpoint.as_str()]);
    gateway.reload(yaml![
        wire::ingress(),
        Manifest::route("shop", [Rule::host(HOST).to("shop")]),
        deployment
    ]);

    drained(&gateway, &endpoint).exits(1).says("still has 1 connection");
    gateway
        .ask(&["connections", "--cut", "--control=control", "--endpoint", &endpoint])
        .exits(0)
        .prints("cut: 1");
    gateway.ask(&["wait", "--drained", &endpoint]).exits(0);
}

#[test]
fn an_endpoint_is_draining_only_once_no_backend_can_give_it_a_connection() {
    let name = "localhost:1";
    let with = |blog: Rule| {
        yaml![
            Manifest::route("shop", [Rule::host(HOST).to("shop"), blog]),
            Manifest::deployment("shop", [name]).spec("drain", [name]),
            Manifest::deployment("blog", ["127.0.0.1:1"]),
        ]
    };
    let blog = Rule::host("blog.test").to("blog");
    let gateway = Gateway::start(with(blog.clone()));
    let open_in = || gateway.json(&format!("/drained?endpoint={name}"))["notDrainingIn"].take();
    wait_for("the name to resolve", json!(["blog"]), open_in);
    drained(&gateway, "127.0.0.1").exits(1).says("is not draining in `blog`");

    gateway.reload(with(blog.marked("drain")));
    for endpoint in [name, "LocalHost", "127.0.0.1:1"] {
        gateway.ask(&["wait", "--drained", endpoint]).exits(0);
    }
}

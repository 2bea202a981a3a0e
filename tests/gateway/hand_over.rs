//! Connections and state that move to the new process in an upgrade.

mod faults;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::*;

const HOST: &str = "shop.test";

/// A gateway that was started by a link, which a test may point at another program.
pub struct Service {
    /// Dropped first, while the gateway's folder still has the pid file.
    pub main: Main,
    pub gateway: Gateway,
}

impl Service {
    pub fn start(options: Options, manifests: impl AsRef<[u8]>) -> Self {
        Self::start_program(BINARY, options, manifests)
    }

    pub fn start_program(program: &str, options: Options, manifests: impl AsRef<[u8]>) -> Self {
        let folder = Folder::with(manifests);
        folder.link("snigate", program);
        let options = options
            .args(&["--pid-file=pid", "--access-log=log"])
            .command(Command::new(folder.path("snigate")));
        Self { main: Main(folder.path("pid")), gateway: options.start_in(folder) }
    }

    /// Returns once the first process has ended, and another answers.
    pub fn upgrade(&mut self) {
        self.main.upgrade();
        assert!(self.gateway.process.wait().success());
        assert_eq!(self.gateway.ask(&["wait", "--json"]).exits(0).json()["pid"], self.main.pid().unwrap());
    }

    pub fn install(&self, script: &str) {
        let folder = &self.gateway.folder;
        folder.replace("script", format!("#!/bin/bash\n{script}\n"));
        fs::set_permissions(folder.path("script"), fs::Permissions::from_mode(0o755)).unwrap();
        folder.link("snigate", "script");
    }

    /// How many upgrades have worked, and how many have failed.
    pub fn upgrades(&self) -> [u64; 2] {
        ["ok", "failed"].map(|result| self.gateway.metric("snigate_upgrades_total", &[("result", result)]))
    }

    pub fn wait_for_open(&self, count: u64) {
        self.gateway.wait_for_metric("snigate_active_connections", &[], count);
    }
}

fn bytes_held_for_a_slow_reader_arrive(path: RelayPath) {
    let backend = Backend::manual();
    let mut service = Service::start(Gateway::options().relay(path), site("shop", HOST, backend.address));
    let (client, server) = service.gateway.link(HOST, &backend);
    let up = client.fill(flood());
    let down = server.fill(&flood()[7..]);
    service.upgrade();
    server.expect(&up[..MIB.min(up.len())]);
    service.upgrade();
    server.expect(&up[MIB.min(up.len())..]);
    client.expect(down);
    client.fin();
    server.expect_rest("", End::Fin);
    drop(server);
    client.expect_rest("", End::Fin);

    let line = &service.gateway.logged("log", 1)[0];
    let bytes_out = lab::greeting().len() + down.len();
    let whole_life = json!(["closed", "client", Hello::to(HOST).bytes().len() + up.len(), bytes_out]);
    assert_eq!(json!([line["outcome"], line["endedBy"], line["bytesIn"], line["bytesOut"]]), whole_life);
    assert_eq!(service.gateway.metric("snigate_bytes_total", &[("direction", "out")]), bytes_out as u64);
}

on_every_path!(bytes_held_for_a_slow_reader_arrive);

#[test]
fn a_connection_moves_at_every_stage() {
    let backend = Backend::manual();
    let (slow, filler) = Backend::unresponsive();
    let slow_site = yaml![
        Manifest::route("slow", [Rule::host("slow.test").to("slow")]),
        Manifest::deployment("slow", [slow.address]).spec("connectTimeout", "20s")
    ];
    let mut service =
        Service::start(Gateway::options(), yaml![site("shop", HOST, backend.address), slow_site]);
    let gateway = &service.gateway;
    let hello = Hello::to(HOST).bytes();
    let slow_hello = Hello::to("slow.test").bytes();
    let (half_closed, its_server) = gateway.link(HOST, &backend);
    half_closed.fin();
    its_server.expect_rest("", End::Fin);
    let (to_reset, resetting) = gateway.link(HOST, &backend);
    resetting.deliver(b"x", &to_reset);
    let half_read = gateway.open(&hello[..20]);
    let dialing = gateway.open(&slow_hello);
    service.wait_for_open(4);
    let ids = |gateway: &Gateway| {
        Vec::from_iter(
            gateway.json("/connections")["connections"]
                .as_array()
                .unwrap()
                .iter()
                .map(|open| open["id"].clone()),
        )
    };
    let before = ids(gateway);

    service.upgrade();
    assert_eq!(ids(&service.gateway), before);
    its_server.send("late");
    drop(its_server);
    half_closed.expect_rest("late", End::Fin);
    resetting.reset();
    to_reset.expect_rest("", End::Reset);
    half_read.send(&hello[20..]);
    backend.accept().expect(&hello);
    drop((slow.accept(), filler));
    let server = slow.accept();
    server.expect(&slow_hello);
    server.deliver(b"answer", &dialing);
}

#[test]
fn a_proxy_header_half_read_still_names_the_client() {
    let backend = Backend::manual();
    let ingress = Manifest::ingress("default").spec("acceptProxyProtocol", ["127.0.0.0/8"]);
    let mut service = Service::start(Gateway::options(), yaml![ingress, site("shop", HOST, backend.address)]);
    let header = "PROXY TCP4 192.0.2.7 192.0.2.1 5000 443\r\n";
    let hello = Hello::to(HOST).bytes();
    let clients = [10, header.len()].map(|sent| (service.gateway.open(&header[..sent]), sent));
    service.wait_for_open(2);
    service.upgrade();
    let _servers = clients.each_ref().map(|(client, sent)| {
        client.send([&header.as_bytes()[*sent..], &hello].concat());
        let server = backend.accept();
        server.expect(&hello);
        server
    });
    assert_eq!(service.gateway.json("/connections?client=192.0.2.7")["total"], 2);
}

#[test]
fn an_idle_clock_runs_on_through_upgrades() {
    let backend = Backend::manual();
    let route = Manifest::route("shop", [Rule::host(HOST).to("shop").idle_timeout("2s")]);
    let mut service =
        Service::start(Gateway::options(), yaml![route, Manifest::deployment("shop", [backend.address])]);
    let (client, server) = service.gateway.link(HOST, &backend);
    server.deliver(b"x", &client);
    // Were the clock to start anew each time, this would never end.
    wait_until("the idle timeout", || {
        service.upgrade();
        service.gateway.metric("snigate_connections_total", &[("outcome", "idle_timeout")]) == 1
    });
    client.expect_rest("", End::Reset);
}

#[test]
fn limits_and_counters_carry_over_and_so_does_a_removed_endpoint() {
    let old = Backend::manual();
    let new = Backend::named("new");
    let manifests = |backend: &Backend| {
        let rule = Rule::host(HOST).to("shop").action("maxConnections", 1);
        yaml![Manifest::route("shop", [rule]), Manifest::deployment("shop", [backend.address])]
    };
    let mut service = Service::start(Gateway::options(), manifests(&old));
    let (client, server) = service.gateway.link(HOST, &old);
    server.deliver(b"x", &client);
    service.gateway.who_serves("typo.test");
    service.gateway.reload(manifests(&new));

    service.upgrade();
    let gateway = &service.gateway;
    assert_eq!(gateway.who_serves(HOST), "nobody");
    gateway.wait_for_outcome("no_route", 1);
    gateway.wait_for_outcome("over_limit", 1);
    let status = gateway.json("/status");
    assert_eq!(status["refused"][1]["sni"], "typo.test");
    let removed = &status["endpoints"][1];
    assert_eq!(
        json!([removed["address"], removed["state"], removed["activeConnections"]]),
        json!([old.address, "removed", 1])
    );
    drop((client, server));
    gateway.wait_until_served_by(HOST, "new");
    assert_eq!(gateway.json("/status")["endpointCount"], 1);
}

#[test]
fn dns_answers_and_health_carry_over() {
    let backend = Backend::named("shop");
    let nameserver = Nameserver::start();
    nameserver.answer("shop.internal", &[[127, 0, 0, 1]]);
    let sick = Manifest::deployment("sick", [free_address()])
        .spec("healthCheck", json!({"interval": "1h", "unhealthyThreshold": 1}));
    let manifests = yaml![
        site("shop", HOST, format!("shop.internal:{}", backend.address.port())),
        Manifest::route("sick", [Rule::host("sick.test").to("sick")]),
        sick
    ];
    let mut service = Service::start(
        Gateway::options().args(&["--nameserver", &nameserver.address.to_string()]),
        manifests,
    );
    let state = |gateway: &Gateway| gateway.json("/status?q=sick")["endpoints"][0]["state"].clone();
    service.gateway.wait_until_served_by(HOST, "shop");
    wait_for("the check", Value::from("unhealthy"), || state(&service.gateway));
    nameserver.fail();
    let traffic = Traffic::connections(service.gateway.address, HOST);
    service.upgrade();
    assert_eq!(state(&service.gateway), "unhealthy");
    traffic.finish();
}

#[test]
fn an_enforced_host_stays_open() {
    let workload = plain_workload();
    let address = free_address();
    let mut service = Service::start(
        Gateway::options().builtin_ca(),
        Domain::new("api", "api.test").enforced().at(address),
    );
    let gateway = &service.gateway;
    wait_until("the certificate", || gateway.pair_folder("api").join("tls.crt").exists());
    let root = gateway.builtin_root();
    let sidecar = Sidecar::start_at(
        address,
        &gateway.pair_folder("api"),
        &workload,
        &["--client-ca", &root.to_string_lossy(), "--allow=*"],
    );
    gateway.wait_for_domain("api", "Ready", "");
    // No new probe can be answered, so only the old verdict can admit a client.
    sidecar.process.while_stopped(|| {
        service.upgrade();
        let _client = service.gateway.open(Hello::to("api.test").bytes());
        service.gateway.wait_for_metric("snigate_endpoint_active_connections", &[], 1);
    });
}

#[test]
fn a_new_process_that_fails_before_the_commit_takes_nothing_with_it() {
    let backend = Backend::manual();
    let mut service = Service::start(Gateway::options(), site("shop", HOST, backend.address));
    let (client, server) = service.gateway.link(HOST, &backend);
    let held = server.fill(flood());
    let half_read = service.gateway.open(&Hello::to(HOST).bytes()[..20]);
    service.wait_for_open(2);

    // Each accepts the format and says that it is ready. One then reads up to the last message and dies, and one hangs.
    let ready = r"printf '\001r' >&$SNIGATE_UPGRADE_READY";
    let endings = [
        (
            "while read -rd: -u$SNIGATE_UPGRADE_READY word; do [[ $word = *last_id* ]] && exit 7; done",
            "exit status: 7",
        ),
        ("exec sleep 600", "didn't answer in time"),
    ];
    for (ending, cause) in endings {
        service.install(&format!("{ready}; {ending}"));
        service.main.signal(Signal::USR2);
        service.gateway.wait_for_log(cause);
        service.gateway.ask(&["wait"]).exits(1).reports(cause);
        client.deliver(b"still here", &server);
    }

    service.gateway.folder.link("snigate", BINARY);
    service.upgrade();
    client.expect(held);
    drop((client, server, half_read));
    service.gateway.logged("log", 2);
}

#[test]
fn a_new_process_of_format_1_that_stalls_after_the_commit_costs_only_the_connections() {
    let backend = Backend::manual();
    let service = Service::start(Gateway::options(), site("shop", HOST, backend.address));
    let (client, server) = service.gateway.link(HOST, &backend);
    server.deliver(b"x", &client);
    service.install(r"printf '\001ra' >&$SNIGATE_UPGRADE_READY; exec sleep 600");
    service.main.signal(Signal::USR2);
    // It may have read from them, so to go on could leave a hole in a stream.
    client.expect_rest("", End::Reset);
    let (later, its_server) = service.gateway.link(HOST, &backend);
    its_server.deliver(b"still accepting", &later);
}

#[test]
fn without_a_format_in_common_the_upgrade_fails_and_the_old_process_serves_on() {
    let backend = Backend::manual();
    let service = Service::start(Gateway::options(), site("shop", HOST, backend.address));
    let (client, server) = service.gateway.link(HOST, &backend);
    service.install("printf '!' >&$SNIGATE_UPGRADE_READY; exec sleep 600");
    service.main.signal(Signal::USR2);
    service.gateway.wait_for_log("no hand-over format in common");
    server.deliver(b"still here", &client);
    let (later, its_server) = service.gateway.link(HOST, &backend);
    its_server.deliver(b"still accepting", &later);
    assert_eq!(service.upgrades(), [0, 1]);
}

#[test]
fn upgrades_are_counted_from_the_start_and_through_upgrades() {
    let mut service = Service::start(Gateway::options(), site("shop", HOST, free_address()));
    let metrics = http(service.gateway.admin, "GET", "/metrics").unwrap().body;
    for result in ["ok", "failed"] {
        assert!(metrics.contains(&format!("snigate_upgrades_total{{result=\"{result}\"}} 0\n")), "{metrics}");
    }
    service.gateway.folder.link("snigate", "missing");
    service.main.signal(Signal::USR2);
    wait_for("the failure", [0, 1], || service.upgrades());
    service.gateway.folder.link("snigate", BINARY);
    service.upgrade();
    assert_eq!(service.upgrades(), [1, 1]);
    service.upgrade();
    wait_for("the second upgrade", [2, 1], || service.upgrades());
}

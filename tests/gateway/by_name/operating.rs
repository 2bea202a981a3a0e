//! What the commands show of a backend by name, and its connections across reloads and upgrades.

use super::*;
use crate::draining::endpoint;
use crate::hand_over::Service;
use crate::quic::wire::Udp;

const OPEN: &str = "snigate_endpoint_active_connections";

#[track_caller]
fn listed(gateway: &Gateway, endpoint: impl Display) -> Value {
    gateway.ask(&["connections", "--json", &format!("--endpoint={endpoint}")]).exits(0).json()["total"].take()
}

#[test]
fn connections_outlive_an_upgrade_and_their_backend_and_stay_in_sight() {
    let [address] = addresses();
    let _server = Backend::named_at(address, "server");
    let udp = Udp::at(address);
    let dns = all_names_at(address);
    let ingress = every_protocol(free_address());
    let mut service =
        Service::start(asking(dns.address), yaml![ingress, sites(sni_at(address).spec("quic", true))]);
    let held = hold(&service.gateway, HOST);
    let session = Udp::client(1, service.gateway.address);
    session.establish("quic.sites.test", b"by a name", &udp);
    let check = |gateway: &Gateway| {
        held.deliver(b"echo", &held);
        session.chat(b"by a name", &udp);
        assert_eq!([listed(gateway, address), listed(gateway, address.ip())], [2, 2]);
        let row = endpoint(gateway, address);
        assert_eq!(json!([row["state"], row["activeConnections"]]), json!(["by name", 2]));
        assert_eq!(gateway.metric(OPEN, &[("endpoint", "by name")]), 2);
        let metrics = http(gateway.admin, "GET", "/metrics").unwrap().body;
        assert!(!metrics.contains("sites.test") && !metrics.contains(&address.to_string()), "{metrics}");
    };
    check(&service.gateway);
    service.upgrade();
    let gateway = &service.gateway;
    check(gateway);
    assert_eq!(listed(gateway, format!("$sni:{}", address.port())), 2);

    gateway.reload(yaml![ingress, sites(sni_at(address).spec("quic", true).spec("reach", ["public"]))]);
    assert_denied(fate(gateway, HOST), "loopback");
    check(gateway);
    gateway.reload(yaml![ingress, site("other", "other.test", free_address())]);
    check(gateway);
}

#[test]
fn a_client_that_waits_for_its_lookup_is_handed_over() {
    let server = Backend::named("server");
    let dns = Nameserver::start();
    dns.set(HOST, Entry::Silence);
    let mut service =
        Service::start(asking(dns.address), sites(sni_at(server.address).spec("connectTimeout", "1h")));
    let client = service.gateway.open(hello(HOST));
    wait_until("the lookup", || dns.queries() == 2);
    dns.set(HOST, at(&[server.address]));
    service.upgrade();
    assert_eq!(client.greeting().unwrap(), "server");
}

#[test]
fn an_address_is_drained_only_once_no_name_may_lead_there() {
    let [address, unused] = addresses();
    let _server = Backend::named_at(address, "server");
    let dns = all_names_at(address);
    let gateway = start(&dns, sites(sni_at(address)));
    let progress = |address: SocketAddr| {
        let progress = gateway.json(&format!("/drained?endpoint={address}"));
        json!([progress["drained"], progress["notDrainingIn"], progress["connections"]])
    };
    let held = hold(&gateway, HOST);
    assert_eq!(progress(address), json!([false, ["named"], 1]));
    drop(held);
    wait_for("the close", json!([false, ["named"], 0]), || progress(address));

    let held = hold(&gateway, HOST);
    gateway.reload(sites(sni_at(address).spec("drain", [address, unused].map(|it| it.ip().to_string()))));
    assert_eq!(progress(address), json!([false, [], 1]));
    assert_eq!(progress(unused), json!([true, [], 0]));
    drop(held);
    gateway.ask(&["wait", "--drained", &address.to_string()]).exits(0);
}

#[test]
fn explain_gives_the_name_and_when_live_the_verdict_on_each_address() {
    let [permitted, barred] = addresses();
    let port = permitted.port();
    let dns = Nameserver::start();
    dns.set("k-www.inner", at(&[permitted, barred]));
    dns.set("k-bad.inner", at(&[barred]));
    let backend = named([format!("k-$1.inner:{port}")]).spec("reach", [permitted.ip().to_string()]);
    let gateway = start(&dns, sites(backend));
    gateway.folder.snigate(&["explain", HOST]).exits(0).prints(&format!("dials       k-www.inner:{port}"));
    gateway
        .folder
        .snigate(&["explain", &format!("{}.sites.test", "a".repeat(63))])
        .exits(1)
        .prints("too long");
    gateway.ask(&["status"]).exits(0).prints(&format!("k-$1.inner:{port}"));
    assert_eq!(dns.queries(), 0);

    let live = |host| gateway.ask(&["explain", host, "--live"]);
    live(HOST)
        .exits(0)
        .prints(&format!("{permitted} untried"))
        .prints(&format!("{barred} denied, 0 open: the name leads to a loopback address"));
    live("bad.sites.test").exits(1).prints("denied        the name leads to a loopback address");
    live("unknown.sites.test").exits(1).prints("no such name");
}

#[test]
fn diff_marks_a_wider_reach_a_further_port_and_a_further_name() {
    let with = |reach: &[&str], ports: Value| {
        yaml![route(regex(r"p(\d+)\.test")), named(["db.inner:$1"]).spec("reach", reach).spec("ports", ports)]
    };
    let narrow = with(&["public"], json!({"443": "a"}));
    for (wide, change) in [
        (with(&["public", "private"], json!({"443": "a"})), "private"),
        (with(&["public"], json!({"443": "a", "8022": "b"})), "8022"),
        (yaml![narrow, Manifest::route("more", [regex(r"q(\d+)\.test")])], "q("),
    ] {
        for (before, after, status) in [(&narrow, &wide, 1), (&wide, &narrow, 0)] {
            let folder = Folder::with(after);
            folder.write("old/main.yaml", before);
            let output = folder.snigate(&["diff", "--against", "old", "--fail-on-widening"]);
            output.exits(status).prints(change);
        }
    }
}

#[test]
fn diff_marks_each_new_way_out_by_name() {
    let rule = |backend| Rule::host("*.sites.test").to(backend);
    let others = yaml![
        Manifest::deployment("declared", ["192.0.2.1:443"]),
        Manifest::deployment("public", ["$sni:443"]),
        Manifest::deployment("narrow", ["$sni:443"]).spec("reach", ["127.1.0.0/16"])
    ];
    let with = |rule: Rule, endpoint: &str| yaml![route(rule), others, named([endpoint])];
    let to = |backend| with(rule(backend), "$sni:443");
    let http = json!({"destinations": [{"deploymentConfig": "named"}]});
    for (before, after, status) in [
        (to("declared"), to("named"), 1),
        (to("public"), to("named"), 1),
        (to("declared"), with(rule("declared").action("http", http), "$sni:80"), 1),
        (to("named"), with(rule("named"), "$sni:22"), 1),
        (to("named"), with(rule("named"), "$1.admin.inner:443"), 1),
        (to("named"), to("narrow"), 0),
        (to("named"), to("declared"), 0),
    ] {
        let folder = Folder::with(after);
        folder.write("old/main.yaml", before);
        let output = folder.snigate(&["diff", "--against", "old", "--fail-on-widening"]);
        output.exits(status).prints(if status == 1 { "may lead to" } else { "changed" });
    }
}

#[test]
fn the_thread_for_lookups_runs_only_while_there_is_a_backend_by_name() {
    let dns = Nameserver::start();
    let declared = site("other", "other.test", free_address());
    let gateway = start(&dns, &declared);
    let has_thread = || {
        let mut threads = std::fs::read_dir(gateway.process.proc("task")).unwrap().flatten();
        threads.any(|thread| std::fs::read(thread.path().join("comm")).is_ok_and(|name| name == b"names\n"))
    };
    assert!(!has_thread());
    gateway.reload(sites(sni_at(free_address())));
    wait_until("the thread", has_thread);
    fate(&gateway, HOST);
    gateway.reload(&declared);
    wait_for("the thread", false, has_thread);
}

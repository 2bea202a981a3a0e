//! No edit opens an enforced host, or a private route, by accident.

use serde_json::json;

use crate::harness::*;

const HOST: &str = "shop.test";
const SKIP: [&str; 2] = ["--on-error", "skip"];
const DOMAIN_FILE: &str = "config/domain.yaml";

fn enforced() -> Domain {
    Domain::new("shop", HOST).enforced()
}

fn route(name: &str, namespace: &str, host: &str) -> Manifest {
    Manifest::route(name, [Rule::host(host).to("lax")]).meta("namespace", namespace)
}

/// A backend that checks nobody.
fn lax() -> (Backend, Manifest) {
    let backend = Backend::named("lax");
    let deployment = Manifest::deployment("lax", [backend.address]);
    (backend, deployment)
}

#[track_caller]
fn assert_denied(gateway: &Gateway, address: std::net::SocketAddr) {
    let denied = gateway.metric("snigate_connections_total", &[("outcome", "denied")]);
    assert_eq!(Gateway::who_answers(address, &Hello::to(HOST)), "nobody");
    gateway.wait_for_outcome("denied", denied + 1);
}

/// The Domain in a file of its own, on record, with its route and a catch-all of another namespace.
fn start_on_record(deployment: &Manifest) -> Gateway {
    let folder = Folder::with(yaml![route("shop", "dev", HOST), route("rest", "other", "*"), deployment]);
    folder.write(DOMAIN_FILE, enforced().alone().to_string());
    let gateway = Gateway::options().stateful().args(&SKIP).start_in(folder);
    assert_denied(&gateway, gateway.address);
    gateway
}

#[test]
fn an_enforced_host_stays_closed_whatever_becomes_of_its_owner() {
    let (_backend, deployment) = lax();
    let gateway = start_on_record(&deployment);
    let disabled = json!({"host": HOST, "serviceUnitRef": {"name": "lax"}, "enabled": false});
    for routes in [
        yaml![route("renamed", "dev", HOST)],
        yaml![
            route("shop", "dev", HOST),
            route("shop", "dev", "staging.test").meta("environment", "staging")
        ],
        yaml![route("shop", "moved", HOST)],
        yaml![route("shop", "dev", "another.test")],
        yaml![Manifest::contract("Route", "shop", disabled).meta("namespace", "dev")],
        yaml![route("shop", "dev", "*.test"), route("thief", "other", HOST)],
        String::new(),
    ] {
        gateway.reload(yaml![routes, route("rest", "other", "*"), deployment]);
        assert_denied(&gateway, gateway.address);
    }

    gateway.expect_reload("ok", |folder| folder.remove(DOMAIN_FILE));
    assert_eq!(gateway.who_serves(HOST), "lax");
}

#[test]
fn an_enforced_host_is_enforced_on_every_ingress() {
    let ((_backend, deployment), inner) = (lax(), free_address());
    let gateway = Gateway::options().stateful().start(yaml![
        Manifest::ingress("default"),
        Manifest::ingress("inner").listen([inner]),
        route("shop", "dev", HOST),
        route("side", "other", HOST).meta("public-ingress", "inner"),
        deployment,
        enforced().alone(),
    ]);
    assert_denied(&gateway, inner);
}

#[test]
fn a_domain_without_an_owner_closes_its_own_namespace_and_no_other() {
    let (_backend, deployment) = lax();
    let manifests =
        |namespace, pattern| yaml![route("renamed", namespace, pattern), deployment, enforced().alone()];
    let gateway = Gateway::options().stateful().start(manifests("dev", HOST));
    assert_denied(&gateway, gateway.address);

    for pattern in [HOST, "*.test", "*"] {
        gateway.reload(manifests("victim", pattern));
        assert_eq!(gateway.who_serves(HOST), "lax");
    }
}

#[test]
fn an_enforced_host_stays_closed_through_a_start_that_skips_its_domain() {
    let (_backend, deployment) = lax();
    let mut folder = start_on_record(&deployment).kill();
    folder.write(DOMAIN_FILE, "kind: [");
    // The first release doesn't record which claims are enforced, so any may be.
    for forget in [None, Some("state/enforced.json")] {
        if let Some(file) = forget {
            folder.remove(file);
        }
        let gateway = Gateway::options().stateful().args(&SKIP).start_in(folder);
        assert_denied(&gateway, gateway.address);
        gateway.wait_for_domain("shop", "Pending", "domain.yaml, which is skipped");
        folder = gateway.kill();
    }

    folder.write("state/claims.json", "torn");
    let run = [
        "run",
        "--admin=off",
        "--state-dir=state",
        "--listen",
        &free_address().to_string(),
        SKIP[0],
        SKIP[1],
    ];
    folder.snigate(&run).exits(1).says("must stay closed can't be read");
}

#[test]
fn a_domain_that_moves_into_a_broken_file_stays_in_force_and_an_old_mistake_keeps_none() {
    let (_backend, deployment) = lax();
    let gateway = start_on_record(&deployment);
    gateway.expect_reload("ok", |folder| folder.replace("config/old-mistake.yaml", "kind: ["));
    gateway.expect_reload("ok", |folder| {
        folder.replace("config/new.yaml", yaml![enforced().alone(), "oops: ["])
    });
    gateway.expect_reload("ok", |folder| folder.remove(DOMAIN_FILE));
    assert_denied(&gateway, gateway.address);

    gateway.expect_reload("ok", |folder| folder.remove("config/new.yaml"));
    assert_eq!(gateway.who_serves(HOST), "lax");
}

#[test]
fn a_route_stays_on_its_restricted_ingress_when_that_file_goes() {
    let backend = Backend::named("shop");
    let on_default = Manifest::route("shop", [Rule::host(HOST).to("shop")]).meta("public-ingress", "default");
    for mode in ["refuse", "skip"] {
        let folder = Folder::with(yaml![on_default, Manifest::deployment("shop", [backend.address])]);
        folder.write(
            "config/ingress.yaml",
            Manifest::ingress("default").spec("allow", "192.0.2.0/24").to_string(),
        );
        let gateway = Gateway::options().args(&["--on-error", mode]).start_in(folder);

        gateway.expect_reload("error", |folder| folder.rename("config/ingress.yaml", "config/ingress.bak"));
        gateway.wait_for_log("there is no PublicIngress named `default`");
        assert_denied(&gateway, gateway.address);

        let folder = gateway.kill();
        folder.snigate(&["run", "--admin=off", "--listen", &free_address().to_string()]).exits(1);
        let restarted = Gateway::options().args(&SKIP).start_in(folder);
        assert_eq!(restarted.who_serves(HOST), "nobody");
    }
}

#[test]
fn an_upgrade_does_not_serve_what_a_reload_would_refuse() {
    let backend = Backend::named("shop");
    let route = Manifest::route("shop", [Rule::host(HOST).to("shop")]).meta("private-ingress", "office");
    let folder = Folder::with(yaml![route, Manifest::deployment("shop", [backend.address])]);
    folder.write("config/ingress.yaml", Manifest::new("PrivateIngress", "office").to_string());
    let gateway = Gateway::options().start_in(folder);
    gateway.expect_reload("error", |folder| folder.remove("config/ingress.yaml"));

    gateway.process.signal(Signal::USR2);

    gateway.wait_for_log("the upgrade failed");
    assert_eq!(gateway.json("/status")["ingresses"][0]["name"], "office");
}

#[test]
fn a_route_without_a_domain_gets_a_warning() {
    let route = Manifest::contract("Route", "api", json!({"host": HOST, "serviceUnitRef": {"name": "shop"}}));
    Folder::with(yaml![route, site("shop", "other.test", "127.0.0.1:1")])
        .check()
        .exits(0)
        .says("serves nothing");
}

#[test]
fn strict_refuses_a_start_and_a_reload_that_have_warnings() {
    let backend = Backend::named("shop");
    let with_weight = |weight| {
        yaml![
            Manifest::route("shop", [Rule::host(HOST).weighted("shop", weight)]),
            Manifest::deployment("shop", [backend.address])
        ]
    };
    let gateway = Gateway::options().args(&["--strict"]).start(with_weight(1));
    gateway.reload_refused(with_weight(0));
    assert!(gateway.json("/status")["config"]["error"].as_str().unwrap().contains("weight of 0"));

    let run = ["run", "--strict", "--admin=off", "--listen", &free_address().to_string()];
    gateway.folder.snigate(&run).exits(1).says("weight of 0").says("--strict");
}

#[test]
fn a_private_route_may_go_while_a_public_one_has_its_name() {
    let (_backend, deployment) = lax();
    let office = Manifest::new("PrivateIngress", "office").listen([free_address()]);
    let public = yaml![Manifest::ingress("default"), office, route("public", "other", HOST), deployment];
    let gateway =
        Gateway::options().start(yaml![public, route("shop", "dev", HOST).meta("private-ingress", "office")]);

    gateway.reload(public);
    assert_eq!(gateway.who_serves(HOST), "lax");
}

#[test]
fn a_renamed_domain_keeps_its_claim() {
    let (_backend, deployment) = lax();
    let gateway = start_on_record(&deployment);
    gateway.reload(yaml![route("thief", "other", HOST), deployment]);
    let renamed = Domain::new("renamed", HOST).enforced().alone();
    gateway.expect_reload("ok", |folder| folder.replace(DOMAIN_FILE, renamed.to_string()));
    assert_denied(&gateway, gateway.address);
}

#[test]
fn an_enforced_domain_in_a_file_that_never_loaded_closes_its_own_namespace() {
    let (_backend, deployment) = lax();
    let folder = Folder::with(yaml![route("shop", "dev", HOST), deployment]);
    folder.write(DOMAIN_FILE, yaml![enforced().alone(), Manifest::new("TlsRoute", "bad").spec("rules", 3)]);
    let gateway = Gateway::options().stateful().args(&SKIP).start_in(folder);
    assert_denied(&gateway, gateway.address);
}

#[test]
fn a_domain_that_was_removed_while_the_gateway_was_down_is_not_brought_back_by_a_mistake() {
    let (_backend, deployment) = lax();
    let folder = start_on_record(&deployment).kill();
    folder.remove(DOMAIN_FILE);
    let gateway = Gateway::options().stateful().args(&SKIP).start_in(folder);
    gateway.expect_reload("ok", |folder| folder.replace("config/mistake.yaml", "kind: ["));
    assert_eq!(gateway.who_serves(HOST), "lax");
}

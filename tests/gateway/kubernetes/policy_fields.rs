//! The policies' fields for refusals, plain HTTP and other protocols, and their definitions.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};

use super::cluster::*;
use super::mock::MockServer;
use super::shared;
use crate::harness::*;

const SSH: &str = "SSH-2.0-client\r\n";

/// A gateway on a mock server that has `objects` and the Gateway `edge`, in the gateway's own namespace.
fn start(objects: &[Value]) -> (Gateway, MockServer) {
    let address = free_address();
    let server = MockServer::holding(&[&[edge(&[listener("all", address.port(), None)])], objects].concat());
    let gateway = server.spawn_gateway(address, &[]);
    wait_for("readiness", 200, || gateway.status_of("/readyz"));
    (gateway, server)
}

fn greeter(gateway: &Gateway, last: u8, opening: &str) -> String {
    let client = Peer::connect_from([127, 0, 0, last], gateway.address);
    client.try_send(opening);
    client.greeting().unwrap_or_else(|| "nobody".to_owned())
}

#[test]
fn a_refused_name_never_falls_to_a_wildcard() {
    let backend = Backend::named("shop");
    let routes = [
        tls_route("default/rest", "*.test", "shop"),
        tls_route("default/gone", "gone.test", "shop"),
        policy("RoutePolicy", "default/gone", "gone", json!({"refuse": true})),
    ];
    let (gateway, _server) = start(&[&service("default/shop", backend.address)[..], &routes].concat());
    assert_eq!(["www.test", "gone.test"].map(|host| gateway.who_serves(host)), ["shop", "nobody"]);
    gateway.wait_for_outcome("denied", 1);
}

#[test]
fn plain_http_goes_to_its_own_service_for_its_paths_alone() {
    let [shop, solver] = [Backend::named("shop"), Backend::manual()];
    let address = free_address();
    let http = json!({"destinations": [{"deploymentConfig": "solver", "port": 443}], "paths": ["/acme/"], "proxyProtocol": "v1"});
    let objects = [
        tls_route("default/shop", "shop.test", "shop"),
        policy("RoutePolicy", "default/shop", "shop", json!({"http": http})),
        policy("ListenerPolicy", "default/edge", "edge", json!({"httpListen": [address]})),
    ];
    let services =
        [service("default/shop", shop.address), service("default/solver", solver.address)].concat();
    let (gateway, _server) = start(&[&services[..], &objects].concat());
    let get = |path| {
        let client = Peer::connect(address);
        client.send(format!("GET {path} HTTP/1.1\r\nHost: shop.test\r\n\r\n"));
        client
    };
    get("/admin").expect("HTTP/1.1 308");
    solver.assert_not_dialled();
    let _client = get("/acme/token");
    solver.accept().expect("PROXY TCP4 ");
    assert_eq!(gateway.who_serves("shop.test"), "shop");
}

#[test]
fn each_entry_of_non_tls_keeps_its_clients_and_its_guards() {
    let [ssh, rest] = ["ssh", "rest"].map(Backend::named);
    let entries = json!([
        {"protocol": "ssh", "deploymentConfig": "ssh", "port": 443, "allow": ["127.0.0.2"]},
        {"startsWith": "LOST", "deploymentConfig": "missing"},
        {"protocol": "http", "refuse": true},
        {"destinations": [{"deploymentConfig": "rest", "port": 443}]},
    ]);
    let policy = policy("ListenerPolicy", "default/edge", "edge", json!({"nonTls": entries}));
    let services = [service("default/ssh", ssh.address), service("default/rest", rest.address)].concat();
    let (gateway, server) = start(&[services, vec![policy]].concat());
    assert_eq!([1, 2].map(|last| greeter(&gateway, last, SSH)), ["nobody", "ssh"]);
    let openings = ["LOST in the post\r\n", "GET / HTTP/1.1\r\n\r\n", "something else\r\n"];
    assert_eq!(openings.map(|opening| greeter(&gateway, 1, opening)), ["nobody", "nobody", "rest"]);
    run(server.snigate().args(["check", "--kubernetes"])).says("there is no Service default/missing");
}

#[test]
fn a_check_can_expect_text() {
    let is_well = Arc::new(AtomicBool::new(false));
    let seen = is_well.clone();
    let backend = Backend::named("shop");
    let checked = Backend::scripted(move |peer| {
        let body = if seen.load(Ordering::Relaxed) { "well" } else { "sick" };
        peer.receive(3);
        peer.try_send(format!("HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\n{body}"));
        peer.rest();
    });
    let check =
        json!({"protocol": "http", "port": checked.address.port(), "expect": "well", "interval": "50ms"});
    let objects = [
        tls_route("default/shop", "shop.test", "shop"),
        policy("BackendPolicy", "default/shop", "shop", json!({"healthCheck": check})),
    ];
    let (gateway, _server) = start(&[&service("default/shop", backend.address)[..], &objects].concat());
    gateway.wait_until_served_by("shop.test", "nobody");
    is_well.store(true, Ordering::Relaxed);
    gateway.wait_until_served_by("shop.test", "shop");
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn non_tls_is_stored_whole_as_a_map_or_a_list_and_no_misspelt_guard_is_dropped() {
    let Some(cluster) = shared::cluster() else { return };
    let backend = Backend::named_at(pod_address(), "ssh");
    let with =
        |non_tls: &Value| [policy("ListenerPolicy", "default/edge", "edge", json!({"nonTls": non_tls}))];
    let stored = |kind: &str| cluster.get("default", &format!("{kind}/edge"));
    let entry = |key: &str, client: &str| json!({"deploymentConfig": "ssh", "port": 443, key: [client]});

    // The last release's definition takes only a map.
    let path = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/nonTls";
    let patch = json!([{"op": "add", "path": format!("{path}/type"), "value": "object"}, {"op": "remove", "path": format!("{path}/items")}]);
    cluster.kubectl(&format!("patch crd/listenerpolicies.snigate.io --type json --patch {patch}")).exits(0);
    cluster.apply(&with(&entry("allow", "127.0.0.2")));
    cluster.kubectl(&format!("replace -f {CHART}/crds")).exits(0);
    cluster.apply(&service("default/ssh", backend.address));
    cluster.apply(&[edge(&[listener("any", 443, None)])]);
    let gateway = cluster.replica(1, &["--gateway-namespace=default"]);
    let expect = |expected: [&str; 2]| {
        wait_for("the greeters", expected.map(str::to_owned), || {
            [1, 2].map(|last| greeter(&gateway, last, SSH))
        });
    };
    expect(["nobody", "ssh"]);

    for (non_tls, expected) in [
        (entry("allow", "127.0.0.1"), ["ssh", "nobody"]),
        (json!([{"protocol": "http", "refuse": true}, entry("allow", "127.0.0.2")]), ["nobody", "ssh"]),
        (json!([entry("alow", "127.0.0.2")]), ["nobody"; 2]),
        (entry("deny", "127.0.0.2"), ["ssh", "nobody"]),
        (entry("deni", "127.0.0.2"), ["nobody"; 2]),
    ] {
        wait_until("the definition", || cluster.try_apply(&with(&non_tls)).code == Some(0));
        assert_eq!(stored("listenerpolicy")["spec"]["nonTls"], non_tls);
        expect(expected);
    }
    let bad = json!({"deploymentConfig": "ssh", "port": 0});
    for non_tls in [json!([bad]), bad] {
        cluster.try_apply(&with(&non_tls)).exits(1).says("port");
    }

    let http = json!({"path": ["/acme/"]});
    cluster.apply(&[policy("RoutePolicy", "default/edge", "shop", json!({"httpPort": 80, "http": http}))]);
    assert_eq!(stored("routepolicy")["spec"]["http"], http);
}

//! TCP listeners and TCPRoutes.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};

use super::cluster::*;
use super::mock::{MockServer, Reply};
use super::shared;
use crate::harness::*;

/// Which backend greets a client at 127.0.0.`last` who has sent nothing.
fn greeter(address: SocketAddr, last: u8) -> String {
    Peer::connect_from([127, 0, 0, last], address).greeting().unwrap_or_else(|| "nobody".to_owned())
}

fn for_tcp_route(target: &str, fields: Value) -> Value {
    let mut policy = policy("RoutePolicy", "default/tcp", target, fields);
    policy["spec"]["targetRefs"][0]["kind"] = "TCPRoute".into();
    policy
}

/// A gateway on a mock server. The Gateway `edge` has a TLS and a TCP listener, and the Services are `shop` and `db`.
struct Site {
    gateway: Gateway,
    server: MockServer,
    tcp: SocketAddr,
    _backends: [Backend; 2],
}

impl Site {
    fn start(objects: &[Value]) -> Self {
        Self::scripted(objects, true, |_| None)
    }

    fn scripted(
        objects: &[Value],
        has_crd: bool,
        script: impl Fn(&str) -> Option<Reply> + Send + Sync + 'static,
    ) -> Self {
        let [tls, tcp] = [free_address(), free_address()];
        let backends = ["shop", "db"].map(Backend::named);
        let standing = [
            edge(&[listener("tls", tls.port(), None), tcp_listener("tcp", tcp.port())]),
            tls_route("default/shop", "shop.test", "shop"),
        ];
        let services =
            [service("default/shop", backends[0].address), service("default/db", backends[1].address)];
        let server = MockServer::scripted(&[&services.concat()[..], &standing, objects].concat(), script);
        server.set_gateway_api(has_crd);
        let gateway = server.spawn_gateway(tls, &[]);
        wait_for("readiness", 200, || gateway.status_of("/readyz"));
        Self { gateway, server, tcp, _backends: backends }
    }

    fn check(&self) -> Output {
        run(self.server.snigate().args(["check", "--kubernetes"]))
    }

    /// Who greets an outsider, and the office.
    #[track_caller]
    fn expect(&self, greeters: [&str; 2]) {
        wait_for("the greeters", greeters.map(str::to_owned), || [1, 2].map(|last| greeter(self.tcp, last)));
    }
}

#[test]
fn a_tcp_listener_refuses_its_clients_until_it_has_a_route_and_then_heeds_its_guards() {
    let site = Site::start(&[]);
    assert_eq!(greeter(site.tcp, 1), "nobody");
    assert_eq!(Gateway::who_answers(site.tcp, &Hello::to("shop.test")), "nobody");
    site.gateway.wait_for_outcome("no_route", 2);
    let port = format!("port-{}", site.tcp.port());
    let explained = || site.gateway.json(&format!("/explain?host=shop.test&ingress={port}"))["route"].clone();
    assert_eq!(explained(), Value::Null);

    site.server.apply(tcp_route("default/db", "db"));
    site.expect(["db"; 2]);
    assert_eq!(explained(), "default/db");
    let held = Peer::connect(site.tcp);
    held.expect("db\n");
    site.check().exits(0).prints("0 warnings");
    site.server.apply(policy("ListenerPolicy", "default/tcp", "edge/tcp", json!({"deny": ["127.0.0.1"]})));
    site.expect(["nobody", "db"]);
    site.server.apply(for_tcp_route("db", json!({"refuse": true})));
    site.expect(["nobody"; 2]);
    held.send("still here");
    held.expect("still here");
    assert_eq!(site.gateway.who_serves("shop.test"), "shop");
}

#[test]
fn a_tcp_route_to_a_guarded_names_service_is_a_side_door() {
    let office = json!({"allow": ["127.0.0.2"]});
    let site = Site::start(&[
        tcp_route("default/raw", "shop"),
        policy("RoutePolicy", "default/office", "shop", office.clone()),
        policy("BackendPolicy", "default/shop", "shop", json!({"checksHost": true})),
    ]);
    site.expect(["nobody"; 2]);
    assert_eq!(site.gateway.who_serves_from([127, 0, 0, 2], "shop.test"), "shop");
    site.check().says("the TCPRoute default/raw: it is closed: a client who is kept from `shop.test`");
    site.server.apply(for_tcp_route("raw", office));
    site.expect(["nobody", "shop"]);
}

#[test]
fn no_tcp_route_leads_to_an_enforced_hosts_service() {
    let [_, domain] = enforced_domain("default/shop", "shop.test", "custom");
    let site = Site::start(&[tcp_route("default/raw", "shop"), domain]);
    site.expect(["nobody"; 2]);
    site.check().says("the TCPRoute default/raw: it is closed").says("enforces mTLS");
    site.server.apply(tcp_route("default/raw", "db"));
    site.expect(["db"; 2]);
}

#[test]
fn without_the_crd_or_the_right_tls_routes_are_served_and_a_tcp_listener_says_what_is_missing() {
    let cases = [
        (404, false, "lacks the TCPRoute CRD"),
        (403, false, "lacks the TCPRoute CRD"),
        (403, true, "add `tcproutes` and `tcproutes/status` to its ClusterRole"),
    ];
    let is_mended = Arc::new(AtomicBool::new(false));
    let sites = cases.map(|(code, has_crd, missing)| {
        let is_mended = is_mended.clone();
        let site = Site::scripted(&[tcp_route("default/db", "db")], has_crd, move |kind| {
            (kind == "tcproutes" && !is_mended.load(Ordering::Relaxed)).then_some(Reply::Error(code))
        });
        assert_eq!(site.gateway.who_serves("shop.test"), "shop");
        assert!(!is_listening(site.tcp));
        assert_eq!(site.gateway.json("/status")["cluster"]["error"], Value::Null);
        site.check().exits(0).says("the listener tcp: ").says(missing);
        site
    });
    is_mended.store(true, Ordering::Relaxed);
    for site in sites {
        wait_long("the next try", || is_listening(site.tcp));
        site.expect(["db"; 2]);
    }
}

/// Stands in for Gateway API's own definition, in one version.
fn definition(version: &str) -> Value {
    let open = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let word = |default| json!({"type": "string", "default": default});
    let mut parent = open.clone();
    parent["properties"] = json!({"group": word("gateway.networking.k8s.io"), "kind": word("Gateway")});
    let mut spec = open.clone();
    spec["properties"] = json!({"parentRefs": {"type": "array", "items": parent}});
    let schema = json!({"openAPIV3Schema": {"type": "object", "properties": {"spec": spec, "status": open}}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "tcproutes.gateway.networking.k8s.io", "annotations": {"api-approved.kubernetes.io": "unapproved, for tests"}},
        "spec": {
            "group": "gateway.networking.k8s.io",
            "names": {"kind": "TCPRoute", "plural": "tcproutes"},
            "scope": "Namespaced",
            "versions": [{"name": version, "served": true, "storage": true, "subresources": {"status": {}}, "schema": schema}],
        },
    })
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn the_chart_serves_tcp_routes_of_either_version_and_status_tells_of_them() {
    let Some(cluster) = shared::cluster() else { return };
    let remove_crd =
        || _ = cluster.kubectl("delete crd/tcproutes.gateway.networking.k8s.io --ignore-not-found").exits(0);
    let expect = |object: &str, path: &str, kind: &str, expected: &str| {
        let (namespace, object) = object.split_once(' ').unwrap_or(("default", object));
        let owner = || cluster.get(namespace, object).pointer(path).cloned().unwrap_or_default();
        wait_for(&format!("{object} {kind}"), expected.to_owned(), || condition(&owner(), kind));
        owner()
    };
    let chart_listener =
        |kind, expected| expect("snigate-system gateway/snigate", "/status/listeners/1", kind, expected);
    let backend = Backend::named_at(pod_address(), "db");
    let values = "tcpPorts={5432},acceptProxyProtocol={127.0.0.3},quic=true";
    cluster.apply(&service("default/db", backend.address));
    remove_crd();
    let mut gateway = cluster.installed(1, values);
    chart_listener("Accepted", "False/UnsupportedProtocol");
    cluster.wait_for_event("snigate", "the cluster lacks the TCPRoute CRD");

    for version in ["v1alpha2", "v1"] {
        gateway.process.signal(Signal::TERM);
        gateway.process.wait();
        remove_crd();
        cluster.apply(&[definition(version)]);
        let routes = ["default/db", "default/newer"].map(|name| {
            let mut route = tcp_route(name, "db");
            route["apiVersion"] = format!("gateway.networking.k8s.io/{version}").into();
            route["spec"]["parentRefs"] = json!([{"name": "snigate", "namespace": "snigate-system"}]);
            route
        });
        wait_until("the CRD", || cluster.try_apply(&routes).code == Some(0));
        cluster.apply(&[for_tcp_route("db", json!({"allow": ["127.0.0.2", "192.0.2.7"]}))]);
        gateway = cluster.installed(1, values);
        let tcp = (gateway.address.ip(), 5432).into();
        assert_eq!([1, 2].map(|last| greeter(tcp, last)), ["nobody", "db"]);
        let balancer = Peer::connect_from([127, 0, 0, 3], tcp);
        balancer.send("PROXY TCP4 192.0.2.7 192.0.2.8 1234 5432\r\n");
        balancer.expect("db\n");
        expect("tcproute/db", "/status/parents/0", "ResolvedRefs", "True/ResolvedRefs");
        let newer = expect("tcproute/newer", "/status/parents/0", "Accepted", "True/Accepted");
        assert!(newer.to_string().contains("the older TCPRoute default/db"), "{newer}");
    }
    cluster.kubectl(&format!("apply --dry-run=server -f {DEPLOY}/examples/tcproute.yaml")).exits(0);
    let listener = chart_listener("Programmed", "True/Programmed");
    assert_eq!(
        [&listener["supportedKinds"][0]["kind"], &listener["attachedRoutes"]],
        [&json!("TCPRoute"), &json!(2)]
    );
    let of_chart =
        expect("snigate-system listenerpolicy/snigate", "/status/ancestors/0", "Accepted", "True/Accepted");
    assert!(!of_chart.to_string().contains("is ignored"), "{of_chart}");
    let policy = expect("routepolicy/tcp", "/status/ancestors/0", "Accepted", "True/Accepted");
    assert_eq!(policy["ancestorRef"]["kind"], "TCPRoute");
    assert_eq!(
        cluster.get("default", "gatewayclass/snigate")["status"]["supportedFeatures"][2]["name"],
        "TCPRoute"
    );
    cluster.apply(&[edge(&[tcp_listener("second", 5432)])]);
    expect("gateway/edge", "/status/listeners/0", "Conflicted", "True/ProtocolConflict");

    // The ClusterRole of the last release.
    let without = r#"[{"op":"test","path":"/rules/0/resources/3","value":"tcproutes"},{"op":"remove","path":"/rules/0/resources/3"}]"#;
    cluster.kubectl(&format!("patch clusterrole snigate --type json --patch {without}")).exits(0);
    cluster.replica(2, &["--domains=off"]).wait_for_log("may not list TCPRoutes");
    remove_crd();
}

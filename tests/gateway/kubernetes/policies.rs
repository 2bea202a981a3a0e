//! ListenerPolicy, RoutePolicy and BackendPolicy.

use serde_json::{Value, json};

use super::cluster::*;
use super::shared;
use crate::harness::*;
use crate::quic::wire::Udp;

#[track_caller]
fn wait_for_policy(cluster: &Cluster, object: &str, expected: &str) -> Value {
    let ancestor = || cluster.get("default", object)["status"]["ancestors"][0].clone();
    wait_for(object, expected.to_owned(), || condition(&ancestor(), "Accepted"));
    ancestor()
}

fn reaches(gateway: &Gateway, host: &str) -> [bool; 3] {
    [1, 2, 3].map(|last| gateway.who_serves_from([127, 0, 0, last], host) != "nobody")
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn the_guards_of_a_listener_and_of_a_route_both_hold() {
    let Some(cluster) = shared::cluster() else { return };
    let backend = Backend::named_at(pod_address(), "shop");
    let [workload, domain] = domain("default/shop", "domain.office.test", "custom");
    cluster.apply(&service("default/shop", backend.address));
    cluster.apply(&[
        policy("BackendPolicy", "default/shop", "shop", json!({"checksHost": true})),
        policy("ListenerPolicy", "default/all", "edge", json!({"deny": ["127.0.0.3"], "idleTimeout": "7m"})),
        policy(
            "ListenerPolicy",
            "default/office",
            "edge/office",
            json!({"allow": ["127.0.0.2/31"], "postgres": true}),
        ),
        policy(
            "RoutePolicy",
            "default/strict",
            "strict",
            json!({"allow": ["127.0.0.1", "127.0.0.3"], "idleTimeout": "9m"}),
        ),
        edge(&[listener("any", 443, None), listener("office", 443, Some("*.office.test"))]),
        tls_route("default/public", "public.test", "shop"),
        tls_route("default/wiki", "wiki.office.test", "shop"),
        tls_route("default/strict", "strict.test", "shop"),
        workload,
        domain,
    ]);
    let gateway = cluster.replica(1, &[]);
    assert_eq!(reaches(&gateway, "public.test"), [true, true, false]);
    assert_eq!(reaches(&gateway, "wiki.office.test"), [false, true, false]);
    assert_eq!(reaches(&gateway, "domain.office.test"), [false, true, false]);
    assert_eq!(reaches(&gateway, "strict.test"), [true, false, false]);
    let idle = |host| gateway.json(&format!("/explain?host={host}"))["idleTimeout"].clone();
    assert_eq!([idle("wiki.office.test"), idle("strict.test")], ["7m", "9m"]);
    let ancestor = wait_for_policy(&cluster, "listenerpolicy/office", "True/Accepted");
    assert_eq!(ancestor["ancestorRef"]["sectionName"], "office");
    cluster.wait_for_event("office", "`postgres` is ignored: Gateways share ports");
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn a_limit_on_a_listener_counts_all_its_routes_through_reloads() {
    let Some(cluster) = shared::cluster() else { return };
    let backend = Backend::listen(pod_address(), 16);
    cluster.apply(&service("default/shop", backend.address));
    cluster.apply(&[
        policy("ListenerPolicy", "default/limit", "edge", json!({"maxConnections": 2})),
        edge(&[listener("any", 443, None)]),
        tls_route("default/a", "a.test", "shop"),
        tls_route("default/b", "b.test", "shop"),
    ]);
    let gateway = cluster.replica(1, &[]);
    let _open = ["a.test", "b.test"].map(|host| gateway.link(host, &backend));
    cluster.apply(&[tls_route("default/c", "c.test", "shop")]);
    wait_until("the third route", || gateway.json("/status")["routeCount"] == 3);
    gateway.open(Hello::to("c.test").bytes()).expect_hang_up();
    gateway.wait_for_outcome("over_limit", 1);
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn guards_that_cannot_be_applied_close_their_target() {
    let Some(cluster) = shared::cluster() else { return };
    let backend = Backend::named_at(pod_address(), "shop");
    cluster.apply(&service("default/shop", backend.address));
    cluster.apply(&[
        edge(&[listener("any", 443, None)]),
        tls_route("default/shop", "shop.test", "shop"),
        tls_route("default/rest", "*.test", "shop"),
    ]);
    cluster.apply(&[policy("RoutePolicy", "default/an-older", "shop", json!({"idleTimeout": "1m"}))]);
    let gateway = cluster.replica(1, &[]);
    for (kind, target, fields, reason, is_open) in [
        ("RoutePolicy", "shop", json!({"idleTimeout": "2m"}), "Conflicted", true),
        ("RoutePolicy", "shop", json!({"deny": ["192.0.2.1"]}), "Conflicted", false),
        ("RoutePolicy", "gone", json!({"deny": ["192.0.2.1"]}), "TargetNotFound", true),
        ("RoutePolicy", "shop", json!({"alow": ["192.0.2.1"]}), "Invalid", false),
        ("BackendPolicy", "shop", json!({"endpoints": ["192.0.2.1"]}), "Invalid", true),
        ("ListenerPolicy", "edge", json!({"allow": ["10.0.0.0/33"]}), "Invalid", false),
        ("ListenerPolicy", "edge/renamed", json!({"deny": ["192.0.2.1"]}), "TargetNotFound", false),
    ] {
        cluster.apply(&[policy(kind, "default/newer", target, fields.clone())]);
        wait_for_policy(&cluster, &format!("{kind}/newer"), &format!("False/{reason}"));
        assert_eq!(gateway.who_serves("shop.test") == "shop", is_open, "{fields}");
        cluster.kubectl(&format!("delete --namespace default {kind}/newer")).exits(0);
        gateway.wait_until_served_by("shop.test", "shop");
    }
    cluster.wait_for_event("newer", "did you mean `allow`?");
    cluster
        .try_apply(&[policy("BackendPolicy", "default/bad", "shop", json!({"balance": "random"}))])
        .exits(1);
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn the_chart_sets_up_proxy_protocol_quic_and_port_80() {
    let Some(cluster) = shared::cluster() else { return };
    let backend = Backend::listen(pod_address(), 16);
    let udp = Udp::at(backend.address);
    let mut route = tls_route("default/shop", "shop.test", "shop");
    route["spec"]["parentRefs"] = json!([{"name": "snigate", "namespace": "snigate-system"}]);
    cluster.apply(&service("default/shop", backend.address));
    cluster.apply(&[
        route,
        policy(
            "BackendPolicy",
            "default/shop",
            "shop/https",
            json!({"proxyProtocol": "v1", "quic": true, "quicWithoutProxyProtocol": true}),
        ),
    ]);
    let gateway = cluster.installed(1, "acceptProxyProtocol={127.0.0.1},quic=true,http=true");
    let header = "PROXY TCP4 192.0.2.7 192.0.2.8 1234 443\r\n";
    let _client = gateway.open([header.as_bytes(), &Hello::to("shop.test").bytes()].concat());
    backend.accept().expect(header);
    Udp::client(2, gateway.address).establish("shop.test", b"backend1", &udp);
    let plain = Peer::connect((gateway.address.ip(), 80).into());
    plain.send(format!("{header}GET /a HTTP/1.1\r\nHost: shop.test\r\n\r\n"));
    plain.expect("HTTP/1.1 308");
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn health_checks_postgres_http_port_and_other_protocols_can_be_had() {
    let Some(cluster) = shared::cluster() else { return };
    let [shop, ssh, web] = ["shop", "ssh", "web"].map(|name| Backend::named_at(pod_address(), name));
    let own = object(
        "Gateway",
        "snigate-system/edge",
        json!({"gatewayClassName": "snigate", "listeners": [listener("any", 443, None)]}),
    );
    let mut route = tls_route("default/shop", "shop.test", "shop");
    route["spec"]["parentRefs"][0]["namespace"] = "snigate-system".into();
    let [service_of_shop, mut slice] = service("default/shop", shop.address);
    slice["endpoints"].as_array_mut().unwrap().push(json!({"addresses": ["10.7.0.2"]}));
    let fields =
        json!({"postgres": true, "httpListen": [":80"], "nonTls": {"deploymentConfig": "ssh", "port": 443}});
    cluster.apply(&service("snigate-system/ssh", ssh.address));
    cluster.apply(&[
        own,
        route,
        service_of_shop,
        slice,
        policy("ListenerPolicy", "snigate-system/edge", "edge", fields),
        policy("RoutePolicy", "default/shop", "shop", json!({"httpPort": web.address.port()})),
        policy(
            "BackendPolicy",
            "default/shop",
            "shop",
            json!({"healthCheck": {"interval": "100ms"}, "connectTimeout": "1s"}),
        ),
    ]);
    let gateway = cluster.replica(1, &[]);
    gateway.wait_for_log("endpoint is unhealthy");
    gateway.open([0, 0, 0, 8, 4, 0xd2, 0x16, 0x2f]).expect("S");
    gateway.open("SSH-2.0-client\r\n").expect("ssh");
    let plain = Peer::connect((gateway.address.ip(), 80).into());
    plain.send("GET / HTTP/1.1\r\nHost: shop.test\r\n\r\n");
    plain.expect("web");
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn a_gateway_that_may_not_read_the_policies_stays_unready() {
    let Some(cluster) = shared::cluster() else { return };
    let without = r#"[{"op":"remove","path":"/rules/4"}]"#;
    cluster.kubectl(&format!("patch clusterrole snigate --type json --patch {without}")).exits(0);
    let gateway = cluster.spawn_replica(1, &[]);
    wait_until("the view to be stale", || gateway.json("/status")["cluster"]["stale"] == true);
    gateway.ask(&["status"]).prints("can't watch listenerpolicies");
    assert_eq!(gateway.status_of("/readyz"), 503);
    cluster.install("snigate", VALUES);
    wait_for("readiness", 200, || gateway.status_of("/readyz"));
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn a_listener_keeps_its_guards_against_a_domain_and_through_a_fault_of_its_gateway() {
    let Some(cluster) = shared::cluster() else { return };
    let backend = Backend::named_at(pod_address(), "shop");
    let [_, owned] = domain("default/all", "admin.a.test", "custom");
    let [route, of_route] = domain("default/shop", "x.corp.test", "custom");
    let spec = json!({"gatewayClassName": "snigate", "listeners": [listener("corp", 443, Some("*.corp.test"))], "addresses": [{"value": "192.0.2.1"}]});
    cluster.apply(&service("default/shop", backend.address));
    cluster.apply(&[
        policy("BackendPolicy", "default/shop", "shop", json!({"checksHost": true})),
        policy("ListenerPolicy", "default/admin", "edge/admin", json!({"allow": ["127.0.0.2"]})),
        policy("ListenerPolicy", "default/corp", "unserved", json!({"allow": ["127.0.0.2"]})),
        edge(&[
            listener("any", 443, None),
            listener("admin", 443, Some("admin.a.test")),
            listener("acme", 80, None),
        ]),
        object("Gateway", "default/unserved", spec),
        tls_route("default/all", "*.a.test", "shop"),
        owned,
        route,
        of_route,
    ]);
    let gateway = cluster.replica(1, &["--acme-directory=https://127.0.0.1:1/"]);
    wait_until("the claim", || cluster.get("default", "domain/all")["status"]["claimedHost"].is_string());
    cluster.apply(&[tls_route("default/later", "later.test", "shop")]);
    gateway.wait_until_served_by("later.test", "shop");
    assert_eq!(
        ["admin.a.test", "x.corp.test"].map(|host| reaches(&gateway, host)),
        [[false, true, false]; 2]
    );
    cluster.wait_for_event("edge", "the gateway answers ACME challenges");
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn a_udp_port_that_is_taken_costs_only_its_quic_until_it_is_free() {
    let Some(cluster) = shared::cluster() else { return };
    let backend = Backend::named_at(pod_address(), "shop");
    let udp = Udp::at(backend.address);
    let route = |name: &str| {
        let mut route = tls_route(&format!("default/{name}"), &format!("{name}.test"), "shop");
        route["spec"]["parentRefs"] = json!([{"name": "snigate", "namespace": "snigate-system"}]);
        route
    };
    cluster.apply(&service("default/shop", backend.address));
    cluster.apply(&[route("shop"), policy("BackendPolicy", "default/shop", "shop", json!({"quic": true}))]);
    let holder = Udp::at(([127, 0, 1, 1], 443).into());
    let gateway = cluster.installed(1, "quic=true,ports={443,8443},args={--strict}");
    assert_eq!(gateway.who_serves("shop.test"), "shop");
    Udp::client(2, (gateway.address.ip(), 8443).into()).establish("shop.test", b"backend1", &udp);
    cluster.apply(&[route("later")]);
    gateway.wait_until_served_by("later.test", "shop");

    let why = "QUIC is off, and TCP is served: can't listen on 127.0.1.1:443";
    let told = || {
        let listeners = &cluster.get("snigate-system", "gateway/snigate")["status"]["listeners"];
        let policy = &cluster.get("snigate-system", "listenerpolicy/snigate")["status"];
        [&listeners[0], &listeners[1], policy].map(|status| status.to_string().contains(why))
    };
    wait_for("the status", [true, false, true], told);
    cluster.wait_for_event("snigate", &format!("the listener tls-443: {why}"));
    drop(holder);
    wait_long("the next try", || told() == [false; 3]);
    udp.drain();
    Udp::client(3, gateway.address).establish("shop.test", b"backend2", &udp);
}

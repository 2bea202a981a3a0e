//! Status, Events and the view of the cluster say what is so.

use serde_json::json;

use super::cluster::*;
use super::shared;
use crate::harness::*;

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn a_pending_balancer_and_a_missing_port_show() {
    let Some(cluster) = shared::cluster() else { return };
    cluster.apply(&[edge(&[listener("main", 443, None), listener("extra", 8443, None)])]);
    let _gateway = cluster.installed(1, VALUES);
    let status = || cluster.get("default", "gateway/edge")["status"].clone();
    wait_for("the Gateway", "False/AddressNotAssigned".to_owned(), || condition(&status(), "Programmed"));
    assert!(status()["addresses"].is_null());
    assert_eq!(
        [0, 1].map(|at| condition(&status()["listeners"][at], "Programmed")),
        ["True/Programmed", "False/Pending"]
    );
    cluster.wait_for_event("edge", "add the port 8443 to the Service snigate-system/snigate");
    let assigned = json!({"status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.9"}]}}});
    cluster
        .kubectl(&format!(
            "patch --namespace snigate-system service/snigate --subresource status --patch {assigned}"
        ))
        .exits(0);
    wait_for("the address", json!("192.0.2.9"), || status()["addresses"][0]["value"].clone());
    assert_eq!(
        cluster.get("default", "gatewayclass/snigate")["status"]["supportedFeatures"]
            .as_array()
            .unwrap()
            .last()
            .unwrap()["name"],
        "TLSRoute"
    );
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn a_route_that_lost_its_hostname_is_told_and_check_and_explain_read_the_cluster() {
    let Some(cluster) = shared::cluster() else { return };
    let [lonely, _] = domain("default/lonely", "lonely.test", "custom");
    let [route, domain] = domain("default/shop", "domain.test", "custom");
    cluster.apply(&service("default/shop", pod_address()));
    cluster.apply(&[
        edge(&[listener("any", 443, None)]),
        tls_route("default/first", "shop.test", "shop"),
        route,
        domain,
        lonely,
    ]);
    cluster.apply(&[tls_route("default/second", "shop.test", "shop")]);
    let _gateway = cluster.replica(1, &[]);
    for (object, path, expected) in [
        ("tlsroute/first", "/status/parents/0", "True/Accepted"),
        ("tlsroute/second", "/status/parents/0", "False/HostnameConflict"),
        ("route/lonely", "/status", "False/NoDomain"),
        ("route/shop", "/status", "True/"),
    ] {
        wait_until(object, || {
            condition(cluster.get("default", object).pointer(path).unwrap_or_default(), "Accepted")
                .starts_with(expected)
        });
    }
    cluster.wait_for_event("second", "shop.test goes to the TLSRoute default/first");
    let ask = |args: &[&str]| {
        run(snigate().env("KUBECONFIG", cluster.home.join("snigate")).args(args).arg("--kubernetes"))
    };
    ask(&["check"]).exits(0).says("the TLSRoute default/second: shop.test goes to");
    ask(&["check", "--strict"]).exits(1);
    ask(&["explain", "shop.test"]).exits(0).prints("default/first").prints("the cluster");
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn terminating_endpoints_are_a_last_resort_and_a_dual_stack_pod_counts_once() {
    let Some(cluster) = shared::cluster() else { return };
    let [_, mut second] = service("default/shop", "[fd00::1]:1".parse().unwrap());
    let [service, mut slice] = service("default/shop", ([10, 7, 0, 1], 1).into());
    second["metadata"]["name"] = "shop-v6".into();
    let leaving = json!({"addresses": ["10.7.0.2"], "conditions": {"ready": false, "serving": true, "terminating": true}});
    slice["endpoints"].as_array_mut().unwrap().push(leaving.clone());
    cluster.apply(&[
        edge(&[listener("any", 443, None)]),
        tls_route("default/shop", "shop.test", "shop"),
        service,
        slice.clone(),
        second,
    ]);
    let gateway = cluster.replica(1, &[]);
    let endpoints = || gateway.json("/explain?host=shop.test")["destinations"][0]["endpoints"].clone();
    assert_eq!(endpoints(), json!(["10.7.0.1:1"]));
    slice["endpoints"] = json!([leaving]);
    cluster.apply(&[slice]);
    cluster.kubectl("delete --namespace default endpointslice/shop-v6").exits(0);
    wait_for("the terminating one", json!(["10.7.0.2:1"]), endpoints);
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn replicas_say_who_leads_and_how_old_their_view_is() {
    if !is_isolated() {
        return;
    }
    let mut cluster = Cluster::start();
    let leader = cluster.replica(1, &[]);
    leader.wait_for_metric("snigate_leader", &[], 1);
    let follower = cluster.replica(2, &[]);
    wait_until("the leader's name", || follower.ask(&["status"]).stdout.contains("; replica-1_"));
    assert_eq!(follower.metric("snigate_leader", &[]), 0);
    cluster.kill_api_server();
    wait_until("a stale view", || follower.ask(&["status"]).stdout.contains("cluster: STALE"));
    assert!(
        follower.metric("snigate_cluster_view_age_seconds", &[]) >= 10
            && follower.status_of("/readyz") == 200
    );
    cluster.start_api_server();
    wait_long("a current view", || follower.json("/status")["cluster"]["stale"] == false);
}

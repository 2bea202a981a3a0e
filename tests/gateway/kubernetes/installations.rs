//! What the chart installs, two installations in one cluster, and older versions of Gateway API.

use serde_json::json;

use super::cluster::*;
use super::shared;
use crate::harness::*;

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn two_installations_keep_to_their_own() {
    let Some(cluster) = shared::cluster() else { return };
    let backend = Backend::named_at(pod_address(), "shop");
    let inner = object(
        "Gateway",
        "default/inner",
        json!({"gatewayClassName": "internal", "listeners": [listener("any", 443, None)]}),
    );
    let mut both = tls_route("default/both", "both.test", "shop");
    let [route, mut domain] = domain("default/shop", "domain.test", "custom");
    both["spec"]["parentRefs"] = json!([{"name": "edge"}, {"name": "inner"}]);
    domain["metadata"]["labels"] = json!({"snigate.io/class": "internal"});
    let flags = cluster.install("snigate-internal", "class=internal,domains.enabled=true");
    cluster.apply(&service("default/shop", backend.address));
    cluster.apply(&[
        edge(&[listener("any", 443, None)]),
        inner,
        both,
        tls_route("default/public", "public.test", "shop"),
        route,
        domain,
    ]);
    let public = cluster.installed(1, VALUES);
    let internal = cluster.replica(2, &Vec::from_iter(flags.iter().map(String::as_str)));
    let served = |gateway: &Gateway| {
        ["both.test", "public.test", "domain.test"].map(|host| gateway.who_serves(host) == "shop")
    };
    assert_eq!([served(&public), served(&internal)], [[true, true, false], [true, false, true]]);
    wait_for("both parents", Some(2), || {
        cluster.get("default", "tlsroute/both")["status"]["parents"].as_array().map(Vec::len)
    });
    for (gateway, lease) in [(&public, "snigate"), (&internal, "snigate-internal")] {
        gateway.ask(&["status"]).prints(&format!("this replica has the Lease {lease}\n"));
    }
    // Both have written their entries, and a later change leaves those alone.
    let version = || cluster.get("default", "tlsroute/both")["metadata"]["resourceVersion"].clone();
    let before = version();
    cluster.apply(&[tls_route("default/later", "later.test", "shop")]);
    wait_until("the later route's status", || !cluster.get("default", "tlsroute/later")["status"].is_null());
    assert_eq!(version(), before);
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn the_chart_installs_with_no_right_to_secrets_and_a_closed_metrics_port() {
    let Some(cluster) = shared::cluster() else { return };
    let helm = |args: &str| cluster.helm(&format!("{args} --namespace=edge"));
    helm(&format!("install edge {CHART} --create-namespace --set class=edge")).exits(0);
    let may = |verb: &str| {
        cluster
            .kubectl(&format!(
                "auth can-i {verb} --all-namespaces --as system:serviceaccount:edge:snigate-edge"
            ))
            .code
            == Some(0)
    };
    assert_eq!(
        ["list tlsroutes", "list secrets", "get secrets", "list ingresses"].map(may),
        [true, false, false, false]
    );
    assert_eq!(
        cluster.get("edge", "networkpolicy/snigate-edge")["spec"]["ingress"],
        json!([{"ports": [{"port": 443, "protocol": "TCP"}]}])
    );
    helm(&format!("upgrade edge {CHART} --set class=edge,quik=true")).exits(1).says("quik");
    helm(&format!("upgrade edge {CHART} --set class=edge,quic=true,http=true,offload={{eth0}},acceptProxyProtocol={{10.0.0.0/16}}")).exits(0);
    cluster
        .kubectl("get --namespace edge deployment/snigate-edge --output yaml")
        .prints("--offload=eth0")
        .prints("NET_ADMIN");
    helm("uninstall edge").exits(0);

    let gateway = cluster.installed(1, "replicas=1");
    assert!(!gateway.process.stderr().contains("WARN"));
    let demanding = cluster.spawn_replica(2, &["--domains=on"]);
    wait_until("a stale view", || demanding.json("/status")["cluster"]["stale"] == true);
    assert_eq!(demanding.status_of("/readyz"), 503);
}

#[test]
#[ignore = "needs a Kubernetes control plane, Gateway API 1.4's CRDs and a network namespace"]
fn version_1_4_is_served_and_a_route_without_hostnames_takes_its_listeners() {
    if !is_isolated() {
        return;
    }
    let cluster = Cluster::start_with("SNIGATE_GATEWAY_API_1_4");
    let backend = Backend::named_at(pod_address(), "shop");
    let mut route = tls_route("default/shop", "", "shop");
    route["apiVersion"] = "gateway.networking.k8s.io/v1alpha2".into();
    route["spec"]["hostnames"] = json!([]);
    route["spec"]["rules"][0]["backendRefs"][0]["namespace"] = "snigate-system".into();
    let from = json!([{"group": "gateway.networking.k8s.io", "kind": "TLSRoute", "namespace": "default"}]);
    let mut grant = object(
        "ReferenceGrant",
        "snigate-system/shop",
        json!({"from": from, "to": [{"group": "", "kind": "Service"}]}),
    );
    grant["apiVersion"] = "gateway.networking.k8s.io/v1beta1".into();
    cluster.apply(&service("snigate-system/shop", backend.address));
    cluster.apply(&[edge(&[listener("shops", 443, Some("*.shop.test"))]), route, grant]);
    let gateway = cluster.replica(1, &[]);
    assert_eq!(["a.shop.test", "other.test"].map(|host| gateway.who_serves(host)), ["shop", "nobody"]);
    wait_for("its status", "True/Accepted".to_owned(), || {
        condition(&cluster.get("default", "tlsroute/shop")["status"]["parents"][0], "Accepted")
    });
}

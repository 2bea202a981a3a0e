//! Ingresses with ssl-passthrough.

use serde_json::{Value, json};

use super::cluster::*;
use super::shared;
use crate::harness::*;
use crate::quic::wire::Udp;

const VALUES: &str = "ingressClass=nginx,service.type=ClusterIP";

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn only_those_of_the_class_with_passthrough_are_served_and_get_an_address() {
    let Some(cluster) = shared::cluster() else { return };
    let backend = Backend::named_at(pod_address(), "shop");
    let mut other = ingress("default/other", "other.test", &[]);
    let mut old = ingress("default/old", "old.test", &[]);
    other["spec"]["ingressClassName"] = "traefik".into();
    old["metadata"]["annotations"]["kubernetes.io/ingress.class"] = old["spec"]["ingressClassName"].take();
    cluster.apply(&service("default/shop", backend.address));
    cluster.apply(&[
        ingress("default/shop", "shop.test", &[("proxy-body-size", "1m")]),
        ingress("default/twin", "shop.test", &[]),
        other,
        old,
    ]);
    cluster.apply(&[ingress("default/plain", "plain.test", &[("ssl-passthrough", "false")])]);
    let gateway = cluster.installed(1, VALUES);
    assert_eq!(
        ["shop", "old", "other", "plain"].map(|name| gateway.who_serves(&format!("{name}.test"))),
        ["shop", "shop", "nobody", "nobody"]
    );
    let addresses = |name| {
        cluster.get("default", &format!("ingress/{name}"))["status"]["loadBalancer"]["ingress"].clone()
    };
    let ip = &cluster.get("snigate-system", "service/snigate")["spec"]["clusterIP"];
    wait_for("the address", json!([{"ip": ip}]), || addresses("shop"));
    cluster.kubectl("get --namespace default ingress/shop --output yaml").prints("ssl-passthrough");
    cluster.wait_for_event("shop", "have no effect: proxy-body-size");
    cluster.wait_for_event("twin", "shop.test goes to the Ingress default/shop");
    cluster.wait_for_event("plain", "never decrypts");
    assert_eq!([addresses("other"), addresses("plain")], [Value::Null, Value::Null]);
    cluster.apply(&[ingress("default/shop", "shop.test", &[("ssl-passthrough", "false")])]);
    wait_for("the address to go", Value::Null, || addresses("shop"));
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn source_ranges_hold_and_any_other_restriction_closes_the_ingress() {
    let Some(cluster) = shared::cluster() else { return };
    let backend = Backend::named_at(pod_address(), "shop");
    let ranges =
        [("whitelist-source-range", "127.0.0.2/31, 10.0.0.0/8"), ("denylist-source-range", "127.0.0.3")];
    cluster.apply(&service("default/shop", backend.address));
    cluster.apply(&[
        policy("BackendPolicy", "default/shop", "shop", json!({"checksHost": true})),
        ingress("default/office", "office.test", &ranges),
        ingress("default/rest", "*.test", &[]),
        ingress("default/shop", "shop.test", &[]),
    ]);
    let gateway = cluster.installed(1, VALUES);
    assert_eq!(
        [1, 2, 3].map(|last| gateway.who_serves_from([127, 0, 0, last], "office.test")),
        ["nobody", "shop", "nobody"]
    );
    for (key, value) in [
        ("auth-url", "https://auth.test"),
        ("allowlist-source-range", "127.0.0.1,nonsense"),
        ("server-snippet", "deny all;"),
    ] {
        cluster.apply(&[ingress("default/shop", "shop.test", &[(key, value)])]);
        cluster
            .wait_for_event("shop", &format!("every client is refused: nginx.ingress.kubernetes.io/{key}"));
        assert_eq!(gateway.who_serves("shop.test"), "nobody");
        cluster.apply(&[ingress("default/shop", "shop.test", &[])]);
        gateway.wait_until_served_by("shop.test", "shop");
    }
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn a_cluster_without_gateway_api_serves_them_and_heeds_gateways_once_it_has_it() {
    if !is_isolated() {
        return;
    }
    let cluster = Cluster::empty();
    let backend = Backend::named_at(pod_address(), "shop");
    let udp = Udp::at(backend.address);
    let start = |number| {
        cluster.replica(number, &Vec::from_iter(cluster.flags_of("snigate").iter().map(String::as_str)))
    };
    let mut shop = ingress("default/shop", "shop.test", &[("limit-connections", "0")]);
    shop["spec"]["ingressClassName"] = "snigate".into();
    cluster.apply(&[&service("default/shop", backend.address)[..], &[shop]].concat());
    let mut check = snigate();
    check.args(["check", "--kubernetes", "--ingress-class=snigate", "--domains=off"]);
    run(check.env("KUBECONFIG", cluster.home.join("admin"))).exits(0);

    cluster.kubectl(&format!("apply -k {DEPLOY}-ingresses-only")).exits(0);
    assert_eq!(start(1).who_serves("shop.test"), "shop");

    let values = "ingressClass=snigate,http=true,quic=true,acceptProxyProtocol={127.0.0.9}";
    let install = format!("upgrade --install snigate {CHART} --namespace snigate-system --set {values}");
    cluster.helm(&format!("{install} --take-ownership --force-conflicts")).exits(0);
    cluster.apply(&[policy("BackendPolicy", "default/shop", "shop", json!({"quic": true}))]);
    let gateway = start(2);
    assert_eq!(gateway.who_serves("shop.test"), "shop");
    Udp::client(2, gateway.address).establish("shop.test", b"backend1", &udp);
    let balancer = Peer::connect_from([127, 0, 0, 9], (gateway.address.ip(), 80).into());
    balancer.send("PROXY TCP4 192.0.2.7 192.0.2.8 1234 80\r\nGET / HTTP/1.1\r\nHost: shop.test\r\n\r\n");
    balancer.expect("HTTP/1.1 308");
    assert_eq!(gateway.json("/status")["cluster"]["error"], Value::Null);

    cluster.add_crds("SNIGATE_GATEWAY_API");
    cluster.helm(&install).exits(0);
    assert!(!cluster.flags_of("snigate").contains(&"--ingress-quic".to_owned()));
    let office = json!({"allow": ["127.0.0.2"]});
    cluster.apply(&[
        policy("ListenerPolicy", "default/office", "edge", office),
        edge(&[listener("shop", 443, Some("shop.test"))]),
    ]);
    wait_long("the listener's guard", || {
        [1, 2].map(|last| gateway.who_serves_from([127, 0, 0, last], "shop.test")) == ["nobody", "shop"]
    });
}

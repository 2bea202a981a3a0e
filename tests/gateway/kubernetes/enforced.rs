//! An enforced host stays closed whatever becomes of its Domain's owner.

use serde_json::{Value, json};

use super::cluster::*;
use super::shared;
use crate::harness::*;

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn replacing_its_tls_route_never_opens_an_enforced_host() {
    let Some(cluster) = shared::cluster() else { return };
    let address = pod_address();
    let _lax = tls::backend_at(address, tls::Authority::generate().server("shop.test"), "200 OK", "hello");
    let serves = |gateway, host| tls::fetch(gateway, host, tls::trusting_client()).is_ok();
    cluster.apply(&service("default/lax", address));
    cluster.apply(&[edge(&[listener("all", 443, None)]), tls_route("default/shop", "shop.test", "lax")]);
    let gateway = cluster.replica(1, &["--builtin-ca"]);
    assert!(serves(gateway.address, "shop.test"));

    cluster.apply(&enforced_domain("default/shop", "shop.test", "custom")[1..]);
    wait_for("the claim", json!("shop.test"), || {
        cluster.get("default", "domain/shop")["status"]["claimedHost"].clone()
    });
    wait_until("the host to close", || !serves(gateway.address, "shop.test"));
    let front = gateway.address;
    let refusals =
        Traffic::repeat(move || assert!(!serves(front, "shop.test"), "the enforced host was served"));

    // When this has gone, the garbage collector has been through what the old route owned.
    let mut dependent = object("Secret", "default/dependent", Value::Null);
    let old = cluster.get("default", "tlsroute/shop");
    dependent["metadata"]["ownerReferences"] = json!([{"apiVersion": old["apiVersion"], "kind": "TLSRoute", "name": "shop", "uid": old["metadata"]["uid"]}]);
    cluster.apply(&[dependent, tls_route("default/renamed", "shop.test", "lax")]);
    cluster.kubectl("delete --namespace default tlsroute/shop").exits(0);
    wait_long("the cascade", || cluster.get("default", "secret/dependent").is_null());
    cluster.apply(&[tls_route("default/marker", "marker.test", "lax")]);
    wait_until("the marker", || serves(gateway.address, "marker.test"));
    assert!(!cluster.get("default", "domain/shop").is_null(), "the Domain was deleted with its TLSRoute");

    let newcomer = cluster.replica(2, &["--builtin-ca"]);
    assert_eq!(["shop.test", "marker.test"].map(|host| serves(newcomer.address, host)), [false, true]);
    refusals.finish();
}

//! Domains as custom resources, with Pebble.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::{Value, json};

use super::cluster::*;
use super::shared;
use crate::harness::*;

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs, Pebble and a network namespace"]
fn the_crd_refuses_a_bad_domain() {
    let Some(cluster) = shared::cluster() else { return };
    cluster.apply(&[object("Namespace", "dev", Value::Null)]);
    cluster.try_apply(&domain("dev/bad", "*.test", "custom")).exits(1).reports("spec.contract.host");
    cluster.try_apply(&domain("dev/bad", "bad.test", "other")).exits(1).reports("tlsStrategy");
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs, Pebble and a network namespace"]
fn a_custom_domain_goes_ready_and_both_replicas_serve_it() {
    let Some(cluster) = shared::cluster() else { return };
    let Installation { pebble, leader, follower } = Installation::start(&cluster);
    let workload = plain_workload();
    let address = pod_address();
    cluster.apply(&[service("dev/api", address), domain("dev/api", "api.test", "custom")].concat());
    wait_for_phase(&cluster, "dev/api", "Provisioning", "no TLS handshake");
    let _sidecar = Sidecar::start_at(address, &mount(&cluster, "api-tls"), &workload, &[]);

    let domain = wait_for_phase(&cluster, "dev/api", "Ready", "");
    let status = &domain["status"];
    let secret = cluster.get("dev", "secret/api-tls");
    assert_eq!(
        [&status["contract"]["phase"], &status["certificateRef"]["name"], &secret["type"]],
        ["Ready", "api-tls", "kubernetes.io/tls"]
    );
    assert_eq!(
        domain["metadata"]["ownerReferences"][0]["uid"],
        cluster.get("dev", "route/api")["metadata"]["uid"]
    );
    assert_eq!(secret["metadata"]["ownerReferences"][0]["uid"], domain["metadata"]["uid"]);
    cluster.kubectl("get --namespace dev domains").prints("api.test").prints("Ready");
    for replica in [&leader, &follower] {
        assert_eq!(
            tls::fetch(replica.address, "api.test", tls::verifying_client(&pebble.issuing_root, None))
                .as_deref(),
            Ok("hello")
        );
    }
    assert_eq!((pebble.orders(), pebble.accounts()), (1, 1));
    assert!(!follower.process.stderr().contains("now writes status"));
    cluster.kubectl("get --namespace snigate-system secrets").prints("snigate-acme-");
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs, Pebble and a network namespace"]
fn a_platform_domain_enforces_mtls_on_both_replicas() {
    let Some(cluster) = shared::cluster() else { return };
    let Installation { pebble: _pebble, leader, follower } = Installation::start(&cluster);
    let address = pod_address();
    let workload = plain_workload();
    cluster.apply(
        &[service("dev/inner", address), enforced_domain("dev/inner", "inner.dev.test", "platform")].concat(),
    );
    let pair = mount(&cluster, "inner-tls");
    let identity = mount(&cluster, "inner-identity");
    let ca = identity.join("ca.crt");
    let fetch = |replica: &Gateway, identity| {
        tls::fetch(replica.address, "inner.dev.test", tls::verifying_client(&ca, identity)).ok()
    };

    let open = Sidecar::start_at(address, &pair, &workload, &[]);
    wait_for_phase(&cluster, "dev/inner", "Provisioning", "gets no traffic");
    assert_eq!([&leader, &follower].map(|replica| fetch(replica, Some(&identity))), [None, None]);
    drop(open);
    let flags = ["--client-ca", ca.to_str().unwrap(), "--allow", "spiffe://cluster.local/ns/dev/sa/inner"];
    let _strict = Sidecar::start_at(address, &pair, &workload, &flags);
    for replica in [&leader, &follower] {
        wait_for("an answer", Some("hello".to_owned()), || fetch(replica, Some(&identity)));
        assert_eq!(fetch(replica, None), None);
    }
    assert!(wait_for_phase(&cluster, "dev/inner", "Ready", "")["status"]["certificateRef"].is_null());
    cluster.kubectl("get --namespace snigate-system secrets").prints("snigate-ca");
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs, Pebble and a network namespace"]
fn no_namespace_takes_a_granted_host() {
    let Some(cluster) = shared::cluster() else { return };
    let Installation { pebble, leader, follower: _follower } = Installation::start(&cluster);
    let _api = ready_domain(&cluster, "api");
    let address = pod_address();
    let _rival = Backend::named_at(address, "rival");
    cluster.apply(
        &[
            &[tls_route("rival/grab", "api.test", "api")][..],
            &service("rival/api", address),
            &domain("rival/api", "api.test", "custom"),
        ]
        .concat(),
    );
    wait_for_phase(&cluster, "rival/api", "Failed", "taken");
    assert_eq!(
        tls::fetch(leader.address, "api.test", tls::verifying_client(&pebble.issuing_root, None)).as_deref(),
        Ok("hello")
    );
    assert_eq!(pebble.orders(), 1);
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs, Pebble and a network namespace"]
fn a_secret_of_someone_else_is_left_alone() {
    let Some(cluster) = shared::cluster() else { return };
    let Installation { pebble, leader: _leader, follower: _follower } = Installation::start(&cluster);
    let mut theirs = object("Secret", "rival/held-tls", Value::Null);
    theirs["data"] = json!({"precious": "eA=="});
    cluster.apply(
        &[
            &[theirs.clone()][..],
            &service("rival/held", pod_address()),
            &domain("rival/held", "held.test", "custom"),
        ]
        .concat(),
    );
    wait_for_phase(&cluster, "rival/held", "Failed", "left alone");
    assert_eq!(cluster.get("rival", "secret/held-tls")["data"], theirs["data"]);
    assert_eq!(pebble.orders(), 0);
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs, Pebble and a network namespace"]
fn a_request_is_signed_into_its_own_secret_or_refused_before_the_order() {
    let Some(cluster) = shared::cluster() else { return };
    let Installation { pebble, leader: _leader, follower: _follower } = Installation::start(&cluster);
    let key = tls::new_key();
    let request = |name: &str, field: &str, value: Value| {
        let host = format!("{name}.test");
        let mut secret = object("Secret", &format!("dev/{name}-tls"), Value::Null);
        secret["metadata"]["labels"] = json!({"app.kubernetes.io/managed-by": "snigate"});
        secret["stringData"] =
            json!({"tls.csr": tls::request(&[&host], &key), "tls.key": key.serialize_pem(), "username": "a"});
        secret[field] = value;
        let name = format!("dev/{name}");
        cluster.apply(
            &[&[secret][..], &service(&name, pod_address()), &domain(&name, &host, "custom")].concat(),
        );
    };
    request("frozen", "immutable", true.into());
    request("typed", "type", "kubernetes.io/basic-auth".into());
    wait_for_phase(&cluster, "dev/frozen", "Failed", "is immutable");
    wait_for_phase(&cluster, "dev/typed", "Failed", "has the type kubernetes.io/basic-auth");
    assert_eq!(pebble.orders(), 0);

    request("opaque", "type", "Opaque".into());
    wait_long("the certificate", || cluster.get("dev", "secret/opaque-tls")["data"]["tls.crt"].is_string());
    let folder = mount(&cluster, "opaque-tls");
    assert_pair_matches(&folder);
    assert_eq!(std::fs::read_to_string(folder.join("tls.key")).unwrap(), key.serialize_pem());
    assert_eq!(pebble.orders(), 1);
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs, Pebble and a network namespace"]
fn a_domain_needs_a_listener_that_admits_its_namespace() {
    let Some(cluster) = shared::cluster() else { return };
    let Installation { pebble, leader: _leader, follower: _follower } = Installation::start(&cluster);
    cluster.apply(
        &[service("rival/inside", pod_address()), domain("rival/inside", "x.own.test", "custom")].concat(),
    );
    wait_for_phase(&cluster, "rival/inside", "Pending", "no Gateway listener admits");
    assert_eq!(pebble.orders(), 0);
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs, Pebble and a network namespace"]
fn a_grant_outlasts_a_moment_without_its_service() {
    let Some(cluster) = shared::cluster() else { return };
    let Installation { pebble: _pebble, leader: _leader, follower: _follower } =
        Installation::start(&cluster);
    let _api = ready_domain(&cluster, "api");
    let service = cluster.get("dev", "service/api");
    cluster.kubectl("delete --namespace dev service/api").exits(0);
    assert_eq!(
        wait_for_phase(&cluster, "dev/api", "Failed", "no Service")["status"]["claimedHost"],
        "api.test"
    );
    cluster.apply(&[object("Service", "dev/api", json!({"ports": service["spec"]["ports"]}))]);
    wait_for_phase(&cluster, "dev/api", "Ready", "");
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs, Pebble and a network namespace"]
fn a_grant_holds_where_the_owner_is_a_wildcard_tls_route() {
    let Some(cluster) = shared::cluster() else { return };
    let Installation { pebble, leader, follower: _follower } = Installation::start(&cluster);
    let _api = ready_domain(&cluster, "api");
    let address = pod_address();
    let _rival = Backend::named_at(address, "rival");
    cluster.apply(&service("rival/api", address));
    let [_, owned] = domain("dev/wide", "x.wide.test", "custom");
    cluster.apply(&[tls_route("dev/wide", "*.wide.test", "api"), owned]);
    wait_for_phase(&cluster, "dev/wide", "Provisioning", "another certificate");
    cluster.apply(&[
        tls_route("rival/grab", "x.wide.test", "api"),
        tls_route("rival/marker", "marker.test", "api"),
    ]);
    leader.wait_until_served_by("marker.test", "rival");
    assert_eq!(leader.json("/explain?host=x.wide.test")["route"], "dev/wide");
    assert_eq!(pebble.orders(), 2);
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs, Pebble and a network namespace"]
fn the_other_replica_finishes_an_order_when_the_leader_is_killed() {
    let Some(cluster) = shared::cluster() else { return };
    let Installation { pebble, leader, follower: _follower } = Installation::start(&cluster);
    let workload = plain_workload();
    let address = pod_address();
    cluster.apply(&[service("dev/late", address), domain("dev/late", "late.test", "custom")].concat());
    wait_until("the order", || pebble.orders() == 1);
    leader.process.signal(Signal::KILL);
    assert!(cluster.get("dev", "secret/late-tls").is_null());

    let _sidecar = Sidecar::start_at(address, &mount(&cluster, "late-tls"), &workload, &[]);
    wait_for_phase(&cluster, "dev/late", "Ready", "");
    assert!(
        cluster.get("snigate-system", "lease/snigate")["spec"]["holderIdentity"]
            .as_str()
            .unwrap()
            .starts_with("replica-2")
    );
    assert_eq!((pebble.orders(), pebble.accounts()), (2, 1));
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs, Pebble and a network namespace"]
fn another_definition_of_domain_keeps_the_mirrored_status() {
    let Some(cluster) = shared::cluster() else { return };
    let Installation { pebble: _pebble, leader: _leader, follower: _follower } =
        Installation::start(&cluster);
    let _api = ready_domain(&cluster, "api");
    let free_form = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let patch = json!([{
        "op": "replace",
        "path": "/spec/versions/0/schema/openAPIV3Schema/properties/status/properties",
        "value": {"conditions": {"type": "array", "items": free_form}, "contract": free_form},
    }]);
    cluster.folder.write("patch.json", patch.to_string());
    cluster.kubectl("patch crd/domains.networks.blanketops.dev --type=json --patch-file=patch.json").exits(0);
    wait_until("the new schema", || cluster.get("dev", "domain/api")["status"]["phase"].is_null());

    let mut objects = domain("dev/pruned", "pruned.dev.test", "platform");
    objects[0]["spec"]["contract"]["enabled"] = false.into();
    cluster.apply(&objects);
    wait_for(
        "its status and its owner",
        ["Pending".into(), "False/RouteAbsent".into(), "pruned".into()],
        || {
            let domain = cluster.get("dev", "domain/pruned");
            let status = &domain["status"];
            let owner = &domain["metadata"]["ownerReferences"][0];
            [status["contract"]["phase"].clone(), condition(status, "Ready").into(), owner["name"].clone()]
        },
    );

    // The next scenario needs the shipped definition.
    cluster.kubectl(&format!("apply --server-side --force-conflicts -f {DEPLOY}/crds.yaml")).exits(0);
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs, Pebble and a network namespace"]
fn deleting_the_route_removes_the_domain_and_its_secrets() {
    let Some(cluster) = shared::cluster() else { return };
    let Installation { pebble: _pebble, leader: _leader, follower } = Installation::start(&cluster);
    let mut disabled = domain("dev/disabled", "disabled.dev.test", "platform");
    disabled[0]["spec"]["contract"]["enabled"] = false.into();
    cluster.apply(
        &[
            disabled,
            service("dev/inner", pod_address()),
            enforced_domain("dev/inner", "inner.dev.test", "platform"),
        ]
        .concat(),
    );
    let _served = ["api", "late"].map(|name| ready_domain(&cluster, name));
    for object in
        ["domain/api", "domain/disabled", "domain/inner", "secret/inner-tls", "secret/inner-identity"]
    {
        wait_until(object, || cluster.get("dev", object)["metadata"]["ownerReferences"].is_array());
    }

    cluster.kubectl("delete --namespace dev route/inner route/api route/disabled").exits(0);
    let left = || cluster.kubectl("get --namespace dev domains,secrets --output name").stdout;
    wait_long("the cascade", || left() == "domain.networks.blanketops.dev/late\nsecret/late-tls\n");
    follower.wait_until_served_by("api.test", "nobody");
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs, Pebble and a network namespace"]
fn a_leader_that_stops_gives_up_the_lease() {
    let Some(cluster) = shared::cluster() else { return };
    let mut leader = cluster.replica(1, &[]);
    leader.wait_for_log("now writes status");
    assert!(cluster.get("snigate-system", "lease/snigate")["spec"]["holderIdentity"].is_string());
    leader.process.signal(Signal::TERM);
    assert!(leader.process.wait().success());
    assert!(cluster.get("snigate-system", "lease/snigate")["spec"]["holderIdentity"].is_null());
}

/// Two replicas with both issuers, the Gateway `default/edge`, and the namespaces `dev` and `rival`.
#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs, Pebble and a network namespace"]
fn the_next_replica_fetches_the_certificate_of_an_open_order() {
    let Some(cluster) = shared::cluster() else { return };
    cluster.apply(&[object("Namespace", "dev", Value::Null), edge(&[listener("all", 443, None)])]);
    let pebble = Pebble::start(Duration::from_secs(3600), free_address());
    let is_first = AtomicBool::new(true);
    let stand_in = StandIn::start(&pebble, move |request, pass| {
        if request.target().starts_with("/certZ") && is_first.swap(false, Ordering::SeqCst) {
            return Message::response(503, "").header("Retry-After: 7200");
        }
        pass()
    });
    let [directory, ca] = stand_in.flags();
    let listen = format!("--acme-listen={}", pebble.challenges);
    let mut first = cluster.replica(1, &[&directory, &ca, &listen]);
    cluster.apply(&[service("dev/api", pod_address()), domain("dev/api", "api.test", "custom")].concat());
    wait_for_phase(&cluster, "dev/api", "Failed", "the CA answered 503");
    first.process.signal(Signal::TERM);
    first.process.wait();

    // Its new setting ends the back-off.
    let _second = cluster.replica(2, &[&directory, &ca, &listen, "--acme-email=ops@api.test"]);
    assert_pair_matches(&mount(&cluster, "api-tls"));
    assert_eq!((stand_in.issued(), pebble.orders()), (1, 1));
}

struct Installation {
    pebble: Pebble,
    leader: Gateway,
    follower: Gateway,
}

impl Installation {
    fn start(cluster: &Cluster) -> Self {
        let mut own = listener("own", 443, Some("*.own.test"));
        own["allowedRoutes"]["namespaces"]["from"] = "Same".into();
        let namespaces = ["dev", "rival"].map(|name| object("Namespace", name, Value::Null));
        cluster.apply(&[&namespaces[..], &[edge(&[listener("all", 443, None), own])]].concat());
        // Pebble only ever asks the second replica.
        let pebble = Pebble::start(Duration::from_secs(3600), ([127, 0, 1, 2], 80).into());
        let replica = |number| {
            let listen = format!("--acme-listen=127.0.1.{number}:80");
            cluster.replica(
                number,
                &[&pebble.flags()[..], &[&listen, "--builtin-ca", "--platform-domain=*.dev.test"]].concat(),
            )
        };
        let leader = replica(1);
        leader.wait_for_log("now writes status");
        let follower = replica(2);
        Self { pebble, leader, follower }
    }
}

/// A `custom` Domain in `dev` for `NAME.test` that is Ready, and what serves it.
fn ready_domain(cluster: &Cluster, name: &str) -> (Sidecar, Backend) {
    let full_name = format!("dev/{name}");
    let address = pod_address();
    let workload = plain_workload();
    cluster.apply(
        &[service(&full_name, address), domain(&full_name, &format!("{name}.test"), "custom")].concat(),
    );
    let sidecar = Sidecar::start_at(address, &mount(cluster, &format!("{name}-tls")), &workload, &[]);
    wait_for_phase(cluster, &full_name, "Ready", "");
    (sidecar, workload)
}

#[track_caller]
fn wait_for_phase(cluster: &Cluster, name: &str, phase: &str, text: &str) -> Value {
    let (namespace, name) = name.split_once('/').unwrap();
    let mut domain = Value::Null;
    wait_for(&format!("{name} to be {phase} and say {text:?}"), Ok(()), || {
        domain = cluster.get(namespace, &format!("domain/{name}"));
        let status = &domain["status"];
        (status["phase"] == phase && status["message"].as_str().unwrap().contains(text))
            .then_some(())
            .ok_or(status["message"].clone())
    });
    domain
}

/// Does the kubelet's part: puts a Secret of `dev` in a folder.
fn mount(cluster: &Cluster, secret: &str) -> PathBuf {
    wait_long(secret, || !cluster.get("dev", &format!("secret/{secret}")).is_null());
    for key in cluster.get("dev", &format!("secret/{secret}"))["data"].as_object().unwrap().keys() {
        cluster.folder.write("template", format!("{{{{index .data \"{key}\" | base64decode}}}}"));
        let content = cluster
            .kubectl(&format!("get --namespace dev secret/{secret} --output go-template-file=template"));
        cluster.folder.write(&format!("{secret}/{key}"), &content.exits(0).stdout);
    }
    cluster.folder.path(secret)
}

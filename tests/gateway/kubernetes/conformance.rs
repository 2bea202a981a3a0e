//! Those of Gateway API's conformance manifests that need no HTTP listener, with the outcomes that its suite expects.

use std::path::Path;

use serde_json::Value;

use super::cluster::*;
use super::shared;
use crate::harness::*;

const INFRA: &str = "gateway-conformance-infra";

struct Suite {
    cluster: Cluster,
    gateway: Gateway,
    _backends: Vec<Backend>,
}

impl Suite {
    fn start() -> Option<Self> {
        let cluster = shared::cluster()?;
        let base = manifests("base");
        cluster.apply(&Vec::from_iter(
            base.iter().filter(|it| it["kind"] == "Namespace" || it["kind"] == "Service").cloned(),
        ));
        // There is no kubelet, so the backends are ours.
        let backend = |name: &str| {
            let backend = Backend::named_at(pod_address(), name);
            let [_, mut slice] = service(&format!("{INFRA}/{name}"), backend.address);
            slice["ports"] = cluster.get(INFRA, &format!("service/{name}"))["spec"]["ports"].take();
            for port in slice["ports"].as_array_mut().unwrap() {
                *port = serde_json::json!({"name": port["name"], "port": backend.address.port()});
            }
            cluster.apply(&[slice]);
            backend
        };
        let _backends = ["tls-backend", "tls-backend-2", "tcp-backend"].map(backend).into();
        Some(Self { gateway: cluster.replica(1, &[]), cluster, _backends })
    }

    /// Gateways share ports here, so each is tried alone with the file's other objects.
    fn load(&self, file: &str, gateway: &str) {
        self.cluster.kubectl(&format!("delete --namespace {INFRA} gateways,tlsroutes --all")).exits(0);
        let wanted = |it: &Value| {
            it["kind"] != "Gateway" || it["metadata"]["name"].as_str().unwrap().ends_with(gateway)
        };
        self.cluster.apply(&Vec::from_iter(manifests(file).into_iter().filter(wanted)));
    }

    /// Of the one Gateway, or of one of the routes, at `path` in its status.
    #[track_caller]
    fn expect(&self, kind: &str, path: &str, conditions: &[(&str, &str)]) -> Value {
        let mut found = None;
        wait_until(&format!("{kind} with {conditions:?}"), || {
            let items = self.cluster.get(INFRA, kind)["items"].take();
            let mut owners = items.as_array().unwrap().iter().filter_map(|item| item["status"].pointer(path));
            found = owners
                .find(|owner| conditions.iter().all(|(kind, wanted)| condition(owner, kind) == *wanted))
                .cloned();
            found.is_some()
        });
        found.unwrap()
    }
}

fn manifests(file: &str) -> Vec<Value> {
    let folder = std::env::var("SNIGATE_CONFORMANCE").expect("SNIGATE_CONFORMANCE");
    let text = std::fs::read_to_string(Path::new(&folder).join(format!("{file}.yaml"))).unwrap();
    let text = text
        .replace("{GATEWAY_CLASS_NAME}", "snigate")
        .replace("{GATEWAY_CONTROLLER_NAME}", "snigate.io/gateway");
    let read = |document| serde::Deserialize::deserialize(document).unwrap();
    serde_yaml::Deserializer::from_str(&text).map(read).filter(Value::is_object).collect()
}

#[test]
#[ignore = "needs a Kubernetes control plane, Gateway API's CRDs and conformance manifests, and a network namespace"]
fn hostnames_intersect() {
    let Some(suite) = Suite::start() else { return };
    suite.load("tlsroute-simple-same-namespace", "");
    suite.expect(
        "tlsroutes",
        "/parents/0",
        &[("Accepted", "True/Accepted"), ("ResolvedRefs", "True/ResolvedRefs")],
    );
    assert_eq!(suite.gateway.who_serves("abc.example.com"), "tcp-backend");
    for (gateway, expected) in [
        ("x-1", ["tls-backend", "nobody", "nobody", "nobody"]),
        ("x-2", ["tls-backend", "tls-backend-2", "nobody", "nobody"]),
        ("x-3", ["tls-backend", "tls-backend-2", "nobody", "nobody"]),
        ("x-4", ["tls-backend", "tls-backend-2", "tls-backend-2", "nobody"]),
    ] {
        suite.load("tlsroute-hostname-intersection", gateway);
        let hosts = ["abc.example.com", "other.example.com", "other.com", "other.org"];
        suite.expect("gateways", "/listeners/0", &[("Programmed", "True/Programmed")]);
        wait_for(gateway, expected.map(String::from), || hosts.map(|host| suite.gateway.who_serves(host)));
    }
}

#[test]
#[ignore = "needs a Kubernetes control plane, Gateway API's CRDs and conformance manifests, and a network namespace"]
fn what_is_invalid_gets_its_reason() {
    let Some(suite) = Suite::start() else { return };
    for (file, gateway, kind, expected) in [
        ("backendref-nonexistent", "", "ResolvedRefs", "False/BackendNotFound"),
        ("backendref-unknown-kind", "", "ResolvedRefs", "False/InvalidKind"),
        ("reference-grant", "", "ResolvedRefs", "False/RefNotPermitted"),
        ("no-matching-listener-hostname", "exact-hostname", "Accepted", "False/NoMatchingListenerHostname"),
        (
            "no-matching-listener-hostname",
            "wildcard-hostname",
            "Accepted",
            "False/NoMatchingListenerHostname",
        ),
        ("no-matching-listener", "passthrough-only", "Accepted", "False/NoMatchingParent"),
        ("no-matching-listener", "http-only", "Accepted", "False/NotAllowedByListeners"),
    ] {
        suite.load(&format!("tlsroute-invalid-{file}"), gateway);
        suite.expect("tlsroutes", "/parents/0", &[(kind, expected)]);
    }
    for (file, gateway, path, kind, expected) in [
        (
            "tlsroute-listener-terminate-not-supported",
            "",
            "/listeners/0",
            "Accepted",
            "False/UnsupportedValue",
        ),
        (
            "gateway-invalid-listeners-unsupported-protocol",
            "only-unsupported-protocols",
            "",
            "Accepted",
            "False/ListenersNotValid",
        ),
        ("gateway-invalid-parameters-ref", "", "", "Accepted", "False/InvalidParameters"),
        (
            "tlsroute-listener-passthrough-supported-kinds",
            "",
            "/listeners/0",
            "ResolvedRefs",
            "False/InvalidRouteKinds",
        ),
    ] {
        suite.load(file, gateway);
        suite.expect("gateways", path, &[(kind, expected)]);
    }
    assert_eq!(suite.expect("gateways", "/listeners/0", &[])["supportedKinds"][0]["kind"], "TLSRoute");

    let mut class = manifests("gatewayclass-observed-generation-bump").remove(0);
    for generation in 1..=2 {
        class["spec"]["description"] = generation.to_string().into();
        suite.cluster.apply(&[class.clone()]);
        let observed = || {
            suite.cluster.get(INFRA, "gatewayclass/gatewayclass-observed-generation-bump")["status"]["conditions"][0]["observedGeneration"].take()
        };
        wait_for("the generation", Value::from(generation), observed);
    }
}

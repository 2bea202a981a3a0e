//! A certificate that somebody else renews, and sidecars from the webhook.

use serde_json::{Value, json};

use super::cluster::*;
use super::shared;
use crate::harness::*;

fn pod(name: &str, domain: Option<&str>, annotations: Value) -> Value {
    let mut pod =
        object("Pod", &format!("default/{name}"), json!({"containers": [{"name": "app", "image": "app"}]}));
    pod["metadata"]["labels"] = domain.map_or(json!({}), |domain| json!({"snigate.io/domain": domain}));
    pod["metadata"]["annotations"] = annotations;
    pod
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn a_secret_of_cert_manager_is_checked_and_never_changed() {
    let Some(cluster) = shared::cluster() else { return };
    let authority = tls::Authority::generate();
    let address = pod_address();
    let mounted = Folder::empty();
    let renew = |host| {
        let (certificate, key) = authority.issue_pem(host);
        mounted.write("tls.key", &key);
        mounted.write("tls.crt", &certificate);
        let mut secret = object("Secret", "default/api-tls", Value::Null);
        (secret["type"], secret["stringData"]) =
            ("kubernetes.io/tls".into(), json!({"tls.crt": certificate, "tls.key": key}));
        cluster.apply(&[secret]);
        cluster.get("default", "secret/api-tls")
    };
    let wait_for_phase = |phase: &str| {
        wait_for("the phase", json!(phase), || {
            cluster.get("default", "domain/api")["status"]["phase"].clone()
        })
    };
    renew("other.test");
    cluster.apply(&[service("default/api", address), domain("default/api", "api.test", "custom")].concat());
    cluster.apply(&[edge(&[listener("any", 443, None)])]);
    let _gateway = cluster.replica(1, &["--builtin-ca"]);
    wait_for_phase("Failed");
    cluster.wait_for_event("api", "doesn't cover api.test");
    let secret = renew("api.test");
    let workload = plain_workload();
    wait_for_phase("Provisioning");
    let _sidecar = Sidecar::start_at(address, &mounted.path(""), &workload, &[]);
    wait_for_phase("Ready");
    assert_eq!(cluster.get("default", "secret/api-tls"), secret);
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn a_labelled_pod_gets_its_sidecar_from_any_replica_or_is_refused() {
    let Some(cluster) = shared::cluster() else { return };
    let flags = cluster.install("snigate", "domains.enabled=true,domains.injectSidecars=true");
    let start = |number: u8| {
        let flags = flags
            .iter()
            .map(|flag| flag.replace("=:9443", &format!("=10.7.0.{number}:9443")))
            .collect::<Vec<_>>();
        cluster.replica(number, &Vec::from_iter(flags.iter().map(String::as_str)))
    };
    let _leader = start(1);
    let follower = start(2);
    let [_, mut slice] = service("snigate-system/snigate-webhook", ([10, 7, 0, 2], 9443).into());
    slice["ports"] = json!([{"name": "https", "port": 9443}]);
    cluster.apply(
        &[
            &[slice][..],
            &enforced_domain("default/api", "api.test", "custom"),
            &domain("default/web", "web.test", "custom"),
        ]
        .concat(),
    );
    let allowed = json!({"snigate.io/forward-port": "8080", "snigate.io/allow": "spiffe://cluster.local/ns/default/sa/*"});
    wait_until("a Pod to be admitted", || {
        cluster.try_apply(&[pod("api", Some("api"), allowed.clone())]).code == Some(0)
    });
    let spec = &cluster.get("default", "pod/api")["spec"];
    let sidecar = &spec["initContainers"][0];
    assert_eq!(
        [&sidecar["restartPolicy"], &sidecar["image"]],
        ["Always", concat!("snigate:", env!("CARGO_PKG_VERSION"))]
    );
    assert_eq!([0, 1].map(|at| &spec["volumes"][at]["secret"]["secretName"]), ["api-tls", "api-identity"]);
    let args: Vec<String> = serde_json::from_value(sidecar["args"].clone()).unwrap();
    assert!(args.contains(&"--client-ca=/identity/ca.crt".to_owned()));
    let running = Process::spawn(snigate().args(args));
    wait_until("the sidecar to take its flags", || running.stderr().contains("listening"));

    let port = json!({"snigate.io/forward-port": "8080"});
    for (domain, annotations, why) in [
        ("api", &port, "allows nobody"),
        ("missing", &port, "no such Domain"),
        ("web", &allowed, "would keep nobody out"),
        ("web", &json!({}), "add the annotation snigate.io/forward-port"),
    ] {
        cluster.try_apply(&[pod("refused", Some(domain), annotations.clone())]).exits(1).says(why);
    }
    cluster.apply(&[pod("web", Some("web"), port.clone()), pod("plain", None, json!({}))]);
    cluster
        .kubectl("label --namespace default pod/plain snigate.io/domain=web")
        .exits(1)
        .says("belongs in its template");

    drop(follower);
    cluster.try_apply(&[pod("late", Some("web"), port)]).exits(1).says("failed calling webhook");
    cluster.apply(&[pod("unaffected", None, json!({}))]);
    cluster.kubectl("annotate --namespace default pod/web note=kept").exits(0);
    assert!(cluster.get("default", "pod/unaffected")["spec"]["initContainers"].is_null());
}

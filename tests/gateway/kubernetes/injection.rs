//! What the webhook does to a Pod's resources and probes, and what it leaves alone when it is asked again.

use std::net::SocketAddr;

use serde_json::{Value, json};

use super::cluster::*;
use super::shared;
use crate::harness::*;

/// A replica with the webhook, which has admitted a Pod for the Domain `web` of this new namespace.
fn start_webhook(cluster: &Cluster, namespace: &str) -> Gateway {
    let flags = cluster.install("snigate", "domains.enabled=true,domains.injectSidecars=true");
    let gateway = cluster.replica(1, &Vec::from_iter(flags.iter().map(String::as_str)));
    let [_, mut slice] = service("snigate-system/snigate-webhook", ([10, 7, 0, 2], 9443).into());
    slice["ports"] = json!([{"name": "https", "port": 9443}]);
    cluster.apply(&[slice, object("Namespace", namespace, Value::Null)]);
    cluster.apply(&domain(&format!("{namespace}/web"), "web.test", "custom"));
    wait_until("a Pod to be admitted", || {
        let answer = admit(cluster, &pod(namespace, json!({}), json!({})));
        answer.code == Some(0) && answer.stdout.contains("snigate-sidecar")
    });
    gateway
}

fn pod(namespace: &str, mut annotations: Value, mut container: Value) -> Value {
    container["name"] = "app".into();
    container["image"] = "app".into();
    annotations["snigate.io/forward-port"] = "8080".into();
    let mut pod = object("Pod", &format!("{namespace}/web"), json!({"containers": [container]}));
    pod["metadata"]["labels"] = json!({"snigate.io/domain": "web"});
    pod["metadata"]["annotations"] = annotations;
    pod
}

/// Prints the Pod as admission leaves it, and stores nothing.
fn admit(cluster: &Cluster, pod: &Value) -> Output {
    cluster.folder.write("pod.json", pod.to_string());
    cluster.kubectl("create --dry-run=server --output json -f pod.json")
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn a_limit_range_and_a_quota_admit_the_sidecar_and_annotations_set_its_resources() {
    let Some(cluster) = shared::cluster() else { return };
    let _gateway = start_webhook(&cluster, "limited");
    let app = json!({"resources": {"limits": {"cpu": "1", "memory": "64Mi"}}});
    let with = |annotations: Value| admit(&cluster, &pod("limited", annotations, app.clone()));
    let resources =
        |annotations| with(annotations).exits(0).json()["spec"]["initContainers"][0]["resources"].clone();

    cluster.kubectl("create quota cpu --namespace limited --hard limits.cpu=4").exits(0);
    // The controller that would count the quota's use isn't running.
    let counted = json!({"status": {"hard": {"limits.cpu": "4"}, "used": {"limits.cpu": "0"}}});
    cluster
        .kubectl(&format!("patch quota cpu --namespace limited --subresource status --patch {counted}"))
        .exits(0);
    wait_until("the quota", || with(json!({})).stderr.contains("limits.cpu for: snigate-sidecar"));
    assert_eq!(resources(json!({"snigate.io/cpu-limit": "0.25"}))["limits"]["cpu"], "250m");

    let limits =
        json!([{"type": "Container", "default": {"cpu": "500m", "memory": "100Mi"}, "max": {"cpu": "2"}}]);
    cluster.apply(&[object("LimitRange", "limited/defaults", json!({"limits": limits}))]);
    wait_for("the LimitRange's default", Some(0), || with(json!({})).code);
    assert_eq!(
        resources(json!({})),
        json!({"requests": {"cpu": "10m", "memory": "16Mi"}, "limits": {"cpu": "500m", "memory": "256Mi"}})
    );
    let chosen = json!({
        "snigate.io/cpu-request": "50m", "snigate.io/cpu-limit": "2",
        "snigate.io/memory-request": "32Mi", "snigate.io/memory-limit": "none",
    });
    assert_eq!(
        resources(chosen),
        json!({"requests": {"cpu": "50m", "memory": "32Mi"}, "limits": {"cpu": "2", "memory": "100Mi"}})
    );
    with(json!({"snigate.io/memory-limit": "64MB"})).exits(1).says("snigate.io/memory-limit is `64MB`");
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn a_workload_on_loopback_passes_its_probes_and_a_second_pass_changes_nothing() {
    let Some(cluster) = shared::cluster() else { return };
    let _gateway = start_webhook(&cluster, "probed");
    let workload = tls::backend(tls::Authority::generate().server("web.test"), "ok");
    let port = workload.address.port();
    let headers = json!([{"name": "X-Price", "value": "$$(HOME)"}]);
    let app = json!({
        "ports": [{"name": "health", "containerPort": port}],
        "readinessProbe": {"httpGet": {"port": "health", "scheme": "HTTPS", "httpHeaders": headers}, "timeoutSeconds": 9},
        "livenessProbe": {"tcpSocket": {"port": "health"}, "timeoutSeconds": 9, "failureThreshold": 7},
        // The control plane's etcd is a real gRPC server on loopback.
        "startupProbe": {"grpc": {"port": 2379}, "timeoutSeconds": 9},
    });
    let mut written = pod("probed", json!({}), app.clone());
    let other = json!({
        "name": "other", "image": "other",
        "readinessProbe": {"exec": {"command": ["true"]}},
        "livenessProbe": {"tcpSocket": {"port": 8443}},
        "startupProbe": {"tcpSocket": {"host": "10.7.0.9", "port": 5432}},
    });
    written["spec"]["containers"].as_array_mut().unwrap().push(other.clone());
    let probe = json!({"grpc": {"port": 2379, "service": "unknown"}});
    written["spec"]["initContainers"] =
        json!([{"name": "agent", "image": "agent", "restartPolicy": "Always", "readinessProbe": probe}]);

    let admitted = admit(&cluster, &written).exits(0).json();
    assert_eq!(admitted["metadata"]["annotations"]["snigate.io/probe-port"], "9904");
    let spec = &admitted["spec"];
    for (kind, action) in
        [("readinessProbe", "exec"), ("livenessProbe", "tcpSocket"), ("startupProbe", "tcpSocket")]
    {
        assert_eq!(spec["containers"][1][kind][action], other[kind][action]);
    }
    assert_eq!(spec["containers"][0]["livenessProbe"]["failureThreshold"], 7);
    let args: Vec<String> = serde_json::from_value(spec["initContainers"][0]["args"].clone()).unwrap();
    assert!(!args.concat().contains('$'), "the kubelet would expand {args:?}");
    let sidecar = Process::spawn(snigate().args(args));
    wait_until("the sidecar", || sidecar.stderr().contains("listening"));
    // The kubelet's part.
    let verdict = |probe: &Value| {
        let at = SocketAddr::from(([10, 7, 0, 1], probe["httpGet"]["port"].as_u64().unwrap() as u16));
        http(at, "GET", probe["httpGet"]["path"].as_str().unwrap()).unwrap().status
    };
    let verdicts = || {
        ["readinessProbe", "livenessProbe", "startupProbe"].map(|kind| verdict(&spec["containers"][0][kind]))
    };
    assert_eq!(verdicts(), [200; 3]);
    assert_eq!(verdict(&spec["initContainers"][1]["readinessProbe"]), 503);
    drop(workload);
    assert_eq!(verdicts(), [503, 503, 200]);

    // What other webhooks may have done between the passes.
    let mut changed = admitted.clone();
    changed["spec"]["initContainers"][0]["image"] = "mirror.test/snigate".into();
    changed["spec"]["initContainers"][0]["env"] = json!([{"name": "REGION", "value": "north"}]);
    changed["spec"]["initContainers"].as_array_mut().unwrap().reverse();
    changed["spec"]["containers"][0]["livenessProbe"]["httpGet"]["port"] = 15020.into();
    for pod in [&admitted, &changed] {
        assert_eq!(admit(&cluster, pod).exits(0).json()["spec"], pod["spec"]);
    }

    // A copy with other annotations gets what the original would with those.
    for port in ["9000", "none"] {
        let [copy, original] = [&admitted, &written].map(|pod| {
            let mut pod = pod.clone();
            pod["metadata"]["annotations"]["snigate.io/probe-port"] = port.into();
            admit(&cluster, &pod).exits(0).json()["spec"]["initContainers"].clone()
        });
        assert_eq!(copy, original);
        assert_eq!(copy[0]["args"].to_string().contains("--probe-listen=:9000"), port == "9000");
    }
    let mut forged = admitted.clone();
    forged["spec"]["initContainers"][0]["command"] = json!(["sleep"]);
    assert_eq!(admit(&cluster, &forged).exits(0).json()["spec"], admitted["spec"]);
    let clashing = pod("probed", json!({"snigate.io/probe-port": port.to_string()}), app);
    admit(&cluster, &clashing).exits(1).says("choose another with snigate.io/probe-port");
}

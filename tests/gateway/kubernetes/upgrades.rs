//! What `helm upgrade` does to an installation, and what a rolling update does to its Pods.

use serde::Deserialize;
use serde_json::{Value, json};

use super::cluster::*;
use super::shared;
use crate::harness::*;

/// Installs or upgrades the release `name` client-side, as Helm 3 does, with a class and a namespace of that name.
fn upgrade(cluster: &Cluster, name: &str, values: &str) -> Output {
    let flags = format!("--install --server-side=false --skip-crds --create-namespace --namespace {name}");
    cluster.helm(&format!("upgrade {name} {CHART} {flags} --set class={name},{values}"))
}

fn ports(service: &Value) -> Vec<String> {
    let ports = service["spec"]["ports"].as_array().into_iter().flatten();
    ports.map(|port| format!("{}/{}", port["port"], port["protocol"].as_str().unwrap())).collect()
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn turning_quic_on_or_off_never_touches_tcp() {
    let Some(cluster) = shared::cluster() else { return };
    let annotations = r"service.annotations.internal=yes,service.annotations.external-dns\.test/hostname=shop.test,service.annotations.own=tcp,service.quicAnnotations.own=";
    let upgrade = |values: &str| upgrade(&cluster, "toggled", &format!("{annotations},{values}"));
    let service = |suffix: &str| cluster.get("toggled", &format!("service/snigate-toggled{suffix}"));
    upgrade("quic=false").exits(0);
    let tcp = service("");
    assert_eq!(ports(&tcp), ["443/TCP"]);
    upgrade("quic=true").exits(0);
    assert_eq!(service(""), tcp);
    assert_eq!(ports(&service("-quic")), ["443/UDP"]);
    let copied = |key| service("-quic")["metadata"]["annotations"][key].clone();
    assert_eq!(
        ["internal", "external-dns.test/hostname", "own"].map(copied),
        [json!("yes"), Value::Null, Value::Null]
    );
    upgrade("quic=false").exits(0);
    assert_eq!([service(""), service("-quic")], [tcp.clone(), Value::Null]);

    // One Service for both needs a step that an upgrade can't take, and is then kept whatever the values.
    let refused = upgrade("quic=true,service.udp=true");
    let (_, step) = refused.exits(1).stderr.split_once("First run: kubectl ").unwrap();
    assert_eq!(service(""), tcp);
    cluster.kubectl(&step.lines().next().unwrap().replace('\'', "")).exits(0);
    for values in ["quic=true,service.udp=true", "quic=true", "quic=false"] {
        upgrade(values).exits(0);
        let mixed = service("");
        assert_eq!(ports(&mixed), ["443/TCP", "443/UDP"], "{values}");
        assert_eq!(mixed["spec"]["ports"][0], tcp["spec"]["ports"][0]);
        assert_eq!(service("-quic"), Value::Null);
    }
    upgrade("ports={443,8443}").exits(1).says("First run");

    // The Service of a release whose UDP port was lost in a merge. To drop that port from the release would remove TCP's.
    upgrade("quic=true").exits(0);
    let lose_udp = r#"--type json --patch [{"op":"remove","path":"/spec/ports/1"}]"#;
    cluster.kubectl(&format!("patch service snigate-toggled --namespace toggled {lose_udp}")).exits(0);
    upgrade("quic=false").exits(1).says("First run");
    assert_eq!(ports(&service("")), ["443/TCP"]);
    cluster.helm("uninstall toggled --namespace toggled").exits(0);
}

#[test]
#[ignore = "needs a Kubernetes control plane, the Gateway API CRDs and a network namespace"]
fn the_chart_makes_its_ingress_class_and_leaves_that_of_another_controller() {
    let Some(cluster) = shared::cluster() else { return };
    let controller =
        |name: &str| cluster.get("default", &format!("ingressclass/{name}"))["spec"]["controller"].clone();
    cluster.apply(&[object("IngressClass", "theirs", json!({"controller": "k8s.io/ingress-nginx"}))]);
    for _ in ["install", "upgrade"] {
        upgrade(&cluster, "moving", "ingressClass=ours,shutdownDelay=10m").exits(0);
        assert_eq!(controller("ours"), "snigate.io/ingress");
    }
    assert!(!cluster.get("default", "gatewayclass/moving").is_null());
    upgrade(&cluster, "moving", "ingressClass=theirs").exits(0);
    cluster.helm("uninstall moving --namespace moving").exits(0);
    assert_eq!(["ours", "theirs"].map(controller), [Value::Null, "k8s.io/ingress-nginx".into()]);
}

/// The seconds for which a new Pod is watched, an old one stays ready after it is told to stop, and that one may live.
fn timing(manifests: &str) -> [Option<u64>; 3] {
    let mut objects = serde_yaml::Deserializer::from_str(manifests).map(|it| Value::deserialize(it).unwrap());
    let deployment = objects.find(|object| object["kind"] == "Deployment").unwrap();
    let pod = &deployment["spec"]["template"]["spec"];
    let sleep = &pod["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"];
    [&deployment["spec"]["minReadySeconds"], sleep, &pod["terminationGracePeriodSeconds"]].map(Value::as_u64)
}

#[test]
fn in_the_manifests_a_stopping_pod_stays_ready_until_the_load_balancer_has_noticed() {
    for file in ["gateway.yaml", "examples/files.yaml"] {
        assert_eq!(
            timing(&std::fs::read_to_string(format!("{DEPLOY}/{file}")).unwrap()),
            [45, 45, 80].map(Some)
        );
    }
}

#[test]
#[ignore = "needs helm"]
fn in_the_chart_the_delay_is_a_value_and_the_grace_period_covers_it_and_the_drain() {
    for (values, expected) in [
        ("replicas=2", [45, 45, 80].map(Some)),
        ("shutdownDelay=1m30s", [90, 90, 125].map(Some)),
        ("shutdownDelay=0s", [Some(0), None, Some(35)]),
        ("args={--drain-timeout,5m,--shutdown-delay=10s}", [45, 45, 360].map(Some)),
        // `--reuse-values` gives an older release none of the newer values.
        (
            "tcpPorts=null,files=null,shutdownDelay=null,gatewayApi=null,service.udp=null,service.quicAnnotations=null,quic=true",
            [45, 45, 80].map(Some),
        ),
    ] {
        let chart = run(std::process::Command::new("helm").args([
            "template",
            CHART,
            "--kube-version=1.34.0",
            "--set",
            values,
        ]));
        assert_eq!(timing(&chart.exits(0).stdout), expected, "{values}");
        assert_eq!(chart.stdout.contains("--shutdown-delay"), values.contains("--shutdown-delay"));
    }
}

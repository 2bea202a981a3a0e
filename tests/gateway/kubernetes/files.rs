//! Files beside a cluster, which bring what its objects can't say.

use std::process::Command;

use serde::Deserialize;
use serde_json::{Value, json};

use super::cluster::*;
use crate::harness::*;

#[test]
#[ignore = "needs helm"]
fn the_chart_mounts_files_and_opens_their_ports() {
    let template = |values: &str| {
        run(Command::new("helm").args(["template", CHART, "--kube-version=1.34.0", "--set", values]))
    };
    let chart = template("files.configMap=routes,files.ports={8443},tcpPorts={5432},quic=true");
    let documents = serde_yaml::Deserializer::from_str(&chart.exits(0).stdout);
    let objects: Vec<_> = documents.map(|it| Value::deserialize(it).unwrap()).collect();
    let spec = |kind: &str| &objects.iter().find(|object| object["kind"] == kind).unwrap()["spec"];
    let ports = |list: &Value| Vec::from_iter(list.as_array().unwrap().iter().map(|it| it["port"].clone()));
    assert_eq!(ports(&spec("Service")["ports"]), [443, 5432, 8443]);
    assert_eq!(ports(&spec("NetworkPolicy")["ingress"][0]["ports"]), [443, 443, 5432, 8443]);
    assert_eq!(ports(&spec("Gateway")["listeners"]), [443]);

    let pod = &spec("Deployment")["template"]["spec"];
    let mount = &pod["containers"][0]["volumeMounts"][0];
    assert_eq!(pod["volumes"], json!([{"name": mount["name"], "configMap": {"name": "routes"}}]));
    let flag = format!("--config={}", mount["mountPath"].as_str().unwrap());
    assert!(pod["containers"][0]["args"].as_array().unwrap().contains(&flag.into()));
    template("tcpPorts={443}").exits(1).says("a port is listed twice");
}

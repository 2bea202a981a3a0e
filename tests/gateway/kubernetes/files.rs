//! Files beside a cluster, which bring what its objects can't say.

use std::net::SocketAddr;
use std::process::Command;

use serde::Deserialize;
use serde_json::{Value, json};

use super::cluster::*;
use super::mock::MockServer;
use crate::harness::*;

#[test]
fn a_dial_by_name_reaches_a_guarded_service_by_none_of_its_addresses() {
    let [edge_address, egress, first] = [free_address(), free_address(), free_address()];
    let at = |last: u8| SocketAddr::from(([127, 0, 7, last], first.port()));
    let names = ["pod", "unready", "service", "other"];
    let nameserver = Nameserver::start();
    let mut backends = Vec::new();
    for (last, name) in (1..).zip(names) {
        nameserver.answer(&format!("{name}.inside.test"), &[[127, 0, 7, last]]);
        backends.push(Backend::named_at(at(last), name));
    }
    let [mut service, mut slice] = service("default/admin", at(1));
    service["spec"]["clusterIPs"] = json!([at(3).ip()]);
    service["spec"]["ports"][1]["port"] = first.port().into();
    let mut route = tls_route("default/admin", "admin.test", "admin");
    route["spec"]["rules"][0]["backendRefs"][0]["port"] = first.port().into();
    let office = policy("RoutePolicy", "default/office", "admin", json!({"allow": ["127.0.0.2"]}));
    let edge = edge(&[listener("all", edge_address.port(), None)]);
    let server = MockServer::holding(&[edge, service, slice.clone(), route, office]);

    let entry = json!({"endpoints": format!("$sni:{}", first.port()), "reach": "127.0.7.0/24", "nameservers": nameserver.address});
    let spec = json!({"hosts": {"*.inside.test": entry}});
    let map = json!({"apiVersion": "snigate.io/v1alpha1", "kind": "HostMap", "metadata": {"name": "inside"}, "spec": spec});
    let folder = Folder::with(map.to_string());
    let flags = [format!("--config={}", folder.path("config").display()), format!("--listen={egress}")];
    let gateway = server.spawn_gateway(edge_address, &flags.each_ref().map(String::as_str));
    wait_for("readiness", 200, || gateway.status_of("/readyz"));
    let reached = |client: u8| {
        names.map(|name| {
            let peer = Peer::connect_from([127, 0, 0, client], egress);
            peer.try_send(Hello::to(format!("{name}.inside.test")).bytes());
            peer.greeting().is_some()
        })
    };
    assert_eq!(reached(1), [false, true, false, true]);

    let unready = json!({"addresses": [at(2).ip()], "conditions": {"ready": false}});
    slice["endpoints"].as_array_mut().unwrap().push(unready);
    server.apply(slice);
    wait_for("the new Pod to be guarded", [false, false, false, true], || reached(1));
    assert_eq!(reached(2), [true; 4]);
}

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

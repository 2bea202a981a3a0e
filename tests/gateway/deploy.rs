//! The files under `deploy/`, judged by the programs that read them.

use std::process::Command;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::harness::*;

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy");

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_the_alerts_and_the_metrics() {
    run(Command::new("promtool").current_dir(DEPLOY).args(["check", "rules", "prometheus/alerts.yaml"]))
        .exits(0);

    let backend = Backend::named("shop");
    let gateway = Gateway::start(site("a\\\"b\n{", "shop.test", backend.address));
    assert_eq!(gateway.who_serves("shop.test"), "shop");
    gateway.folder.write("metrics", http(gateway.admin, "GET", "/metrics").unwrap().body);
    run(Command::new("sh")
        .current_dir(gateway.folder.path(""))
        .args(["-c", "promtool check metrics < metrics"]))
    .exits(0);
}

#[test]
#[ignore = "needs systemd-analyze"]
fn systemd_accepts_the_units() {
    let folder = Folder::empty();
    let units = ["snigate.service", "snigate.socket"];
    for unit in units {
        let text = std::fs::read_to_string(format!("{DEPLOY}/systemd/{unit}")).unwrap();
        folder.write(unit, text.replace("/usr/local/bin/snigate", BINARY));
    }
    let verify = || {
        let verified = run(Command::new("systemd-analyze")
            .args(["verify", "--man=no"])
            .args(units.map(|unit| folder.path(unit))));
        assert_eq!(verified.exits(0).stderr, "");
    };
    verify();
    folder.write("snigate.service.d/key-group.conf", include_str!("../../deploy/systemd/key-group.conf"));
    verify();
}

#[test]
#[ignore = "needs prometheus"]
fn every_query_of_the_dashboard_gets_data() {
    let backend = Backend::named("shop");
    let domain = Domain::new("api", "api.test").at(free_address());
    let gateway =
        Gateway::options().builtin_ca().start(yaml![site("shop", "shop.test", backend.address), domain]);
    let _traffic = Traffic::connections(gateway.address, "shop.test");
    assert_eq!(gateway.who_serves("other.test"), "nobody");

    let folder = Folder::empty();
    let address = free_address();
    let job = format!(
        "{{job_name: snigate, scrape_interval: 200ms, static_configs: [{{targets: ['{}']}}]}}",
        gateway.admin
    );
    folder.write("prometheus.yml", format!("scrape_configs: [{job}]"));
    let _prometheus = Process::spawn(Command::new("prometheus").current_dir(folder.path("")).args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        &format!("--web.listen-address={address}"),
    ]));

    let dashboard: Value = serde_json::from_str(include_str!("../../deploy/grafana/dashboard.json")).unwrap();
    let targets =
        dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries: Vec<_> = targets.map(|target| target["expr"].as_str().unwrap()).collect();
    assert!(queries.len() > 10);
    for query in queries {
        let query = query.replace("$instance", ".*").replace("$__rate_interval", "1m");
        let path = format!(
            "/api/v1/query?query={}",
            String::from_iter(form_urlencoded::byte_serialize(query.as_bytes()))
        );
        wait_until(&query, || {
            let answer = http(address, "GET", &path)
                .ok()
                .and_then(|answer| serde_json::from_str::<Value>(&answer.body).ok());
            let series =
                answer.and_then(|answer| answer["data"]["result"].as_array().cloned()).unwrap_or_default();
            series.iter().any(|series| series["value"][1] != "NaN")
        });
    }
}

#[test]
#[ignore = "needs logrotate"]
fn logrotate_moves_the_access_log_and_no_line_is_lost() {
    let backend = Backend::named("shop");
    let gateway = Gateway::options().args(&["--access-log=access.log"]).start(site(
        "shop",
        "shop.test",
        backend.address,
    ));
    let lines = |name| std::fs::read_to_string(gateway.folder.path(name)).map(|log| log.lines().count()).ok();
    gateway.who_serves("shop.test");
    wait_for("the first line", Some(1), || lines("access.log"));

    let rules = include_str!("../../deploy/logrotate/snigate")
        .replace("/var/log/snigate/", &gateway.folder.path("").to_string_lossy())
        .replace(
            "systemctl kill --kill-who=main --signal=USR1 snigate.service",
            &format!("kill -USR1 {}", gateway.process.id()),
        );
    gateway.folder.write("rules", rules);
    run(Command::new("/usr/sbin/logrotate").current_dir(gateway.folder.path("")).args([
        "--force",
        "--state=state",
        "rules",
    ]))
    .exits(0);
    wait_for("a new file", Some(0), || lines("access.log"));
    gateway.who_serves("shop.test");
    wait_for("a line in each", [Some(1); 2], || ["access.log", "access.log.1"].map(lines));
}

/// The gateway's container among these manifests opens the metrics port alone, and is probed there.
#[track_caller]
fn assert_admin_is_on_loopback(manifests: &str) {
    let read = |document| Value::deserialize(document).unwrap();
    let mut objects = serde_yaml::Deserializer::from_str(manifests).map(read);
    let deployment = objects.find(|object| object["kind"] == "Deployment").unwrap();
    let container = &deployment["spec"]["template"]["spec"]["containers"][0];
    let variables = json!([
        {"name": "SNIGATE_METRICS", "value": ":9901"},
        {"name": "SNIGATE_ADMIN", "value": "127.0.0.1:9902"},
    ]);
    assert_eq!(container["env"], variables);
    assert!(!container["args"].to_string().contains("--admin="));
    assert!(
        container["ports"].as_array().unwrap().contains(&json!({"name": "metrics", "containerPort": 9901}))
    );
    assert_eq!(container["readinessProbe"]["httpGet"], json!({"path": "/readyz", "port": "metrics"}));
}

#[test]
fn the_manifests_keep_the_admin_address_on_loopback() {
    assert_admin_is_on_loopback(include_str!("../../deploy/kubernetes/gateway.yaml"));
    assert_admin_is_on_loopback(include_str!("../../deploy/kubernetes/examples/files.yaml"));
}

#[test]
#[ignore = "needs helm"]
fn the_chart_keeps_the_admin_address_on_loopback() {
    let chart = run(Command::new("helm").current_dir(DEPLOY).args([
        "template",
        "helm/snigate",
        "--kube-version=1.34.0",
    ]));
    assert_admin_is_on_loopback(&chart.exits(0).stdout);
}

//! The files under `deploy/`, judged by the programs that read them.

use std::process::Command;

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

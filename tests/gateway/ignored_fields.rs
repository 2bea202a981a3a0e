//! A setting that snigate doesn't honour gets a warning, and its file still loads.

use serde_json::json;

use crate::harness::*;

fn route() -> Manifest {
    Manifest::route("shop", [Rule::host("shop.test").to("web")])
}

fn web() -> Manifest {
    Manifest::deployment("web", ["127.0.0.1:9001"])
}

fn public() -> Manifest {
    Manifest::ingress("default").listen([":7001"])
}

fn office() -> Manifest {
    Manifest::new("PrivateIngress", "office").listen([":7002"])
}

/// All four manifests, with more YAML in the route's `metadata`.
fn labelled(labels: &str) -> String {
    let route = route().to_string().replace("  name: shop\n", &format!("  name: shop\n  {labels}\n"));
    yaml![route, web(), public(), office()]
}

fn domain(owner: &str) -> Manifest {
    let contract = json!({"host": "shop.test", "routeRef": {"name": owner}, "tlsStrategy": "custom"});
    Manifest::contract("Domain", "shop", contract)
}

#[track_caller]
fn warns_once_in(folder: &Folder) -> Output {
    folder.snigate(&["check", "--strict"]).exits(1);
    let output = folder.check();
    output.exits(0).reports(".yaml:");
    assert_eq!(output.stderr.matches("warning: ").count(), 1, "{output}");
    output
}

#[track_caller]
fn warns_once(manifests: String) -> Output {
    warns_once_in(&Folder::with(manifests))
}

#[track_caller]
fn assert_clean(manifests: String) {
    Folder::with(manifests).snigate(&["check", "--strict"]).exits(0);
}

#[test]
fn an_unknown_field_of_an_ingress_is_told_what_to_write() {
    for (field, help) in [
        ("allowlist", "write `allow` under `spec`"),
        ("source_ranges", "write `allow` under `spec`"),
        ("ａｌｌｏｗｌｉｓｔ", "write `allow` under `spec`"),
        ("blocklist", "write `deny` under `spec`"),
        ("proxyProtocol", "write `acceptProxyProtocol` under `spec`"),
        ("balance", "`balance` belongs under `spec` in a DeploymentConfig"),
        ("sniHost", "`sniHost` belongs in an item of `matches` in a TlsRoute"),
    ] {
        let output = warns_once(yaml![route(), web(), public().spec(field, "x")]);
        output.says(&format!("`{field}` is ignored")).says(help);
    }
}

#[test]
fn an_unknown_field_of_a_deployment_is_told_what_to_write() {
    for (field, help) in [
        ("servers", "write `endpoints` under `spec`"),
        ("sendProxy", "write `proxyProtocol` under `spec`"),
        ("send-proxy-v2", "write `proxyProtocol` under `spec`"),
        ("allow", "under `spec` in an ingress"),
        ("allowlist", "write `allow`"),
        ("idleTimeout", "belongs under `action` in a TlsRoute, or under `spec` in an ingress"),
        ("interval", "`interval` belongs under `spec.healthCheck`"),
        ("ingress", "a route names its ingress"),
        ("backup", "write `standby` in an item of `destinations`"),
        ("colour", "remove it"),
    ] {
        let output = warns_once(yaml![route(), web().spec(field, "x")]);
        output.says(&format!("`{field}` is ignored")).says(help);
    }
}

#[test]
fn fields_beside_spec_are_judged_too() {
    warns_once(yaml![route(), web(), public(), "allowlist: [10.0.0.0/8]\n"])
        .says("write `allow` under `spec`");
    warns_once(yaml![route(), web(), public(), "iapPermissions: [someone]\n"]).says("not enforced");
    warns_once(yaml![route(), web(), public().meta("allow", "10.0.0.0/8")]).says("belongs under `spec`");
    assert_clean(yaml![route(), web().spec("description", "The shop."), "region: north\n"]);
}

#[test]
fn a_name_gets_one_warning_for_all_files() {
    let folder = Folder::with(yaml![route(), web().spec("colour", "red"), public().spec("colour", "red")]);
    folder.write(
        "config/other.yaml",
        yaml![Manifest::deployment("api", ["127.0.0.1:9002"]).spec("colour", "red")],
    );

    warns_once_in(&folder).says("also in 2 other places");
}

#[test]
fn a_near_miss_gets_its_error_and_no_warning() {
    let manifests = yaml![
        labelled("privateIngress: office"),
        "alow: a\n",
        Manifest::new("DeploymentConfig", "api").spec("endpoint", "a")
    ];
    let output = Folder::with(manifests).check();

    output.exits(1);
    assert_eq!(output.stderr.matches("error: unknown field").count(), 3, "{output}");
    assert!(!output.stderr.contains("warning: "), "{output}");
}

#[test]
fn a_manifest_that_the_scope_leaves_out_gets_no_warning() {
    let staging = web().meta("environment", "staging").spec("colour", "red");
    let folder = Folder::with(yaml![route(), web(), staging]);

    warns_once_in(&folder);
    folder.snigate(&["check", "--strict", "--scope", "environment=prod"]).exits(0);
}

#[test]
fn a_label_that_names_an_ingress_is_no_parent() {
    for label in [
        "ingress: office",
        "parent: office",
        "ingressClassName: office",
        "labels: {ingress: office}",
        "annotations: {kubernetes.io/ingress.class: office}",
        "parentRefs: [{name: office}]",
    ] {
        warns_once(labelled(label)).says("write `private-ingress: office`");
    }
    for label in ["ingress: nginx", "team: office", "private-ingress: office\n  labels: {ingress: office}"] {
        assert_clean(labelled(label));
    }
}

#[test]
fn the_ingress_that_a_label_names_may_be_in_another_file() {
    let folder = Folder::with(yaml![route().meta("ingress", "office"), web(), public()]);
    folder.write("config/office.yaml", yaml![office()]);

    warns_once_in(&folder).reports("main.yaml:").says("`ingress` is only a label");
}

#[test]
fn a_parent_that_has_no_effect() {
    let rest = yaml![route(), public(), office()];
    warns_once(yaml![rest, web().meta("private-ingress", "office")]).says("a DeploymentConfig has no parent");

    let private_domain = domain("shop").meta("private-ingress", "office");
    warns_once(yaml![rest, web(), private_domain]).says("the TlsRoute `shop` chooses the ingress");
    assert_clean(yaml![labelled("private-ingress: office"), private_domain]);
}

#[test]
fn what_a_route_or_a_port_has_no_use_for() {
    let contract = json!({"host": "shop.test", "serviceUnitRef": {"name": "web"}});
    let workload = Manifest::contract("Route", "api", contract.clone()).meta("private-ingress", "office");
    let public_domain = domain("api").meta("public-ingress", "default");
    warns_once(yaml![workload, public_domain, web(), public(), office()]).says("the Domain `shop` chooses");

    let mut contract = contract;
    contract["mtls"] = json!({"enforced": true});
    warns_once(yaml![Manifest::contract("Route", "api", contract), domain("api"), web()])
        .says("`mtls` belongs under `spec.contract` in a Domain");

    let ports = json!({"9001": {"proxyProtocol": "v2"}});
    warns_once(yaml![route(), web().spec("ports", ports)]).says("under port 9001 is ignored");
}

//! A setting that snigate doesn't honour is an error, which says what to write.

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
fn fails_once_in(folder: &Folder) -> Output {
    let output = folder.check();
    output.exits(1).reports(".yaml:");
    assert_eq!(output.stderr.matches("error: ").count(), 1, "{output}");
    assert!(!output.stderr.contains("warning: "), "{output}");
    output
}

#[track_caller]
fn fails_once(manifests: String) -> Output {
    fails_once_in(&Folder::with(manifests))
}

#[track_caller]
fn assert_clean(manifests: String) {
    Folder::with(manifests).snigate(&["check", "--strict"]).exits(0);
}

#[test]
fn an_unknown_field_of_an_ingress_is_told_what_to_write() {
    for (field, help) in [
        ("allowlist", "did you mean `allow`?"),
        ("source_ranges", "did you mean `allow`?"),
        ("ａｌｌｏｗｌｉｓｔ", "did you mean `allow`?"),
        ("blocklist", "did you mean `deny`?"),
        ("proxyProtocol", "did you mean `acceptProxyProtocol`?"),
        ("balance", "`balance` belongs under `spec` in a DeploymentConfig"),
        ("sniHost", "`sniHost` belongs in an item of `matches` in a TlsRoute"),
    ] {
        let output = fails_once(yaml![route(), web(), public().spec(field, "x")]);
        output.says(&format!("unknown field `{field}`")).says(help);
    }
}

#[test]
fn an_unknown_field_of_a_deployment_is_told_what_to_write() {
    for (field, help) in [
        ("servers", "did you mean `endpoints`?"),
        ("sendProxy", "did you mean `proxyProtocol`?"),
        ("send-proxy-v2", "did you mean `proxyProtocol`?"),
        ("allow", "under `spec` in an ingress"),
        ("allowlist", "write `allow`"),
        (
            "idleTimeout",
            "belongs under `action` in a TlsRoute, or in an item of `hosts` in a HostMap, or under `spec` in an ingress",
        ),
        ("interval", "`interval` belongs under `healthCheck`"),
        ("ingress", "a route names its ingress"),
        ("backup", "write `standby` in an item of `destinations`"),
        ("colour", "write `x-colour`"),
    ] {
        let output = fails_once(yaml![route(), web().spec(field, "x")]);
        output.says(&format!("unknown field `{field}`")).says(help);
    }
}

#[test]
fn fields_beside_spec_are_judged_too() {
    fails_once(yaml![route(), web(), public(), "allowlist: [10.0.0.0/8]\n"])
        .says("write `allow` under `spec`");
    fails_once(yaml![route(), web(), public(), "iapPermissions: [someone]\n"]).says("can't be enforced");
    fails_once(yaml![route(), web(), public().meta("allow", "10.0.0.0/8")]).says("belongs under `spec`");
    assert_clean(yaml![route(), web().spec("description", "The shop."), "region: north\n"]);
}

#[test]
fn a_field_that_starts_with_x_is_free_anywhere() {
    let rule = Rule::matching(json!([{"sniHost": "shop.test", "x-note": 1}]))
        .to("web")
        .action("x-allow", "10.0.0.0/8");
    let route =
        Manifest::route("shop", [rule]).meta("x-ingress", "office").spec("x-owner", json!({"team": "a"}));
    assert_clean(yaml![
        route,
        web().spec("x-colour", "red"),
        "x-anchors: {allow: 10.0.0.0/8}\n",
        public(),
        office()
    ]);
}

#[test]
fn a_guard_is_an_error_where_nothing_is_read() {
    let guard = json!({"allow": ["10.0.0.0/8"]});
    for manifests in [
        labelled("allow: 10.0.0.0/8"),
        labelled("labels: {deny: [10.0.0.0/8]}"),
        labelled("labels: {team: {deny: [10.0.0.0/8]}}"),
        labelled("maxConnections: 5"),
        labelled("whitelist: 10.0.0.0/8, 10.1.0.0/16"),
        yaml![route().spec("target", guard.clone()), web()],
        yaml![route(), web(), public().spec("scaling", guard)],
    ] {
        fails_once(manifests).says("guards nothing here");
    }
    assert_clean(labelled("labels: {allow: \"true\"}"));
    fails_once(labelled("iapPermissions: [someone]")).says("can't be enforced");
    fails_once(labelled("enviroment: staging")).says("did you mean `environment`?");
}

#[test]
fn a_spec_or_a_parent_that_is_indented_too_far_is_an_error() {
    let ingress = |rest: &str| {
        format!(
            "---\napiVersion: lowops.manifests.v1\nkind: PublicIngress\nmetadata:\n  name: edge\n{rest}\n"
        )
    };
    for above in ["  ", "  labels:\n    ", "target:\n  ", "container:\n  env:\n    "] {
        let spoilt = ingress(&format!("{above}spec: {{listen: [\"127.0.0.1:7443\"]}}"));
        fails_once(yaml![route(), web(), spoilt]).says("`spec` belongs beside `metadata`");
    }
    assert_clean(yaml![route(), web(), ingress("container: {spec: {image: shop}}")]);

    let under_target = route().spec("target", json!({"private-ingress": "office"}));
    for manifests in [labelled("labels: {team: {private-ingress: office}}"), yaml![under_target, web()]] {
        fails_once(manifests).says("belongs directly under `metadata`");
    }
}

#[test]
fn a_wrong_value_is_an_error_in_every_field() {
    let with_ingress = |field, value: serde_json::Value| yaml![route(), web(), public().spec(field, value)];
    let with_backend = |field, value: serde_json::Value| yaml![route(), web().spec(field, value)];
    for (manifests, cause) in [
        (with_ingress("maxRatePerClient", json!("10/s")), "not a whole number"),
        (with_ingress("allow", json!("10.0.0.5/8")), "it means all of 10.0.0.0/8"),
        (with_ingress("httpListen", json!(80)), "is a port, not an address"),
        (with_ingress("httpListen", json!(":7001")), "overlaps"),
        (with_ingress("nonTls", json!({"deploymentConfig": "ssh"})), "no DeploymentConfig named `ssh`"),
        (with_ingress("quic", json!("perhaps")), "true or false"),
        (with_backend("drain", json!(true)), "names no endpoint"),
        (with_backend("drain", json!("127.0.0.1:9002")), "a port that no rule dials"),
        (with_backend("transparent", json!("perhaps")), "true or false"),
        (with_backend("checksHost", json!("perhaps")), "true or false"),
    ] {
        fails_once(manifests).says(cause);
    }
}

#[test]
fn an_endpoint_can_be_drained_at_a_destinations_own_port() {
    let route = Manifest::route("shop", [Rule::host("shop.test").at_port("web", 9002)]);
    assert_clean(yaml![route, web().spec("drain", "127.0.0.1:9002")]);
}

#[test]
fn a_proxy_header_and_quic_go_together_only_if_the_backend_says_so() {
    let both = web().spec("quic", true).spec("proxyProtocol", "v2");
    fails_once(yaml![route(), both]).says("quicWithoutProxyProtocol: true");
    assert_clean(yaml![route(), both.spec("quicWithoutProxyProtocol", true)]);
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
fn a_manifest_that_the_scope_leaves_out_is_not_judged() {
    let staging = web().meta("environment", "staging").spec("colour", "red");
    let folder = Folder::with(yaml![route(), web(), staging]);

    fails_once_in(&folder);
    folder.snigate(&["check", "--strict", "--scope", "environment=prod"]).exits(0);
}

#[test]
fn a_label_that_names_an_ingress_is_no_parent() {
    for label in [
        "ingress: office",
        "parent: office",
        "ingres: office",
        "ingressClassName: office",
        "labels: {ingress: office}",
        "annotations: {kubernetes.io/ingress.class: office}",
        "parentRefs: [{name: office}]",
    ] {
        fails_once(labelled(label)).says("write `private-ingress: office`");
    }
    for label in ["ingress: nginx", "team: office", "private-ingress: office\n  labels: {ingress: office}"] {
        assert_clean(labelled(label));
    }
}

#[test]
fn the_ingress_that_a_label_names_may_be_in_another_file() {
    let folder = Folder::with(yaml![route().meta("ingress", "office"), web(), public()]);
    folder.write("config/office.yaml", yaml![office()]);

    fails_once_in(&folder).reports("main.yaml:").says("`ingress` is only a label");
}

#[test]
fn a_parent_that_has_no_effect() {
    let rest = yaml![route(), public(), office()];
    fails_once(yaml![rest, web().meta("private-ingress", "office")])
        .says("a DeploymentConfig has no `private-ingress`");

    let private_domain = domain("shop").meta("private-ingress", "office");
    fails_once(yaml![rest, web(), private_domain]).says("the TlsRoute `shop` chooses the ingress");
    assert_clean(yaml![labelled("private-ingress: office"), private_domain]);
}

#[test]
fn what_a_route_or_a_port_has_no_use_for() {
    let contract = json!({"host": "shop.test", "serviceUnitRef": {"name": "web"}});
    let workload = Manifest::contract("Route", "api", contract.clone()).meta("private-ingress", "office");
    let public_domain = domain("api").meta("public-ingress", "default");
    fails_once(yaml![workload, public_domain, web(), public(), office()]).says("the Domain `shop` chooses");

    let mut contract = contract;
    contract["mtls"] = json!({"enforced": true});
    fails_once(yaml![Manifest::contract("Route", "api", contract), domain("api"), web()])
        .says("`mtls` belongs under `spec.contract` in a Domain");

    let ports = json!({"9001": {"proxyProtocol": "v2"}});
    fails_once(yaml![route(), web().spec("ports", ports)]).says("port 9001 has more than a label");
}

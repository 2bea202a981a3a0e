//! `snigate check`: what is an error, what is a warning, and how each is told.

use serde_json::json;

use crate::harness::*;

/// The tests below each make one edit to this.
const CLEAN: &str = "\
apiVersion: lowops.manifests.v1
kind: TlsRoute
metadata: {name: shop}
spec:
  rules:
    - matches:
        - sniHost: [shop.test]
          alpn: [h2]
      action:
        idleTimeout: 30s
        destinations:
          - {deploymentConfig: web, port: 9001, weight: 90}
---
apiVersion: lowops.manifests.v1
kind: DeploymentConfig
metadata: {name: web}
spec:
  endpoints: ['127.0.0.1:9001']
  ports: {9001: tls}
";

#[track_caller]
fn edited(from: &str, to: &str) -> String {
    assert!(CLEAN.contains(from), "{from:?} is not in the manifests");
    CLEAN.replacen(from, to, 1)
}

fn with(manifest: Manifest) -> String {
    yaml![CLEAN, manifest]
}

#[track_caller]
fn refused(manifests: impl AsRef<[u8]>) -> Output {
    let output = Folder::with(manifests).check();
    output.exits(1).reports("error").reports("main.yaml:");
    output
}

#[track_caller]
fn warned(manifests: impl AsRef<[u8]>) -> Output {
    let folder = Folder::with(manifests);
    folder.snigate(&["check", "--strict"]).exits(1);
    let output = folder.check();
    output.exits(0).reports("warning");
    output
}

#[track_caller]
fn accepted(manifests: impl AsRef<[u8]>) -> Output {
    let output = Folder::with(manifests).snigate(&["check", "--strict"]);
    output.exits(0);
    output
}

#[test]
fn a_clean_configuration_gets_a_summary_and_nothing_else() {
    let output = accepted(CLEAN);
    output.prints("1 route");
    assert_eq!(output.stderr, "");
}

#[test]
fn an_error_gives_the_place_the_line_a_caret_and_the_fix() {
    let output = refused(edited("sniHost", "sniHosts"));

    output.reports("--> config/main.yaml:7:11");
    output.reports("= help: did you mean `sniHost`");
    let mut lines = output.stderr.lines();
    let source = lines.find(|line| line.ends_with("- sniHosts: [shop.test]"));
    let column = source.and_then(|line| line.find("sniHosts"));
    assert!(column.is_some(), "the line is not shown\n{output}");
    assert_eq!(lines.next().and_then(|line| line.find('^')), column);
}

#[test]
fn every_error_is_reported_in_one_run() {
    let mistakes = edited("30s", "30").replace("weight: 90", "weight: 101");
    let folder = Folder::with(mistakes.replace("endpoints", "endpoint"));
    folder.write("config/other.yaml", "kind: TlsRoute\nspec: a: b\n");

    let output = folder.check();

    output.exits(1).reports("other.yaml:2:");
    for place in ["10:22", "12:57", "18:3"] {
        output.reports(&format!("main.yaml:{place}"));
    }
}

#[test]
fn durations_follow_go() {
    for valid in ["0", "0s", "''", ".5s", "5.s", "1.5h", "1s1h", "+2m", "500000µs", "900ms"] {
        accepted(edited("30s", valid));
    }
    for invalid in ["1d", "1S", "1h 30m", "-1s", "s", "9999999h"] {
        refused(edited("30s", invalid)).reports("main.yaml:10:22");
    }
    refused(edited("30s", "30")).says("add a unit");
}

#[test]
fn weights_run_from_0_to_100() {
    accepted(edited("weight: 90", "weight: 100"));
    accepted(edited(", weight: 90", ""));
    warned(edited("weight: 90", "weight: 0")).says("remove");
    for weight in ["101", "-1", "1.5", "many"] {
        refused(edited("weight: 90", &format!("weight: {weight}"))).reports("main.yaml:12:");
    }
}

#[test]
fn a_host_is_a_name_or_a_whole_label_wildcard() {
    for host in [
        "https://shop.test",
        "shop.test:443",
        "shop.test/cart",
        "sh*p.test",
        "*shop.test",
        "www.*.test",
        "shop..test",
        "sh op.test",
        "",
    ] {
        refused(edited("shop.test", &format!("'{host}'"))).reports("main.yaml:7:21");
    }
}

#[test]
fn alpn_allows_two_ids_and_those_the_ingress_adds() {
    let acme = edited("[h2]", "[h2, http/1.1, acme-tls/1]");
    refused(&acme).says("acme-tls/1").says("extraAlpn");

    let ingress = Manifest::ingress("edge").spec("extraAlpn", ["acme-tls/1"]);
    accepted(yaml![acme, ingress]);
}

#[test]
fn nothing_that_selects_may_be_empty() {
    let matching = |matches| Manifest::route("empty", [Rule::matching(matches).to("web")]);
    for route in [
        matching(json!([{}])),
        matching(json!([{"noSni": false}])),
        matching(json!([{"sniHost": [], "alpn": ["h2"]}])),
        matching(json!([{"sniHost": null, "alpn": ["h2"]}])),
        matching(json!([{"sniHost": ["a.test"], "alpn": []}])),
        matching(json!([])),
        Manifest::route("empty", [Rule::host("a.test")]),
        Manifest::route("empty", []),
        Manifest::new("TlsRoute", "empty"),
    ] {
        println!("{route}");
        refused(with(route));
    }
}

#[test]
fn no_sni_stands_in_place_of_a_host() {
    accepted(edited("sniHost: [shop.test]", "noSni: true"));
    refused(edited("alpn: [h2]", "noSni: true")).says("noSni");
}

#[test]
fn a_manifest_needs_a_name_of_its_own() {
    refused(edited("{name: shop}", "{team: retail}")).says("name");
    refused(with(Manifest::deployment("web", ["127.0.0.1:9002"]))).says("web");
    accepted(with(Manifest::deployment("shop", ["127.0.0.1:9002"])));
}

#[test]
fn references_must_resolve() {
    let typo = refused(edited("deploymentConfig: web", "deploymentConfig: wed"));
    typo.reports("main.yaml:12:32").says("did you mean `web`");
    refused(edited("port: 9001", "port: 9002")).says("9002");
    refused(edited("name: shop", "name: shop, public-ingress: gone")).says("gone");

    let private = edited("name: shop", "name: shop, private-ingress: edge");
    refused(yaml![private, Manifest::ingress("edge")]).says("edge");
}

#[test]
fn an_endpoint_is_an_ip_or_a_name_with_or_without_a_port() {
    let endpoint = |text| edited("127.0.0.1:9001", text);
    for valid in ["127.0.0.1", "[::1]:9001", "::1", "not-yet.invalid:9001"] {
        accepted(endpoint(valid));
    }
    for invalid in ["https://web.test", "web.test:70000", "web test", ""] {
        refused(endpoint(invalid)).reports("main.yaml:18:15");
    }
}

#[test]
fn the_same_match_in_two_routes_names_both() {
    let rival = |rule: Rule| with(Manifest::route("rival", [rule.to("web")]));

    let same = refused(rival(Rule::host("SHOP.test.").alpn(&["http/1.1", "h2"])));
    same.says("`shop`").says("rival");
    accepted(rival(Rule::host("shop.test").alpn(&["http/1.1"])));
    accepted(rival(Rule::host("shop.test")));
}

#[test]
fn a_rule_that_can_never_win_gets_a_warning() {
    let wide = Rule::host("*.blog.test").to("web");
    let narrow = Rule::host("www.blog.test").alpn(&["h2"]).to("web");

    accepted(with(Manifest::route("blog", [narrow.clone(), wide.clone()])));
    warned(with(Manifest::route("blog", [wide, narrow]))).says("never");
}

#[test]
fn a_configuration_without_routes_gets_a_warning() {
    warned(yaml![Manifest::deployment("web", ["127.0.0.1:9001"])]).says("route");
}

#[test]
fn among_several_ingresses_a_route_needs_a_parent_or_a_default() {
    let first = Manifest::ingress("first").listen([":7001"]);
    let second = |name| Manifest::ingress(name).listen([":7002"]);

    refused(yaml![CLEAN, first, second("second")]).says("ingress");
    accepted(yaml![CLEAN, first, second("default")]);
}

#[test]
fn listen_addresses_may_not_overlap() {
    let pair = |first, second| {
        yaml![
            CLEAN,
            Manifest::ingress("default").listen([first]),
            Manifest::new("PrivateIngress", "office").listen([second]),
        ]
    };

    accepted(pair("127.0.0.1:7001", "127.0.0.2:7001"));
    for (first, second) in [
        ("127.0.0.1:7001", "127.0.0.1:7001"),
        (":7001", "127.0.0.1:7001"),
        ("[::1]:7001", ":7001"),
        ("0.0.0.0:7001", "127.0.0.1:7001"),
    ] {
        refused(pair(first, second)).says("7001");
    }
}

#[test]
fn any_unknown_field_in_a_route_is_an_error() {
    for (from, to) in [
        ("spec:", "colour: red\nspec:"),
        ("  rules:", "  colour: red\n  rules:"),
        ("      action:", "      colour: red\n      action:"),
        ("alpn: [h2]", "colour: red"),
        ("idleTimeout: 30s", "colour: red"),
        ("weight: 90", "colour: red"),
    ] {
        refused(edited(from, to)).says("colour");
    }
}

#[test]
fn a_target_a_description_and_free_metadata_are_accepted() {
    let target = "target: {kind: DeploymentConfig, name: web}";
    accepted(edited("spec:", &format!("{target}\nspec:")));
    accepted(edited("spec:", &format!("spec:\n  {target}")));
    accepted(edited("spec:", "spec:\n  description: The shop."));
    accepted(edited("name: shop", "name: shop, team: retail, tier: 1"));
}

#[test]
fn platform_fields_are_ignored_and_unenforced_access_controls_refused() {
    let deployment = Manifest::deployment("api", ["127.0.0.1:9002"])
        .spec("container", json!({"image": "api:1"}))
        .spec("scaling", json!({"min": 1}))
        .spec("health", json!({"path": "/"}))
        .spec("version", "1.2");
    let ingress = Manifest::ingress("edge").spec("region", "north");
    let ingress = ingress.spec("domain", "shop.test");

    accepted(yaml![CLEAN, deployment, ingress]);
    for field in ["iapPermissions", "authorizedProjects"] {
        Folder::with(with(ingress.clone().spec(field, ["someone"]))).check().exits(1).says(field);
    }
}

#[test]
fn a_near_miss_of_a_field_is_an_error() {
    let help = |field| format!("did you mean `{field}`");
    for miss in ["Endpoints", "end_points", "endpoint", "endpionts"] {
        refused(edited("endpoints", miss)).says(&help("endpoints"));
    }
    let ingress = Manifest::ingress("edge").spec("hello-timeout", "1s");
    refused(with(ingress)).says(&help("helloTimeout"));
    let parent = edited("name: shop", "name: shop, privateIngress: office");
    refused(parent).says(&help("private-ingress"));
}

#[test]
fn other_kinds_are_skipped_but_near_misses_are_errors() {
    for kind in ["HttpRoute", "Application"] {
        accepted(with(Manifest::new(kind, "other").spec("anything", 1))).says(kind);
    }
    for kind in ["TLSRoute", "tls-route", "TlsRoutes"] {
        refused(edited("TlsRoute", kind)).says("did you mean `TlsRoute`");
    }
    refused(edited("manifests.v1", "manifests.v2")).says("lowops.manifests.v1");
}

#[test]
fn text_from_a_manifest_is_escaped_and_bounded() {
    let hostile = format!("\"\\e[2J{} \"", "x".repeat(100_000));

    let output = refused(edited("shop.test", &hostile));

    assert!(!output.stderr.contains("\x1b[2J"), "{output}");
    assert!(output.stderr.len() < 5000, "{output}");
}

#[test]
fn our_fields_at_the_wrong_depth_are_never_taken_for_a_platforms() {
    let nested_parent = edited("{name: shop}", "{name: shop, parent: {private-ingress: inside}}");
    refused(nested_parent).says("directly under `metadata`");
    let nested_spec = "---\napiVersion: lowops.manifests.v1\nkind: DeploymentConfig\nmetadata:\n  name: b\n  spec: {endpoints: [a]}\n";
    refused(yaml![CLEAN, nested_spec]).says("beside `metadata`");
    refused(yaml![CLEAN, Manifest::ingress("edge"), "allow: [10.0.0.0/8]\n"]).says("under `spec`");
}

#[test]
fn a_field_of_a_route_at_the_wrong_depth_is_told_where_it_belongs() {
    for (from, to, home) in [
        ("alpn: [h2]", "weight: 1", "`weight` belongs in an item of `destinations`"),
        ("alpn: [h2]", "idleTimeout: 1s", "`idleTimeout` belongs under `action`"),
        ("idleTimeout: 30s", "alpn: h2", "`alpn` belongs in an item of `matches`"),
        ("  rules:", "  private-ingress: a\n  rules:", "`private-ingress` belongs under `metadata`"),
        ("spec:", "description: a\nspec:", "`description` belongs under `spec`"),
    ] {
        refused(edited(from, to)).says(home);
    }
    let domain = Manifest::contract("Domain", "shop", json!({"enforced": true})).spec("host", "shop.test");
    refused(with(domain)).says("`enforced` belongs under `mtls`").says("`host` belongs under `contract`");
}

#[test]
fn pasted_typography_and_missing_spaces_are_named() {
    refused(edited("[shop.test]", "[“shop.test”]")).says("typographic");
    refused(edited("deploymentConfig: web", "deploymentConfig:web")).says("space after the colon");
    refused(edited("  rules:", "\u{a0}\u{a0}rules:")).says("no-break space");
}

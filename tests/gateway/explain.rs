//! What `snigate explain` tells a person, and how scopes name and find manifests.

use serde_json::json;

use crate::harness::*;

const ENDPOINT: [&str; 1] = ["127.0.0.1:9001"];

fn shop() -> Folder {
    let split = Rule::host("shop.test").alpn(&["h2"]);
    let split = split.weighted("stable", 60).weighted("canary", 20);
    Folder::with(yaml![
        Manifest::route("storefront", [split]),
        Manifest::deployment("stable", ENDPOINT),
        Manifest::deployment("canary", ENDPOINT),
    ])
}

#[test]
fn a_match_shows_each_destinations_share() {
    let output = shop().snigate(&["explain", "shop.test", "--alpn", "http/1.1,h2"]);

    output.exits(0).prints("storefront");
    for (destination, share) in [("stable", "75"), ("canary", "25")] {
        let shows_share = |line: &str| line.contains(destination) && line.contains(share);
        assert!(output.stdout.lines().any(shows_share), "{output}");
    }
}

#[test]
fn a_miss_shows_the_nearest_rule_and_what_it_wants() {
    let folder = shop();

    let wrong_protocol = folder.snigate(&["explain", "shop.test", "--alpn", "http/1.1"]);
    wrong_protocol.exits(1).prints("storefront").prints("h2");

    let typo = folder.snigate(&["explain", "shoq.test", "--alpn", "h2"]);
    typo.exits(1).prints("storefront").prints("shop.test");
}

#[test]
fn an_unknown_ingress_is_named() {
    let output = shop().snigate(&["explain", "shop.test", "--ingress", "nowhere"]);
    output.exits(1).says("nowhere");
}

#[test]
fn a_bad_configuration_is_reported_in_place_of_an_answer() {
    let output = Folder::with("broken: [").snigate(&["explain", "shop.test"]);
    output.exits(1).says("main.yaml:");
}

#[test]
fn it_shows_the_listeners_what_a_backend_checks_and_the_guards_of_non_tls() {
    let non_tls = json!({"deploymentConfig": "ssh", "allow": ["10.0.0.0/8"]});
    let folder = Folder::with(yaml![
        Manifest::ingress("edge").listen([":443", "127.0.0.1:8443"]).spec("nonTls", non_tls),
        Manifest::route("shop", [Rule::host("shop.test").to("shop")]),
        Manifest::deployment("shop", ENDPOINT).spec("checksHost", true),
        Manifest::deployment("ssh", ["127.0.0.1:22"]),
    ]);

    folder
        .snigate(&["explain", "shop.test"])
        .exits(0)
        .prints("  listener    :443\n  listener    127.0.0.1:8443\n")
        .prints("100% shop (127.0.0.1:9001), checksHost\n")
        .prints("guards        of nonTls: allow 10.0.0.0/8");
    let answer = folder.snigate(&["explain", "shop.test", "--json"]).json();
    let destination = &answer["destinations"][0];
    assert_eq!([&destination["checksHost"], &destination["checksClient"]], [true, false]);
    assert_eq!(answer["guards"], json!({"ingress": {}, "rule": {}, "nonTls": {"allow": ["10.0.0.0/8"]}}));
}

fn scoped(manifest: Manifest, scope: &[(&str, &str)]) -> Manifest {
    let set = |manifest: Manifest, &(key, value): &(&str, &str)| manifest.meta(key, value);
    scope.iter().fold(manifest, set)
}

fn route_in(scope: &[(&str, &str)]) -> Manifest {
    let route = Manifest::route("shop", [Rule::host("shop.test").to("web")]);
    scoped(route, scope)
}

fn web_in(scope: &[(&str, &str)]) -> Manifest {
    scoped(Manifest::deployment("web", ENDPOINT), scope)
}

#[test]
fn a_full_name_lists_the_scope_in_a_fixed_order() {
    let scope = [
        ("namespace", "e"),
        ("project", "d"),
        ("team", "no-part-of-it"),
        ("environment", "c"),
        ("organizational-unit", "b"),
        ("organization", "a"),
    ];
    let folder = Folder::with(yaml![route_in(&scope), web_in(&[])]);

    assert_eq!(folder.choice(&["shop.test"]), "a/b/c/d/e/shop#0");
}

#[test]
fn a_reference_finds_the_narrowest_enclosing_scope() {
    let scope = [("organization", "acme"), ("environment", "prod"), ("project", "retail")];
    let sibling = web_in(&[("organization", "acme"), ("environment", "dev")]);
    let mut manifests = yaml![route_in(&scope), sibling, web_in(&[])];

    for (keys, found) in [(1, "acme/web"), (2, "acme/prod/web"), (3, "acme/prod/retail/web")] {
        manifests += &yaml![web_in(&scope[..keys])];
        let output = Folder::with(&manifests).snigate(&["explain", "shop.test"]);
        output.exits(0).prints(found);
    }
}

#[test]
fn a_reference_does_not_look_sideways_or_inwards() {
    let prod = ("environment", "prod");
    for scope in [&[("environment", "dev")][..], &[prod, ("project", "x")]] {
        let folder = Folder::with(yaml![route_in(&[prod]), web_in(scope)]);
        folder.check().exits(1).says("web");
    }
}

#[test]
fn a_reference_that_finds_two_equals_names_both() {
    let prod = ("environment", "prod");
    let retail = ("project", "retail");
    let folder = Folder::with(yaml![route_in(&[prod, retail]), web_in(&[prod]), web_in(&[retail]),]);

    folder.check().exits(1).says("prod/web").says("retail/web");
}

#[test]
fn the_scope_flag_leaves_out_manifests_that_set_the_key_otherwise() {
    let folder = Folder::with(yaml![
        route_in(&[("environment", "prod")]),
        route_in(&[("environment", "dev")]),
        web_in(&[]),
    ]);
    let choice = |scope| folder.choice(&["shop.test", "--scope", scope]);

    folder.check().exits(1).says("prod/shop").says("dev/shop");
    assert_eq!(choice("environment=prod"), "prod/shop#0");
    assert_eq!(choice("environment=dev"), "dev/shop#0");
    assert_eq!(choice("environment=test"), "none");
}

//! `snigate diff`, and the summary that a reload logs.

use serde_json::{Value, json};

use crate::harness::*;

const ENDPOINT: &str = "192.0.2.1:443";

fn backends() -> String {
    ["a", "b"].map(|name| Manifest::deployment(name, [ENDPOINT]).to_string()).concat()
}

fn route(name: &str, rule: Rule) -> String {
    Manifest::route(name, [rule]).to_string()
}

fn compare(before: &str, after: &str, flags: &[&str]) -> Output {
    let folder = Folder::with(after);
    folder.write("old/main.yaml", before);
    folder.snigate(&[&["diff", "--against", "old"], flags].concat())
}

#[track_caller]
fn changes(before: &str, after: &str) -> Value {
    compare(before, after, &["--json"]).exits(0).json()
}

/// Each name's change, as `CHANGE NAME: INGRESS/ROUTE#RULE -> INGRESS/ROUTE#RULE`.
fn moves(diff: &Value) -> Vec<String> {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let place = |at: &Value| match at {
        Value::Null => "none".to_owned(),
        _ => format!("{}/{}#{}", text(&at["ingress"]), text(&at["route"]), at["rule"]),
    };
    let line = |name: &Value| {
        let (before, after) = (place(&name["before"]), place(&name["after"]));
        format!("{} {}: {before} -> {after}", text(&name["change"]), text(&name["name"]))
    };
    diff["names"].as_array().unwrap().iter().map(line).collect()
}

fn against(gateway: &Gateway, args: &[&str]) -> Output {
    gateway.folder.snigate(&[&["diff", "--admin", &gateway.admin.to_string()], args].concat())
}

#[test]
fn a_name_is_followed_to_where_its_traffic_goes() {
    let rest = backends() + &route("apps", Rule::host("*.apps.test").to("b"));
    let named = |hosts: [&str; 2]| route("own", Rule::matching(json!([{"sniHost": hosts}])).to("a"));
    let (before, after) =
        (yaml![rest, named(["old.test", "x.apps.test"])], yaml![rest, named(["new.test", "y.apps.test"])]);

    let diff = changes(&before, &after);
    assert_eq!(
        moves(&diff),
        [
            "appears new.test: none -> default/own#0",
            "vanishes old.test: default/own#0 -> none",
            "moves x.apps.test: default/own#0 -> default/apps#0",
            "moves y.apps.test: default/apps#0 -> default/own#0",
        ]
    );
    assert_eq!([&diff["changed"], &diff["settings"]], [&json!(true), &json!([])]);
    compare(&before, &after, &[])
        .exits(0)
        .prints("against old: 1 name added, 1 name removed, 2 names moved")
        .prints("apps#0 on default, by *.apps.test: 100% b");
}

#[test]
fn what_no_connection_would_meet_is_no_change() {
    let wildcard = || Rule::host("*.apps.test").to("a");
    let shadowed = Manifest::route("apps", [wildcard(), Rule::host("x.apps.test").to("a")]);

    let output = compare(&(backends() + &route("apps", wildcard())), &yaml![shadowed, backends()], &[]);
    output.exits(0).prints("no change");
}

#[test]
fn a_rule_for_one_protocol_moves_only_its_hellos() {
    let before = backends() + &route("shop", Rule::host("shop.test").to("a"));
    let after = before.clone() + &route("grpc", Rule::host("shop.test").alpn(&["h2"]).to("b"));

    let diff = changes(&before, &after);
    assert_eq!(moves(&diff), ["moves shop.test: default/shop#0 -> default/grpc#0"]);
    assert_eq!(diff["names"][0]["alpn"], json!(["h2"]));
    compare(&before, &after, &[]).prints("shop.test with ALPN h2");
}

#[test]
fn a_move_to_another_ingress_shows_the_guards_that_it_leaves() {
    let office = Manifest::ingress("office").listen([":1"]).spec("allow", ["10.0.0.0/8"]);
    let rest = yaml![backends(), office, Manifest::ingress("default")];
    let shop =
        |parent| Manifest::route("shop", [Rule::host("shop.test").to("a")]).meta("public-ingress", parent);

    let diff = changes(&yaml![rest, shop("office")], &yaml![rest, shop("default")]);
    assert_eq!(moves(&diff), ["moves shop.test: office/shop#0 -> default/shop#0"]);
    assert_eq!(
        diff["settings"],
        json!([{"kind": "rule", "name": "shop", "rule": 0, "from": "shop#0", "field": "ingress.allow",
            "before": ["10.0.0.0/8"], "after": null}])
    );
}

#[test]
fn shares_roles_endpoints_and_settings_are_compared() {
    let split = |weight| Rule::host("shop.test").weighted("a", weight).weighted("b", 10);
    let before = backends() + &route("shop", split(90));
    let after = yaml![
        Manifest::deployment("a", [ENDPOINT, "192.0.2.2:443"]).spec("drain", [ENDPOINT]),
        Manifest::deployment("b", [ENDPOINT]).spec("balance", "sourceHash"),
        route("shop", split(30).idle_timeout("5m")),
    ];

    let diff = changes(&before, &after);
    let settings = diff["settings"].as_array().unwrap();
    let fields: Vec<_> = settings.iter().map(|change| change["field"].as_str().unwrap()).collect();
    assert_eq!(fields, ["destinations.a", "destinations.b", "idleTimeout", "drain", "endpoints", "balance"]);
    assert_eq!([&settings[1]["before"]["share"], &settings[1]["after"]["share"]], [0.1, 0.25]);
    assert_eq!([&settings[4]["added"], &settings[4]["removed"]], [&json!(["192.0.2.2:443"]), &json!([])]);
    assert_eq!([&settings[5]["before"], &settings[5]["after"]], ["roundRobin", "sourceHash"]);

    let standby = backends() + &route("shop", split(90).marked("standby"));
    compare(&before, &standby, &[]).exits(0).prints("100% (weight 90)").prints("0% (weight 10), standby");
}

#[test]
fn a_name_that_falls_to_a_catch_all_is_denied_if_its_host_is_enforced() {
    let rest = yaml![backends(), route("rest", Rule::host("*").to("b"))];
    let domain = Domain::new("shop", "shop.test").enforced();
    let (before, after) = (yaml![rest, domain.at(ENDPOINT.parse().unwrap())], yaml![rest, domain.alone()]);

    compare(&before, &after, &["--state-dir", "state"])
        .exits(0)
        .prints("rest#0 on default, by *: denied")
        .prints("domain dev/shop: closesHost");
}

#[test]
fn what_is_not_tls_is_followed_too() {
    let ingress = |backend| Manifest::ingress("default").spec("nonTls", json!({"deploymentConfig": backend}));
    let plain = yaml![backends(), Manifest::ingress("default")];

    compare(&plain, &yaml![backends(), ingress("a")], &[]).exits(0).prints("appears  (not TLS)");
    compare(&yaml![backends(), ingress("a")], &yaml![backends(), ingress("b")], &[]).prints("destinations.b");
}

#[test]
fn what_a_reload_would_refuse_is_an_error() {
    let shop = site("shop", "shop.test", ENDPOINT);
    compare(&yaml![shop, Manifest::new("PrivateIngress", "office")], &shop, &[]).exits(1).says("would move");

    let gateway = Gateway::options().args(&["--strict"]).start(shop);
    let unweighted = backends() + &route("shop", Rule::host("shop.test").weighted("a", 0));
    gateway.folder.write("next/main.yaml", unweighted);
    against(&gateway, &["--config", "next"]).exits(1).says("`--strict` refuses");
}

#[test]
fn bad_files_give_their_errors() {
    let good = site("shop", "shop.test", ENDPOINT);
    for (before, after, file) in
        [(&*good, "broken: [", "config/main.yaml"), ("broken: [", &*good, "old/main.yaml")]
    {
        let output = compare(before, after, &["--on-error", "skip"]);
        assert_eq!(output.exits(1).reports(file).stdout, "");
    }
    let folder = Folder::with(good);
    folder.snigate(&["diff", "--admin", &free_address().to_string()]).exits(1).says("is running");
    folder.snigate(&["diff", "--admin", "off"]).exits(1).says("admin address");
}

#[test]
fn a_gateways_own_files_are_no_change_whatever_its_flags() {
    let scoped = |name| Manifest::route("shop", [Rule::host("shop.test").to("a")]).meta("environment", name);
    let domain = Domain::new("api", "api.test").enforced().at(free_address());
    let flags = [
        "--config",
        "config",
        "--scope",
        "environment=prod",
        "--route",
        "*.flag.test=127.0.0.1:1,127.0.0.1:2",
    ];
    let gateway = Gateway::options().stateful().args(&flags).start(yaml![
        backends(),
        scoped("prod"),
        scoped("dev"),
        domain
    ]);

    against(&gateway, &[]).exits(0).prints("generation 1: no change");
    assert_eq!(against(&gateway, &["--json"]).json()["changed"], false);
    against(&gateway, &["--scope", "environment=dev"])
        .exits(0)
        .prints("no change")
        .says("`--scope` is ignored");
}

#[test]
fn a_domain_that_has_its_host_on_the_gateway_keeps_it_in_the_preview() {
    let domain = |name| Domain::new(name, "shop.test").at(free_address());
    let holder = domain("z");
    let gateway = Gateway::options().stateful().start(&holder);
    gateway.folder.write("next/main.yaml", holder + &domain("a"));

    let diff = against(&gateway, &["--config", "next", "--json"]).exits(0).json();
    assert_eq!(diff["names"], json!([]));
    assert!(diff["settings"][0]["after"]["obstacle"].as_str().unwrap().contains("dev/z"), "{diff}");
}

#[test]
fn a_preview_has_whole_lists_and_is_what_the_reload_logs() {
    let guarded = |last: u8| {
        let networks: Vec<_> = (0..50).chain([last]).map(|at| format!("10.{at}.0.1")).collect();
        backends() + &route("shop", Rule::host("shop.test").to("a").action("deny", networks))
    };
    let gateway = Gateway::start(guarded(60));
    let next = guarded(70) + &route("blog", Rule::host("blog.test").to("a"));
    gateway.folder.write("next/main.yaml", &next);

    let diff = against(&gateway, &["--config", "next", "--json"]).exits(0).json();
    assert_eq!(
        diff["settings"],
        json!([{"kind": "rule", "name": "shop", "rule": 0, "field": "deny",
            "removed": ["10.60.0.1/32"], "added": ["10.70.0.1/32"]}])
    );
    gateway.reload(next);
    gateway.wait_for_log("configuration changed: 1 name added, 1 setting changed: blog.test appears");
    gateway.wait_for_log("rule shop#0: deny changes (- 10.60.0.1/32 -> + 10.70.0.1/32)");
    against(&gateway, &["--config", "next"]).exits(0).prints("no change");
}

#[test]
fn the_summary_of_a_reload_is_one_short_line() {
    let gateway = Gateway::start(site("shop", "shop.test", ENDPOINT));
    gateway.reload(site("shop", "shop.test", "192.0.2.2:443"));
    gateway.wait_for_log("backend shop: endpoints changes (- 192.0.2.1:443 -> + 192.0.2.2:443)");

    for (count, said) in [(200, "; and 198 more"), (11_000, "changed: 1 route and 1 backend differ")] {
        let hosts: Vec<_> = (0..count).map(|at| format!("{at}.test")).collect();
        gateway.reload(backends() + &route("many", Rule::matching(json!([{"sniHost": hosts}])).to("a")));
        gateway.wait_for_log(said);
    }
    let log = gateway.process.stderr();
    let lines: Vec<_> = log.lines().filter(|line| line.contains("configuration changed")).collect();
    assert!(lines.len() == 3 && lines.iter().all(|line| line.len() < 2000), "{lines:#?}");
}

//! `snigate diff`, and the summary that a reload logs.

use serde_json::{Value, json};

use crate::harness::*;

const ENDPOINT: &str = "192.0.2.1:443";
const OTHER_ENDPOINT: &str = "192.0.2.2:443";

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
        let [before, after] = ["before", "after"].map(|side| place(&name[side]));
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
    let before = yaml![rest, named(["old.test", "x.apps.test"])];
    let after = yaml![rest, named(["new.test", "y.apps.test"])];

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
            "hosts": ["shop.test"], "before": ["10.0.0.0/8"], "after": null,
            "widening": "a client such as 0.0.0.0 gets in"}])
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
    let before = yaml![rest, domain.at(ENDPOINT.parse().unwrap())];
    let after = yaml![rest, domain.alone()];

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
    let weighted =
        |weight| backends() + &route("shop", Rule::host("shop.test").to("a").weighted("b", weight));
    compare(&weighted(10), &weighted(0), &[]).exits(1).says("drain: true");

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
    let next = guarded(70) + &site("blog", "blog.test", OTHER_ENDPOINT);
    gateway.folder.write("next/main.yaml", &next);

    let diff = against(&gateway, &["--config", "next", "--json"]).exits(0).json();
    assert_eq!(
        diff["settings"][0],
        json!({"kind": "rule", "name": "shop", "rule": 0, "field": "deny",
            "removed": ["10.60.0.1/32"], "added": ["10.70.0.1/32"], "hosts": ["shop.test"],
            "widening": "a client such as 10.60.0.1 gets in"})
    );
    gateway.reload(next);
    gateway.wait_for_log("configuration changed: 1 name added, 2 settings changed: blog.test appears");
    gateway.wait_for_log("rule shop#0: deny for shop.test changes (- 10.60.0.1/32 -> + 10.70.0.1/32)");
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

const OFFICE: &str = "10.0.0.0/8";
const VPN: &str = "172.16.0.0/12";

/// The field of each setting, and the name of each name, that is marked. The exit status must agree.
#[track_caller]
fn widenings(before: &str, after: &str) -> Vec<String> {
    let output = compare(before, after, &["--json", "--fail-on-widening", "--state-dir", "state"]);
    assert!(!output.stdout.is_empty(), "{output}");
    let diff = output.json();
    let changes = ["names", "settings"].into_iter().flat_map(|list| diff[list].as_array().unwrap());
    let marked: Vec<_> = changes
        .filter(|change| change["widening"].is_string())
        .map(|change| change["field"].as_str().or(change["name"].as_str()).unwrap().to_owned())
        .collect();
    output.exits((!marked.is_empty()).into());
    assert_eq!([&diff["changed"], &diff["widens"]], [true, !marked.is_empty()], "{output}");
    marked
}

/// The change lets clients in by just these rows, and to undo it lets in nobody.
#[track_caller]
fn assert_widens(before: &str, after: &str, marked: &[&str]) {
    assert_eq!(widenings(before, after), marked);
    assert_eq!(widenings(after, before), [""; 0], "the way back");
}

#[track_caller]
fn assert_widens_nothing(before: &str, after: &str) {
    assert_widens(before, after, &[]);
}

/// Each backend has an endpoint of its own.
fn apart(rest: impl std::fmt::Display) -> String {
    yaml![Manifest::deployment("a", [ENDPOINT]), Manifest::deployment("b", [OTHER_ENDPOINT]), rest]
}

fn admin() -> Rule {
    Rule::host("admin.test").to("a")
}

fn guarded_admin() -> String {
    route("admin", admin().action("allow", [OFFICE]))
}

fn on(ingress: &str, rule: Rule) -> Manifest {
    Manifest::route(ingress, [rule]).meta("public-ingress", ingress)
}

#[test]
fn every_rule_that_is_listed_has_its_hosts() {
    let shop =
        |backend| apart(route("r", Rule::matching(json!([{"sniHost": ["b.test", "a.test"]}])).to(backend)));

    let diff = changes(&shop("a"), &shop("b"));
    let rules = diff["settings"].as_array().unwrap().iter().filter(|change| change["kind"] == "rule");
    assert_eq!(rules.map(|change| &change["hosts"]).collect::<Vec<_>>(), [&json!(["a.test", "b.test"]); 2]);
    compare(&shop("a"), &shop("b"), &[]).exits(0).prints("rule r#0: destinations.b for a.test, b.test");
}

#[test]
fn a_widening_is_marked_and_fails_only_when_asked_to() {
    let before = apart(guarded_admin());
    let after = apart(route("admin", admin().action("allow", [OFFICE, VPN])));

    compare(&before, &after, &[])
        .exits(0)
        .prints("changes, WIDENS  rule admin#0: allow for admin.test")
        .prints("widens: rule admin#0: allow for admin.test: a client such as 172.16.0.0 gets in");
    compare(&before, &after, &["--fail-on-widening"])
        .exits(1)
        .prints("WIDENS")
        .reports("widened by 1 change");
    compare(&before, &before, &["--fail-on-widening"]).exits(0).prints("no change");
    assert_eq!(compare(&before, "broken: [", &["--fail-on-widening"]).exits(1).stdout, "");

    let gateway = Gateway::start(before);
    gateway.folder.write("next/main.yaml", after);
    against(&gateway, &["--config", "next", "--fail-on-widening"]).exits(1).prints("WIDENS");
}

#[test]
fn looser_guards_widen_on_a_rule_an_ingress_and_non_tls() {
    let on_rule = |field: &str, networks: &[&str]| apart(route("admin", admin().action(field, networks)));
    let on_ingress = |field: &str, networks: &[&str]| {
        apart(yaml![Manifest::ingress("edge").spec(field, networks), on("edge", admin())])
    };
    let on_non_tls = |field: &str, networks: &[&str]| {
        apart(Manifest::ingress("edge").spec("nonTls", json!({"deploymentConfig": "a", field: networks})))
    };
    let unguarded = [
        apart(route("admin", admin())),
        apart(yaml![Manifest::ingress("edge"), on("edge", admin())]),
        apart(Manifest::ingress("edge").spec("nonTls", json!({"deploymentConfig": "a"}))),
    ];
    for (with, without) in [on_rule, on_ingress, on_non_tls].into_iter().zip(unguarded) {
        assert_widens(&with("allow", &["10.1.0.0/16"]), &with("allow", &[OFFICE]), &["allow"]);
        assert_widens(&with("allow", &[OFFICE]), &without, &["allow"]);
        assert_widens(&with("deny", &[OFFICE, VPN]), &with("deny", &[VPN]), &["deny"]);
        assert_widens(&with("deny", &[VPN]), &without, &["deny"]);
    }
}

#[test]
fn a_looser_guard_that_another_makes_up_for_widens_nothing() {
    let behind = |ingress: Manifest, rule| apart(yaml![ingress, on("edge", rule)]);
    let office = || Manifest::ingress("edge").spec("allow", [OFFICE]);

    let before = behind(Manifest::ingress("edge"), admin().action("allow", [OFFICE]));
    assert_eq!(widenings(&before, &behind(office(), admin())), [""; 0]);
    assert_widens_nothing(&behind(office(), admin().action("deny", [VPN])), &behind(office(), admin()));
    assert_widens_nothing(&behind(office(), admin().action("maxConnections", 5)), &behind(office(), admin()));
}

#[test]
fn a_name_widens_where_it_lands_on_something_more_open() {
    let wildcard = route("rest", Rule::host("*.test").to("b"));
    assert_widens(&apart(guarded_admin() + &wildcard), &apart(&wildcard), &["admin.test", "allow"]);

    let guarded_wildcard = route("rest", Rule::host("*.test").to("b").action("allow", [OFFICE]));
    let carved_out = guarded_wildcard.clone() + &route("admin", admin());
    assert_widens(&apart(&guarded_wildcard), &apart(carved_out), &["admin.test", "allow"]);

    let ingresses = yaml![
        Manifest::ingress("office").listen([":1"]).spec("allow", [OFFICE]),
        Manifest::ingress("local").listen(["127.0.0.1:2"]),
        Manifest::ingress("edge").listen([":3"]),
    ];
    let at = |ingress| apart(yaml![ingresses, on(ingress, admin())]);
    assert_widens(&at("office"), &at("edge"), &["admin.test", "ingress.allow"]);
    assert_widens(&at("local"), &at("edge"), &["admin.test"]);
    let also_public = yaml![at("office"), on("edge", Rule::host("admin.test").to("b"))];
    assert_widens(&at("office"), &also_public, &["admin.test"]);
}

#[test]
fn an_alpn_offer_widens_where_it_lands_on_a_more_open_rule() {
    let open_h2 = route("grpc", Rule::host("admin.test").alpn(&["h2"]).to("b"));
    assert_widens(&apart(guarded_admin()), &apart(guarded_admin() + &open_h2), &["admin.test", "allow"]);

    let guarded = route("admin", admin().alpn(&["http/1.1"]).action("allow", [OFFICE]));
    assert_widens(&apart(&guarded), &apart(guarded.clone() + &open_h2), &["admin.test"]);
}

#[test]
fn an_ingress_widens_by_its_kind_its_addresses_and_its_proxies() {
    let private = |address: &str| Manifest::new("PrivateIngress", "edge").listen([address]);
    let of_private = |ingress: Manifest| {
        apart(yaml![ingress, Manifest::route("edge", [admin()]).meta("private-ingress", "edge")])
    };

    let public = apart(yaml![Manifest::ingress("edge").listen([":1"]), on("edge", admin())]);
    assert_widens(&of_private(private(":1")), &public, &["allow", "kind"]);
    assert_widens(&of_private(private("127.0.0.1:1")), &of_private(private("10.0.0.1:1")), &["listen"]);
    assert_widens(&of_private(private("10.0.0.1:1")), &of_private(private(":1")), &["listen"]);
    assert_widens_nothing(&of_private(private(":1")), &of_private(private(":2")));

    let with_http = |address: &str| of_private(private("10.0.0.1:1").spec("httpListen", [address]));
    assert_widens(&of_private(private("10.0.0.1:1")), &with_http(":2"), &["httpListen"]);
    assert_widens_nothing(&of_private(private("10.0.0.1:1")), &with_http("10.0.0.1:2"));

    let behind = |peers: &[&str]| of_private(private(":1").spec("acceptProxyProtocol", peers));
    assert_widens(&behind(&["10.0.0.1"]), &behind(&["10.0.0.1", "10.0.0.9"]), &["acceptProxyProtocol"]);
}

#[test]
fn a_host_widens_if_it_is_still_served_once_mtls_is_gone() {
    let domain = Domain::new("shop", "shop.test");
    let endpoint = ENDPOINT.parse().unwrap();
    let enforced = domain.clone().enforced().at(endpoint);
    assert_widens(&enforced, &domain.at(endpoint), &["mtls"]);

    let rest = site("rest", "*", OTHER_ENDPOINT);
    assert_widens(&yaml![enforced, rest], &rest, &["shop.test", "dev/shop"]);
    let blog = site("blog", "blog.test", OTHER_ENDPOINT);
    assert_widens_nothing(&yaml![enforced, blog], &blog);
}

#[test]
fn a_backend_that_is_trusted_to_check_widens() {
    for field in ["checksHost", "checksClient"] {
        let backend = Manifest::deployment("a", [ENDPOINT]);
        let trusted = yaml![backend.clone().spec(field, true), guarded_admin()];
        assert_widens(&yaml![backend, guarded_admin()], &trusted, &[field]);
    }
}

#[test]
fn an_open_way_widens_where_it_comes_to_a_guarded_names_endpoint() {
    let with = |own: &[&str], open: &[&str], rest: &str| {
        let trusted = Manifest::deployment("a", own).spec("checksClient", true);
        yaml![trusted, Manifest::deployment("b", open), guarded_admin(), rest]
    };
    let usual = |rest: &str| with(&[ENDPOINT], &[OTHER_ENDPOINT], rest);
    let shop = |backend| route("shop", Rule::host("shop.test").to(backend));

    assert_widens(&usual(""), &usual(&shop("a")), &["shop.test"]);
    assert_widens(&usual(&shop("b")), &usual(&shop("a")), &["destinations.a"]);
    assert_widens(&usual(&shop("b")), &with(&[ENDPOINT], &["192.0.2.1"], &shop("b")), &["endpoints"]);
    assert_widens(
        &usual(&shop("b")),
        &with(&[OTHER_ENDPOINT], &[OTHER_ENDPOINT], &shop("b")),
        &["endpoints"],
    );

    let edge = || Manifest::ingress("default").spec("httpListen", [":1"]);
    let ssh = edge().spec("nonTls", json!({"deploymentConfig": "a"}));
    assert_widens(&usual(&yaml![edge()]), &usual(&yaml![ssh]), &["(not TLS)"]);
    let with_http = route("shop", Rule::host("shop.test").to("a").action("httpPort", 80));
    assert_widens(&usual(&yaml![edge(), shop("a")]), &usual(&yaml![edge(), with_http]), &["httpPort"]);

    // The names shared their backend before it grew.
    assert_widens_nothing(&usual(&shop("a")), &with(&[ENDPOINT, "192.0.2.3"], &[OTHER_ENDPOINT], &shop("a")));
}

#[test]
fn a_new_name_widens_nothing_on_its_own_backend_or_under_the_same_guard() {
    let before = apart(guarded_admin());
    assert_widens_nothing(&before, &yaml![before, route("shop", Rule::host("shop.test").to("b"))]);
    let twin = route("twin", Rule::host("twin.test").to("a").action("allow", [OFFICE]));
    assert_widens_nothing(&before, &yaml![before, twin]);

    let ingresses = yaml![
        Manifest::ingress("office").listen([":1"]).spec("allow", [OFFICE]),
        Manifest::ingress("default")
    ];
    let shop = || Rule::host("shop.test").to("a");
    let on_both = apart(yaml![ingresses, on("office", shop()), on("default", shop())]);
    let blog = Manifest::route("blog", [Rule::host("blog.test").to("a")]).meta("public-ingress", "default");
    assert_widens_nothing(&on_both, &yaml![on_both, blog]);
}

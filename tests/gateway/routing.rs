//! Which rule takes a hello. Every case is put to a running gateway and to `explain`.

use serde_json::json;

use crate::harness::*;

/// A gateway where each rule leads to a backend of its own, which is named `route#rule`.
struct Table {
    gateway: Gateway,
    _backends: Vec<Backend>,
}

impl Table {
    fn new(routes: &[(&str, &[Rule])]) -> Self {
        let mut manifests = yaml![Manifest::ingress("edge").spec("extraAlpn", ["acme-tls/1"])];
        let mut backends = Vec::new();
        for (route, rules) in routes {
            let mut routed = Vec::new();
            for (index, rule) in rules.iter().enumerate() {
                let backend = Backend::named(&format!("{route}#{index}"));
                let deployment = format!("{route}-{index}");
                manifests += &yaml![Manifest::deployment(&deployment, [backend.address])];
                routed.push(rule.clone().to(&deployment));
                backends.push(backend);
            }
            manifests += &yaml![Manifest::route(route, routed)];
        }
        Self { gateway: Gateway::start(manifests), _backends: backends }
    }

    /// An empty `host` stands for a hello without a name.
    #[track_caller]
    fn sends(&self, host: &str, alpn: &[&str], expected: &str) {
        let (mut hello, mut args) = match host {
            "" => (Hello::nameless(), vec![]),
            _ => (Hello::to(host), vec![host]),
        };
        let ids = alpn.join(",");
        if !alpn.is_empty() {
            hello = hello.alpn(alpn);
            args.extend(["--alpn", &ids]);
        }
        let served = Gateway::who_answers(self.gateway.address, &hello);
        assert_eq!(served.replace("nobody", "none"), expected, "on the wire");
        assert_eq!(self.gateway.folder.choice(&args), expected, "by explain");
    }
}

#[test]
fn names_ignore_case_and_one_trailing_dot() {
    let table = Table::new(&[
        ("plain", &[Rule::host("shop.test")]),
        ("fancy", &[Rule::host("API.Test.")]),
        ("wild", &[Rule::host("*.Apps.Test.")]),
    ]);
    table.sends("SHOP.test", &[], "plain#0");
    table.sends("shop.test.", &[], "plain#0");
    table.sends("api.test", &[], "fancy#0");
    table.sends("A.APPS.test.", &[], "wild#0");
    table.sends("www.shop.test", &[], "none");
}

#[test]
fn unusual_names_are_plain_text() {
    let table = Table::new(&[
        ("underscore", &[Rule::host("_svc.my_host.test")]),
        ("literal", &[Rule::host("127.0.0.1")]),
        ("unicode", &[Rule::host("Bücher.test")]),
    ]);
    table.sends("_svc.my_host.test", &[], "underscore#0");
    table.sends("127.0.0.1", &[], "literal#0");
    table.sends("xn--bcher-kva.test", &[], "unicode#0");
}

#[test]
fn a_wildcard_covers_one_or_more_labels() {
    let table = Table::new(&[("wild", &[Rule::host("*.apps.test")])]);
    table.sends("a.apps.test", &[], "wild#0");
    table.sends("a.b.c.apps.test", &[], "wild#0");
    table.sends("apps.test", &[], "none");
    table.sends("myapps.test", &[], "none");
    table.sends("", &[], "none");
}

#[test]
fn a_star_covers_hellos_with_and_without_a_name() {
    let table = Table::new(&[("any", &[Rule::host("*")])]);
    table.sends("whatever.test", &["h2"], "any#0");
    table.sends("", &[], "any#0");
}

#[test]
fn a_match_needs_all_its_conditions_and_a_rule_any_match() {
    let rule = Rule::matching(json!([
        {"sniHost": ["a.test", "b.test"], "alpn": ["h2", "acme-tls/1"]},
        {"sniHost": ["c.test"]},
    ]));
    let table = Table::new(&[("shop", &[rule])]);
    table.sends("a.test", &["h2"], "shop#0");
    table.sends("b.test", &["spdy/3", "acme-tls/1"], "shop#0");
    table.sends("a.test", &["http/1.1"], "none");
    table.sends("a.test", &["H2"], "none");
    table.sends("a.test", &[], "none");
    table.sends("c.test", &["http/1.1"], "shop#0");
    table.sends("d.test", &["h2"], "none");
}

#[test]
fn within_a_route_the_first_rule_wins() {
    let rules = [
        Rule::host("*.shop.test").alpn(&["http/1.1"]),
        Rule::host("www.shop.test").alpn(&["h2"]),
        Rule::host("www.shop.test"),
    ];
    let table = Table::new(&[("shop", &rules)]);
    table.sends("www.shop.test", &["h2", "http/1.1"], "shop#0");
    table.sends("www.shop.test", &["h2"], "shop#1");
    table.sends("www.shop.test", &[], "shop#2");
}

#[test]
fn between_routes_the_most_specific_name_wins_in_any_order() {
    let mut routes: [(&str, &[Rule]); 6] = [
        ("a-star", &[Rule::host("*")]),
        ("b-alpn", &[Rule::matching(json!([{"alpn": ["h2"]}]))]),
        ("c-short", &[Rule::host("*.test").alpn(&["h2"])]),
        ("d-long", &[Rule::host("*.shop.test")]),
        ("e-exact", &[Rule::host("www.shop.test")]),
        ("f-nameless", &[Rule::matching(json!([{"noSni": true}]))]),
    ];
    for _ in 0..2 {
        let table = Table::new(&routes);
        table.sends("www.shop.test", &["h2"], "e-exact#0");
        table.sends("api.shop.test", &["h2"], "d-long#0");
        table.sends("blog.test", &["h2"], "c-short#0");
        table.sends("blog.test", &[], "a-star#0");
        table.sends("blog.example", &["h2"], "b-alpn#0");
        table.sends("", &["h2"], "f-nameless#0");
        routes.reverse();
    }
}

#[test]
fn alpn_and_then_the_route_name_break_ties() {
    let table = Table::new(&[
        ("c-modern", &[Rule::host("shop.test").alpn(&["h2"])]),
        ("b-legacy", &[Rule::host("shop.test").alpn(&["http/1.1"])]),
        ("a-plain", &[Rule::host("shop.test")]),
    ]);
    table.sends("shop.test", &["h2"], "c-modern#0");
    table.sends("shop.test", &["h2", "http/1.1"], "b-legacy#0");
    table.sends("shop.test", &["spdy/3"], "a-plain#0");
}

#[test]
fn the_best_match_picks_the_route_and_the_order_picks_the_rule() {
    let rules = [Rule::host("*").alpn(&["h2"]), Rule::host("www.shop.test")];
    let table = Table::new(&[("wild", &[Rule::host("*.shop.test")]), ("mixed", &rules)]);
    table.sends("www.shop.test", &["h2"], "mixed#0");
    table.sends("api.shop.test", &["h2"], "wild#0");
}

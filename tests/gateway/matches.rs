//! `sniRegex`, `client` and `refuse`: where they send a client, and what is wrong with them.

mod access;
mod changes;

use serde_json::{Value, json};

use crate::harness::*;
use crate::plain_http::{Answer, get};
use crate::quic::wire::{self, Udp};

const OFFICE: &str = "127.0.8.0/24";
const INSIDER: [u8; 4] = [127, 0, 8, 1];
const OUTSIDER: [u8; 4] = [127, 0, 9, 1];

fn pattern(text: &str) -> Rule {
    Rule::matching(json!([{"sniRegex": text}]))
}

fn host_from(host: &str, clients: &str) -> Rule {
    Rule::matching(json!([{"sniHost": host, "client": clients}]))
}

/// A route whose rules each lead to the backend that they are given, or else refuse.
fn route<const N: usize>(name: &str, rules: [Rule; N]) -> String {
    Manifest::route(name, rules).to_string().replace("destinations: []", "refuse: true")
}

/// Backends that greet with their names, and their DeploymentConfigs.
fn named<const N: usize>(names: [&str; N]) -> ([Backend; N], String) {
    let backends = names.map(Backend::named);
    let manifest =
        |(name, backend): (&&str, &Backend)| Manifest::deployment(name, [backend.address]).to_string();
    let manifests = names.iter().zip(&backends).map(manifest).collect();
    (backends, manifests)
}

/// The DeploymentConfigs `a` and `b`, for tests that dial nothing.
fn backends() -> String {
    yaml![Manifest::deployment("a", ["192.0.2.1"]), Manifest::deployment("b", ["192.0.2.2"])]
}

#[test]
fn a_pattern_ranks_below_wildcards_and_above_the_star() {
    let (_backends, deployments) = named(["exact", "wildcard", "pattern", "star"]);
    let gateway = Gateway::start(yaml![
        deployments,
        route("a", [Rule::host("*").to("star")]),
        route("b", [pattern(r"Broker-\d+\..*").to("pattern")]),
        route("c", [Rule::host("*.test").to("wildcard")]),
        route("d", [Rule::host("broker-1.test").to("exact")]),
    ]);
    for (host, backend) in [
        ("broker-1.test", "exact"),
        ("broker-2.test", "wildcard"),
        ("BROKER-2.example.", "pattern"),
        ("xbroker-2.example", "star"),
        ("broker-2x.example", "star"),
    ] {
        assert_eq!(gateway.who_serves(host), backend, "{host}");
    }
    assert_eq!(Gateway::who_answers(gateway.address, &Hello::nameless()), "star");

    gateway.reload(yaml![
        deployments,
        route("b", [pattern(r"broker-2\.test").to("pattern"), Rule::host("*.test").to("wildcard")])
    ]);
    assert_eq!(
        ["broker-2.test", "broker-3.test"].map(|host| gateway.who_serves(host)),
        ["pattern", "wildcard"]
    );
}

#[test]
fn other_clients_go_on_to_the_next_rule_or_route() {
    let (_backends, deployments) = named(["inner", "outer", "both", "rest"]);
    let gateway = Gateway::start(yaml![
        deployments,
        route("a", [Rule::host("app.test").to("outer")]),
        route("b", [host_from("app.test", OFFICE).to("inner"), host_from("wiki.test", OFFICE).to("inner")]),
        route("c", [host_from("app.test", OFFICE).alpn(&["h2"]).to("both")]),
        route("d", [Rule::host("*.test").to("rest")]),
        route("e", [host_from("only.example", OFFICE).to("inner")]),
    ]);
    for (host, served) in [
        ("app.test", ["inner", "outer"]),
        ("wiki.test", ["inner", "rest"]),
        ("only.example", ["inner", "nobody"]),
    ] {
        assert_eq!([INSIDER, OUTSIDER].map(|client| gateway.who_serves_from(client, host)), served, "{host}");
    }
    gateway.wait_for_outcome("no_route", 1);
    let client = Peer::connect_from(INSIDER, gateway.address);
    client.send(Hello::to("app.test").alpn(&["h2"]).bytes());
    assert_eq!(client.greeting().unwrap(), "both");
    assert_eq!(gateway.folder.choice(&["app.test", "--client", "127.0.8.1"]), "b#0");
    assert_eq!(gateway.folder.choice(&["app.test", "--client", "127.0.9.1"]), "a#0");
}

#[test]
fn a_host_is_served_if_its_guards_admit_any_client_of_its_match() {
    let (_backends, deployments) = named(["inner"]);
    let rule = host_from("app.test", OFFICE).to("inner").action("allow", ["127.0.8.128/25"]);
    Gateway::start(yaml![deployments, route("a", [rule])]).ask(&["status", "app.test"]).exits(0);
}

#[test]
fn the_client_is_the_one_in_a_proxy_header_for_tls_and_for_plain_http() {
    let ([inner, outer], deployments) = named(["inner", "outer"]);
    let plain = free_address();
    let gateway = Gateway::start(yaml![
        deployments,
        Manifest::ingress("default")
            .spec("acceptProxyProtocol", "127.0.0.1")
            .spec("httpListen", plain.to_string()),
        route(
            "app",
            [
                Rule::matching(json!([{"sniHost": "app.test", "client": ["192.0.2.0/24", "2001:db8::/32"]}]))
                    .to("inner")
                    .action("httpPort", inner.address.port()),
                Rule::host("app.test").to("outer").action("httpPort", outer.address.port()),
            ]
        ),
    ]);
    for (addresses, backend) in [
        ("TCP4 192.0.2.7 192.0.2.1", "inner"),
        ("TCP6 2001:db8::7 2001:db8::1", "inner"),
        ("TCP6 ::ffff:192.0.2.7 2001:db8::1", "inner"),
        ("TCP4 198.51.100.7 192.0.2.1", "outer"),
    ] {
        for (address, opening) in
            [(gateway.address, Hello::to("app.test").bytes()), (plain, get("app.test", "/").into())]
        {
            let client = Peer::connect(address);
            client.send([format!("PROXY {addresses} 1 2\r\n").into_bytes(), opening].concat());
            assert_eq!(client.greeting().as_deref(), Some(backend), "{addresses} at {address}");
        }
    }
}

#[test]
fn quic_goes_by_pattern_and_client_too() {
    let [inner, outer] = [Udp::backend(), Udp::backend()];
    let gateway = Gateway::start(yaml![
        wire::ingress(),
        wire::deployment("inner", [inner.address()]),
        wire::deployment("outer", [outer.address()]),
        route(
            "app",
            [
                Rule::host("app-0.test"),
                Rule::matching(json!([{"sniRegex": r"app-\d\.test", "client": "127.0.0.8"}])).to("inner"),
                pattern(r"app-\d\.test").to("outer"),
            ]
        ),
    ]);
    Udp::client(8, gateway.address).establish("app-1.test", b"insider1", &inner);
    Udp::client(9, gateway.address).establish("app-1.test", b"outsider", &outer);
    Udp::client(8, gateway.address).send(&wire::initial(b"refused1", "app-0.test"));
    gateway.wait_for_outcome("denied", 1);
}

#[test]
fn a_refused_name_is_denied_and_its_plain_http_gets_403() {
    let (_backends, deployments) = named(["rest"]);
    let plain = free_address();
    let gateway = Gateway::start(yaml![
        deployments,
        Manifest::ingress("default").spec("httpListen", plain.to_string()),
        route(
            "blocked",
            [Rule::host("*.ads.test"), pattern(r"tracker\d+\.example"), host_from("shop.test", OFFICE)]
        ),
        route("rest", [Rule::host("*").to("rest")]),
    ]);
    for host in ["a.ads.test", "Tracker7.example", "shop.test"] {
        assert_eq!(gateway.who_serves_from(INSIDER, host), "nobody", "{host}");
        assert_eq!(Answer::to(&Peer::connect_from(INSIDER, plain), get(host, "/")).status, 403, "{host}");
    }
    gateway.wait_for_outcome("denied", 6);
    assert_eq!(gateway.who_serves_from(OUTSIDER, "shop.test"), "rest");
    assert_eq!(gateway.who_serves("ads.test"), "rest");
}

/// A route whose one match stands on line 6.
fn with_match(fields: &str) -> Folder {
    let start = "apiVersion: lowops.manifests.v1\nkind: TlsRoute\nmetadata: {name: r}\nspec:\n  rules:\n";
    let action = "action: {destinations: [{deploymentConfig: a}]}";
    Folder::with(format!("{start}  - matches: [{{{fields}}}]\n    {action}\n{}", backends()))
}

#[test]
fn each_error_has_its_line_and_its_fix() {
    for (fields, fix) in [
        ("sniRegex: '(a'", "unclosed group"),
        ("sniRegex: '(?!a)b'", "look-around"),
        ("sniRegex: '*.a.test'", "write `sniHost`"),
        (r"sniRegex: '~^a\.test$'", "remove that"),
        (r"sniRegex: 'a\.test\.'", "matches no name"),
        ("sniRegex: '((a{100}){100}){100}'", "64 KiB"),
        (r"sniRegex: 'a\\.test'", "each backslash once"),
        ("sniRegex: '^admin', client: 10.0.0.0/8", "at one end only"),
        ("sniRegex: []", "list at least one value"),
        ("sniRegex: a, sniHost: a", "a match of its own"),
        ("sniRegex: a, noSni: true", "a match of its own"),
        ("regex: a", "did you mean `sniRegex`"),
        (r"sniHost: '^a\.test$'", "write `sniRegex`"),
        ("sniHost: '.*.a.test'", "write `sniRegex`"),
        ("sniHost: 'a-*.test:443'", "it has a port"),
        ("client: office", "not a network"),
        ("client: 10.0.0.1/8", "10.0.0.0/8"),
        ("client: []", "list at least one value"),
        ("sniHost: a, client: null", "`client`"),
        ("sniHost: a, clients: 10.0.0.0/8", "did you mean `client`"),
    ] {
        with_match(fields).check().exits(1).reports("main.yaml:6:").says(fix).prints(": 1 error,");
    }
    with_match("sniRegex: '^admin'").check().exits(0).says("at one end only");
}

#[test]
fn the_pattern_given_for_a_glob_works_when_pasted() {
    for (field, glob, taken, left) in [
        ("sniHost", "broker-*.example.com", "broker-1.example.com", "broker-1.evil.example.com"),
        ("sniHost", "*-api.Example.com.", "eu-api.example.com", "eu-api.examplexcom"),
        ("sniHost", "*.db-*.example.com", "a.b.db-1.example.com", "db-1.example.com"),
        ("sniHost", "www.example.*", "www.example.co.uk", "www.example"),
        ("sniHost", "shop*.bücher.de", "shop1.xn--bcher-kva.de", "shop1.bucher.de"),
        ("sniRegex", "admin-*.example.com", "admin-1.example.com", "admin.example.com"),
    ] {
        let output = with_match(&format!("{field}: '{glob}'")).check();
        let mut quoted = output.exits(1).stderr.split('`');
        let pasted = with_match(quoted.rfind(|text| text.starts_with("sniRegex: '")).expect(glob));
        assert_eq!([taken, left].map(|name| pasted.choice(&[name])), ["r#0", "none"], "{glob}");
    }
}

#[test]
fn too_many_patterns_are_one_error() {
    let patterns: Vec<_> = (0..10_001).map(|number| format!("a{number}")).collect();
    with_match(&format!("sniRegex: [{}]", patterns.join(",")))
        .check()
        .exits(1)
        .says("10,000 patterns")
        .prints(": 1 error,");
}

#[test]
fn equal_matches_in_two_routes_conflict_unless_their_clients_differ() {
    let check = |a, b| {
        Folder::with(yaml![backends(), route("a", [Rule::to(a, "a")]), route("b", [Rule::to(b, "b")])])
            .check()
    };
    check(pattern("a.*"), pattern("a.*")).exits(1).says("both match `~a.*`");
    check(host_from("a.test", "10.0.0.0/8"), host_from("a.test", "10.1.0.0/16"))
        .exits(1)
        .says("for clients in 10.1.0.0/16");
    check(host_from("a.test", "10.2.0.0/16"), host_from("a.test", "10.1.0.0/16")).exits(0);
    check(pattern("a.*"), pattern(".*b")).exits(0).prints(" 0 warnings");
}

#[test]
fn a_rule_behind_a_pattern_that_takes_all_its_names_gets_one_warning() {
    for later in [Rule::host("a.test"), Rule::host("*.a.test"), pattern(r"a\d\.test"), pattern(r".*\.test")] {
        let folder =
            Folder::with(yaml![backends(), route("r", [pattern(r".*\.test").to("a"), later.to("b")])]);
        folder.check().exits(0).says("rule 1 of `r` can never win").prints(" 1 warning");
    }
}

#[test]
fn the_schema_has_the_new_fields() {
    let schema: Value = Folder::empty().snigate(&["schema"]).exits(0).json();
    let text = schema.to_string();
    for word in ["sniRegex", "client", "refuse", "HostMap", "hosts"] {
        assert!(text.contains(&format!("\"{word}\"")), "{word}");
    }
}

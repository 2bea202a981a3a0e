//! The errors of a backend by name, and of the rules that lead to one.

use super::*;

/// Checks that the error stands at the line with `culprit`, and says the rest.
#[track_caller]
fn assert_refused(manifests: &str, culprit: &str, says: &[&str]) {
    let line = manifests.lines().position(|line| line.contains(culprit)).expect(culprit) + 1;
    let output = Folder::with(manifests).check();
    output.exits(1).reports(&format!("{}:{line}:", Folder::MAIN));
    for text in says {
        output.says(text);
    }
}

#[test]
fn each_mistake_has_its_line_and_its_fix() {
    let sni = || named(["$sni:443"]);
    let kafka = || named(["kafka-$1.inner"]);
    for (backend, culprit, says) in [
        (named(["$host:443"]), "$host", &["`$host` is unknown", "write `$sni`"][..]),
        (named(["k$10.inner"]), "$10", &["`${1}0`"]),
        (named(["$sni:https"]), "$sni", &["a port is a number"]),
        (named(["$2.inner"]), "*.sites.test", &["has `$2`", "write an `sniRegex`"]),
        (named(["db.inner:$1"]), "$1", &["`ports` allows none", "as in `ports:"]),
        (named(["$sni", "db.inner"]), "db.inner", &["a DeploymentConfig of its own"]),
        (named(["db.inner"]), "reach", &["`reach` bounds only", "remove it"]),
        (named(["unix:/run/$1.sock"]), "unix:", &["without `..`, `$`"]),
        (sni().spec("healthCheck", json!({})), "healthCheck", &["remove `healthCheck`"]),
        (sni().spec("reach", ["everything"]), "everything", &["write `public`, `private`, or a CIDR"]),
        (sni().spec("reach", json!([])), "reach", &["list `public`"]),
        (sni().spec("family", "ipv5"), "ipv5", &["ipv4"]),
        (sni().spec("nameservers", ["dns.inner"]), "dns.inner", &["not an IP address"]),
        (kafka().spec("drain", ["db-1.inner"]), "db-1.inner", &["names no endpoint"]),
        (kafka().spec("drain", ["kafka-1.inner."]), "kafka-1.inner.", &["names no endpoint"]),
    ] {
        assert_refused(&sites(backend), culprit, says);
    }
    assert_refused(
        &yaml![route(Rule::host(HOST).to("named")), kafka()],
        HOST,
        &["has no group", "write `$sni`"],
    );
    assert_refused(&yaml![route(regex("k.*")), kafka()], "k.*", &["has 0 groups", "parentheses"]);
    let forward = Manifest::ingress("default").spec("nonTls", json!({"deploymentConfig": "named"}));
    Folder::with(yaml![forward, sni()]).check().exits(1).says("name");
}

#[test]
fn a_broad_match_needs_an_allow() {
    let backend = named(["$sni:443"]);
    let ingress = every_protocol(free_address()).spec("quic", false);
    for matches in [
        json!([{"sniHost": "*"}]),
        json!([{"sniHost": "*.com"}]),
        json!([{"sniHost": [HOST, "*.com"]}]),
        json!([{"sniRegex": "www.+"}]),
        json!([{"alpn": "h2"}]),
        json!([{"sniHost": "*", "client": LOOPBACK}]),
    ] {
        let rule = Rule::matching(matches.clone()).to("named");
        let check = |ingress: &Manifest, rule: Rule| {
            let declared = Manifest::deployment("declared", ["127.0.0.1:1"]);
            Folder::with(yaml![ingress, route(rule), backend, declared]).check()
        };
        let declared = || Rule::matching(matches.clone()).to("declared");
        for open in [
            rule.clone(),
            rule.clone().action("deny", ["127.0.0.9"]),
            declared().to("named").marked("standby"),
            declared().action("http", json!({"destinations": [{"deploymentConfig": "named"}]})),
        ] {
            check(&ingress, open).exits(1).says("open proxy").says("add `allow`");
        }
        check(&ingress, rule.clone().action("allow", ["0.0.0.0/0"])).exits(0);
        check(&ingress.clone().spec("allow", [LOOPBACK]), rule).exits(0);
    }
    Folder::empty().snigate(&["check", "--route", "*=$sni:443"]).exits(1).says("open proxy");
}

#[test]
fn a_host_that_ends_in_a_group_needs_an_allow_under_any_wildcard() {
    for template in ["$1:443", "app-$1", "$1."] {
        assert_refused(
            &sites(named([template])),
            "*.sites.test",
            &["ends in a group", "open proxy", "add `allow`"],
        );
        Folder::with(yaml![route(to_named().action("allow", [LOOPBACK])), named([template])])
            .check()
            .exits(0);
    }
    for template in ["$1.internal", "$1.$sni"] {
        Folder::with(sites(named([template]))).check().exits(0);
    }
}

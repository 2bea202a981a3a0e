//! What `diff` and a reload make of changes to patterns, `client` and `refuse`.

use super::*;

fn diff(before: &str, after: &str, flags: &[&str]) -> Output {
    let folder = Folder::with(yaml![after, backends()]);
    folder.write("old/main.yaml", yaml![before, backends()]);
    folder.snigate(&[&["diff", "--against", "old", "--fail-on-widening"], flags].concat())
}

#[test]
fn what_lets_more_clients_in_widens_and_its_reverse_does_not() {
    let rest = route("rest", [Rule::host("*").to("b")]);
    let own = |rule: Rule| route("own", [rule]);
    let two = |allow: &[&str]| {
        let matches =
            ["10.1.0.0/16", "10.2.0.0/16"].map(|client| json!({"sniHost": "a.test", "client": client}));
        own(Rule::matching(json!(matches)).to("a").action("allow", allow))
    };
    let shop = || Rule::host("a.test").to("a");
    for (narrow, wide) in [
        (own(host_from("a.test", "10.0.0.0/16").to("a")), own(host_from("a.test", "10.0.0.0/8").to("a"))),
        (own(host_from("a.test", OFFICE).to("a")), own(shop())),
        (own(Rule::host("a.test")), own(shop())),
        (route("own", [host_from("a.test", OFFICE), shop()]), own(shop())),
        (own(pattern(r"ads\d+\.test")) + &rest, own(pattern(r"ads\d\.test")) + &rest),
        (own(pattern(r"admin-.*").to("a").action("allow", OFFICE)) + &rest, rest.clone()),
        (two(&["10.1.0.0/16"]), two(&["10.0.0.0/8"])),
    ] {
        diff(&narrow, &wide, &[]).exits(1).prints("WIDENS");
        diff(&wide, &narrow, &[]).exits(0);
    }
    // Here the name was served to everyone already, but by another backend.
    let inner = |clients| own(host_from("a.test", clients).to("a")) + &rest;
    diff(&inner("10.0.0.0/16"), &inner("10.0.0.0/8"), &[]).exits(1).prints("10.1.0.0");
}

#[test]
fn a_change_says_which_names_and_clients_it_holds_for() {
    let before = route("p", [pattern(r"db-\d+\..*").to("a")]);
    let after = before.clone() + &route("w", [Rule::host("*.test").to("b")]);
    diff(&before, &after, &[]).exits(0).prints(r"*.test, where ~db-\d+\..* matches too");
    let names = diff(&before, &after, &["--json"]).json()["names"].take();
    assert_eq!(
        [&names[0]["change"], &names[1]["change"], &names[1]["also"]],
        ["appears", "moves", r"~db-\d+\..*"]
    );

    let after = before.clone() + &route("c", [host_from("db-1.test", "10.0.0.0/8").to("b")]);
    diff(&before, &after, &[]).exits(0).prints("db-1.test, for clients such as 10.0.0.0");
}

#[test]
fn a_running_gateways_patterns_and_clients_read_back() {
    let with = |clients| {
        let rules = [
            Rule::matching(json!([{"sniRegex": r"(a|b)\d\.test", "client": clients}])).to("a"),
            pattern("c.*"),
        ];
        yaml![backends(), route("r", rules)]
    };
    let gateway = Gateway::start(with("10.0.0.0/16"));
    gateway.ask(&["diff"]).exits(0).prints("no change");
    gateway.folder.write("next/main.yaml", with("10.0.0.0/8"));
    gateway.ask(&["diff", "--config", "next", "--fail-on-widening"]).exits(1).prints(r"~(a|b)\d\.test");
}

#[test]
fn a_refused_change_that_would_narrow_a_name_says_that_it_is_still_open() {
    let shop = || Rule::host("shop.test").to("a");
    let narrowed = route("shop", [host_from("shop.test", OFFICE).to("a")]);
    let broken = route("other", [Rule::host("other.test").to("missing")]);
    for change in [
        narrowed.clone() + &broken,
        narrowed.replace("client", "clients"),
        narrowed.replace(OFFICE, "127.0.8.1/24"),
        route("shop", [Rule::host("shop.test")]) + &broken,
        route("shop", [host_from("shop.test", OFFICE), shop()]) + &broken,
    ] {
        let gateway = Gateway::start(yaml![backends(), route("shop", [shop()])]);
        gateway.reload_refused(yaml![backends(), change]);
        let error = gateway.json("/status")["config"]["error"].to_string();
        assert!(error.contains("shop.test is still open"), "{change}{error}");
    }
}

#[test]
fn a_file_that_has_lost_a_client_or_a_refusal_with_its_end_is_refused() {
    let start = backends()
        + "---\napiVersion: lowops.manifests.v1\nkind: TlsRoute\nmetadata: {name: r}\nspec:\n  rules:\n"
        + "  - action: {destinations: [{deploymentConfig: a}]}\n    matches:\n    - sniHost: a.test\n";
    for end in
        ["      client: 10.0.0.0/8\n", "  - {matches: [{sniRegex: 'ads.*'}], action: {refuse: true}}\n"]
    {
        let gateway = Gateway::start(start.clone() + end);
        gateway.reload_refused(&start);
        gateway.wait_for_log("cut short");
    }
}

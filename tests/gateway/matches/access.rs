//! No pattern, `client` or `refuse` lets a client round a guard.

use super::*;

const ADMIN: &str = r"admin-.*\.example\.com";

fn guarded(rule: Rule) -> Rule {
    rule.to("a").action("allow", OFFICE)
}

fn check(routes: String) -> Output {
    Folder::with(routes + &backends()).snigate(&["check", "--strict"])
}

#[test]
fn a_guarded_pattern_may_not_lose_names_to_a_more_open_wildcard() {
    let wildcard = || Rule::host("*.example.com").to("b");
    for (text, says) in [
        (ADMIN, "always takes"),
        ("admin-.*.example.com", "may take some"),
        (r"admin\.example\.(com|org)", "may take some"),
        (r"(.+\.)?example\.com", "may take some"),
        (r"admin\..*", "may take some"),
    ] {
        let for_office = Rule::matching(json!([{"sniRegex": text, "client": OFFICE}])).to("a");
        for rule in [guarded(pattern(text)), pattern(text), for_office] {
            let apart = yaml![route("admin", [rule.clone()]), route("rest", [wildcard()])];
            check(apart).exits(1).says(says).says("in one route");
            Folder::with(route("both", [rule, wildcard()]) + &backends()).check().exits(0);
        }
    }
    check(route("both", [wildcard(), guarded(pattern(ADMIN))])).exits(1).says("move the guarded rule above");
}

#[test]
fn exceptions_and_equal_guards_beside_a_guarded_pattern_load() {
    for (admin, other) in [
        (pattern(".*"), Rule::host("*.example.com").to("b")),
        (guarded(pattern(r".*\.example\.(com|org)")), Rule::host("*.pub.example.com").to("b")),
        (guarded(pattern(ADMIN)), Rule::host("admin-help.example.com").to("b")),
        (guarded(pattern(ADMIN)), Rule::host("*.example.org").to("b")),
        (guarded(pattern(ADMIN)), pattern(r"shop-.*\.example\.com").to("b")),
        (guarded(pattern(r"[a-z]+\.example\.com")), pattern(r"\d+\.example\.com").to("b")),
        (guarded(pattern(ADMIN)), guarded(pattern(r".*-eu\.example\.com"))),
    ] {
        check(yaml![route("z", [admin]), route("other", [other])]).exits(0);
    }
}

#[test]
fn of_two_patterns_that_overlap_the_guarded_one_must_win() {
    let beside =
        |name| yaml![route("m", [guarded(pattern(ADMIN))]), route(name, [pattern(r".*-eu\..*").to("b")])];
    check(beside("a")).exits(1).says("may take some of those names");
    check(beside("z")).exits(0);
}

#[test]
fn within_a_route_an_open_pattern_may_come_first_only_if_it_is_known_to_leave_some_names() {
    let behind = |open, admin| check(route("r", [pattern(open).to("b"), guarded(pattern(admin))]));
    behind(r"admin-eu\d\..*", ADMIN).exits(0);
    behind(".*", ADMIN).exits(1).says("always takes");
    behind("[ab]*a[abc]{20}", "[ab]*a[ab]{20}").exits(1).says("may take").says("move the guarded rule above");
}

#[test]
fn patterns_and_clients_are_judged_for_side_doors() {
    let rest = || Rule::host("*").to("a");
    let with = |rules: String, flag| {
        Folder::with(yaml![rules, Manifest::deployment("a", ["192.0.2.1"]).spec(flag, true)]).check()
    };
    let by_pattern = || route("r", [guarded(pattern(ADMIN)), rest()]);
    check(by_pattern()).exits(1).says("client who is kept from");
    with(by_pattern(), "checksHost").exits(0);

    // Other clients fall through with the guarded name as their SNI.
    let by_client = || route("r", [host_from("admin.test", OFFICE).to("a"), rest()]);
    with(by_client(), "checksHost").exits(1).says("`checksHost` can't close this way");
    with(by_client(), "checksClient").exits(0);
    let closed = route("r", [host_from("admin.test", OFFICE).to("a"), Rule::host("admin.test"), rest()]);
    with(closed, "checksHost").exits(0);

    let either = |second| json!([{"sniHost": "a.test", "client": OFFICE}, {"sniHost": second, "client": "10.0.0.0/8"}]);
    check(route("r", [Rule::matching(either("a.test")).to("a")])).exits(0);
    check(route("r", [Rule::matching(either("b.test")).to("a")])).exits(1).says("client who is kept from");
}

#[test]
fn a_refusal_by_client_keeps_them_from_the_names_endpoint() {
    let refusal = || host_from("shop.test", OFFICE);
    let shop = || Rule::host("shop.test").to("a");
    for routes in
        [route("shop", [refusal(), shop()]), yaml![route("shop", [shop()]), route("z", [refusal()])]]
    {
        check(routes.clone()).exits(0);
        check(routes + &route("blog", [Rule::host("blog.test").to("a")]))
            .exits(1)
            .says("kept from `shop.test`");
    }
    let everywhere = Rule::matching(json!([{"client": OFFICE}]));
    check(route("all", [everywhere, shop(), Rule::host("*.test").to("a")])).exits(0);
    check(route("shop", [shop(), refusal()])).exits(1).says("always takes that name");
}

#[test]
fn a_skipped_files_patterns_stay_closed() {
    let (_backends, deployments) = named(["a", "rest"]);
    let start = |broken: String| {
        let served = [
            Rule::host("admin-help.example.com").to("rest"),
            pattern(r".*\.org").to("rest"),
            Rule::host("*").to("rest"),
        ];
        let folder = Folder::with(yaml![deployments, route("rest", served)]);
        folder.write("config/admin.yaml", broken);
        let gateway = Gateway::options().args(&["--on-error", "skip"]).start_in(folder);
        ["admin-1.example.com", "admin-help.example.com", "a.org", "a.net"]
            .map(|host| gateway.who_serves(host))
    };
    let admin = route("admin", [guarded(pattern(ADMIN))]);
    assert_eq!(start(admin.replace("allow", "alow")), ["nobody", "rest", "rest", "rest"]);
    for unreadable in [admin.replace("admin-", "(admin-"), admin.replace("sniRegex", "sniRegx")] {
        assert_eq!(start(unreadable), ["nobody", "rest", "nobody", "nobody"]);
    }
}

#[test]
fn an_enforced_host_reaches_no_open_endpoint_by_a_pattern_or_a_client_match() {
    let (_backends, deployments) = named(["a", "b"]);
    let domain = Domain::new("vault", "vault.test").enforced().alone();
    let in_dev = |name, rule| Manifest::route(name, [rule]).meta("namespace", "dev");
    let gateway = Gateway::options().builtin_ca().start(yaml![
        deployments,
        domain,
        in_dev("vault", pattern(r"v.*\.test").to("a")),
        in_dev("office", host_from("*.test", OFFICE).to("b")),
    ]);
    assert_eq!([INSIDER, OUTSIDER].map(|client| gateway.who_serves_from(client, "video.test")), ["b", "a"]);
    assert_eq!(
        [INSIDER, OUTSIDER].map(|client| gateway.who_serves_from(client, "vault.test")),
        ["nobody"; 2]
    );
}

#[test]
fn no_other_protocol_leads_to_the_backend_of_a_host_that_a_pattern_enforces() {
    let (_backends, deployments) = named(["a", "b"]);
    let [plain, tcp] = [free_address(), free_address()];
    let to = |backend| json!({"destinations": [{"deploymentConfig": backend}]});
    let non_tls = json!([{"protocol": "ssh", "deploymentConfig": "a"}, {"deploymentConfig": "b"}]);
    let mut http = to("a");
    http["paths"] = json!(["/"]);
    let gateway = Gateway::options().builtin_ca().start(yaml![
        deployments,
        Domain::new("vault", "vault.test").enforced().alone(),
        Manifest::ingress("default").spec("httpListen", plain.to_string()).spec("nonTls", non_tls),
        Manifest::ingress("tcp").listen([tcp]).spec("forward", to("a")),
        Manifest::route("vault", [pattern(r"v.*\.test").to("a")]).meta("namespace", "dev"),
        route("shop", [Rule::host("shop.test").to("b").action("http", http)]),
    ]);
    assert_eq!(gateway.open("SSH-2.0-client\r\n").greeting(), None);
    assert_eq!(gateway.open("anything else\r\n").greeting().as_deref(), Some("b"));
    assert_eq!(Peer::connect(tcp).greeting(), None);
    assert_eq!(Answer::to(&Peer::connect(plain), get("shop.test", "/")).status, 308);
}

#[test]
fn other_protocols_are_side_doors_to_a_guarded_pattern() {
    let admin = route("admin", [guarded(pattern(ADMIN))]);
    let forward = |allow| json!({"destinations": [{"deploymentConfig": "a", "port": 443}], "allow": allow});
    let with_forward = |allow| {
        let tcp = Manifest::ingress("tcp").listen([":7003"]).spec("forward", forward(allow));
        check(yaml![admin, Manifest::ingress("default"), tcp])
    };
    with_forward("127.0.0.0/8").exits(1).says("the `forward` of `tcp`");
    with_forward(OFFICE).exits(0);

    let non_tls =
        json!([{"protocol": "ssh", "deploymentConfig": "b", "port": 22}, {"deploymentConfig": "a"}]);
    let ingress = Manifest::ingress("default").spec("nonTls", non_tls);
    check(yaml![admin, ingress]).exits(1).says("entry 1 of the `nonTls`");
    check(ingress.to_string()).exits(0);
}

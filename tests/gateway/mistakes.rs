//! An ordinary slip with files closes a door, and never opens one.

use serde_json::json;

use crate::harness::*;

const OFFICE: &str = "127.0.8.0/24";
const OUTSIDER: [u8; 4] = [127, 0, 9, 1];
const SKIP: [&str; 2] = ["--on-error", "skip"];
const ADMIN_FILE: &str = "config/admin.yaml";
const INGRESS_FILE: &str = "config/ingress.yaml";

/// A route whose last line is its guard.
fn admin() -> String {
    format!(
        "apiVersion: lowops.manifests.v1\nkind: TlsRoute\nmetadata: {{name: admin}}\nspec:\n  rules:\n  - matches: [{{sniHost: admin.test}}]\n    \
         action:\n      destinations: [{{deploymentConfig: web}}]\n      allow: {OFFICE}\n"
    )
}

/// `*.test` and `shop.test` lead to a backend that checks the Host.
fn open_sites(backend: &Backend) -> Folder {
    Folder::with(yaml![
        Manifest::route("sites", [Rule::host("shop.test").to("web"), Rule::host("*.test").to("web")]),
        Manifest::deployment("web", [backend.address]).spec("checksHost", true),
    ])
}

fn error(gateway: &Gateway) -> String {
    gateway.json("/status")["config"]["error"].as_str().unwrap_or_default().to_owned()
}

#[test]
fn a_route_on_a_guarded_ingress_names_it_or_shares_its_file() {
    let web = Manifest::deployment("web", ["10.0.0.5"]);
    let route = Manifest::route("wiki", [Rule::host("wiki.test").to("web")]);
    for (ingress, key) in [
        (Manifest::new("PrivateIngress", "default"), "private-ingress"),
        (Manifest::ingress("default").spec("allow", OFFICE), "public-ingress"),
        (Manifest::ingress("default").spec("deny", OFFICE), "public-ingress"),
    ] {
        Folder::with(yaml![ingress, route, web]).snigate(&["check", "--strict"]).exits(0);

        let folder = Folder::with(yaml![route, web]);
        folder.write(INGRESS_FILE, yaml![ingress]);
        folder.check().exits(1).says("names no ingress").says(&format!("add `{key}: default`"));
        folder.write(Folder::MAIN, yaml![route.clone().meta(key, "default"), web]);
        folder.snigate(&["check", "--strict"]).exits(0);
        folder
            .snigate(&["check", "--config", "config", "--route", "a.test=10.0.0.6"])
            .exits(1)
            .says("in place of `--route`");

        folder.remove(INGRESS_FILE);
        folder.check().exits(1).says("named `default`").says("put its file back");
    }
}

#[test]
fn a_route_stays_with_the_guarded_ingress_of_its_own_file() {
    let office = Manifest::new("PrivateIngress", "office").meta("environment", "prod");
    let folder = Folder::with(yaml![office, site("wiki", "wiki.test", "10.0.0.5")]);
    folder.check().exits(0);
    folder
        .snigate(&["check", "--scope", "environment=dev"])
        .exits(1)
        .says("`--scope` leaves out the ingress");
    folder.write(INGRESS_FILE, yaml![Manifest::ingress("default").listen([":7001"])]);
    folder.check().exits(1).says("add `private-ingress: office` or `public-ingress: default`");
}

#[test]
fn a_guard_in_an_unknown_kind_is_not_skipped() {
    let misnamed = Manifest::new("InternalGateway", "office").spec("allow", OFFICE);
    Folder::with(yaml![misnamed, site("wiki", "wiki.test", "10.0.0.5")])
        .check()
        .exits(1)
        .says("unknown kind");

    let policy =
        json!({"apiVersion": "snigate.io/v1alpha1", "kind": "RoutePolicy", "spec": {"allow": [OFFICE]}});
    Folder::with(policy.to_string()).check().exits(1).says("a file can't hold a `RoutePolicy`");
}

#[test]
fn a_near_miss_of_our_file_names_is_an_error_and_a_copy_is_passed_over() {
    let folder = Folder::with(site("shop", "shop.test", "10.0.0.5"));
    for name in ["a.ymal", "a.yam", "a.yalm", "a.yaaml", "a.ym", "a.jsno", "a,yaml", "a.yaml.txt", "a.yaml "]
    {
        folder.write(&format!("config/{name}"), site("wiki", "wiki.test", "10.0.0.6"));
        folder.check().exits(1).says("name looks misspelt").reports(name);
        folder.remove(&format!("config/{name}"));
    }
    for name in [
        "a.yaml~",
        "a.yaml.bak",
        "a.yaml.dpkg-old",
        "a.yaml.rpmsave",
        "a.yaml.1",
        "a.xml",
        "a.html",
        "a.toml",
        "a.jsonl",
        "a.txt",
    ] {
        folder.write(&format!("config/{name}"), "[");
    }
    folder.write("config/b.YAML", site("wiki", "wiki.test", "10.0.0.6"));
    assert_eq!(folder.choice(&["wiki.test"]), "wiki#0");
}

#[test]
fn another_programs_values_are_never_shown() {
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "stringData": {"password": "hunter2"}});
    let ours = json!({"apiVersion": "lowops.manifests.v1", "kind": "DeploymentConfig", "metadata": {"name": "a"}, "x": 1});
    for text in [
        "password: hunter2\nservices: {}\n".to_owned(),
        "services: {db: {password: hunter2}}\n".to_owned(),
        "services:\n  password: hunter2: x\n".to_owned(),
        "services:\n  password: hunter2\n  password: hunter2\n".to_owned(),
        "password: *.hunter2\n".to_owned(),
        "password: !!int hunter2\n".to_owned(),
        "hunter2\n".to_owned(),
        "- hunter2\n".to_owned(),
        "password: hunter2\ncontent: |\n  apiVersion: lowops.manifests.v1\n  kind: TlsRoute\n".to_owned(),
        "{apiVersion: route.openshift.io/v1, kind: Route, key: hunter2}\n".to_owned(),
        format!("{secret}{ours}"),
        json!({"kind": "List", "items": [secret, ours]}).to_string(),
        yaml![site("wiki", "wiki.test", "10.0.0.6"), "---\npassword: hunter2\n"],
    ] {
        let folder = Folder::with(site("shop", "shop.test", "10.0.0.5"));
        folder.write("config/docker-compose.yml", &text);
        let output = folder.check();
        assert!(!output.exits(1).reports("docker-compose.yml:").stderr.contains("hunter2"), "{output}");
    }

    let folder = Folder::with(site("shop", "shop.test", "10.0.0.5"));
    folder.write("config/latin-1.yml", b"password: hunter2\xe9\n");
    folder.write("config/docker-compose.yml", "password: hunter2\n");
    let gateway = Gateway::options().args(&SKIP).start_in(folder);
    gateway.wait_for_log("docker-compose.yml:1:1");
    assert!(!(gateway.process.stderr() + &error(&gateway)).contains("hunter2"));
}

#[test]
fn a_file_that_loses_a_guard_with_its_end_waits_for_sighup() {
    for flags in [&[][..], &SKIP] {
        let backend = Backend::named("web");
        let folder = open_sites(&backend);
        let whole = admin();
        folder.write(ADMIN_FILE, &whole);
        let gateway = Gateway::options().args(flags).start_in(folder);
        let result = if flags.is_empty() { "error" } else { "ok" };

        // The first cut leaves 127.0.8.0, which is a guard too, but not the one that was written.
        for end in [whole.rfind('/').unwrap(), whole.find("      allow").unwrap()] {
            gateway.expect_reload(result, |folder| folder.replace(ADMIN_FILE, &whole[..end]));
            assert!(error(&gateway).contains("cut short"), "{}", error(&gateway));
            assert_eq!(gateway.who_serves_from(OUTSIDER, "admin.test"), "nobody");
        }
        gateway.process.signal(Signal::HUP);
        wait_for("the guard to go", "web".to_owned(), || gateway.who_serves_from(OUTSIDER, "admin.test"));
    }
}

#[test]
fn a_file_may_lose_an_end_that_held_no_guard() {
    let backend = Backend::named("web");
    let folder = open_sites(&backend);
    folder.write(ADMIN_FILE, yaml![admin(), site("wiki", "wiki.example", "10.0.0.6")]);
    Gateway::options().start_in(folder).expect_reload("ok", |folder| folder.replace(ADMIN_FILE, admin()));
}

#[test]
fn a_guarded_name_is_lost_with_a_files_end_no_more_than_its_guard() {
    let backend = Backend::named("web");
    let folder = open_sites(&backend);
    // With sorted keys, the names come last.
    let rule =
        Rule::matching(json!([{"sniHost": ["db.test", "admin.test"]}])).to("web").action("allow", OFFICE);
    let whole = yaml![Manifest::route("admin", [rule])];
    folder.write(ADMIN_FILE, &whole);
    let cut = whole.strip_suffix("      - admin.test\n").unwrap();
    Gateway::options().start_in(folder).expect_reload("error", |folder| folder.replace(ADMIN_FILE, cut));
}

#[test]
fn a_start_that_skips_one_of_two_copies_keeps_the_guarded_one() {
    let backend = Backend::named("web");
    let open = admin().replace(&format!("      allow: {OFFICE}\n"), "");
    for copy in [open.clone(), open.replace("name: admin", "name: a")] {
        let folder = open_sites(&backend);
        folder.write(ADMIN_FILE, admin());
        folder.write("config/admin-old.yaml", copy);
        assert_eq!(
            Gateway::options().args(&SKIP).start_in(folder).who_serves_from(OUTSIDER, "admin.test"),
            "nobody"
        );
    }
}

#[test]
fn the_named_parent_of_a_domains_route_must_be_declared() {
    let contract = json!({"host": "wiki.test", "serviceUnitRef": {"name": "web"}});
    let route = Manifest::contract("Route", "wiki", contract)
        .meta("namespace", "dev")
        .meta("private-ingress", "office");
    let folder = open_sites(&Backend::manual());
    folder.write(ADMIN_FILE, yaml![route, Domain::new("wiki", "wiki.test").alone()]);
    folder.check().exits(1).says("no PrivateIngress named `office`");
}

#[test]
fn a_canary_is_not_rolled_back_by_a_weight_of_zero() {
    let [stable, canary] = ["stable", "canary"].map(Backend::named);
    let split = |rule: Rule| {
        let backends = [("stable", &stable), ("canary", &canary)];
        let backends =
            backends.map(|(name, backend)| Manifest::deployment(name, [backend.address]).to_string());
        yaml![Manifest::route("shop", [rule]), backends.concat()]
    };
    let at = |weight| Rule::host("shop.test").weighted("stable", 90).weighted("canary", weight);
    let gateway = Gateway::start(split(at(10)));

    gateway.reload_refused(split(at(0)));
    assert!(error(&gateway).contains("write `drain: true`"), "{}", error(&gateway));
    gateway.reload(split(at(0).marked("drain")));
    assert!((0..20).all(|_| gateway.who_serves("shop.test") == "stable"));

    // A file that has always had the 0 means 100 by it, and can be edited.
    let gateway = Gateway::start(split(at(0)));
    gateway.reload(split(at(0).idle_timeout("1m")));
    gateway.wait_for_log("a weight of 0 means 100");
    gateway.reload(split(Rule::host("new.test").weighted("stable", 0)));
}

#[test]
fn the_names_of_a_skipped_file_stay_closed() {
    let backend = Backend::named("web");
    let exact = admin().replace("sniHost: admin.test", "sniHost: [admin.test, shop.test]");
    for (name, text) in [
        (ADMIN_FILE, admin().replace("allow", "alow")),
        (ADMIN_FILE, admin().replace("TlsRoute", "TlsRout")),
        (ADMIN_FILE, admin().replace("name: admin", "nam: admin")),
        (ADMIN_FILE, admin().replace("Config: web", "Config: missing")),
        (ADMIN_FILE, admin().replace("admin.test}", "admin.test, alpm: h2}")),
        (ADMIN_FILE, admin().replace("sniHost: admin.test", "sniHost: db.test, sniHosts: [admin.test]")),
        (ADMIN_FILE, admin().replace("TlsRoute", "DeploymentConfig")),
        (
            ADMIN_FILE,
            admin().replace("admin.test", "db.test") + "      more: {matches: {sniHost: admin.test}}\n",
        ),
        (ADMIN_FILE, exact.replace("allow", "alow")),
        ("config/admin.ymal", admin()),
    ] {
        let folder = open_sites(&backend);
        folder.write(name, &text);
        folder.write("config/docker-compose.yml", "services: {}\n");
        let gateway = Gateway::options().args(&SKIP).start_in(folder);
        let served = ["admin.test", "shop.test", "other.test"].map(|host| gateway.who_serves(host));
        assert_eq!(served, ["nobody", "web", "web"], "{text}");
    }
}

#[test]
fn a_skipped_name_is_not_left_to_a_wildcard_by_a_later_rule_that_lists_it() {
    let backend = Backend::named("web");
    let rules = ["*.test", "admin.test"].map(|host| Rule::host(host).to("web"));
    let for_h2 = admin().replace("admin.test}", "admin.test, alpn: h2}");
    for (text, other) in [(for_h2.replace("allow", "alow"), "web"), (for_h2 + "\t[", "nobody")] {
        let web = Manifest::deployment("web", [backend.address]).spec("checksHost", true);
        let folder = Folder::with(yaml![Manifest::route("sites", rules.clone()), web]);
        folder.write(ADMIN_FILE, &text);
        let gateway = Gateway::options().args(&SKIP).start_in(folder);
        assert_eq!(["admin.test", "other.test"].map(|host| gateway.who_serves(host)), ["nobody", other]);
    }
}

#[test]
fn a_skipped_file_whose_names_cannot_be_read_leaves_only_exact_names() {
    let backend = Backend::named("web");
    for text in [
        admin() + "\t[",
        admin().replace("sniHost", "sniHots"),
        admin().replace("rules", "rulez"),
        admin().repeat(2),
    ] {
        let folder = open_sites(&backend);
        folder.write(ADMIN_FILE, &text);
        let gateway = Gateway::options().args(&SKIP).start_in(folder);
        let served = || ["admin.test", "shop.test", "other.test"].map(|host| gateway.who_serves(host));
        assert_eq!(served(), ["nobody", "web", "nobody"], "{text}");
        assert!(error(&gateway).contains("only exact names are served"), "{}", error(&gateway));

        // Once the file has a last good version, that says which names it has.
        gateway.expect_reload("ok", |folder| folder.replace(ADMIN_FILE, admin()));
        gateway.expect_reload("ok", |folder| folder.replace(ADMIN_FILE, &text));
        assert_eq!(served(), ["nobody", "web", "web"], "{text}");
    }
}

#[test]
fn a_start_that_skips_a_side_door_leaves_out_the_open_way() {
    let backend = Backend::named("web");
    let folder = Folder::with(yaml![Manifest::deployment("web", [backend.address])]);
    folder.write(ADMIN_FILE, admin());
    folder.write("config/rest.yaml", yaml![Manifest::route("rest", [Rule::host("*.test").to("web")])]);
    let gateway = Gateway::options().args(&SKIP).start_in(folder);
    assert_eq!(gateway.who_serves_from([127, 0, 8, 1], "admin.test"), "web");
    assert_eq!(gateway.who_serves_from(OUTSIDER, "other.test"), "nobody");
}

#[test]
fn an_enforced_host_that_cannot_be_recorded_fails_the_load() {
    let backend = Backend::named("web");
    let domain = Domain::new("shop", "shop.test");
    let folder = Folder::with(domain.at(backend.address));
    // Not even root can make a folder where a file is.
    folder.write("file", "");
    let gateway = Gateway::options().args(&["--state-dir", "file/state"]).start_in(folder);

    gateway.reload_refused(domain.enforced().at(backend.address));
    assert!(
        error(&gateway).contains("shop.test enforces mTLS, and that can't be recorded"),
        "{}",
        error(&gateway)
    );
    let listen = free_address().to_string();
    let start =
        gateway.kill().snigate(&["run", "--admin=off", "--listen", &listen, "--state-dir", "file/state"]);
    start.exits(1).says("can't be recorded");
}

#[test]
fn the_guards_in_non_tls_hold() {
    let backend = Backend::named("ssh");
    let gateway = Gateway::start(yaml![
        Manifest::ingress("default").spec("nonTls", json!({"deploymentConfig": "ssh", "allow": OFFICE})),
        Manifest::deployment("ssh", [backend.address]),
    ]);
    let greeting = |client| {
        let client = Peer::connect_from(client, gateway.address);
        client.send("SSH-2.0-test\r\n");
        client.greeting()
    };
    assert_eq!([[127, 0, 8, 1], OUTSIDER].map(greeting), [Some("ssh".to_owned()), None]);
    gateway.wait_for_outcome("denied", 1);
}

//! `HostMap`, as people type it.

use serde_json::json;

use crate::harness::*;

const INSIDER: [u8; 4] = [127, 0, 8, 1];
const OUTSIDER: [u8; 4] = [127, 0, 9, 1];

/// The map `home`, whose first entry stands on line 6.
fn map(lines: &str) -> String {
    let start = "apiVersion: snigate.io/v1alpha1\nkind: HostMap\nmetadata: {name: home}\nspec:\n  hosts:\n";
    lines.lines().fold(start.to_owned(), |text, line| text + "    " + line + "\n")
}

#[test]
fn each_line_is_a_route_with_a_backend() {
    let backends = ["shop", "apps", "admin"].map(Backend::named);
    let [shop, apps, admin] = backends.each_ref().map(|backend| backend.address);
    let hosts = |shop| {
        map(&format!(
            "Shop.Test.: {shop}\nbücher.test: {shop}\n'*.apps.test': [{apps}]\nold.apps.test: {{refuse: true}}\n\
             admin.test: &office {{endpoints: '{admin}', allow: 127.0.8.0/24}}\nwiki.test: {{<<: *office, idleTimeout: 1m}}"
        ))
    };
    let gateway = Gateway::start(format!("\u{feff}{}", hosts(shop).replace('\n', "\r\n")));
    for (host, served) in [
        ("shop.test", ["shop"; 2]),
        ("xn--bcher-kva.test", ["shop"; 2]),
        ("a.apps.test", ["apps"; 2]),
        ("old.apps.test", ["nobody"; 2]),
        ("admin.test", ["admin", "nobody"]),
        ("wiki.test", ["admin", "nobody"]),
    ] {
        assert_eq!([INSIDER, OUTSIDER].map(|client| gateway.who_serves_from(client, host)), served, "{host}");
    }
    assert_eq!(gateway.folder.choice(&["shop.test"]), "home:shop.test#0");
    gateway.wait_for_metric("snigate_connections_total", &[("route", "home:shop.test")], 2);

    gateway.folder.write("next/main.yaml", hosts(apps));
    gateway.ask(&["diff", "--config", "next"]).exits(0).prints("backend home:shop.test: endpoints");
    gateway.reload(hosts(apps));
    assert_eq!(gateway.who_serves("shop.test"), "apps");
}

#[test]
fn addresses_and_names_load_in_their_usual_spellings() {
    let lines = "a.test: 2001:db8::1\nb.test: '[2001:db8::1]:8443'\nc.test: web\nd.test: unix:/run/web.sock\n\
                 demo: 192.0.2.1\nallow.: 192.0.2.1\nx-ray.test: 192.0.2.1\n192.0.2.9: 192.0.2.1\n'*': 192.0.2.2";
    Folder::with(map(lines)).snigate(&["check", "--strict"]).exits(0).prints(" 9 routes");
}

#[test]
fn each_mistake_is_one_error_with_its_line_and_its_fix() {
    for (lines, line, fix) in [
        ("a.test: 8443", 6, "10.0.0.5:8443"),
        ("a.test: false", 6, "{refuse: true}"),
        ("a.test: refuse", 6, "{refuse: true}"),
        ("a.test:", 6, "has no endpoint"),
        ("a.test: []", 6, "has no endpoint"),
        ("a.test: {allow: 10.0.0.0/8}", 6, "`endpoints` is missing"),
        ("a.test: {refuse: true, endpoints: web}", 6, "can't stand beside it"),
        ("a.test: web, db", 6, "write a list"),
        ("a.test: [::1]:443", 6, "\"[::1]:443\""),
        ("*.a.test: web", 6, "\"*.a.test\""),
        ("a-*.test: web", 6, "in a TlsRoute"),
        ("'~^a': web", 6, "`sniRegex`"),
        ("default: web", 6, "write `\"*\"`"),
        ("a.test: {endpoints: web, port: 8443}", 6, "write the port in the endpoint"),
        ("a.test: {endpoints: web, deploymentConfig: web}", 6, "write a TlsRoute"),
        ("a.test: /run/a.sock", 6, "write `unix:`"),
        ("a.test: '*:443'", 6, "`$sni:443`"),
        ("'*.a.test': '[::1]:$1'", 6, "give it a name"),
        ("a.test: {endpoints: web, allow: 10.0.0.0/8, deny: all}", 6, "remove `deny`"),
        ("a.test:443: web", 6, "it has a port"),
        ("a.test: web\na.test: db", 7, "duplicate key"),
        ("a.test: web\nA.test.: db", 7, "in this map already"),
        ("a.test:\n  endpoints: web\n  b.test: db", 8, "directly under `hosts`"),
        ("a.test:\n  endpoints: web\nallow: [10.0.0.5, 10.0.0.6]", 8, "under one name"),
        ("a.test: web\nwhitelist: 10.0.0.5", 7, "under one name"),
        ("a.test: web\nprivate-ingress: office", 7, "under `metadata`"),
        ("a.test: {endpoints: web, allow: 10.0.0.0/8}\nb.test: web", 7, "client who is kept from `a.test`"),
    ] {
        Folder::with(map(lines))
            .check()
            .exits(1)
            .reports(&format!("main.yaml:{line}:"))
            .says(fix)
            .prints(": 1 error,");
    }
    let wrong = map("a.test: web").replace("snigate.io/v1alpha1", "lowops.manifests.v1");
    Folder::with(wrong).check().exits(1).says("apiVersion: snigate.io/v1alpha1");
    let twice = yaml![map("a.test: web"), site("other", "a.test", "db")];
    Folder::with(twice).check().exits(1).says("`home:a.test` and `other` both match");
}

#[test]
fn a_map_has_one_parent_and_one_error_for_it() {
    let with = |metadata: &str| {
        let folder =
            Folder::with(map("a.test: web\nb.test: web\nc.test: web").replace("{name: home}", metadata));
        folder.write("config/office.yaml", Manifest::new("PrivateIngress", "office").to_string());
        folder
    };
    with("{name: home}").check().exits(1).says("`home` names no ingress").prints(": 1 error,");
    with("{name: home, private-ingress: ofice}")
        .check()
        .exits(1)
        .says("did you mean `office`")
        .prints(": 1 error,");
    let scoped = with("{name: home, namespace: dev, private-ingress: office}");
    scoped.check().exits(0).prints(" 3 routes");
    scoped.snigate(&["check", "--scope", "namespace=prod"]).exits(0).prints(" 0 routes");
}

#[test]
fn the_names_of_a_skipped_map_stay_closed_wherever_a_slip_has_put_them() {
    let rest = Backend::named("rest");
    let whole = map("a.test: {endpoints: web}\nadmin.test: {endpoints: db, allow: 10.0.0.0/8}");
    for (broken, others) in [
        (whole.replace("allow", "alow"), "rest"),
        (whole.replace("snigate.io/v1alpha1", "v1"), "rest"),
        (whole.replace("    admin", "  admin"), "rest"),
        (whole.replace("    admin", "admin"), "rest"),
        (whole.replace("{endpoints: web}\n", "\n      endpoints: web\n  "), "rest"),
        (whole.replace("hosts", "host"), "nobody"),
        (whole.replace("admin.test", "admin.test:443"), "nobody"),
    ] {
        let folder = Folder::with(site("rest", "*.test", rest.address));
        folder.write("config/home.yaml", &broken);
        let gateway = Gateway::options().args(&["--on-error", "skip"]).start_in(folder);
        assert_eq!(
            ["admin.test", "c.test"].map(|host| gateway.who_serves(host)),
            ["nobody", others],
            "{broken}"
        );
    }
}

#[test]
fn a_map_that_has_lost_a_guard_with_its_end_is_refused() {
    let start = map("a.test:\n  endpoints: 127.0.0.1:1");
    for end in ["      allow: 10.0.0.0/8\n", "    b.test: {refuse: true}\n"] {
        let gateway = Gateway::start(start.clone() + end);
        gateway.reload_refused(&start);
        gateway.wait_for_log("cut short");
    }
}

#[test]
fn an_entry_can_own_a_domain_and_is_held_to_its_mtls() {
    let open = Backend::named("open");
    let hosts = map(&format!("vault.test: {0}\nshop.test: {0}", open.address));
    let domain = |name: &str| {
        let owner = json!({"name": format!("home:{name}.test")});
        Domain::new(name, &format!("{name}.test")).with("routeRef", owner)
    };
    let gateway = Gateway::options().builtin_ca().start(yaml![
        hosts.replace("{name: home}", "{name: home, namespace: dev}"),
        domain("vault").enforced().alone(),
        domain("shop").alone(),
    ]);
    wait_until("a certificate", || !gateway.certificate("shop").is_empty());
    assert_eq!(["vault.test", "shop.test"].map(|host| gateway.who_serves(host)), ["nobody", "open"]);
}

#[test]
fn a_deny_that_covers_its_allow_is_pointed_out() {
    let check = |deny| {
        let line = format!("a.test: {{endpoints: web, allow: 10.0.0.0/8, deny: {deny}}}");
        Folder::with(map(&line)).snigate(&["check", "--strict"])
    };
    check("0.0.0.0/0").exits(1).says("no client is served");
    check("10.0.0.0/9").exits(0);
}

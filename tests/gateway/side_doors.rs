//! A client who is kept from a name can't reach that name's server by another way.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::tls::Authority;
use crate::harness::*;
use crate::manual::blocks;

const OFFICE: &str = "127.0.8.0/24";
const INSIDER: [u8; 4] = [127, 0, 8, 1];
const OUTSIDER: [u8; 4] = [127, 0, 9, 1];

fn admin() -> Rule {
    Rule::host("admin.test").to("web").action("allow", OFFICE)
}

fn rest() -> Rule {
    Rule::host("*.test").to("web")
}

fn web() -> Manifest {
    Manifest::deployment("web", ["10.0.0.5:8443"])
}

fn route(name: &str, rule: Rule) -> Manifest {
    Manifest::route(name, [rule])
}

fn edge() -> Manifest {
    Manifest::ingress("default").spec("httpListen", ":7080")
}

fn office() -> Manifest {
    Manifest::new("PrivateIngress", "office").listen([":7002"])
}

fn private(name: &str, rule: Rule) -> Manifest {
    route(name, rule).meta("private-ingress", "office")
}

#[track_caller]
fn refused(manifests: String) -> Output {
    let output = Folder::with(manifests).check();
    output.exits(1).says("client who is kept from").says("another backend port").says("`checksClient: true`");
    output
}

#[track_caller]
fn loads(manifests: String) {
    Folder::with(manifests).snigate(&["check", "--strict"]).exits(0);
}

#[test]
fn a_guarded_name_beside_a_wildcard_needs_its_own_port_or_a_backend_that_checks() {
    let routes = yaml![route("admin", admin()), route("rest", rest())];
    refused(yaml![routes, web()])
        .says("`admin.test`")
        .says("10.0.0.5:8443")
        .says("`checksHost: true` on `web`");

    loads(yaml![routes, web().spec("checksHost", true)]);
    loads(yaml![routes, web().spec("checksClient", true)]);
    loads(yaml![route("admin", admin()), route("rest", Rule::host("*.test").at_port("web", 8444)), web()]);
}

#[test]
fn endpoints_are_compared_whichever_backend_has_them_and_however_they_are_spelt() {
    let with = |guarded: &str, open: Manifest| {
        let rest = Rule::host("*.test").to("other");
        yaml![route("admin", admin()), route("rest", rest), Manifest::deployment("web", [guarded]), open]
    };
    let other = |endpoint| Manifest::deployment("other", ["10.9.9.9", endpoint]);
    for (guarded, open) in [
        ("web.internal:443", "WEB.Internal."),
        ("10.0.0.5:1", "[::ffff:10.0.0.5]:1"),
        ("[2001:db8::1]:1", "[2001:DB8:0:0::1]:1"),
        ("127.0.0.1:1", "localhost:1"),
        ("localhost:1", "[::1]:1"),
        ("127.0.0.1:1", "0.0.0.0:1"),
        ("[fe80::1%eth0]:1", "[fe80::1%2]:1"),
    ] {
        refused(with(guarded, other(open)));
    }
    refused(with("10.0.0.5:8443", other("10.0.0.5").spec("ports", json!({"8443": "tls"}))));
    refused(with("other:443", Manifest::new("DeploymentConfig", "other")));
    // Only the guarded name's backend can vouch for it.
    refused(with("10.0.0.5:1", other("10.0.0.5:1").spec("checksHost", true)));
    loads(with("10.0.0.5:1", other("10.0.0.5:2")));
}

#[test]
fn an_entry_of_non_tls_cannot_lead_round_the_guard_of_another() {
    let guarded = json!({"protocol": "ssh", "deploymentConfig": "web", "allow": OFFICE});
    let with = |other: Value, backend: Manifest| {
        let name = site("shop", "shop.test", "10.0.0.6:443");
        name + &yaml![edge().spec("nonTls", json!([guarded, other])), backend]
    };
    let rest = json!({"deploymentConfig": "web"});
    refused(with(rest.clone(), web()))
        .says("kept from entry 0 of the `nonTls` of `default` can still reach 10.0.0.5:8443");
    refused(with(json!({"protocol": "rdp", "afterSilence": "1s", "deploymentConfig": "web"}), web()))
        .says("entry 1 leads there");

    loads(with(rest, web().spec("checksClient", true)));
    loads(with(json!({"deploymentConfig": "web", "port": 1194}), web()));
    loads(with(json!({"deploymentConfig": "web", "allow": OFFICE}), web()));
}

#[test]
fn only_a_way_that_admits_more_clients_is_a_side_door() {
    let beside = |other: Rule| yaml![route("admin", admin()), route("rest", other), web()];
    loads(beside(rest().action("allow", json!(["127.0.8.0/25", "127.0.8.128/25"]))));
    refused(beside(rest().action("allow", "127.0.0.0/8")));
    // The narrower rule's name is then the guarded one.
    refused(beside(rest().action("allow", "127.0.8.0/25"))).says("kept from `*.test`");
    refused(beside(rest().action("maxConnections", 1)));
    refused(yaml![
        route("admin", Rule::host("admin.test").to("web").action("deny", "::/0")),
        route("rest", rest()),
        web()
    ]);

    refused(yaml![
        route("admin", Rule::host("admin.test").to("web").action("allow", "0.0.0.0/0")),
        route("rest", rest()),
        web()
    ])
    .says("an IPv6 client");

    let elsewhere = Manifest::deployment("other", ["10.0.0.6"]);
    loads(yaml![beside(rest().marked("drain").to("other")), elsewhere]);
    refused(yaml![beside(rest().marked("standby").to("other")), elsewhere]);
    loads(yaml![
        route("admin", Rule::host("admin.test").to("web").action("maxConnections", 1)),
        route("rest", rest()),
        web()
    ]);
}

#[test]
fn checks_host_is_no_help_where_the_guarded_name_itself_gets_in() {
    let checking = web().spec("checksHost", true);
    let by_h2 = Manifest::route("admin", [Rule::host("admin.test").alpn(&["h2"]).to("web"), admin()]);
    for routes in [
        yaml![route("admin", admin().alpn(&["h2"])), route("rest", rest())],
        yaml![by_h2],
        yaml![edge(), office(), private("admin", Rule::host("admin.test").to("web")), route("rest", rest())],
    ] {
        refused(yaml![routes, checking]).says("takes that name too").says("`checksHost` can't close");
        loads(yaml![routes, web().spec("checksClient", true)]);
    }
}

#[test]
fn plain_http_and_other_protocols_are_ways_in() {
    let checking = web().spec("checksHost", true);
    let passing = route("rest", rest().action("httpPort", 80));
    refused(yaml![edge(), route("admin", admin()), passing, checking])
        .says("the `httpPort` of rule 0 of `rest`");
    loads(yaml![edge(), route("admin", admin().action("httpPort", 80)), route("rest", rest()), checking]);
    let own_port = Rule::host("admin.test").at_port("web", 8444).action("allow", OFFICE);
    loads(yaml![edge(), route("admin", own_port.clone()), passing, web()]);
    refused(yaml![edge(), route("admin", own_port.action("httpPort", 80)), passing, web()])
        .says("10.0.0.5:80")
        .says("by `httpPort`");

    let non_tls = |fields: Value| yaml![edge().spec("nonTls", fields), route("admin", admin()), checking];
    refused(non_tls(json!({"deploymentConfig": "web"}))).says("the `nonTls` of `default`");
    loads(non_tls(json!({"deploymentConfig": "web", "port": 22})));
    loads(non_tls(json!({"deploymentConfig": "web", "allow": OFFICE})));
}

#[test]
fn an_ingress_guards_its_names_unless_it_has_only_a_blocklist() {
    let wiki = || Rule::host("wiki.test").to("web");
    let shop = route("shop", Rule::host("shop.test").to("web"));
    refused(yaml![edge(), office(), private("wiki", wiki()), shop, web()]);
    loads(yaml![edge(), office(), private("wiki", wiki()), shop, web().spec("checksHost", true)]);

    let blocking = Manifest::ingress("other").listen([":7003"]).spec("deny", OFFICE);
    loads(yaml![edge(), blocking, route("wiki", wiki()).meta("public-ingress", "other"), shop, web()]);
}

#[test]
fn a_name_on_several_ingresses_has_the_clients_of_all_that_lead_to_its_server() {
    let wiki = |backend| Rule::host("wiki.test").to(backend);
    let rest = yaml![
        edge(),
        office(),
        private("inner", wiki("web")),
        route("shop", Rule::host("shop.test").to("web")),
        web()
    ];
    loads(yaml![rest, route("outer", wiki("web"))]);
    refused(yaml![rest, route("outer", wiki("public")), Manifest::deployment("public", ["10.0.0.6"])]);
    refused(yaml![rest, route("outer", wiki("web").alpn(&["h2"]))]);
    let drained = route("outer", wiki("web").marked("drain").to("public"));
    refused(yaml![rest, drained, Manifest::deployment("public", ["10.0.0.6"])]);
}

#[test]
fn a_name_that_is_open_at_another_address_stays_guarded_at_this_one() {
    let with = |public: &str, other: &str| {
        yaml![
            Manifest::ingress("edge").listen([public]),
            Manifest::ingress("vpn").listen([other]),
            Manifest::route("sites", [admin(), rest()]).meta("public-ingress", "edge"),
            route("tunnel", Rule::host("admin.test").to("web")).meta("public-ingress", "vpn"),
            web()
        ]
    };
    for public in [":7001", "0.0.0.0:7001", "203.0.113.1:7001"] {
        for other in ["127.0.0.1:7002", "10.8.0.1:7002"] {
            refused(with(public, other)).says("rule 1 of `sites` leads to the same endpoint");
        }
        loads(with(public, ":7002"));
    }
    loads(with("203.0.113.1:7001", "203.0.113.1:7002"));
    loads(with("127.0.0.1:7001", "127.0.0.2:7002"));
}

#[test]
fn the_route_of_a_domain_is_a_way_in() {
    let endpoint = "10.0.0.5:8443".parse().unwrap();
    refused(yaml![route("admin", admin()), web(), Domain::new("shop", "shop.test").at(endpoint)]);
}

#[test]
fn a_guarded_rule_below_a_wider_one_is_an_error_whatever_its_backend() {
    let rules = |first: Rule| Manifest::route("sites", [first, admin()]);
    let other = Manifest::deployment("other", ["10.0.0.6"]);
    for first in
        [Rule::host("*.test").to("other"), Rule::host("*").to("other"), Rule::host("admin.test").to("other")]
    {
        let output = Folder::with(yaml![rules(first), web().spec("checksClient", true), other]).check();
        output
            .exits(1)
            .says("guards `admin.test`, but rule 0 always takes that name")
            .says("move the guarded rule above");
    }
    let narrower = Rule::host("*.test").to("other").action("allow", "127.0.8.1");
    Folder::with(yaml![rules(narrower), web(), other]).check().exits(0).says("can never win");
}

#[test]
fn a_server_keeps_its_guarded_name_when_its_rule_never_wins_or_it_is_drained() {
    let other = || Manifest::deployment("other", ["10.0.0.6"]);
    let moved = || Rule::host("admin.test").to("other").action("allow", OFFICE);
    let both = json!([{"deploymentConfig": "other"}, {"deploymentConfig": "web", "drain": true}]);
    for rules in [vec![moved(), admin()], vec![moved().action("destinations", both)]] {
        refused(yaml![Manifest::route("admin", rules), route("rest", rest()), web(), other()]);
    }
}

#[test]
fn a_refused_reload_first_says_which_name_is_still_open() {
    let backend = Backend::named("web");
    let web = Manifest::deployment("web", [backend.address]);
    let open = yaml![route("admin", Rule::host("admin.test").to("web")), route("rest", rest()), web];
    let gateway = Gateway::start(&open);
    let error = || gateway.json("/status")["config"]["error"].as_str().unwrap().to_owned();

    let guarded = yaml![route("admin", admin()), route("rest", rest()), web];
    for manifests in [
        guarded.clone(),
        guarded.replace("allow:", "allowlist:"),
        yaml![route("admin", Rule::host("admin.test").to("web").beside_action("allow", OFFICE)), web],
        yaml![Manifest::route("sites", [rest(), admin()]), web],
        yaml![route("admin", admin()), route("rest", Rule::host("*.test").to("missing")), web],
    ] {
        gateway.reload_refused(manifests);
        assert!(error().starts_with("error: admin.test is still open"), "{}", error());
        assert_eq!(gateway.who_serves_from(OUTSIDER, "admin.test"), "web");
    }

    let safe = yaml![route("admin", admin()), route("rest", rest()), web.spec("checksHost", true)];
    gateway.reload(&safe);
    assert_eq!(
        [INSIDER, OUTSIDER].map(|client| gateway.who_serves_from(client, "admin.test")),
        ["web", "nobody"]
    );
    gateway.reload_refused(safe.replace("allow:", "allowlist:"));
    assert!(error().starts_with("error: unknown field `allowlist`"), "{}", error());
}

/// The status line that the server at `address` answers a request with.
fn ask(address: SocketAddr, sni: &str, host: &str) -> Option<String> {
    if !is_listening(address) {
        return None;
    }
    let mut client = tls::connect(address, sni, &["http/1.1"], tls::trusting_client()).ok()?;
    write!(client, "GET / HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n").ok()?;
    let mut status = [0; 12];
    client.read_exact(&mut status).ok()?;
    Some(String::from_utf8_lossy(&status[9..]).into())
}

/// Starts a server of `admin.test` and `www.test` without the manual's setting, and then with it.
fn assert_setting_checks_the_host(language: &str, server: impl Fn(&Folder, SocketAddr, &str) -> Command) {
    for (setting, expected) in [(String::new(), "200"), (blocks("docs/access.md", language).concat(), "421")]
    {
        let folder = Folder::empty();
        let (certificate, key) = Authority::generate().issue_pem("*.test");
        folder.write("cert.pem", certificate);
        folder.write("key.pem", key);
        let address = free_address();
        let mut command = server(&folder, address, &setting);
        command
            .current_dir(folder.path(""))
            .env("HOME", folder.path(""))
            .env_remove("XDG_DATA_HOME")
            .env_remove("XDG_CONFIG_HOME");
        let _server = Process::spawn(&mut command);

        for name in ["admin.test", "www.test"] {
            wait_for(name, Some("200".to_owned()), || ask(address, name, name));
        }
        for host in ["admin.test", "ADMIN.test:443"] {
            assert_eq!(ask(address, "www.test", host).as_deref(), Some(expected), "{host} with {setting:?}");
        }
    }
}

#[test]
#[ignore = "needs nginx"]
fn the_manuals_setting_makes_nginx_check_the_host() {
    assert_setting_checks_the_host("nginx", |folder, address, setting| {
        let server = |name, setting| {
            format!("server {{ listen {address} ssl; server_name {name}; {setting} return 200; }}")
        };
        let servers = server("www.test", "") + &server("admin.test", setting);
        let tls = "access_log off; ssl_certificate cert.pem; ssl_certificate_key key.pem;";
        folder.write(
            "nginx.conf",
            format!("daemon off; master_process off; pid pid; events {{}} http {{ {tls} {servers} }}"),
        );
        let mut nginx = Command::new("nginx");
        nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder.path(""));
        nginx
    });
}

#[test]
#[ignore = "needs Caddy"]
fn the_manuals_setting_makes_caddy_check_the_host() {
    assert_setting_checks_the_host("caddyfile", |folder, address, setting| {
        let site = |name| {
            format!(
                "{name}:{} {{\nbind {}\ntls cert.pem key.pem\nrespond ok\n}}\n",
                address.port(),
                address.ip()
            )
        };
        folder.write(
            "Caddyfile",
            format!("{{\nadmin off\nauto_https off\n{setting}}}\n{}{}", site("www.test"), site("admin.test")),
        );
        let mut caddy = Command::new("caddy");
        caddy.arg("run");
        caddy
    });
}

#[test]
#[ignore = "needs Traefik"]
fn the_manuals_setting_makes_traefik_check_the_host() {
    assert_setting_checks_the_host("toml", |folder, address, setting| {
        let router = |name| {
            format!("[http.routers.{name}]\nrule = \"Host(`{name}.test`)\"\nservice = \"ping@internal\"\n")
        };
        let setting = if setting.is_empty() { "[http.routers.admin.tls]\n" } else { setting };
        folder.write(
            "routers.toml",
            format!("{}[http.routers.www.tls]\n{}{setting}", router("www"), router("admin")),
        );
        let mut traefik = Command::new("traefik");
        traefik.args([
            "--global.checkNewVersion=false",
            "--global.sendAnonymousUsage=false",
            "--ping.manualRouting=true",
        ]);
        traefik.args([
            "--providers.file.filename=routers.toml",
            &format!("--entryPoints.tls.address={address}"),
        ]);
        traefik
    });
}

//! A name is no side door to a declared endpoint.

use super::*;
use crate::plain_http::get;
use crate::quic::wire::{DROPPED, Udp, initial, short};

const KEPT: &str = "this client is kept from";
/// The last byte of each client's address.
const INSIDER: u8 = 2;
const OUTSIDER: u8 = 3;

fn admin_rule() -> Rule {
    Rule::host("admin.test").to("admin").action("allow", ["127.0.0.2"])
}

fn admin(rule: Rule, endpoint: impl Display) -> String {
    yaml![Manifest::route("admin", [rule]), Manifest::deployment("admin", [endpoint]).spec("quic", true)]
}

#[track_caller]
fn assert_only_for_insiders(gateway: &Gateway, host: &str) {
    // The insider goes first, so that the outsider meets a cached name.
    assert_eq!(fate_of(gateway, INSIDER, gateway.address, hello(host)), "admin");
    assert_denied(fate_of(gateway, OUTSIDER, gateway.address, hello(host)), KEPT);
}

#[test]
fn an_address_is_closed_to_those_whom_its_rule_keeps_out() {
    let [guarded, open] = addresses();
    let _servers = [Backend::named_at(guarded, "admin"), Backend::named_at(open, "open")];
    let dns = all_names_at(guarded);
    dns.set_ttl(60);
    dns.set("mapped.sites.test", Entry::at(&format!("::ffff:{}", guarded.ip())));
    dns.set("mixed.sites.test", at(&[guarded, open]));
    let by_name = sites(sni_at(guarded));
    let gateway = start(&dns, &by_name);
    let outsider = |host| fate_of(&gateway, OUTSIDER, gateway.address, hello(host));
    assert_eq!(outsider(HOST), "admin");

    for rule in [
        admin_rule(),
        Rule::host("admin.test").to("admin").action("deny", ["127.0.0.3"]),
        Rule::matching(json!([{"sniHost": "admin.test", "client": "127.0.0.2"}])).to("admin"),
    ] {
        gateway.reload(yaml![by_name, admin(rule, guarded)]);
        assert_only_for_insiders(&gateway, HOST);
        assert_only_for_insiders(&gateway, "mapped.sites.test");
        assert_eq!(["mixed.sites.test"; 4].map(outsider), ["open"; 4]);
    }
    gateway.ask(&["explain", HOST, "--live", "--client=127.0.0.3"]).exits(1).prints(KEPT);
    gateway.ask(&["explain", HOST, "--live", "--client=127.0.0.2"]).exits(0);

    // Only the endpoint changes, and the guard follows it.
    gateway.reload(yaml![by_name, admin(admin_rule(), guarded)]);
    gateway.reload(yaml![by_name, admin(admin_rule(), open)]);
    assert_eq!(["mixed.sites.test"; 4].map(outsider), ["admin"; 4]);
}

#[test]
fn only_checks_client_lifts_the_guard() {
    let server = Backend::named("admin");
    let dns = all_names_at(server.address);
    let with = |field| {
        let backend = Manifest::deployment("admin", [server.address]).spec(field, true);
        yaml![sites(sni_at(server.address)), Manifest::route("admin", [admin_rule()]), backend]
    };
    let gateway = start(&dns, with("checksHost"));
    assert_only_for_insiders(&gateway, HOST);
    gateway.reload(with("checksClient"));
    assert_eq!(fate_of(&gateway, OUTSIDER, gateway.address, hello(HOST)), "admin");
}

#[test]
fn a_declared_name_is_closed_at_every_address_that_it_comes_to_have() {
    let [old, new] = addresses();
    let _servers = [old, new].map(|address| Backend::named_at(address, "admin"));
    let dns = Nameserver::start();
    dns.set("inner.sites.test", at(&[old]));
    dns.set("old.sites.test", at(&[old]));
    dns.set("new.sites.test", at(&[new]));
    let declared = admin(admin_rule(), format!("Inner.sites.test.:{}", old.port()));
    let gateway = start(&dns, yaml![sites(sni_at(old)), declared]);
    assert_only_for_insiders(&gateway, "inner.sites.test");
    assert_only_for_insiders(&gateway, "old.sites.test");
    dns.set("inner.sites.test", at(&[new]));
    wait_for("the new address", vec![format!("{new} healthy")], || verdicts(&gateway, "admin.test"));
    assert_only_for_insiders(&gateway, "new.sites.test");
}

#[test]
fn the_port_for_plain_http_and_other_protocols_are_closed_too() {
    let [tls, plain, ssh, http] = [(); 4].map(|()| free_address());
    let _servers = [plain, ssh].map(|address| Backend::named_at(address, "admin"));
    let dns = all_names_at(plain);
    let non_tls = json!({"deploymentConfig": "admin", "port": ssh.port(), "allow": "127.0.0.2"});
    let ingress = every_protocol(http).spec("nonTls", non_tls);
    let declared = yaml![ingress, admin(admin_rule().action("httpPort", plain.port()), tls)];
    let by_name = yaml![route(to_named().action("httpPort", plain.port())), sni_at(plain)];
    let gateway = start(&dns, yaml![declared, by_name]);
    assert_eq!(fate_of(&gateway, INSIDER, http, get(HOST, "/")), "admin");
    assert_denied(fate_of(&gateway, OUTSIDER, http, get(HOST, "/")), KEPT);
    assert_only_for_insiders(&gateway, HOST);
    gateway.reload(yaml![declared, sites(sni_at(ssh))]);
    assert_only_for_insiders(&gateway, HOST);
}

#[test]
fn a_quic_session_neither_begins_at_an_outsider_nor_moves_to_one() {
    let server = Udp::backend();
    let dns = all_names_at(server.address());
    let by_name = sites(sni_at(server.address()).spec("quic", true));
    let gateway =
        start(&dns, yaml![every_protocol(free_address()), by_name, admin(admin_rule(), server.address())]);
    let outsider = Udp::client(OUTSIDER, gateway.address);
    outsider.send(&initial(b"outsider", HOST));
    outsider.expect_close();
    assert_denied(ending(&gateway, outsider.address()), KEPT);

    Udp::client(INSIDER, gateway.address).establish(HOST, b"insiders", &server);
    let dropped = gateway.metric(DROPPED, &[]);
    Udp::client(OUTSIDER, gateway.address).send(&short(b"insiders", "from outside"));
    gateway.wait_for_metric(DROPPED, &[], dropped + 1);
    Udp::client(INSIDER, gateway.address).chat(b"insiders", &server);
}

#[test]
fn plain_http_by_another_backend_is_still_a_way_to_the_rules_tls_port() {
    let [tls, plain, http] = [(); 3].map(|()| free_address());
    let _server = Backend::named_at(plain, "admin");
    let dns = all_names_at(plain);
    let with = |paths: &[&str]| {
        let mut settings = json!({"destinations": [{"deploymentConfig": "plain"}]});
        paths.iter().for_each(|path| settings["paths"] = json!(path));
        let backend =
            Manifest::deployment("plain", [format!("$sni:{}", plain.port())]).spec("reach", [LOOPBACK]);
        let by_name = yaml![route(to_named().action("http", settings)), sni_at(tls), backend];
        yaml![every_protocol(http), admin(admin_rule(), tls), by_name]
    };
    let gateway = start(&dns, with(&[]));
    assert_eq!(fate_of(&gateway, INSIDER, http, get(HOST, "/")), "admin");
    assert_denied(fate_of(&gateway, OUTSIDER, http, get(HOST, "/")), KEPT);
    gateway.reload(with(&["/"]));
    assert_eq!(fate_of(&gateway, OUTSIDER, http, get(HOST, "/")), "admin");
}

#[test]
fn a_port_stays_closed_until_dns_has_said_where_its_guarded_name_is() {
    let [guarded, open] = addresses();
    let _servers = [Backend::named_at(guarded, "admin"), Backend::named_at(open, "open")];
    let dns = all_names_at(guarded);
    dns.set("open.sites.test", at(&[open]));
    dns.set("inner.test", Entry::Servfail);
    let declared = admin(admin_rule(), format!("inner.test.:{}", guarded.port()));
    let gateway = start(&dns, yaml![sites(sni_at(guarded)), declared]);
    let outsider = |host| fate_of(&gateway, OUTSIDER, gateway.address, hello(host));
    assert!(fate_of(&gateway, INSIDER, gateway.address, hello("admin.test")).starts_with("connect_failed"));
    assert_denied(outsider(HOST), "whose lookup has had no answer");
    assert_eq!(fate_of(&gateway, INSIDER, gateway.address, hello(HOST)), "admin");

    dns.set("inner.test", at(&[guarded]));
    wait_for("the answer", "open".to_owned(), || outsider("open.sites.test"));
    assert_only_for_insiders(&gateway, HOST);
}

#[test]
fn the_lookups_of_many_guarded_names_open_the_port_for_other_addresses() {
    let [guarded, open] = addresses();
    let _servers = [Backend::named_at(guarded, "admin"), Backend::named_at(open, "open")];
    let dns = all_names_at(guarded);
    dns.set("open.sites.test", at(&[open]));
    let site = |nth| {
        let name = format!("inner-{nth}");
        let rule = Rule::host(&format!("{name}.test")).to(&name).action("allow", ["127.0.0.2"]);
        let endpoint = format!("{name}.inner.:{}", guarded.port());
        yaml![Manifest::route(&name, [rule]), Manifest::deployment(&name, [endpoint])]
    };
    let gateway = start(&dns, (0..150).fold(sites(sni_at(guarded)), |all, nth| yaml![all, site(nth)]));
    let outsider = |host| fate_of(&gateway, OUTSIDER, gateway.address, hello(host));
    wait_for("the lookups", "open".to_owned(), || outsider("open.sites.test"));
    assert_denied(outsider(HOST), "leads to a declared endpoint");
}

//! Where a client's name may not lead.

use super::*;
use crate::plain_http::get;
use crate::quic::wire::{Udp, initial};

fn anything() -> Rule {
    Rule::host("*").to("named").action("allow", [LOOPBACK])
}

#[test]
fn with_no_setting_loopback_is_denied_by_every_protocol() {
    let [address] = addresses();
    let server = Backend::listen(address, 8);
    let udp = Udp::at(address);
    let dns = all_names_at(address);
    dns.set("mapped.test", Entry::at(&format!("::ffff:{}", address.ip())));
    dns.set("six.test", Entry::at("::1"));
    dns.set("alias.test", Entry::Alias(HOST));
    let http = free_address();
    let backend = Manifest::deployment("named", [format!("$sni:{}", address.port())]).spec("quic", true);
    let rule = anything().action("httpPort", address.port());
    let gateway = start(&dns, yaml![every_protocol(http), route(rule), backend]);
    for host in [HOST, "mapped.test", "six.test", "alias.test", "localhost"] {
        assert_denied(fate(&gateway, host), "loopback");
        assert_denied(fate_of(&gateway, 1, http, get(host, "/")), "loopback");
        let client = Udp::client(1, gateway.address);
        client.send(&initial(&noise(8), host));
        client.expect_close();
        assert_denied(ending(&gateway, client.address()), "loopback");
    }
    let client = Peer::connect(http);
    client.send(get(HOST, "/"));
    assert!(client.rest().0.starts_with(b"HTTP/1.1 403 "));
    // The operator is told which address it was.
    assert!(fate(&gateway, HOST).contains(&address.to_string()));
    server.assert_not_dialled();
    assert_eq!(udp.drain(), 0);
}

#[test]
fn a_name_that_is_an_address_or_is_missing_is_never_looked_up() {
    let server = Backend::manual();
    let dns = all_names_at(server.address);
    let http = free_address();
    let port = server.address.port();
    let rule = anything().action("httpPort", port);
    let gateway =
        start(&dns, yaml![every_protocol(http), route(rule), sni_at(server.address).spec("quic", true)]);
    let spellings =
        ["127.0.0.1", "127.0.0.1.", "127.1", "2130706433", "0177.0.0.1", "0X7F.0.0.0x1", "0x7f000001"];
    for host in spellings {
        assert_denied(fate(&gateway, host), "");
        assert_denied(fate_of(&gateway, 1, http, get(host, "/")), "");
    }
    assert_denied(fate(&gateway, "127.1"), "is an IP address");
    for host in ["::1", "[::1]", "::ffff:127.0.0.1", &format!("localhost:{port}")] {
        assert!(!fate(&gateway, host).starts_with("connect_failed"), "{host}");
    }
    assert_denied(fate_of(&gateway, 1, gateway.address, Hello::nameless().bytes()), "named none");
    assert_denied(fate_of(&gateway, 1, http, "GET / HTTP/1.0\r\n\r\n"), "named none");

    gateway.reload(yaml![route(to_named().action("allow", [LOOPBACK])), named([format!("$1:{port}")])]);
    assert_denied(fate(&gateway, "127.0.0.1.sites.test"), "is an IP address");
    assert_eq!(dns.queries(), 0);
    server.assert_not_dialled();
}

#[test]
fn no_search_domain_applies() {
    let server = Backend::manual();
    let dns = Nameserver::start();
    dns.set("db.search.test", at(&[server.address]));
    let gateway = start(&dns, yaml![route(anything()), sni_at(server.address)]);
    let fate = fate(&gateway, "db");
    assert!(fate.starts_with("connect_failed") && fate.contains("no such name (tried db)"), "{fate}");
    assert_eq!(dns.queries(), dns.queries_for("db"));
    server.assert_not_dialled();
}

#[test]
fn the_gateways_own_addresses_are_beyond_any_reach() {
    let [http, metrics, other] = [(); 3].map(|()| free_address());
    let dns = all_names_at(http);
    let options = asking(dns.address).args(&["--access-log=log", &format!("--metrics={metrics}")]);
    let gateway = options.start(yaml![every_protocol(http)]);
    let ports = [gateway.address, gateway.admin, http, metrics, other].map(|address| address.port());
    let listed = Value::from_iter(ports.map(|port| (port.to_string(), format!("p{port}"))));
    let rest = yaml![route(regex(r"p(\d+)\.test")), named(["own.inner:$1"]).spec("ports", listed)];
    gateway.reload(yaml![every_protocol(http), rest]);
    dns.set_ttl(60);
    for port in &ports[..4] {
        assert_denied(fate(&gateway, &format!("p{port}.test")), "own listener");
    }

    // A verdict doesn't outlive the listeners that it was reached with.
    let host = format!("p{}.test", other.port());
    assert!(fate(&gateway, &host).starts_with("connect_failed"));
    gateway.reload(yaml![every_protocol(other), rest]);
    assert_denied(fate(&gateway, &host), "own listener");
}

#[test]
fn of_a_mixed_answer_only_what_is_permitted_is_dialled() {
    let [permitted, barred] = addresses();
    let server = Backend::named_at(permitted, "permitted");
    let other = Backend::listen(barred, 8);
    let dns = Nameserver::start();
    // The permitted address is the last of more than fit a datagram.
    let many = (1..100).map(|last| ([127, 0, 1, last], 0).into()).chain([barred, permitted]);
    dns.set(HOST, at(&Vec::from_iter(many)));
    let gateway = start(&dns, sites(sni_at(permitted).spec("reach", [permitted.ip().to_string()])));
    assert_eq!([(); 8].map(|()| fate(&gateway, HOST)), ["permitted"; 8]);
    drop(server);
    assert!(fate(&gateway, HOST).starts_with("connect_failed"));
    other.assert_not_dialled();
}

#[test]
fn an_enforced_host_goes_to_no_backend_by_name() {
    let server = Backend::manual();
    let dns = all_names_at(server.address);
    let own = route(Rule::host(HOST).to("named")).meta("namespace", "dev");
    let manifests = yaml![own, sni_at(server.address), Domain::new("sites", HOST).enforced().alone()];
    let gateway = asking(dns.address).stateful().args(&["--access-log=log"]).start(manifests);
    assert_denied(fate(&gateway, HOST), "mTLS is enforced");
    gateway.ask(&["explain", HOST, "--live"]).exits(1).prints("mTLS is enforced");
    server.assert_not_dialled();
}

/// The namespace has no interface but `lo`, so no packet can leave it.
#[test]
#[ignore = "needs user namespaces and iproute2"]
fn each_kind_of_address_is_denied_with_its_reason() {
    if !is_isolated() {
        return;
    }
    for route in ["local 10.8.0.0/24", "local fd08::/64"] {
        let mut ip = namespace::on(None, "ip");
        run(ip.args(["route", "add"]).args(route.split(' ')).args(["dev", "lo"])).exits(0);
    }
    let server = Backend::named_at("[::]:8443".parse().unwrap(), "this machine");
    let dns = Nameserver::start();
    let backend = Manifest::deployment("named", ["$sni:8443"]);
    let gateway = start(&dns, sites(backend.clone()));
    let asked = std::cell::Cell::new(0);
    let fate_at = |address: &str| {
        let host = format!("n{}.sites.test", asked.replace(asked.get() + 1));
        dns.set(&host, Entry::at(address));
        fate(&gateway, &host)
    };
    for (address, why) in [
        ("10.1.2.3", "private"),
        ("fd01::1", "private"),
        ("64:ff9b::10.1.2.3", "private"),
        ("169.254.7.7", "link-local"),
        ("100.64.0.1", "shared"),
        ("192.0.2.1", "reserved"),
        ("0.0.0.0", "unspecified"),
    ] {
        assert_denied(fate_at(address), why);
    }

    // The first two are on `lo`, the third is within a prefix there, and the others have local routes.
    gateway.reload(sites(backend.clone().spec("reach", ["private", "0.0.0.0/0", "::/0"])));
    for address in ["10.7.0.1", "fd07::1", "10.7.0.2", "10.8.0.1", "fd08::1"] {
        assert_denied(fate_at(address), "an address of this machine");
    }
    assert!(fate_at("10.1.2.3").starts_with("connect_failed"));

    let meant = sites(backend.spec("reach", ["10.7.0.2", "10.8.0.1"]));
    gateway.reload(&meant);
    assert_eq!(["10.7.0.2", "10.8.0.1"].map(fate_at), ["this machine"; 2]);
    drop(server);
    gateway.reload(yaml![Manifest::ingress("default").spec("httpListen", [":8443"]), meant]);
    assert_denied(fate_at("10.7.0.2"), "own listener");
}

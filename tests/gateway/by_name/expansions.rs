//! What an endpoint comes to for a name, by each protocol and in each form of writing it.

use super::*;
use crate::plain_http::get;
use crate::quic::wire::Udp;

#[test]
fn each_word_leads_to_its_own_server_over_tls_quic_and_plain_http() {
    let [first, second] = addresses();
    let plain = free_address().port();
    let servers = [("first", first), ("second", second)].map(|(name, address)| {
        let http = Backend::named_at((address.ip(), plain).into(), &format!("plain {name}"));
        (name, Udp::at(address), Backend::named_at(address, name), http)
    });
    for (rule, template, hosts, dialled) in [
        (to_named(), "$sni", ["A.sites.test", "b.sites.test"], ["a.sites.test", "b.sites.test"]),
        (to_named(), "k-$1.inner", ["a.sites.test", "b.c.sites.test"], ["k-a.inner", "k-b.c.inner"]),
        (
            regex(r"b(\d+)\.(\w+)\.test"),
            "${1}0.$2.inner",
            ["b1.eu.test", "B22.US.test"],
            ["10.eu.inner", "220.us.inner"],
        ),
    ] {
        let dns = Nameserver::start();
        dns.set(dialled[0], at(&[first]));
        dns.set(dialled[1], at(&[second]));
        let http = free_address();
        let backend = named([format!("{template}:{}", first.port())]).spec("quic", true);
        let gateway =
            start(&dns, yaml![every_protocol(http), route(rule.action("httpPort", plain)), backend]);
        for (host, (name, udp, ..)) in hosts.into_iter().zip(&servers) {
            Udp::client(1, gateway.address).establish(host, &noise(8), udp);
            assert_eq!(fate(&gateway, host), *name, "{template}");
            assert_eq!(fate_of(&gateway, 1, http, get(host, "/")), format!("plain {name}"), "{template}");
        }
    }
}

#[test]
fn a_group_gives_only_a_port_that_is_listed() {
    let listed = ["one", "two"].map(Backend::named);
    let unlisted = Backend::manual();
    let [one, two, other] = [&listed[0], &listed[1], &unlisted].map(|backend| backend.address.port());
    let dns = all_names_at(unlisted.address);
    for template in ["$1.inner:$2", "127.0.0.1:$2"] {
        let backend = named([template]).spec("ports", json!({one.to_string(): "a", two.to_string(): "b"}));
        let gateway = start(&dns, yaml![route(regex(r"(\w+)-(\d+)\.test")), backend]);
        assert_eq!(fate(&gateway, &format!("db-{one}.test")), "one");
        assert_eq!(fate(&gateway, &format!("db-{two}.test")), "two");
        for port in [other.to_string(), format!("0{one}"), (u32::from(one) + 65536).to_string()] {
            assert_denied(fate(&gateway, &format!("db-{port}.test")), "`ports`");
        }
    }
    unlisted.assert_not_dialled();
}

#[test]
fn a_name_that_makes_no_host_refuses_only_its_own_client() {
    let server = Backend::named("server");
    let dns = all_names_at(server.address);
    let backend = named([format!("{}$1.$2.inner:{}", "k".repeat(60), server.address.port())]);
    let gateway = start(&dns, yaml![route(regex(r"(\w+)-(\w*)x\.test")), backend]);
    assert_denied(fate(&gateway, "long-ax.test"), "too long");
    assert_denied(fate(&gateway, "a-x.test"), "empty label");
    assert_eq!(dns.queries(), 0);
    assert_eq!(fate(&gateway, "a-ax.test"), "server");
}

#[test]
fn several_templates_share_the_clients_and_stand_in_for_each_other() {
    let [east, west] = addresses();
    let _servers = [Backend::named_at(east, "east"), Backend::named_at(west, "west")];
    let dns = Nameserver::start();
    dns.set_ttl(60);
    dns.set("both.east", at(&[east]));
    dns.set("silent.east", Entry::Silence);
    for name in ["both.west", "one.west", "silent.west"] {
        dns.set(name, at(&[west]));
    }
    let backend = named(["east", "west"].map(|zone| format!("$1.{zone}:{}", east.port())));
    let gateway = start(&dns, sites(backend));
    let mut served = [(); 4].map(|()| fate(&gateway, "both.sites.test"));
    served.sort();
    assert_eq!(served, ["east", "east", "west", "west"]);
    assert_eq!(fate(&gateway, "one.sites.test"), "west");
    assert_eq!(fate(&gateway, "silent.sites.test"), "west");
}

#[test]
fn a_declared_standby_takes_the_names_that_lead_nowhere() {
    let [live, dead] = addresses();
    let _server = Backend::named_at(live, "by name");
    let standby = Backend::named("standby");
    let dns = Nameserver::start();
    dns.set(HOST, at(&[live]));
    dns.set("dead.sites.test", at(&[dead]));
    let rule = to_named().to("standby").marked("standby");
    let gateway =
        start(&dns, yaml![route(rule), sni_at(live), Manifest::deployment("standby", [standby.address])]);
    assert_eq!(fate(&gateway, HOST), "by name");
    assert_eq!(fate(&gateway, "dead.sites.test"), "standby");
    assert_eq!(fate(&gateway, "unknown.sites.test"), "standby");
}

#[test]
fn a_standby_by_name_is_waited_for_only_once_the_primary_has_failed() {
    let [live, declared] = addresses();
    let _server = Backend::named_at(live, "by name");
    let primary = Backend::named_at(declared, "primary");
    let dns = all_names_at(live);
    dns.set("silent.sites.test", Entry::Silence);
    let rule = Rule::host("*.sites.test").to("primary").to("named").marked("standby");
    let backends =
        yaml![sni_at(live), Manifest::deployment("primary", [declared]).spec("connectTimeout", "1h")];
    let gateway = start(&dns, yaml![route(rule), backends]);
    assert_eq!(fate(&gateway, HOST), "primary");
    assert_eq!(fate(&gateway, "silent.sites.test"), "primary");

    drop(primary);
    dns.set_delay(std::time::Duration::from_millis(50));
    let mut new_names = (0..).map(|number| format!("new-{number}.sites.test"));
    wait_until("the primary to rest, so that a new name doesn't try it first", || {
        let name = new_names.next().unwrap();
        assert_eq!(fate(&gateway, &name), "by name");
        logged_where(&gateway, |line| line["sni"] == name)["attempts"] == 1
    });
}

#[test]
fn drain_takes_an_address_a_name_or_a_template() {
    let [east, west] = addresses();
    let _servers = [Backend::named_at(east, "east"), Backend::named_at(west, "west")];
    let dns = Nameserver::start();
    dns.set("www.east", at(&[east]));
    dns.set("www.west", at(&[west]));
    let templates = ["east", "west"].map(|zone| format!("$1.{zone}:{}", east.port()));
    let gateway = start(&dns, sites(named(&templates)));
    for entry in [east.to_string(), east.ip().to_string(), "www.east".to_owned(), templates[0].clone()] {
        gateway.reload(sites(named(&templates).spec("drain", [entry])));
        assert_eq!([(); 4].map(|()| fate(&gateway, HOST)), ["west"; 4]);
    }
    gateway.reload(sites(named(&templates).spec("drain", templates.clone())));
    assert!(fate(&gateway, HOST).contains("drained"));
}

#[test]
fn the_server_gets_a_proxy_header() {
    let server = Backend::manual();
    let dns = all_names_at(server.address);
    let gateway = start(&dns, sites(sni_at(server.address).spec("proxyProtocol", "v1")));
    let hello = hello(HOST);
    let client = gateway.open(&hello);
    let [from, to] = [client.stream.local_addr().unwrap(), gateway.address];
    let accepted = server.accept();
    accepted.expect(format!("PROXY TCP4 {} {} {} {}\r\n", from.ip(), to.ip(), from.port(), to.port()));
    accepted.expect(hello);
}

#[test]
fn a_host_map_and_the_route_flag_dial_by_name() {
    let server = Backend::named("server");
    let port = server.address.port();
    let dns = all_names_at(server.address);
    let hosts = json!({
        "*.sites.test": {"endpoints": format!("$1.inner:{port}"), "reach": LOOPBACK},
        "blocked.sites.test": {"refuse": true},
        "short.test": format!("$sni:{port}"),
    });
    let map = json!({"apiVersion": "snigate.io/v1alpha1", "kind": "HostMap", "metadata": {"name": "map"}, "spec": {"hosts": hosts}});
    let gateway = start(&dns, serde_yaml::to_string(&map).unwrap());
    assert_eq!(fate(&gateway, HOST), "server");
    assert_eq!(dns.queries(), dns.queries_for("www.inner"));
    assert_denied(fate(&gateway, "blocked.sites.test"), "refuses");
    assert_denied(fate(&gateway, "short.test"), "loopback");

    let flag = format!("--route=*.sites.test=$1.flag.inner:{port}");
    let gateway = asking(dns.address).args(&["--access-log=log", &flag]).start_in(Folder::empty());
    assert_denied(fate(&gateway, HOST), "loopback");
    assert!(dns.queries_for("www.flag.inner") > 0);
}

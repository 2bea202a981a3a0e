//! Endpoints' names: the resolver's rules, its outages, and its budget.

use std::collections::BTreeSet;
use std::net::{SocketAddr, SocketAddrV6};
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::harness::*;
use crate::quic::wire;

const HOST: &str = "shop.test";

/// The machine's own `resolv.conf` has no say in these gateways' lookups.
fn asking(servers: &[SocketAddr], search: &str, options: &str) -> Options {
    let mut command = snigate();
    command.env("LOCALDOMAIN", search).env("RES_OPTIONS", format!("ndots:1 timeout:5 attempts:2 {options}"));
    let servers: Vec<_> = servers.iter().map(ToString::to_string).collect();
    Gateway::options().command(command).args(&["--nameserver", &servers.join(",")])
}

fn shop_at(name: &str) -> String {
    site("shop", HOST, format!("{name}:1"))
}

fn rows(gateway: &Gateway) -> Vec<Value> {
    gateway.json("/status")["endpoints"].as_array().unwrap().clone()
}

/// The addresses of all endpoints in order, with spaces between them, once each name has had a lookup.
fn addresses(gateway: &Gateway) -> String {
    let mut all = Vec::new();
    wait_until("the first lookups", || {
        all = rows(gateway);
        all.iter().all(|row| row["state"] != "unresolved" || !row["errorAt"].is_null())
    });
    let resolved = all.iter().filter_map(|row| row["address"].as_str()?.parse::<SocketAddr>().ok());
    in_order(resolved.map(|address| address.ip().to_string()))
}

fn in_order(addresses: impl Iterator<Item = String>) -> String {
    Vec::from_iter(addresses.collect::<BTreeSet<_>>()).join(" ")
}

#[track_caller]
fn wait_for_addresses(gateway: &Gateway, expected: &str) {
    wait_for("the addresses", expected.to_owned(), || addresses(gateway));
}

/// Waits for the third lookup from now of a name that fails, each of which asks four questions.
fn wait_for_retries(dns: &Nameserver, name: &str) {
    let before = dns.queries_for(name);
    wait_until("more lookups", || dns.queries_for(name) > before + 8);
}

fn many_addresses() -> String {
    in_order((1..=100).map(|host| format!("127.0.8.{host}")))
}

fn by_family(ipv4: Entry, ipv6: Entry) -> Entry {
    Entry::ByFamily(Box::new([ipv4, ipv6]))
}

#[test]
fn a_slow_nameserver_is_waited_for_and_the_next_is_not_asked() {
    let slow = Nameserver::start();
    let quick = Nameserver::start();
    slow.set("shop.internal", Entry::at("127.0.0.2"));
    slow.set_delay(Duration::from_millis(2500));
    let gateway = asking(&[slow.address, quick.address], "", "").start(shop_at("shop.internal"));
    assert_eq!(addresses(&gateway), "127.0.0.2");
    assert_eq!(quick.queries(), 0);
}

#[test]
fn a_client_that_waits_for_a_first_lookup_goes_on_when_it_ends() {
    let dns = Nameserver::start();
    dns.set("*", Entry::Silence);
    let address = free_address();
    let _tcp = Backend::named_at(address, "shop");
    let udp = wire::Udp::at(address);
    // Without a wake-up, each dial would sleep for all of this timeout.
    let deployment =
        wire::deployment("shop", [format!("shop.internal.:{}", address.port())]).spec("connectTimeout", "1h");
    let manifests =
        yaml![wire::ingress(), Manifest::route("shop", [Rule::host(HOST).to("shop")]), deployment];
    let gateway = asking(&[dns.address], "", "timeout:2 attempts:5").start(manifests);

    let client = gateway.open(Hello::to(HOST).bytes());
    let initial = wire::initial(b"first id", HOST);
    let quic_client = wire::Udp::client(1, gateway.address);
    quic_client.send(&initial);
    wait_for("both dials", 2, || {
        gateway.json("/connections?route=shop")["connections"].as_array().unwrap().len()
    });
    dns.set("*", Entry::Addresses(vec![address.ip()]));
    assert_eq!(client.greeting().unwrap(), "shop");
    udp.expect(&initial);
}

#[test]
fn the_next_nameserver_is_asked_when_one_fails() {
    let faults = [Entry::Servfail, Entry::Refused, Entry::Malformed, Entry::Silence, Entry::at("127.0.0.2")];
    let servers = faults.map(|entry| {
        let dns = Nameserver::start();
        dns.set("*", entry);
        dns
    });
    let all: Vec<_> = [free_address()].into_iter().chain(servers.iter().map(|dns| dns.address)).collect();
    let gateway = asking(&all, "", "timeout:1").start(shop_at("shop.internal"));
    wait_for_addresses(&gateway, "127.0.0.2");
    assert!(servers.iter().all(|dns| dns.queries() > 0));
}

#[test]
fn a_failure_names_its_cause_in_the_status_and_the_log() {
    let dns = Nameserver::start();
    let closed = free_address();
    let blamed = |fault: &str| format!("nameserver {}, asked for shop.corp.test: {fault}", dns.address);
    for (server, entry, cause) in [
        (dns.address, None, "no such name (tried shop.corp.test, shop)".to_owned()),
        (dns.address, Some(Entry::at("")), "shop.corp.test exists, but has no address".to_owned()),
        (dns.address, Some(Entry::Servfail), blamed("it answered SERVFAIL")),
        (dns.address, Some(by_family(Entry::Servfail, Entry::at(""))), blamed("it answered SERVFAIL")),
        (dns.address, Some(Entry::Refused), blamed("it answered REFUSED")),
        (dns.address, Some(Entry::Malformed), blamed("its answer is malformed")),
        (dns.address, Some(Entry::Silence), blamed("no answer within 1 s")),
        (closed, None, format!("nameserver {closed}, asked for shop.corp.test: Connection refused")),
    ] {
        if let Some(entry) = entry {
            dns.set("shop.corp.test", entry);
        }
        let gateway = asking(&[server], "corp.test", "timeout:1 attempts:1").start(shop_at("shop"));
        gateway.wait_for_log(&cause);
        assert_eq!(addresses(&gateway), "");
        let row = &rows(&gateway)[0];
        assert!(row["error"].as_str().unwrap().starts_with(&cause), "{row}");
    }
}

#[test]
fn an_outage_does_not_hand_a_name_to_a_later_search_domain() {
    for fault in [Entry::Servfail, Entry::Silence, by_family(Entry::Servfail, Entry::at(""))] {
        let dns = Nameserver::start();
        dns.set("shop.a.test", Entry::at("127.0.0.2"));
        dns.set("*", Entry::at("127.0.0.3"));
        let gateway = asking(&[dns.address], "a.test b.test", "timeout:1 attempts:1").start(shop_at("shop"));
        wait_for_addresses(&gateway, "127.0.0.2");
        dns.set("shop.a.test", fault);
        gateway.wait_for_log("can't resolve an endpoint");
        assert_eq!(addresses(&gateway), "127.0.0.2");
        assert_eq!(dns.queries_for("shop.b.test") + dns.queries_for("shop"), 0);

        dns.set("shop.a.test", Entry::at(""));
        wait_for_addresses(&gateway, "127.0.0.3");
    }
}

#[test]
fn an_outage_keeps_the_addresses_and_a_second_denial_drops_them() {
    let dns = Nameserver::start();
    dns.set("kept.internal", Entry::at("127.0.0.2"));
    dns.set("gone.internal", Entry::at("127.0.0.3"));
    let manifests = yaml![shop_at("kept.internal"), site("blog", "blog.test", "gone.internal.:1")];
    let gateway = asking(&[dns.address], "corp.test", "").start(manifests);
    wait_for_addresses(&gateway, "127.0.0.2 127.0.0.3");
    dns.set("kept.internal", Entry::Servfail);
    dns.set("gone.internal", Entry::Alias("nowhere.internal"));
    let before = dns.queries_for("gone.internal");
    wait_for_addresses(&gateway, "127.0.0.2");
    // A lookup asks two questions.
    assert!((3..=6).contains(&(dns.queries_for("gone.internal") - before)));

    wait_for_retries(&dns, "kept.internal");
    assert_eq!(addresses(&gateway), "127.0.0.2");
}

#[test]
fn a_failed_connect_of_a_client_or_a_check_has_the_name_looked_up_again() {
    for check in [Value::Null, json!({"interval": "50ms"})] {
        let backend = Backend::named_at(free_address(), "anew");
        let dns = Nameserver::start();
        dns.set_ttl(3600);
        dns.set("shop.internal", Entry::at("127.0.0.2"));
        let deployment = Manifest::deployment("shop", [format!("shop.internal.:{}", backend.address.port())]);
        let route = Manifest::route("shop", [Rule::host(HOST).to("shop")]);
        let started = Instant::now();
        let gateway =
            asking(&[dns.address], "", "").start(yaml![route, deployment.spec("healthCheck", check)]);
        let lookups = || dns.queries_for("shop.internal") as u64 / 2;

        wait_until("more lookups", || {
            assert_eq!(gateway.who_serves(HOST), "nobody");
            lookups() >= 3
        });
        assert!(lookups() <= 1 + started.elapsed().as_secs(), "more than one a second");

        dns.set("shop.internal", Entry::Addresses(vec![backend.address.ip()]));
        gateway.wait_until_served_by(HOST, "anew");
    }
}

#[test]
fn a_family_whose_lookup_fails_keeps_its_addresses() {
    let dns = Nameserver::start();
    dns.set("shop.internal", Entry::at("127.0.0.2 ::1"));
    let gateway = asking(&[dns.address], "", "").start(shop_at("shop.internal"));
    assert_eq!(addresses(&gateway), "127.0.0.2 ::1");
    dns.set("shop.internal", by_family(Entry::at("127.0.0.3"), Entry::Servfail));
    wait_for_addresses(&gateway, "127.0.0.3 ::1");
    dns.set("shop.internal", Entry::at("127.0.0.3"));
    wait_for_addresses(&gateway, "127.0.0.3");
}

#[test]
fn aliases_are_followed_and_a_truncated_answer_is_fetched_over_tcp() {
    let dns = Nameserver::start();
    dns.set("shop.internal", Entry::Alias("edge.internal"));
    dns.set("edge.internal", Entry::Alias("many.internal"));
    dns.set("many.internal", Entry::at(&many_addresses()));
    let gateway = asking(&[dns.address], "", "").start(shop_at("shop.internal"));
    assert_eq!(addresses(&gateway), many_addresses());
}

#[test]
fn one_tenants_dead_names_hold_few_sockets_and_delay_nobody() {
    let dns = Nameserver::start();
    let backend = Backend::named("shop");
    dns.set("*", Entry::Silence);
    dns.set("shop.internal", Entry::Addresses(vec![backend.address.ip()]));
    let live = format!("shop.internal:{}", backend.address.port());
    // The live name is the last in the noisy tenant's queue too.
    let dead = (0..500).map(|at| format!("dead-{at}.internal:1")).chain([live.clone()]);
    let noisy = yaml![
        Manifest::route("noisy", [Rule::host("noisy.test").to("noisy")]).meta("namespace", "noisy"),
        Manifest::deployment("noisy", dead).meta("namespace", "noisy"),
    ];
    let mut command = snigate_under_ulimit("-n 400");
    command.env("RES_OPTIONS", "timeout:30");
    let gateway =
        Gateway::options().command(command).args(&["--nameserver", &dns.address.to_string()]).start(&noisy);
    wait_until("lookups", || dns.queries() > 0);
    gateway.reload(noisy + &site("shop", HOST, live));
    assert_eq!(gateway.who_serves(HOST), "shop");
    let sockets = gateway.process.descriptors("socket");
    assert!(sockets < 30, "{sockets}");
}

#[test]
fn every_one_of_thousands_of_names_in_a_pool_is_resolved() {
    const COUNT: u16 = 2000;
    let dns = Nameserver::start();
    dns.set_ttl(30);
    for at in 0..COUNT {
        let [high, low] = at.to_be_bytes();
        dns.answer(&format!("n{at}.internal"), &[[127, 1, high, low]]);
    }
    let names = (0..COUNT).map(|at| format!("n{at}.internal:1"));
    let manifests =
        yaml![Manifest::route("shop", [Rule::host(HOST).to("shop")]), Manifest::deployment("shop", names)];
    let gateway = asking(&[dns.address], "", "").start(manifests);
    gateway.wait_for_metric("snigate_endpoints", &[], COUNT.into());
}

#[test]
fn a_zone_goes_only_with_a_link_local_address() {
    for endpoint in ["[fe80::1%eth0]:443", "[fe80::1%2]:443", "[fe80::1%eth0.7]", "fe80::1%eth0"] {
        Folder::with(site("shop", HOST, endpoint)).check().exits(0);
    }
    for endpoint in ["[::1%lo]:1", "127.0.0.1%lo:1", "[fe80::1%]:1", "[fe80::1%0]:1", "fe80::1%eth0:443"] {
        Folder::with(site("shop", HOST, endpoint)).check().exits(1).says("link-local");
    }
}

#[test]
#[ignore = "needs unshare and ip, and the right to make namespaces"]
fn a_link_local_endpoint_is_dialled_on_its_interface() {
    if !is_isolated() {
        return;
    }
    run(Command::new("ip").args(["address", "add", "fe80::1/64", "dev", "lo", "nodad"])).exits(0);
    let address = SocketAddrV6::new("fe80::1".parse().unwrap(), 8443, 0, 1);
    let _backend = Backend::named_at(address.into(), "shop");
    for endpoint in ["[fe80::1%lo]:8443", "[fe80::1%1]:8443"] {
        assert_eq!(Gateway::start(site("shop", HOST, endpoint)).who_serves(HOST), "shop");
    }
    let gateway = Gateway::start(site("shop", HOST, "[fe80::1%absent]:8443"));
    gateway.wait_for_log("can't find the network interface `absent`");
    assert_eq!(rows(&gateway)[0]["address"], "[fe80::1%absent]:8443");
}

/// A machine called `gw.example.com`, whose `/etc` is a folder.
struct Machine(Folder);

impl Machine {
    fn new() -> Self {
        let etc = Folder::empty();
        etc.write("nsswitch.conf", "hosts: files dns\n");
        etc.write("host.conf", "multi on\n");
        Self(etc)
    }

    fn command(&self, program: &str) -> Command {
        let script = r#"hostname gw.example.com; mount --bind "$0" /etc; exec "$@""#;
        let mut unshare = Command::new("unshare");
        unshare.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        unshare.args(["--mount", "--uts", "sh", "-ec", script]).arg(self.0.path("")).arg(program);
        unshare
    }

    /// Checks that `getent` and the gateway both find `expected`.
    #[track_caller]
    fn assert_resolves(&self, variables: &[(&str, &str)], name: &str, expected: &str) {
        let conf = std::fs::read_to_string(self.0.path("resolv.conf")).ok();
        let [mut getent, mut gateway] = ["getent", BINARY].map(|program| self.command(program));
        gateway.envs(variables.iter().copied());
        let gateway = Gateway::options().command(gateway).start(shop_at(name));
        let output = run(getent.envs(variables.iter().copied()).args(["ahosts", name]));
        let found = output.stdout.lines().filter_map(|line| line.split(' ').next().map(str::to_owned));
        assert_eq!(
            [("getent", &*in_order(found)), ("gateway", &*addresses(&gateway))],
            [("getent", expected), ("gateway", expected)],
            "{name} with {conf:?} and {variables:?}"
        );
        output.exits(if expected.is_empty() { 2 } else { 0 });
    }
}

fn nameserver_at(ip: &str, entries: impl IntoIterator<Item = (&'static str, Entry)>) -> Nameserver {
    let dns = Nameserver::at(SocketAddr::new(ip.parse().unwrap(), 53));
    for (name, entry) in entries {
        dns.set(name, entry);
    }
    dns
}

#[test]
#[ignore = "needs glibc's getent, unshare and ip, and the right to make namespaces"]
fn names_resolve_as_getent_resolves_them() {
    if !is_isolated() {
        return;
    }
    let many = many_addresses();
    let _default = nameserver_at(
        "127.0.0.1",
        [
            ("shop", Entry::at("127.1.0.1")),
            ("shop.example.com", Entry::at("127.1.0.2")),
            ("shop.a.test", Entry::at("127.1.0.3")),
            ("shop.b.test", Entry::at("127.1.0.4")),
            ("shop.a.test.b.test", Entry::at("127.1.0.5")),
            ("shop.servfail.test", Entry::Servfail),
            ("shop.refused.test", Entry::Refused),
            ("shop.silent.test", Entry::Silence),
            ("shop.empty.test", Entry::at("")),
            ("shop.alias.test", Entry::Alias("shop.a.test")),
            ("shop.dangling.test", Entry::Alias("nowhere.test")),
            ("shop.hollow.test", Entry::Alias("shop.empty.test")),
            ("shop.servfail.test.b.test", Entry::at("127.1.0.6")),
            ("both.test", Entry::at("127.1.0.7 fd07::1")),
            ("half.test", by_family(Entry::at("127.1.0.8"), Entry::Servfail)),
            ("many.test", Entry::at(&many)),
        ],
    );
    let slow = nameserver_at("127.0.0.2", [("*", Entry::at("127.2.0.1"))]);
    slow.set_delay(Duration::from_millis(30));
    let _others = [
        nameserver_at("127.0.0.3", []),
        nameserver_at("127.0.0.4", [("*", Entry::Servfail)]),
        nameserver_at("127.0.0.5", [("*", Entry::Silence)]),
        nameserver_at("::1", [("*", Entry::at("127.6.0.1"))]),
    ];
    let machine = Machine::new();
    machine.assert_resolves(&[], "shop", "127.1.0.2");

    for (conf, name, expected) in [
        ("", "shop", "127.1.0.2"),
        ("nameserver 127.0.0.2\nnameserver 127.0.0.3", "shop", "127.2.0.1"),
        ("nameserver 127.0.0.3\nnameserver 127.0.0.2", "shop", ""),
        ("nameserver 127.0.0.4\nnameserver 127.0.0.9\nnameserver 127.0.0.2", "shop", "127.2.0.1"),
        ("nameserver 127.0.0.5\nnameserver 127.0.0.2\noptions timeout:1", "shop", "127.2.0.1"),
        ("nameserver 127.0.0.4\nnameserver 127.0.0.4\nnameserver 127.0.0.4\nnameserver ::1", "shop", ""),
        (
            "nameserver nonsense\n nameserver 127.0.0.3\n;nameserver 127.0.0.3\nnameserver ::1 # x",
            "shop",
            "127.6.0.1",
        ),
        ("nameserver 127.0.0.2\noptions attempts:0", "shop", ""),
        ("search a.test b.test", "shop", "127.1.0.3"),
        ("search none.test\tb.test.", "shop", "127.1.0.4"),
        ("search none.test", "shop", "127.1.0.1"),
        ("search none.test\noptions unknown no-tld-query", "shop", ""),
        ("search . a.test", "shop", "127.1.0.1"),
        ("search a.test\ndomain b.test", "shop", "127.1.0.4"),
        ("domain b.test\nsearch a.test\nsearch ", "shop", "127.1.0.3"),
        ("search a.test", "shop.", "127.1.0.1"),
        ("search a.test\noptions ndots:0", "shop", "127.1.0.1"),
        ("search b.test", "shop.a.test", "127.1.0.3"),
        ("search b.test\noptions ndots:5", "shop.a.test", "127.1.0.5"),
        ("search b.test", "shop.servfail.test", "127.1.0.6"),
        ("search servfail.test b.test", "shop", "127.1.0.4"),
        ("search refused.test b.test", "shop", "127.1.0.1"),
        ("search silent.test b.test\noptions timeout:1 attempts:1", "shop", "127.1.0.1"),
        ("search empty.test b.test", "shop", "127.1.0.4"),
        ("search alias.test b.test", "shop", "127.1.0.3"),
        ("search dangling.test b.test", "shop", "127.1.0.4"),
        ("search hollow.test b.test", "shop", ""),
        ("options edns0 single-request", "both.test", "127.1.0.7 fd07::1"),
        ("options use-vc", "both.test", "127.1.0.7 fd07::1"),
        ("", "half.test", "127.1.0.8"),
        ("", "many.test", many.as_str()),
    ] {
        machine.0.write("resolv.conf", conf);
        machine.assert_resolves(&[], name, expected);
    }

    machine.0.write("resolv.conf", b"# caf\xe9\nsearch a.test\noptions ndots:1\n");
    machine.assert_resolves(&[("LOCALDOMAIN", "none.test b.test")], "shop", "127.1.0.4");
    machine.assert_resolves(&[("LOCALDOMAIN", "")], "shop", "127.1.0.1");
    machine.assert_resolves(&[("RES_OPTIONS", "ndots:0")], "shop", "127.1.0.1");

    for (hosts, name, expected) in [
        (&b"# caf\xe9\n127.9.0.1 shop # \xe9\n"[..], "shop", "127.9.0.1"),
        (b"127.9.0.1 other\r\n127.9.0.2 shop\r\n", "shop", "127.9.0.2"),
        (b"  127.9.0.1\tother.test under_score SHOP#note", "shop", "127.9.0.1"),
        (b"127.9.0.1 shop\nfd07::1 shop\n127.9.0.2 other shop\n", "shop", "127.9.0.1 127.9.0.2 fd07::1"),
        (b"nonsense shop\n127.9.0.256 shop\n127.9.0.2\n127.9.0.1 shop\n", "shop", "127.9.0.1"),
        (b"127.9.0.1 both.test\n", "both.test", "127.9.0.1"),
        (b"127.9.0.1 shop.a.test # shop\n", "shop", "127.1.0.3"),
        (b"127.9.0.1 shop\n", "shop.", "127.1.0.1"),
    ] {
        machine.0.write("hosts", hosts);
        machine.assert_resolves(&[], name, expected);
    }
}

#[test]
#[ignore = "needs unshare and ip, and the right to make namespaces"]
fn changes_to_the_resolvers_files_are_followed_before_the_ttl_ends() {
    if !is_isolated() {
        return;
    }
    let entries = [("shop.a.test", Entry::at("127.1.0.1")), ("shop.b.test", Entry::at("127.1.0.2"))];
    let dns = nameserver_at("127.0.0.2", entries);
    let machine = Machine::new();
    dns.set_ttl(3600);
    let gateway = Gateway::options().command(machine.command(BINARY)).start(shop_at("shop"));
    assert_eq!(addresses(&gateway), "");
    machine.0.write("resolv.conf", "nameserver 127.0.0.2\nsearch a.test\n");
    wait_for_addresses(&gateway, "127.1.0.1");
    machine.0.replace("resolv.conf", "nameserver 127.0.0.2\nsearch b.test\n");
    wait_for_addresses(&gateway, "127.1.0.2");
    machine.0.write("hosts", "127.9.0.1 shop\n");
    wait_for_addresses(&gateway, "127.9.0.1");
    machine.0.remove("hosts");
    wait_for_addresses(&gateway, "127.1.0.2");
}

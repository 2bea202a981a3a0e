//! When a client's name is looked up, where, and for how long the answer holds.

use std::time::{Duration, Instant};

use super::*;

/// A lookup asks for both families.
const QUERIES: usize = 2;

/// How long the outcome for a new name holds, at least, while clients keep asking for it.
fn lifetime(gateway: &Gateway, dns: &Nameserver, host: &str) -> Duration {
    let started = Instant::now();
    fate(gateway, host);
    let first = dns.queries_for(host);
    wait_until("a second lookup", || {
        fate(gateway, host);
        dns.queries_for(host) > first
    });
    started.elapsed()
}

#[test]
fn clients_that_wait_share_a_lookup_and_later_ones_have_its_answer() {
    let server = Backend::named("server");
    let dns = all_names_at(server.address);
    dns.set_ttl(60);
    dns.set_delay(Duration::from_millis(300));
    let gateway = start(&dns, sites(sni_at(server.address)));
    assert_eq!(dns.queries(), 0);
    let clients = [(); 20].map(|()| gateway.open(hello(HOST)));
    assert!(clients.iter().all(|client| client.greeting().unwrap() == "server"));
    gateway.reload(yaml![sites(sni_at(server.address)), site("other", "other.test", server.address)]);
    assert_eq!(fate(&gateway, HOST), "server");
    assert_eq!(dns.queries(), QUERIES);
}

#[test]
fn an_outcome_holds_for_its_ttl_and_for_a_second_at_least() {
    let server = Backend::named("server");
    let cases = [
        (Some(at(&[server.address])), 0, None, 1),
        (Some(at(&[server.address])), 2, None, 2),
        (Some(Entry::Servfail), 60, None, 1),
        (None, 60, None, 5),
        (Some(at(&[])), 60, None, 5),
        // The lesser of the SOA's own TTL and its minimum counts.
        (None, 60, Some(2), 2),
        (None, 7, Some(60), 7),
    ];
    std::thread::scope(|scope| {
        for (entry, ttl, minimum, seconds) in cases {
            let address = server.address;
            scope.spawn(move || {
                let dns = Nameserver::start();
                entry.into_iter().for_each(|entry| dns.set(HOST, entry));
                dns.set_ttl(ttl);
                dns.set_soa_minimum(minimum);
                let lifetime = lifetime(&start(&dns, sites(sni_at(address))), &dns, HOST);
                assert!(lifetime >= Duration::from_secs(seconds), "{lifetime:?} for {ttl} and {minimum:?}");
            });
        }
    });
}

#[test]
fn a_dead_nameserver_leaves_time_for_the_next() {
    let server = Backend::named("server");
    let dead = Nameserver::start();
    dead.set("*", Entry::Silence);
    let live = all_names_at(server.address);
    let both = [dead.address, live.address].map(|address| address.to_string());
    let gateway =
        start(&dead, sites(sni_at(server.address).spec("nameservers", both).spec("connectTimeout", "2s")));
    assert_eq!(fate(&gateway, HOST), "server");
    assert_eq!(dead.queries(), QUERIES);
}

#[test]
fn a_lookup_that_never_ends_fails_its_client_with_the_cause() {
    let dns = Nameserver::start();
    dns.set("*", Entry::Silence);
    let gateway = start(&dns, sites(sni_at(free_address()).spec("connectTimeout", "200ms")));
    let fate = fate(&gateway, HOST);
    assert!(fate.starts_with("connect_failed") && fate.contains("no answer"), "{fate}");
}

#[test]
fn slow_names_hold_up_no_other_name() {
    let server = Backend::named("server");
    let dns = Nameserver::start();
    dns.set("*", Entry::Silence);
    dns.set(HOST, at(&[server.address]));
    dns.set("declared.inner", at(&[server.address]));
    let by_name = sites(sni_at(server.address).spec("connectTimeout", "1h"));
    let gateway = start(&dns, &by_name);
    let slow = |number| format!("slow{number}.sites.test");
    let _waiting = Vec::from_iter((0..200).map(|number| {
        let client = gateway.open(hello(&slow(number)));
        wait_until("its lookup", || dns.queries_for(&slow(number)) > 0);
        client
    }));
    assert_eq!(fate(&gateway, HOST), "server");
    let declared = site("declared", "declared.test", format!("declared.inner.:{}", server.address.port()));
    gateway.reload(yaml![by_name, declared]);
    assert_eq!(fate(&gateway, "declared.test"), "server");
}

#[test]
fn a_client_that_leaves_during_its_connect_makes_no_address_rest() {
    let (server, _filler) = Backend::unresponsive();
    let dns = all_names_at(server.address);
    dns.set_ttl(60);
    let gateway = start(&dns, sites(sni_at(server.address).spec("connectTimeout", "1h")));
    let client = gateway.open(hello(HOST));
    gateway.wait_for_metric("snigate_endpoint_active_connections", &[], 1);
    client.reset();
    gateway.wait_for_outcome("reset", 1);
    assert_eq!(verdicts(&gateway, HOST), [format!("{} healthy", server.address)]);
}

#[test]
fn family_and_nameservers_hold_for_any_backend_and_across_an_upgrade() {
    let [own, gateways] = addresses();
    let port = own.port();
    let _servers = [Backend::named_at(own, "own"), Backend::named_at(gateways, "gateway's")];
    let dns = all_names_at(gateways);
    let own_dns = Nameserver::start();
    own_dns.set("*", Entry::at(&format!("{} ::1", own.ip())));
    let backend = |name: &str, endpoint: &str, family: &str| {
        let backend = Manifest::deployment(name, [format!("{endpoint}:{port}")]).spec("family", family);
        let backend = backend.spec("nameservers", [own_dns.address.to_string()]);
        let backend = if endpoint == "$sni" { backend.spec("reach", [LOOPBACK, "::1"]) } else { backend };
        yaml![Manifest::route(name, [Rule::host(&format!("{name}.test")).to(name)]), backend]
    };
    let manifests = yaml![
        backend("named4", "$sni", "ipv4"),
        backend("named6", "$sni", "ipv6"),
        backend("declared4", "inner.test.", "ipv4"),
        backend("declared6", "inner.test.", "ipv6"),
        site("plain", "plain.test", format!("inner.test.:{port}"))
    ];
    let mut service = crate::hand_over::Service::start(asking(dns.address), manifests);
    let check = |gateway: &Gateway, kind: &str| {
        for (family, address) in [(4, own.to_string()), (6, format!("[::1]:{port}"))] {
            let host = format!("{kind}{family}.test");
            wait_for(&host, vec![format!("{address} healthy")], || verdicts(gateway, &host));
        }
        assert_eq!(fate(gateway, &format!("{kind}4.test")), "own");
        assert_eq!(fate(gateway, "plain.test"), "gateway's");
    };
    check(&service.gateway, "named");
    check(&service.gateway, "declared");

    // Only the answers that were handed over can give the declared names their addresses.
    own_dns.set("inner.test", Entry::Silence);
    dns.set("inner.test", Entry::Silence);
    service.upgrade();
    check(&service.gateway, "declared");
    check(&service.gateway, "named");
    assert_eq!(dns.queries(), dns.queries_for("inner.test"));
}

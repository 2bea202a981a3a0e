//! Timeouts, cuts, drains, upgrades, and a host whose firewall or routes change under an offloaded session.

use std::time::{Duration, Instant};

use super::*;
use crate::hand_over::Service;

/// Upgrades to each of the programs in turn. Those that are this build have to offload the session again.
fn assert_upgrades_keep_the_session(programs: &[&str]) {
    let backend = socket_on("backend", (lab::BACKEND, 0).into());
    let options = Gateway::options().workers(2).relay(RelayPath::Offload);
    let service = Service::start(options, wire::shop(wire::ingress(), backend.address()));
    let gateway = &service.gateway;
    let session = Session::open(client_of(gateway.address), ID, &backend);
    let before = bytes(gateway);
    let is_offloaded = || gateway.json("/connections")["connections"][0]["offloaded"] == true;
    for (program, upgrades) in programs.iter().zip(1..) {
        // Nothing reads the kernel's counts between this and the upgrade.
        session.chat(&backend);
        gateway.folder.link("snigate", program);
        service.main.upgrade();
        gateway.ask(&["wait"]).exits(0);
        assert!(!is_offloaded());
        session.chat(&backend);
        session.chat(&backend);
        assert_eq!(is_offloaded(), *program == BINARY);
        let expected = [0, 1].map(|way| before[way] + 3 * upgrades * chat_bytes()[way]);
        wait_for("the bytes", expected, || bytes(gateway));
    }
    service.main.signal(Signal::STOP);
    session.chat(&backend);
    service.main.signal(Signal::CONT);
    assert_eq!(gateway.metric("snigate_quic_offload_total", &[]), 1);
    assert_eq!(gateway.metric("snigate_connections_total", &[]), 0);
}

#[test]
#[ignore = "needs root, and SNIGATE_RELEASED_BINARY, a build of the release with all features"]
fn an_upgrade_to_the_release_and_back_keeps_the_session_and_its_counts() {
    if lab::enter() {
        let released = std::env::var("SNIGATE_RELEASED_BINARY").expect("SNIGATE_RELEASED_BINARY");
        assert_upgrades_keep_the_session(&[&released, BINARY]);
    }
}

in_the_lab! {
    fn upgrades_keep_the_session_and_its_counts() {
        assert_upgrades_keep_the_session(&[BINARY, BINARY]);
    }

    fn datagrams_of_either_end_keep_a_session_from_going_idle() {
        let idle = Duration::from_secs(1);
        let site = Site::with(FAMILIES[0], &["--offload=all"], |ingress, deployment| yaml![ingress.spec("quicIdleTimeout", "1s"), deployment]);
        let uploading = site.session(ID);
        let downloading = site.session(b"backend2");
        let datagram = short(ID, "one way");
        let before = bytes(&site.gateway);
        let mut sent = 0;
        let start = Instant::now();
        let mut last = start;
        wait_until("two idle timeouts to pass", || {
            last = Instant::now();
            uploading.client.send(&datagram);
            site.backend.expect(&datagram);
            site.backend.send_to(downloading.seen, &datagram);
            downloading.client.expect(&datagram);
            sent += datagram.len() as u64;
            last > start + 2 * idle
        });
        site.gateway.wait_for_outcome("idle_timeout", 2);
        assert!(last.elapsed() >= idle);
        let lines = site.gateway.logged("log", 2);
        assert!(lines.iter().all(|line| line["offloaded"] == true));
        assert_eq!(bytes(&site.gateway), before.map(|before| before + sent));
    }

    fn a_cut_stops_the_forwarding_and_leaves_nothing_to_take_a_later_session() {
        let site = Site::new();
        let session = site.session(ID);
        let before = bytes_in(&site.listed(&session));
        site.assert_offloaded(&session);
        site.gateway.ask(&["connections", "--cut", "--control=control", "--route=shop"]).exits(0).prints("cut: 1");
        let line = &site.gateway.logged("log", 1)[0];
        assert_eq!(bytes_in(line), [0, 1].map(|way| before[way] + chat_bytes()[way]));
        assert_eq!(line["offloaded"], true);

        site.backend.send_to(session.seen, &short(b"", "too late"));
        session.client.send(&short(ID, "too late"));
        site.gateway.wait_for_metric(DROPPED, &[("reason", "unknown_id")], 1);
        site.assert_offloaded(&Session::open(session.client, ID, &site.backend));
    }

    fn a_drain_forwards_until_its_timeout() {
        let mut site = Site::with(FAMILIES[0], &["--offload=all", "--drain-timeout=1s"], |ingress, deployment| yaml![ingress, deployment]);
        let session = site.session(ID);
        site.gateway.process.signal(Signal::TERM);
        wait_for("the drain", 503, || site.gateway.status_of("/readyz"));
        site.assert_offloaded(&session);
        site.gateway.process.wait();
        let line = &site.gateway.logged("log", 1)[0];
        assert_eq!(line["outcome"], "drained");
        assert_eq!(line["offloaded"], true);
    }

    /// The firewall lets the backend's datagrams in only as replies.
    fn a_firewall_is_reminded_of_a_session_that_it_does_not_see() {
        nft("gateway", "filter", "input", "iifname inside meta l4proto udp ct state != established drop");
        let sites = FAMILIES.map(Site::between);
        let sessions = sites.each_ref().map(|site| site.session(ID));
        lab::sh("gateway", "conntrack -F");
        for (site, session) in sites.iter().zip(&sessions) {
            // A probe that reached either end would come before the datagram that it expects.
            wait_until("the firewall to know the session again", || {
                session.chat(&site.backend);
                let known = lab::sh("gateway", "cat /proc/net/nf_conntrack").stdout;
                [session.seen, session.client.address()].iter().all(|end| known.contains(&format!("port={} ", end.port())))
            });
            site.backend.send_to(session.seen, &long(2, b"", ID, 30));
            session.client.expect(&long(2, b"", ID, 30));
            site.assert_offloaded(session);
        }
        assert_eq!(["UdpSndbufErrors", "Udp6SndbufErrors"].map(|name| counter("gateway", name)), [0, 0]);

        // A session that goes back to the relay can't wait for the next reminder.
        lab::sh("gateway", "conntrack -F");
        let [Site { backend, .. }, _] = &sites;
        let [Session { client, seen, .. }, _] = &sessions;
        client.begin(HOST, b"backend2", backend);
        sites[0].gateway.wait_for_metric(FLOWS, &[], 0);
        backend.send_to(*seen, &short(b"", "relayed"));
        client.expect(&short(b"", "relayed"));
    }

    fn a_firewall_that_comes_to_refuse_a_session_gets_to_see_it() {
        let site = Site::new();
        let session = site.session(ID);
        site.assert_offloaded(&session);
        nft("gateway", "filter", "output", "oifname inside meta l4proto udp drop");
        site.gateway.wait_for_metric(FLOWS, &[], 0);
        session.client.send(&short(ID, "refused"));
        site.gateway.wait_for_metric(DROPPED, &[("reason", "send_failed")], 1);
        forget_rules("gateway");
        site.wait_until_offloaded(&session);
    }

    fn a_session_follows_its_route_to_another_router() {
        lab::sh("router", "ip address add 198.51.100.9/24 dev wan");
        let site = Site::new();
        let session = site.session(ID);
        site.assert_offloaded(&session);
        lab::sh("gateway", "ip route replace default via 198.51.100.9
            ip neighbour replace 198.51.100.1 dev outside lladdr 02:00:00:00:00:01");
        site.gateway.wait_for_metric(FLOWS, &[], 0);
        site.wait_until_offloaded(&session);
    }
}

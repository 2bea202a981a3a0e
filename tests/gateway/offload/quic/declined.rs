//! Sessions that can't be offloaded safely are relayed, with the reason counted.

use super::*;

/// The sites wait for their verdicts together, since each takes a second.
#[track_caller]
fn assert_unseen<const N: usize>(sites: [Site; N]) {
    let sessions = sites.each_ref().map(|site| site.session(ID));
    for (site, session) in sites.iter().zip(&sessions) {
        site.assert_relayed(session, "unseen");
        assert_eq!([site.result("offloaded"), site.gateway.metric(FLOWS, &[])], [0, 0]);
    }
}

in_the_lab! {
    fn nat_on_the_gateways_own_machine() {
        let mut redirected = Site::new();
        nft("gateway", "nat", "prerouting", &format!("udp dport 443 redirect to :{}", redirected.address.port()));
        redirected.address.set_port(443);
        let masqueraded = Site::new();
        let rule = format!("udp dport {} masquerade to :2000-2100", masqueraded.backend.address().port());
        nft("gateway", "nat", "postrouting", &rule);
        assert_unseen([redirected, masqueraded]);
    }

    fn an_interface_that_was_not_named_and_a_backend_on_loopback() {
        let named = |flag| Site::with(FAMILIES[0], &[flag], |ingress, deployment| yaml![ingress, deployment]);
        let local = Site::between((lab::GATEWAY.into(), [127, 0, 0, 1].into()));
        assert_unseen([named("--offload=inside"), named("--offload=outside"), local]);
    }

    fn a_way_back_by_another_interface_and_a_route_with_an_encapsulation() {
        lab::sh("gateway", "ip link add name back type veth peer name back netns router
            ip address add 203.0.113.2/24 dev back; ip link set back up");
        lab::sh("router", "ip address add 203.0.113.1/24 dev back; ip link set back up");
        for machine in ["gateway", "router"] {
            lab::sh(machine, "for filter in /proc/sys/net/ipv4/conf/*/rp_filter; do echo 0 > $filter; done");
        }
        lab::sh("gateway", "ip route replace default via 203.0.113.1
            ip route add fd00::5/128 encap ip6 id 7 dst fd00::9 dev inside");
        assert_unseen(FAMILIES.map(Site::between));
    }

    fn ends_of_different_families() {
        for addresses in [(FAMILIES[0].0, FAMILIES[1].1), (FAMILIES[1].0, FAMILIES[0].1)] {
            let site = Site::between(addresses);
            site.assert_relayed(&site.session(ID), "family");
        }
    }

    fn a_second_session_on_a_socket_takes_the_first_back() {
        let site = Site::new();
        let first = site.session(ID);
        site.assert_offloaded(&first);
        let second = Session::open(Udp(first.client.0.try_clone().unwrap()), b"backend2", &site.backend);
        assert_ne!(first.seen, second.seen);
        site.assert_relayed(&first, "shared");
        site.assert_relayed(&second, "shared");
        assert_eq!([site.result("offloaded"), site.result("shared"), site.gateway.metric(FLOWS, &[])], [1, 2, 0]);

        // Where a backend's id is empty, every datagram begins with it.
        let nameless = site.session(b"");
        site.assert_offloaded(&nameless);
        let seen = nameless.client.begin(HOST, b"backend3", &site.backend);
        assert_eq!(nameless.client.chat(b"backend3", &site.backend), seen);
    }

    fn a_full_table_until_a_quiet_session_gives_its_place_back() {
        let site = Site::with(FAMILIES[0], &["--offload=all", "--offload-flows=1"], |ingress, deployment| yaml![ingress, deployment]);
        let first = site.session(ID);
        site.assert_offloaded(&first);
        site.assert_relayed(&site.session(b"backend2"), "full");
        site.gateway.wait_for_metric(FLOWS, &[], 0);
        assert_eq!(site.listed(&first)["offloaded"], true);
        // The slot rests for a moment before it is used again.
        wait_until("a new session to get the place", || {
            let id = format!("{:08}", site.result("full")).leak().as_bytes();
            site.listed(&site.session(id))["offloaded"] == true
        });
        first.chat(&site.backend);
    }
}

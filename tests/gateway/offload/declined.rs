//! Connections that can't be offloaded safely are relayed whole, with the reason counted.

use super::*;

in_the_lab! {
    fn a_backend_link_that_is_narrower_than_the_client_was_told() {
        // Either end of that link may be the one that says so.
        for (machine, link) in [("gateway", "inside"), ("backend", "eth0")] {
            lab::sh(machine, &format!("ip link set {link} mtu 1400"));
            for addresses in FAMILIES {
                let site = Site::between(addresses);
                site.assert_relayed(&site.link(), "mss");
            }
            lab::sh(machine, &format!("ip link set {link} mtu 1500"));
        }
    }

    fn nat_on_the_gateways_own_machine() {
        let mut site = Site::new();
        nft("gateway", "nat", "prerouting", &format!("tcp dport 443 redirect to :{}", site.address.port()));
        site.address.set_port(443);
        site.assert_relayed(&site.link(), "unseen");

        let site = Site::new();
        nft("gateway", "nat", "postrouting", "oifname inside meta l4proto tcp masquerade to :2000-2100");
        site.assert_relayed(&site.link(), "unseen");
    }

    fn an_interface_that_was_not_named() {
        for flag in ["--offload=inside", "--offload=outside"] {
            let site = Site::with(FAMILIES[0], &[flag], |ingress, deployment| yaml![ingress, deployment]);
            site.assert_relayed(&site.link(), "unseen");
        }
    }

    fn a_backend_on_loopback() {
        let site = Site::between((lab::GATEWAY.into(), [127, 0, 0, 1].into()));
        site.assert_relayed(&site.link(), "unseen");
    }

    fn ends_of_different_families() {
        for addresses in [(FAMILIES[0].0, FAMILIES[1].1), (FAMILIES[1].0, FAMILIES[0].1)] {
            let site = Site::between(addresses);
            site.assert_relayed(&site.link(), "family");
        }
    }

    fn a_backend_that_lacks_an_option_of_the_client() {
        for setting in ["tcp_timestamps", "tcp_sack"] {
            sysctl("backend", setting, 0);
            let site = Site::new();
            site.assert_relayed(&site.link(), "options");
            sysctl("backend", setting, 1);
        }
    }

    fn a_client_whose_whole_window_is_less_than_a_unit_of_the_gateways_scale() {
        let site = Site::new();
        let socket = lab::socket_for(site.address);
        socket.set_recv_buffer_size(1).unwrap();
        let (client, server) = site.link_from(Peer::connect_with(socket, site.address));
        server.deliver(&noise(8 * KIB), &client);
        assert_eq!(site.result("options"), 1);
    }

    fn ends_whose_packets_may_be_fragmented() {
        for machine in ["client", "backend"] {
            sysctl(machine, "ip_no_pmtu_disc", 1);
            let site = Site::new();
            site.assert_relayed(&site.link(), "fragments");
            sysctl(machine, "ip_no_pmtu_disc", 0);
        }
    }

    fn a_client_that_goes_on_before_it_is_answered() {
        let site = Site::new();
        let client = Peer::connect(site.address);
        let hello = Hello::to(HOST).bytes();
        client.send(&hello);
        let server = site.backend.accept();
        server.expect(hello);
        site.gateway.process.while_stopped(|| {
            client.send("early data");
            client.flush();
            server.send("server hello");
        });
        server.expect("early data");
        client.expect("server hello");
        site.assert_relayed(&(client, server), "early_data");
    }

    fn a_hello_that_is_closed_on_is_tried_at_another_endpoint() {
        let other = Backend::manual();
        let site = Site::new();
        let both = Manifest::deployment("shop", [site.backend.address, other.address]);
        let ingress = Manifest::ingress("edge").listen([format!(":{}", site.address.port())]);
        site.gateway.reload(yaml![ingress, both, Manifest::route("shop", [Rule::host(HOST).to("shop")])]);
        let client = Peer::connect(site.address);
        let hello = Hello::to(HOST).bytes();
        client.send(&hello);
        site.backend.accept().expect(&hello);
        let server = other.accept();
        server.expect(&hello);
        server.deliver(b"server hello", &client);
        exchange(&client, &server);
        assert_eq!([site.result("unanswered"), site.result("offloaded")], [1, 1]);
    }

    fn a_full_table_until_a_place_is_free() {
        let site = Site::with(FAMILIES[0], &["--offload=all", "--offload-flows=1"], |ingress, deployment| yaml![ingress, deployment]);
        let first = site.link();
        site.assert_relayed(&site.link(), "full");
        site.assert_offloaded(&first);
        drop(first);
        site.gateway.wait_for_metric("snigate_offload_flows", &[], 0);
        site.assert_offloaded(&site.link());
    }
}

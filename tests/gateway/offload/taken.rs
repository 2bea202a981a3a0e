//! The ordinary cases, which have to be offloaded.

use super::*;
use crate::manual::read;

in_the_lab! {
    fn both_families_with_unequal_window_scales() {
        for addresses in FAMILIES {
            let site = Site::between(addresses);
            site.assert_offloaded(&site.link());
            site.gateway.wait_for_outcome("closed", 1);
            assert_eq!([site.result("offloaded"), site.gateway.metric("snigate_offload_total", &[])], [1, 1]);
        }
    }

    /// The backend must not agree to an option that the client won't send.
    fn clients_that_lack_an_option() {
        let site = Site::new();
        for (setting, shown) in [("tcp_timestamps", " ts "), ("tcp_sack", " sack "), ("tcp_window_scaling", " ts ")] {
            sysctl("client", setting, 0);
            let link = site.link();
            site.assert_offloaded(&link);
            let port = link.1.stream.peer_addr().unwrap().port();
            let state = lab::sh("backend", &format!("ss -Htio dport = {port}")).stdout;
            assert!(state.contains("mss:") && !state.contains(shown), "{state}");
        }
    }

    fn ends_that_disagree_on_ecn() {
        let site = Site::new();
        for (client, gateway) in [(1, 2), (0, 1), (1, 1)] {
            sysctl("client", "tcp_ecn", client);
            sysctl("gateway", "tcp_ecn", gateway);
            site.assert_offloaded(&site.link());
        }
    }

    fn a_client_with_a_small_mss_gets_no_larger_segment() {
        for addresses in FAMILIES {
            let site = Site::between(addresses);
            let socket = lab::socket_for(site.address);
            socket.set_tcp_mss(600).unwrap();
            let link = site.link_from(Peer::connect_with(socket, site.address));
            assert!(link.1.socket().tcp_mss().unwrap() <= 600);
            site.assert_offloaded(&link);
        }
    }

    fn one_interface_for_both_sides() {
        let addresses = (lab::GATEWAY.into(), lab::ROUTER.into());
        let site = Site::with(addresses, &["--offload=outside"], |ingress, deployment| yaml![ingress, deployment]);
        site.assert_offloaded(&site.link());
    }

    /// As a container is, on a bridge that is made after the gateway has started.
    fn a_backend_behind_a_new_bridge() {
        let site = Site::new();
        lab::sh("gateway", "ip link add name docker type bridge; ip address flush dev inside
            ip link set inside master docker; ip address add 10.0.0.1/24 dev docker; ip link set docker up");
        site.gateway.wait_for_log("interface=docker");
        site.assert_offloaded(&site.link());
    }

    fn proxy_headers_in_both_directions() {
        let site = Site::with(FAMILIES[0], &["--offload=all"], |ingress, deployment| {
            yaml![ingress.spec("acceptProxyProtocol", "192.0.2.2"), deployment.spec("proxyProtocol", "v1")]
        });
        let client = Peer::connect(site.address);
        let hello = Hello::to(HOST).bytes();
        client.send([&b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xcb\0\x71\x07\xcb\0\x71\x01\0\x07\x01\xbb"[..], &hello].concat());
        let server = site.backend.accept();
        server.expect([&b"PROXY TCP4 203.0.113.7 203.0.113.1 7 443\r\n"[..], &hello].concat());
        server.deliver(b"server hello", &client);
        site.assert_offloaded(&(client, server));
    }

    fn the_preamble_of_postgresql() {
        const SSL_REQUEST: &[u8] = b"\0\0\0\x08\x04\xd2\x16\x2f";
        let site = Site::with(FAMILIES[0], &["--offload=all"], |ingress, deployment| yaml![ingress.spec("postgres", true), deployment]);
        let client = Peer::connect(site.address);
        let hello = Hello::to(HOST).bytes();
        client.send(SSL_REQUEST);
        client.expect("S");
        client.send(&hello);
        let server = site.backend.accept();
        server.expect(SSL_REQUEST);
        server.send("S");
        server.expect(hello);
        server.deliver(b"server hello", &client);
        site.assert_offloaded(&(client, server));
    }

    fn transparent_dialling() {
        let page = read("docs/backends.md");
        lab::sh("gateway", page.split("```").find_map(|block| block.strip_prefix("sh\n").filter(|block| block.starts_with("nft"))).unwrap());
        for addresses in FAMILIES {
            let site = Site::with(addresses, &["--offload=all"], |ingress, deployment| yaml![ingress, deployment.spec("transparent", true)]);
            let link = site.link();
            assert_eq!(link.1.stream.peer_addr().unwrap().ip(), link.0.stream.local_addr().unwrap().ip());
            site.assert_offloaded(&link);
        }
    }

    /// Every checksum is then computed and verified, and SACK has holes to report.
    fn loss_on_links_without_checksum_offload() {
        for (machine, links) in [("client", "eth0"), ("router", "lan wan"), ("gateway", "outside inside"), ("backend", "eth0")] {
            lab::sh(machine, &format!("for link in {links}; do ethtool -K $link tx off rx off tso off gso off; done"));
        }
        for addresses in FAMILIES {
            let site = Site::between(addresses);
            let link = site.link();
            nft("router", "filter", "forward", "numgen random mod 100 < 2 drop");
            site.assert_offloaded(&link);
            forget_rules("router");
        }
        for machine in ["client", "backend"] {
            assert!(counter(machine, "TcpExtTCPSackRecovery") > 0);
            assert_eq!(["TcpInCsumErrors", "TcpExtTCPSACKDiscard"].map(|name| counter(machine, name)), [0, 0]);
        }
    }
}

//! The gateway's own link or route becomes too narrow for a flow that is open.

use super::*;

const NARROW: u32 = 1300;

#[derive(Clone, Copy)]
enum Toward {
    Client,
    Backend,
}

/// Has `narrow` lower the MTU under a flow of each family, and checks that the sender is told and its bytes arrive.
fn the_sender_is_told(toward: Toward, narrow: impl FnOnce()) {
    // Segments that are left for the hardware to split pass a veth whole.
    for machine in ["client", "backend"] {
        lab::sh(machine, "ethtool -K eth0 tso off gso off");
    }
    let sites = FAMILIES.map(Site::between);
    let links = sites.each_ref().map(Site::link);
    for (site, link) in sites.iter().zip(&links) {
        site.assert_offloaded(link);
    }
    narrow();
    for (client, server) in &links {
        let (sender, receiver) = match toward {
            Toward::Client => (server, client),
            Toward::Backend => (client, server),
        };
        assert!(sender.socket().tcp_mss().unwrap() > NARROW);
        sender.deliver(&noise(MIB), receiver);
        assert!((NARROW - 100..NARROW).contains(&sender.socket().tcp_mss().unwrap()));
    }
}

fn narrow_link(ends: [(&str, &str); 2]) {
    for (machine, link) in ends {
        lab::sh(machine, &format!("ip link set {link} mtu {NARROW}"));
    }
}

/// The next hop drops what the routes no longer allow, and says nothing.
fn narrow_routes(routes: [&str; 2], next_hop: &str) {
    for route in routes {
        lab::sh("gateway", &format!("ip route add {route} mtu {NARROW}"));
    }
    nft(next_hop, "filter", "prerouting", &format!("meta length > {NARROW} drop"));
}

in_the_lab! {
    fn the_link_to_the_client() {
        the_sender_is_told(Toward::Client, || narrow_link([("gateway", "outside"), ("router", "wan")]));
    }

    fn the_link_to_the_backend_behind_a_firewall() {
        firewall::raise();
        the_sender_is_told(Toward::Backend, || {
            firewall::forget_connections();
            narrow_link([("gateway", "inside"), ("backend", "eth0")]);
        });
    }

    fn the_route_to_the_client() {
        let routes = ["192.0.2.2 via 198.51.100.1", "2001:db8::2 via 2001:db8:1::1"];
        the_sender_is_told(Toward::Client, || narrow_routes(routes, "router"));
    }

    fn the_route_to_the_backend() {
        the_sender_is_told(Toward::Backend, || narrow_routes(["10.0.0.5 dev inside", "fd00::5 dev inside"], "backend"));
    }
}

//! Offload, in the lab. The scenarios that every path shares are with their subjects.

/// Makes each `fn` a test that runs in a lab of its own.
macro_rules! in_the_lab {
    ($($(#[$doc:meta])* fn $name:ident() $body:block)+) => {$(
        $(#[$doc])*
        #[test]
        #[ignore = "needs root, conntrack, ethtool and nft"]
        fn $name() {
            if lab::enter() $body
        }
    )+};
}

mod declined;
mod firewall;
mod forwarded;
mod host;
mod mtu;
mod operating;
mod quic;
mod taken;
mod traps;
mod upgrades;

use std::net::{IpAddr, SocketAddr};

use crate::harness::*;

const HOST: &str = "shop.test";
/// The gateway's address and the backend's.
const FAMILIES: [(IpAddr, IpAddr); 2] = [
    (IpAddr::V4(lab::GATEWAY), IpAddr::V4(lab::BACKEND)),
    (IpAddr::V6(lab::GATEWAY_V6), IpAddr::V6(lab::BACKEND_V6)),
];

/// A gateway that offloads, and one backend.
struct Site {
    gateway: Gateway,
    backend: Backend,
    address: SocketAddr,
}

impl Site {
    fn new() -> Self {
        Self::between(FAMILIES[0])
    }

    fn between(addresses: (IpAddr, IpAddr)) -> Self {
        Self::with(addresses, &["--offload=all"], |ingress, deployment| yaml![ingress, deployment])
    }

    /// `manifests` may add to the ingress and to the DeploymentConfig.
    fn with(
        (front, back): (IpAddr, IpAddr),
        flags: &[&str],
        manifests: impl Fn(Manifest, Manifest) -> String,
    ) -> Self {
        let backend = Backend::listen((back, 0).into(), 1024);
        let port = free_address().port();
        let ingress = Manifest::ingress("edge").listen([format!(":{port}")]);
        let gateway = Gateway::options().args(flags).start(yaml![
            manifests(ingress, Manifest::deployment("shop", [backend.address])),
            Manifest::route("shop", [Rule::host(HOST).to("shop")]),
        ]);
        Self { gateway, backend, address: (front, port).into() }
    }

    /// Both ends of a connection whose hello has been answered.
    #[track_caller]
    fn link(&self) -> (Peer, Peer) {
        self.link_from(Peer::connect(self.address))
    }

    #[track_caller]
    fn link_from(&self, client: Peer) -> (Peer, Peer) {
        let hello = Hello::to(HOST).bytes();
        client.send(&hello);
        let server = self.backend.accept();
        server.expect(hello);
        server.deliver(b"server hello", &client);
        (client, server)
    }

    /// No byte can pass a stopped process, unless the kernel forwards it.
    #[track_caller]
    fn assert_offloaded(&self, (client, server): &(Peer, Peer)) {
        self.gateway.process.while_stopped(|| exchange(client, server));
    }

    /// Checks that the link works, and that it is the first to be relayed for `reason`.
    #[track_caller]
    fn assert_relayed(&self, (client, server): &(Peer, Peer), reason: &str) {
        exchange(client, server);
        let results = http(self.gateway.admin, "GET", "/metrics").unwrap().body;
        let results: Vec<_> =
            results.lines().filter(|line| line.starts_with("snigate_offload_total")).collect();
        assert_eq!(self.result(reason), 1, "{results:#?}");
        let open = self.gateway.json("/connections");
        assert_eq!(
            open["connections"].as_array().unwrap().iter().filter(|open| open["offloaded"] == false).count(),
            1
        );
    }

    fn result(&self, result: &str) -> u64 {
        self.gateway.metric("snigate_offload_total", &[("result", result)])
    }
}

#[track_caller]
fn exchange(client: &Peer, server: &Peer) {
    for len in [1, 1400, MIB] {
        client.deliver(&noise(len), server);
        server.deliver(&noise(len), client);
    }
}

fn sysctl(machine: &str, name: &str, value: u32) {
    lab::sh(machine, &format!("echo {value} > /proc/sys/net/ipv4/{name}"));
}

/// Adds `rule` to a chain of `kind` at `hook`. [`forget_rules`] removes them all.
fn nft(machine: &str, kind: &str, hook: &str, rule: &str) {
    let chain = format!("chain {kind}_{hook} {{ type {kind} hook {hook} priority 0; {rule}; }}");
    lab::sh(machine, &format!("nft 'table inet lab {{ {chain}; }}'"));
}

fn forget_rules(machine: &str) {
    lab::sh(machine, "nft flush ruleset");
}

/// Runs `action` while neither end can send, so that nothing but the gateway's own resets can end them.
fn while_muted(action: impl FnOnce()) {
    for machine in ["client", "backend"] {
        nft(machine, "filter", "output", "meta l4proto tcp drop");
    }
    action();
    ["client", "backend"].into_iter().for_each(forget_rules);
}

/// One of the counters of `machine`'s network stack, as `nstat` names it.
fn counter(machine: &str, name: &str) -> u64 {
    let output = lab::sh(machine, &format!("nstat --ignore --noupdate --zeros {name}")).stdout;
    output.lines().last().unwrap().split_whitespace().nth(1).unwrap().parse().unwrap()
}

//! What offload needs of its machine, and what it leaves there.

use std::process::Command;

use super::*;
use crate::harness::namespace::confined;

/// How many programs are on the gateway's interfaces, in both directions.
fn programs() -> usize {
    use aya::programs::{SchedClassifier, TcAttachType};
    let on = |interface| {
        [TcAttachType::Ingress, TcAttachType::Egress]
            .map(|hook| SchedClassifier::query_tcx(interface, hook).unwrap().1.len())
    };
    ["outside", "inside"].into_iter().flat_map(on).sum()
}

fn refusal(mut command: Command, flag: &str) -> Output {
    let output = run(command.args(["run", "--admin=off", "--route=a.test=10.0.0.5:1", flag]));
    output.exits(1);
    output
}

in_the_lab! {
    fn three_capabilities_are_enough_and_a_missing_one_is_named() {
        let backend = Backend::manual();
        let options = Gateway::options().relay(RelayPath::Offload).command(confined(",+bpf,+perfmon,+net_admin"));
        options.start(site("shop", HOST, backend.address)).link(HOST, &backend);

        refusal(confined(",+bpf"), "--offload=all").reports("needs CAP_NET_ADMIN and CAP_PERFMON");
        let mut unshared = Command::new("unshare");
        unshared.args(["--map-root-user", "--net", BINARY]);
        refusal(unshared, "--offload=all").reports("user namespace");
    }

    fn an_interface_that_cannot_be_used_is_named() {
        lab::sh("gateway", "ip tuntap add tunnel mode tun");
        refusal(snigate(), "--offload=eth7").reports(r#"there is no interface "eth7""#);
        for name in ["lo", "tunnel"] {
            refusal(snigate(), &format!("--offload={name}")).reports("only on Ethernet");
        }
        assert!(!Site::new().gateway.process.stderr().contains("tunnel"));
    }

    fn other_tc_programs_go_on_seeing_what_is_not_offloaded() {
        lab::sh("gateway", "tc qdisc add dev outside clsact");
        let site = Site::new();
        let link = site.link();
        // Classic BPF that drops everything.
        lab::sh("gateway", "tc filter add dev outside ingress bpf da bytecode '1,6 0 0 2'");
        site.assert_offloaded(&link);
        let refused = lab::socket_for(site.address).connect_timeout(&site.address.into(), std::time::Duration::from_millis(300));
        assert_eq!(refused.unwrap_err().kind(), std::io::ErrorKind::TimedOut);
        drop(site);
        lab::sh("gateway", "tc filter show dev outside ingress").prints("bytecode");
    }

    fn nothing_is_left_after_an_exit_or_a_kill() {
        for signal in [Signal::TERM, Signal::KILL] {
            let mut site = Site::with(FAMILIES[0], &["--offload=all", "--drain-timeout=1ms"], |ingress, deployment| yaml![ingress, deployment]);
            let link = site.link();
            site.assert_offloaded(&link);
            assert_eq!(programs(), 4);
            site.gateway.process.signal(signal);
            site.gateway.process.wait();
            wait_for("the programs to go", 0, programs);
            assert_eq!(lab::sh("gateway", "ss -Htan not src 127.0.0.0/8").stdout, "");
            for end in [link.0, link.1] {
                end.expect_rest("", End::Reset);
            }
        }
    }

    /// The descriptors of the links are then above those of some sockets, and below those of others.
    fn a_kill_resets_every_flow_on_an_interface_that_came_later() {
        firewall::raise();
        let site = Site::new();
        let placeholders = Vec::from_iter((0..5).map(|_| site.link()));
        lab::sh("gateway", "ip link add name docker type bridge");
        site.gateway.wait_for_log("interface=docker");
        drop(placeholders);
        site.gateway.wait_for_outcome("closed", 5);
        lab::sh("gateway", "ip address flush dev inside; ip link set inside master docker
            ip address add 10.0.0.1/24 dev docker; ip link set docker up");
        lab::sh("backend", "ip neighbour flush all");
        let links = Vec::from_iter((0..10).map(|_| site.link()));
        links.iter().for_each(|link| site.assert_offloaded(link));
        while_muted(|| {
            site.gateway.process.signal(Signal::KILL);
            for end in links.into_iter().flat_map(<[Peer; 2]>::from) {
                end.expect_rest("", End::Reset);
            }
        });
    }
}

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
                // After a kill, an end hears of it when it next speaks.
                let has_heard = signal == Signal::KILL && !end.try_send("anyone?");
                assert!(has_heard || end.rest().1 == End::Reset);
            }
        }
    }

    /// It sees none of the closing packets, and would keep each connection for days.
    fn a_stateful_firewall_lets_it_work_and_forgets_it_at_its_end() {
        for hook in ["input", "output"] {
            nft("gateway", "filter", hook, "ct state invalid drop");
        }
        let site = Site::new();
        site.assert_offloaded(&site.link());
        site.gateway.wait_for_outcome("closed", 1);
        wait_until("the firewall to forget", || lab::sh("gateway", "conntrack -L -p tcp --state ESTABLISHED").stdout.lines().all(|line| line.contains("src=127.")));
    }
}

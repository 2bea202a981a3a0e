//! The recipes for backends by name, with a nameserver and a second machine of the test's own.

use std::net::{Ipv4Addr, SocketAddr};

use super::Reader;
use crate::harness::lab::{sh, within};
use crate::harness::namespace::{is_isolated_as_root, on};
use crate::harness::tls::Authority;
use crate::harness::*;

pub const EGRESS: &str = "An egress allowlist";
pub const BROKERS: &str = "Brokers by pattern";

/// The other machine has a public address, which only the test's own namespaces have a route to.
const WIRING: &str = r#"
    mount -t tmpfs tmpfs /run
    echo 'nameserver 127.0.0.1' > /run/resolv.conf
    mount --bind /run/resolv.conf /etc/resolv.conf
    ip netns add far
    ip link add name out type veth peer name eth0 netns far
    ip address add 10.9.0.1/24 dev out
    ip link set out up
    for address in 10.9.0.11/24 10.9.0.12/24 93.184.215.14/32; do ip -n far address add $address dev eth0; done
    ip -n far link set eth0 up
    ip route add 93.184.215.14 via 10.9.0.11
    until ip link show dev out | grep -q 'state UP'; do sleep 0.02; done"#;

const RECORDS: [&str; 6] = [
    "--host-record=www.example.org,93.184.215.14",
    "--host-record=upload.example.org,93.184.215.14",
    "--host-record=example.net,93.184.215.14",
    "--host-record=intranet.example.org,10.9.0.11",
    "--host-record=kafka-1.brokers.internal,10.9.0.11",
    "--host-record=kafka-2.brokers.internal,10.9.0.12",
];

fn nameserver() -> Process {
    sh("gateway", WIRING);
    let flags = ["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--local=/#/"];
    let listen = ["--bind-interfaces", "--listen-address=127.0.0.1"];
    let dnsmasq = Process::spawn(on(None, "dnsmasq").args(flags).args(listen).args(RECORDS));
    wait_until("dnsmasq to listen", || is_listening((Ipv4Addr::LOCALHOST, 53).into()));
    dnsmasq
}

fn far_server(address: &str, body: &str) -> Backend {
    let address: SocketAddr = address.parse().unwrap();
    within("far", || tls::backend_at(address, Authority::generate().server("far.test"), "200 OK", body))
}

#[test]
#[ignore = "needs curl, dnsmasq and root"]
fn an_egress_allowlist() {
    if is_isolated_as_root() {
        let _nameserver = nameserver();
        // Each name that has to be refused leads to a server that would answer.
        let _servers =
            [far_server("93.184.215.14:443", "Example Domain\n"), far_server("10.9.0.11:443", "private\n")];
        Reader::new().follow_recipe(EGRESS);
    }
}

#[test]
#[ignore = "needs curl, dnsmasq and root"]
fn brokers_by_pattern() {
    if is_isolated_as_root() {
        let _nameserver = nameserver();
        let _brokers =
            [far_server("10.9.0.11:9093", "broker 1\n"), far_server("10.9.0.12:9093", "broker 2\n")];
        Reader::new().follow_recipe(BROKERS);
    }
}

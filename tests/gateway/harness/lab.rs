//! Four machines for offload, each a network namespace. The test's own is the gateway's.
//!
//! ```text
//! client ── router ── (outside) gateway (inside) ── backend
//! ```
//!
//! In the lab, the rest of the harness puts clients and backends on those machines by their addresses.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use rustix::thread::move_into_link_name_space;
use socket2::{Domain, Socket, Type};

use super::namespace::on;
use super::{Output, run};

pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 2);
pub const GATEWAY_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 2);
pub const ROUTER: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);
pub const BACKEND: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 5);
pub const BACKEND_V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 5);

/// Each machine has other buffers, and so another window scale.
#[cfg(feature = "offload")]
const WIRING: &str = r#"
    mount -t tmpfs tmpfs /run
    at() { machine=$1; shift; nsenter --net=/run/netns/$machine "$@"; }
    ip netns attach gateway $$
    for machine in client router backend; do ip netns add $machine; at $machine ip link set lo up; done
    for machine in client router gateway backend; do
        at $machine sh -c 'echo 0 > /proc/sys/net/ipv6/conf/default/accept_dad'
    done
    plug() { at $1 sh -ec "ip address add $3/24 dev $2; ip address add $4/64 dev $2; ip link set $2 up"; }
    ip link add name eth0 netns client type veth peer name lan netns router
    ip link add name outside type veth peer name wan netns router
    ip link add name inside type veth peer name eth0 netns backend
    plug client eth0 192.0.2.2 2001:db8::2
    plug router lan 192.0.2.1 2001:db8::1
    plug router wan 198.51.100.1 2001:db8:1::1
    plug gateway outside 198.51.100.2 2001:db8:1::2
    plug gateway inside 10.0.0.1 fd00::1
    plug backend eth0 10.0.0.5 fd00::5
    via() { at $1 ip route add default via $2; at $1 ip route add default via $3; }
    via client 192.0.2.1 2001:db8::1
    via gateway 198.51.100.1 2001:db8:1::1
    via backend 10.0.0.1 fd00::1
    at router sh -ec 'echo 1 > /proc/sys/net/ipv4/ip_forward; echo 1 > /proc/sys/net/ipv6/conf/all/forwarding'
    at client sh -c 'echo 4096 131072 2000000 > /proc/sys/net/ipv4/tcp_rmem'
    at gateway sh -c 'echo 4096 131072 67108864 > /proc/sys/net/ipv4/tcp_rmem'
    for link in client:eth0 router:lan router:wan gateway:outside gateway:inside backend:eth0; do
        until at ${link%:*} ip link show dev ${link#*:} | grep -q 'state UP'; do sleep 0.02; done
    done"#;

static IS_OPEN: AtomicBool = AtomicBool::new(false);

/// Whether the calling test is in the lab. If not, it has been run again in a new one, and has passed.
#[cfg(feature = "offload")]
pub fn enter() -> bool {
    let is_inside = super::namespace::is_isolated_as_root();
    if is_inside {
        sh("gateway", WIRING);
        IS_OPEN.store(true, Relaxed);
    }
    is_inside
}

/// What a backend says first in a [link](super::Gateway::link), since only that has a connection offloaded.
pub fn greeting() -> &'static [u8] {
    if is_open() { b"!" } else { b"" }
}

pub fn is_open() -> bool {
    IS_OPEN.load(Relaxed)
}

#[track_caller]
#[cfg_attr(not(feature = "offload"), allow(dead_code, reason = "only offload has a lab"))]
pub fn sh(machine: &str, script: &str) -> Output {
    let output = run(on((machine != "gateway").then_some(machine), "sh").args(["-ec", script]));
    output.exits(0);
    output
}

/// What `action` opens belongs to `machine`.
pub fn within<T: Send>(machine: &str, action: impl FnOnce() -> T + Send) -> T {
    let namespace = File::open(format!("/run/netns/{machine}")).unwrap();
    let visit = || move_into_link_name_space(namespace.as_fd(), None).map(|()| action());
    thread::scope(|scope| scope.spawn(visit).join().unwrap().unwrap())
}

/// A socket that can listen at `address`, or for the gateway's, connect to it.
pub fn socket_for(address: SocketAddr) -> Socket {
    let open = || Socket::new(Domain::for_address(address), Type::STREAM, None).unwrap();
    match address.ip() {
        IpAddr::V4(GATEWAY) | IpAddr::V6(GATEWAY_V6) => within("client", open),
        IpAddr::V4(BACKEND) | IpAddr::V6(BACKEND_V6) => within("backend", open),
        IpAddr::V4(ROUTER) => within("router", open),
        _ => open(),
    }
}

//! A network namespace of the test's own.
//!
//! Churn fills the TIME_WAIT table, which then makes every `connect` dearer. In a namespace the
//! table can be kept small without touching the machine's settings.

use std::env;
use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use rustix::thread::move_into_link_name_space;

/// Set for the copy of this program that runs inside.
const INSIDE: &str = "LOADTEST_IN_NAMESPACE";

pub const CONGESTION_CONTROL: &str = "/proc/sys/net/ipv4/tcp_congestion_control";

const SETUP: &str = r#"PATH="$PATH:/usr/sbin:/sbin" ip link set lo up &&
echo 2000 > /proc/sys/net/ipv4/tcp_max_tw_buckets && exec "$@""#;

/// The value of `INSIDE` where each proxy has a further namespace, one veth pair away. In a shared one, all would pay
/// for the programs that a gateway attaches and for NAT's connection tracking.
const SPLIT: &str = "split";
const SPLIT_LOAD: Ipv4Addr = Ipv4Addr::new(10, 9, 0, 1);
const SPLIT_SETUP: &str = r#"export PATH="$PATH:/usr/sbin:/sbin"
mount -t tmpfs tmpfs /run
ip link set lo up
ip address add $0/32 dev lo
echo 2000 > /proc/sys/net/ipv4/tcp_max_tw_buckets
exec "$@""#;
/// Its arguments are the new namespace's address, which is also its name, the load's address, and a name for the link.
const HOST_SETUP: &str = r#"ip netns add $0
ip link add name $2 type veth peer name to-load netns $0
ip address add $1 peer $0 dev $2
ip link set $2 up
nsenter --net=/run/netns/$0 sh -ec "
    ip address add $0 peer $1 dev to-load
    ip link set to-load up
    ip link set lo up
    echo $(cat /proc/sys/net/ipv4/tcp_congestion_control) > /proc/sys/net/ipv4/tcp_congestion_control
    echo 2000 > /proc/sys/net/ipv4/tcp_max_tw_buckets""#;
/// Passes each TCP port of the first argument's namespace on to the same port of the second argument.
const NAT_SETUP: &str = r#"nsenter --net=/run/netns/$0 sh -ec "
    cd /proc/sys/net/ipv4
    echo 1 > ip_forward
    echo 0 | tee conf/all/send_redirects > conf/to-load/send_redirects
    nft 'table ip nat {
        chain before { type nat hook prerouting priority dstnat; meta l4proto tcp dnat to $1; }
        chain after { type nat hook postrouting priority srcnat; masquerade; }
    }'""#;

pub fn is_split() -> bool {
    env::var_os(INSIDE).is_some_and(|kind| kind == SPLIT)
}

/// Where the clients and the backends are.
pub fn load_ip() -> Ipv4Addr {
    if is_split() { SPLIT_LOAD } else { Ipv4Addr::LOCALHOST }
}

/// The address for a new proxy. After [`enter_split`], it is that of a new namespace.
pub fn new_host() -> Result<IpAddr> {
    static MADE: AtomicU32 = AtomicU32::new(0);
    if !is_split() {
        return Ok(Ipv4Addr::LOCALHOST.into());
    }
    let number = MADE.fetch_add(1, Relaxed) + 1;
    let host = Ipv4Addr::from_bits(SPLIT_LOAD.to_bits() + number).into();
    set_up(HOST_SETUP, host, &format!("to-proxy{number}")).map(|()| host)
}

/// Sets up the kernel's own NAT to the load in a new namespace, and gives its address.
pub fn new_nat() -> Result<IpAddr> {
    ensure!(is_split(), "it takes part only with --offload");
    let host = new_host()?;
    set_up(NAT_SETUP, host, "").map(|()| host)
}

fn set_up(script: &str, host: IpAddr, link: &str) -> Result<()> {
    let arguments = [&host.to_string(), &SPLIT_LOAD.to_string(), link];
    let output = Command::new("sh").args(["-ec", script]).args(arguments).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

/// Moves this thread to the namespace that has an address from [`new_host`].
pub fn join(host: IpAddr) -> Result<()> {
    if !host.is_loopback() {
        move_into_link_name_space(File::open(format!("/run/netns/{host}"))?.as_fd(), None)?;
    }
    Ok(())
}

/// Like [`enter`], with further namespaces for the proxies. There is no going on without them.
pub fn enter_split<'a>(variables: impl IntoIterator<Item = (&'a str, &'a Path)>) -> Result<()> {
    if is_inside() {
        return Ok(());
    }
    ensure!(rustix::process::geteuid().is_root(), "--offload needs root");
    let mut unshare = Command::new("unshare");
    unshare.args(["--net", "--mount", "sh", "-ec", SPLIT_SETUP, &SPLIT_LOAD.to_string()]);
    start_over(unshare.env(INSIDE, SPLIT).envs(variables))
}

/// Sets it for the run's namespace, and for those that are made from now on.
pub fn set_congestion_control(name: &str) -> Result<()> {
    ensure!(is_inside(), "--congestion-control needs a network namespace");
    fs::write(CONGESTION_CONTROL, name)
        .with_context(|| format!("can't use {name}; it has to be in net.ipv4.tcp_allowed_congestion_control"))
}

pub fn is_inside() -> bool {
    env::var_os(INSIDE).is_some()
}

/// Starts this program over in a new namespace, with `variables` added to its environment.
/// Returns if it is already in one, or, with a warning, if none can be had.
pub fn enter<'a>(variables: impl IntoIterator<Item = (&'a str, &'a Path)>) -> Result<()> {
    if is_inside() {
        return Ok(());
    }
    if !unshare().arg("true").output().is_ok_and(|trial| trial.status.success()) {
        eprintln!(
            "warning: no network namespace (it takes `unshare`, `ip` and user namespaces); \
             connections will cost every contender more"
        );
        return Ok(());
    }
    start_over(unshare().env(INSIDE, "1").envs(variables))
}

fn start_over(unshare: &mut Command) -> Result<()> {
    Err(unshare.arg(env::current_exe()?).args(env::args_os().skip(1)).exec()).context("can't run unshare")
}

fn unshare() -> Command {
    let mut command = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        // Not mapped to root, or the proxies would try to switch to users that don't exist there.
        command.args(["--map-current-user", "--keep-caps"]);
    }
    command.args(["--net", "sh", "-c", SETUP, "sh"]);
    command
}

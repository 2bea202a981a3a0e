//! A network namespace of the test's own.
//!
//! Churn fills the TIME_WAIT table, which then makes every `connect` dearer. In a namespace the
//! table can be kept small without touching the machine's settings.

use std::env;
use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::thread::move_into_link_name_space;

/// Set for the copy of this program that runs inside.
const INSIDE: &str = "LOADTEST_IN_NAMESPACE";

const SETUP: &str = r#"PATH="$PATH:/usr/sbin:/sbin" ip link set lo up &&
echo 2000 > /proc/sys/net/ipv4/tcp_max_tw_buckets && exec "$@""#;

/// The value of `INSIDE` where the proxies have a second namespace, one veth pair away.
const SPLIT: &str = "split";
const PROXY_NAMESPACE: &str = "/run/netns/proxy";
const SPLIT_SETUP: &str = r#"PATH="$PATH:/usr/sbin:/sbin"
mount -t tmpfs tmpfs /run
ip netns add proxy
ip link add name to-proxy type veth peer name to-load netns proxy
end='ip address add $0/24 dev $1; ip link set $1 up; ip link set lo up
    echo 2000 > /proc/sys/net/ipv4/tcp_max_tw_buckets'
sh -ec "$end" 10.9.0.1 to-proxy
nsenter --net=/run/netns/proxy sh -ec "$end" 10.9.0.2 to-load
exec "$@""#;

pub fn is_split() -> bool {
    env::var_os(INSIDE).is_some_and(|kind| kind == SPLIT)
}

/// Where the clients and the backends are.
pub fn load_ip() -> Ipv4Addr {
    if is_split() { Ipv4Addr::new(10, 9, 0, 1) } else { Ipv4Addr::LOCALHOST }
}

pub fn proxy_ip() -> Ipv4Addr {
    if is_split() { Ipv4Addr::new(10, 9, 0, 2) } else { Ipv4Addr::LOCALHOST }
}

/// Moves this thread to where the proxies run.
pub fn join_proxies() -> Result<()> {
    if is_split() {
        move_into_link_name_space(File::open(PROXY_NAMESPACE)?.as_fd(), None)?;
    }
    Ok(())
}

/// Like [`enter`], with a second namespace for the proxies. There is no going on without them.
pub fn enter_split<'a>(variables: impl IntoIterator<Item = (&'a str, &'a Path)>) -> Result<()> {
    if is_inside() {
        return Ok(());
    }
    ensure!(rustix::process::geteuid().is_root(), "--offload needs root");
    let mut unshare = Command::new("unshare");
    unshare.args(["--net", "--mount", "sh", "-ec", SPLIT_SETUP, "sh"]);
    start_over(unshare.env(INSIDE, SPLIT).envs(variables))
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

//! A network and mounts of a test's own, for fixed ports, addresses beyond loopback and small disks.

use std::process::Command;
use std::{env, thread};

use super::Output;

const INSIDE: &str = "TEST_IS_IN_NAMESPACE";
/// EndpointSlices refuse loopback addresses, so `lo` has two more.
const SETUP: &str = r#"PATH=$PATH:/usr/sbin:/sbin
    ip link set lo up
    ip address add 10.7.0.1/24 dev lo
    ip address add fd07::1/128 dev lo nodad
    exec "$0" "$@""#;

/// What runs this program again in namespaces of its own, unless it is in them already.
pub fn rerun() -> Option<Command> {
    if env::var_os(INSIDE).is_some() {
        return None;
    }
    let mut unshare = Command::new("unshare");
    unshare.args(["--map-root-user", "--net", "--mount", "sh", "-ec", SETUP]);
    unshare.arg(env::current_exe().unwrap()).env(INSIDE, "1");
    Some(unshare)
}

/// Whether the calling test is in its namespaces. If not, it has been run again in new ones, and has passed.
pub fn is_isolated() -> bool {
    let Some(mut rerun) = rerun() else { return true };
    // Not by `run`, whose patience a whole test may outlast.
    let ended = rerun.args(["--ignored", "--exact"]).args(thread::current().name()).output().unwrap();
    Output::from(ended).exits(0).prints("1 passed");
    false
}

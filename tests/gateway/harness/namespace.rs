//! A network and mounts of a test's own, for fixed ports, addresses beyond loopback and small disks.

use std::process::Command;
use std::{env, thread};

const INSIDE: &str = "TEST_IS_IN_NAMESPACE";
/// EndpointSlices refuse loopback addresses, so `lo` has two more.
const SETUP: &str = r#"PATH=$PATH:/usr/sbin:/sbin
    ip link set lo up
    ip address add 10.7.0.1/24 dev lo
    ip address add fd07::1/128 dev lo nodad
    exec "$0" "$@""#;

/// Whether the caller is in its namespaces. If not, it has been run again in new ones, and has passed.
pub fn is_isolated() -> bool {
    if env::var_os(INSIDE).is_some() {
        return true;
    }
    let mut unshare = Command::new("unshare");
    unshare.args(["--map-root-user", "--net", "--mount", "sh", "-ec", SETUP]);
    unshare.arg(env::current_exe().unwrap()).args(["--ignored", "--exact"]).args(thread::current().name());
    assert!(unshare.env(INSIDE, "1").status().unwrap().success());
    false
}

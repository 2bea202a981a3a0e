//! A network and mounts of a test's own, for fixed ports, addresses beyond loopback and small disks.

use std::process::Command;
use std::{env, thread};

use super::{BINARY, Output};

const INSIDE: &str = "TEST_IS_IN_NAMESPACE";
/// EndpointSlices refuse loopback addresses, so `lo` has two more.
const SETUP: &str = r#"PATH=$PATH:/usr/sbin:/sbin
    ip link set lo up
    ip address add 10.7.0.1/24 dev lo
    ip address add fd07::1/128 dev lo nodad
    exec "$0" "$@""#;

/// What runs this program again in namespaces of its own, unless it is in them already.
pub fn rerun() -> Option<Command> {
    rerun_with(&["--map-root-user"])
}

fn rerun_with(flags: &[&str]) -> Option<Command> {
    if env::var_os(INSIDE).is_some() {
        return None;
    }
    let mut unshare = Command::new("unshare");
    unshare.args(flags).args(["--net", "--mount", "sh", "-ec", SETUP]);
    unshare.arg(env::current_exe().unwrap()).env(INSIDE, "1");
    Some(unshare)
}

/// Whether the calling test is in its namespaces. If not, it has been run again in new ones, and has passed.
pub fn is_isolated() -> bool {
    is_inside(rerun())
}

/// The same without a user namespace, in which no BPF program could be loaded, and no other user exists.
pub fn is_isolated_as_root() -> bool {
    is_inside(rerun_with(&[]))
}

fn is_inside(rerun: Option<Command>) -> bool {
    let Some(mut rerun) = rerun else { return true };
    // Not by `run`, whose patience a whole test may outlast.
    let ended = rerun.args(["--ignored", "--exact"]).args(thread::current().name()).output().unwrap();
    Output::from(ended).exits(0).prints("1 passed");
    false
}

/// `program` in the namespace of `machine`, or in the gateway's.
pub fn on(machine: Option<&str>, program: &str) -> Command {
    let mut command = Command::new(machine.map_or(program, |_| "nsenter"));
    if let Some(machine) = machine {
        command.args([&format!("--net=/run/netns/{machine}"), program]);
    }
    command.env("PATH", format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap()));
    command
}

/// The binary, with no capability but `capabilities`.
pub fn confined(capabilities: &str) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--inh-caps=-all", &format!("--bounding-set=-all{capabilities}"), BINARY]);
    command
}

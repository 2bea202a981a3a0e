//! A network namespace of the test's own.
//!
//! Churn fills the TIME_WAIT table, which then makes every `connect` dearer. In a namespace the
//! table can be kept small without touching the machine's settings.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

/// Set for the copy of this program that runs inside.
const INSIDE: &str = "LOADTEST_IN_NAMESPACE";

const SETUP: &str = r#"PATH="$PATH:/usr/sbin:/sbin" ip link set lo up &&
echo 2000 > /proc/sys/net/ipv4/tcp_max_tw_buckets && exec "$@""#;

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
    let error = unshare()
        .arg(env::current_exe()?)
        .args(env::args_os().skip(1))
        .env(INSIDE, "1")
        .envs(variables)
        .exec();
    Err(error).context("can't run unshare")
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

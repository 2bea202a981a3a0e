//! Network and process namespaces around the whole run.
//!
//! The run is process 1 in there. However it ends, the kernel ends every gateway and helper with
//! it, and their network devices go too.

use std::env;
use std::path::Path;
use std::process::{self, Command};

use anyhow::{Context, Result, ensure};

const INSIDE: &str = "LOADTEST_IN_SANDBOX";

pub fn is_inside() -> bool {
    env::var_os(INSIDE).is_some() && process::id() == 1
}

/// Runs this program again inside, with `variable` set to `value`, and waits for it.
pub fn rerun(variable: &str, value: &Path) -> Result<()> {
    // Process 1 ignores Ctrl-C, so this one stays outside to take it, and its death is passed in.
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL", "unshare"]);
    if !rustix::process::geteuid().is_root() {
        command.arg("--map-root-user");
    }
    command.args(["--net", "--pid", "--fork", "--kill-child", "--mount-proc"]);
    command.arg(env::current_exe()?).args(env::args_os().skip(1)).env(INSIDE, "1").env(variable, value);
    let status = command.status().context("can't run setpriv, from util-linux")?;
    ensure!(status.success(), "the soak didn't pass ({status})");
    Ok(())
}

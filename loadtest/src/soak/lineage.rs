//! The gateway under test: a line of processes, each upgraded from the one before.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use super::network::Network;
use super::{nameserver, wait_for};
use crate::contender::gateway;

pub const WORKERS: usize = 2;

pub struct Lineage {
    folder: PathBuf,
    admin: SocketAddr,
    pub pid: Pid,
    /// The processes that were upgraded from, oldest first.
    elders: Vec<Pid>,
}

impl Lineage {
    pub fn start(program: &Path, folder: &Path, network: &Network, manifests: &str) -> Result<Self> {
        fs::create_dir(folder.join("config"))?;
        configure(folder, manifests)?;
        let admin = SocketAddr::from((network.gateway, 9901));
        let mut command = network.command(program);
        command.args(["run", "--drain-timeout", "0s", "--workers", &WORKERS.to_string()]);
        command.args(["--admin", &admin.to_string()]);
        command.args(["--nameserver", &format!("{}:{}", network.near, nameserver::PORT)]);
        for name in ["config", "pid-file", "access-log", "state-dir"] {
            command.arg(format!("--{name}")).arg(folder.join(name));
        }
        gateway::remove_variables(&mut command, &["SNIGATE_"]);
        let log = File::create(folder.join("gateway.log"))?;
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let mut child = command.spawn().with_context(|| format!("can't run {}", program.display()))?;
        let lineage = Self { folder: folder.into(), admin, pid: Pid::from_child(&child), elders: Vec::new() };
        wait_for("the gateway to be ready", || {
            ensure!(child.try_wait()?.is_none(), "the gateway ended at its start");
            Ok(lineage.get("/readyz").is_ok())
        })?;
        Ok(lineage)
    }

    pub fn configure(&self, manifests: &str) -> Result<()> {
        configure(&self.folder, manifests)
    }

    pub fn get(&self, path: &str) -> Result<String> {
        let body = gateway::get(self.admin, path).with_context(|| format!("can't get {path}"))?;
        body.with_context(|| format!("{path} was refused"))
    }

    pub fn upgrade(&mut self) -> Result<()> {
        // The old process keeps the file that it has open, so each gets a log of its own.
        fs::rename(self.access_log(), self.elder_log(self.elders.len()))?;
        let old = self.pid;
        self.elders.push(old);
        kill_process(old, Signal::USR2)?;
        wait_for("the upgrade", || {
            let text = fs::read_to_string(self.folder.join("pid-file"))?;
            self.pid = text.trim().parse().ok().and_then(Pid::from_raw).unwrap_or(old);
            Ok(self.pid != old)
        })
    }

    /// Expects the old processes to end cleanly, as they must once their connections have.
    pub fn bury_elders(&self) -> Result<()> {
        self.elders.iter().try_for_each(|&pid| bury(pid))
    }

    pub fn stop(&self) -> Result<()> {
        kill_process(self.pid, Signal::TERM)?;
        bury(self.pid)
    }

    /// The log of the process that is serving.
    pub fn access_log(&self) -> PathBuf {
        self.folder.join("access-log")
    }

    pub fn access_logs(&self) -> Vec<PathBuf> {
        (0..self.elders.len()).map(|index| self.elder_log(index)).chain([self.access_log()]).collect()
    }

    fn elder_log(&self, index: usize) -> PathBuf {
        self.folder.join(format!("access-log.{index}"))
    }
}

fn configure(folder: &Path, manifests: &str) -> Result<()> {
    let draft = folder.join("draft.yaml");
    fs::write(&draft, manifests)?;
    Ok(fs::rename(draft, folder.join("config/routes.yaml"))?)
}

/// Orphans fall to this process, so each gateway is its child once the one before has ended.
fn bury(pid: Pid) -> Result<()> {
    wait_for("a gateway to drain and end", || match waitpid(Some(pid), WaitOptions::NOHANG) {
        Ok(Some((_, status))) => {
            ensure!(status.exit_status() == Some(0), "a gateway ended with {status:?}");
            Ok(true)
        }
        Ok(None) => Ok(false),
        // Its parent saw it end.
        Err(_) => Ok(!Path::new(&format!("/proc/{pid}")).exists()),
    })
}

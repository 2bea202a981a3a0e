//! The gateway under test: a line of processes, each upgraded from the one before.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use super::network::Network;
use super::{nameserver, wait_for};
use crate::contender::gateway;

pub const WORKERS: usize = 2;

pub struct Lineage {
    folder: PathBuf,
    pub admin: SocketAddr,
    pub pid: Pid,
}

impl Lineage {
    pub fn start(
        program: &Path,
        folder: &Path,
        network: &Network,
        manifests: &str,
        offload: bool,
    ) -> Result<Self> {
        fs::create_dir(folder.join("config"))?;
        configure(folder, manifests)?;
        let admin = SocketAddr::from((network.gateway, 9901));
        let mut command = network.command(program);
        command.args(["run", "--drain-timeout", "0s", "--workers", &WORKERS.to_string()]);
        command.args(["--admin", &admin.to_string()]);
        command.args(["--nameserver", &format!("{}:{}", network.near, nameserver::PORT)]);
        command.args(offload.then_some("--offload=all"));
        for name in ["config", "pid-file", "access-log", "state-dir"] {
            command.arg(format!("--{name}")).arg(folder.join(name));
        }
        gateway::remove_variables(&mut command, &["SNIGATE_"]);
        // With the usual two attempts, a lossy network alone would fail a lookup in a long run.
        command.env("RES_OPTIONS", "timeout:1 attempts:5");
        let log = File::create(folder.join("gateway.log"))?;
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let mut child = command.spawn().with_context(|| format!("can't run {}", program.display()))?;
        let lineage = Self { folder: folder.into(), admin, pid: Pid::from_child(&child) };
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

    /// Expects the old process to end cleanly, whatever connections are open.
    pub fn upgrade(&mut self) -> Result<()> {
        let old = self.pid;
        kill_process(old, Signal::USR2)?;
        wait_for("the upgrade", || {
            let text = fs::read_to_string(self.folder.join("pid-file"))?;
            self.pid = text.trim().parse().ok().and_then(Pid::from_raw).unwrap_or(old);
            Ok(self.pid != old)
        })?;
        bury(old)
    }

    /// Waits until the kernel's tables of tuples are empty. Gives how many connections were offloaded, and of how many.
    pub fn offloaded_at_rest(&self) -> Result<(u64, u64)> {
        wait_for("every flow to be freed", || {
            let metrics = self.get("/metrics")?;
            Ok(["\nsnigate_offload_flows 0\n", "\nsnigate_quic_offload_flows 0\n"]
                .iter()
                .all(|line| metrics.contains(line)))
        })?;
        let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", self.pid))?.flatten();
        let facts = descriptors.filter_map(|entry| fs::read_to_string(entry.path()).ok());
        let hash_maps: Vec<_> = facts.filter(|facts| facts.contains("map_type:\t1\n")).collect();
        ensure!(!hash_maps.is_empty(), "no table of tuples");
        for hash_map in hash_maps {
            let id = hash_map
                .lines()
                .find_map(|line| line.strip_prefix("map_id:\t"))
                .context("a map without an id")?;
            let dump = Command::new("/usr/sbin/bpftool").args(["--json", "map", "dump", "id", id]).output();
            let entries = String::from_utf8(dump.context("can't run bpftool")?.stdout)?;
            ensure!(entries.trim() == "[]", "entries are left in the kernel: {entries}");
        }
        gateway::offloaded(self.admin)
    }

    pub fn stop(&self) -> Result<()> {
        kill_process(self.pid, Signal::TERM)?;
        bury(self.pid)
    }

    pub fn access_log(&self) -> PathBuf {
        self.folder.join("access-log")
    }
}

fn configure(folder: &Path, manifests: &str) -> Result<()> {
    let draft = folder.join("draft.yaml");
    fs::write(&draft, manifests)?;
    Ok(fs::rename(draft, folder.join("config/routes.yaml"))?)
}

/// Orphans fall to this process, so each gateway is its child once the one before has ended.
fn bury(pid: Pid) -> Result<()> {
    wait_for("a gateway to end", || match waitpid(Some(pid), WaitOptions::NOHANG) {
        Ok(Some((_, status))) => {
            ensure!(status.exit_status() == Some(0), "a gateway ended with {status:?}");
            Ok(true)
        }
        Ok(None) => Ok(false),
        // Its parent saw it end.
        Err(_) => Ok(!Path::new(&format!("/proc/{pid}")).exists()),
    })
}

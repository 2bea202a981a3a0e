//! How long an upgrade takes to move many connections.

use std::fs;
use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::{Bench, Running, while_pinging};
use crate::contender::gateway;
use crate::load::{Operation, Pace};
use crate::workload::hold;

const UPGRADES: usize = 5;
const PATIENCE: Duration = Duration::from_secs(60);

/// The process that serves, which is no child of ours after an upgrade.
struct Main(Pid);

impl Drop for Main {
    fn drop(&mut self) {
        let _ = kill_process(self.0, Signal::KILL);
    }
}

pub fn moving(bench: &Bench, connections: usize) -> Result<()> {
    // With several routes, the last places are kept for those that have few connections.
    let Running { mut contender, admin, .. } = bench.start(1, 1)?;
    let mut main = Main(serving(admin)?.0);
    let mut load = contender.load()?;
    hold(&mut load, connections)?;
    println!("upgrades with {connections} open connections");
    for _ in 0..UPGRADES {
        let old = main.0;
        let started = Instant::now();
        let (took, slowest) = while_pinging(&mut load, || {
            kill_process(old, Signal::USR2)?;
            while fs::read_to_string(format!("/proc/{old}/status"))
                .is_ok_and(|status| !status.contains("State:\tZ"))
            {
                ensure!(started.elapsed() < PATIENCE, "the old process stays");
                thread::sleep(Duration::from_millis(2));
            }
            Ok(started.elapsed())
        })?;
        let open;
        (main.0, open) = serving(admin)?;
        ensure!(open == connections as u64, "the new process has {open} connections");
        println!("  signal to exit {took:.0?}; slowest round trip {slowest:.0?}");
    }
    // Each connection has to carry a checked exchange.
    load.run(Operation::Exchange, connections, Pace::Count(connections))?;
    load.close()
}

/// Which process answers, and how many connections it has.
fn serving(admin: SocketAddr) -> Result<(Pid, u64)> {
    let status: Value = serde_json::from_str(&gateway::get(admin, "/status?limit=0")?.context("no status")?)?;
    let pid = status["pid"].as_i64().and_then(|pid| Pid::from_raw(pid as i32));
    pid.zip(status["activeConnections"].as_u64()).context("a status without a pid")
}

//! The machine that the test runs on: its cores, its limits, and what `/proc` says.

pub mod machine;
pub mod namespace;
pub mod usage;

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::Serialize;

/// Who runs where.
#[derive(Clone, Copy, Serialize)]
pub struct Cores {
    pub load: usize,
    pub proxy: usize,
}

impl Cores {
    /// Takes the first two cores that this process may use, and moves it to the load's.
    pub fn claim() -> Result<Self> {
        let allowed = sched_getaffinity(None)?;
        let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        let load = cores.next().context("no usable core")?;
        let proxy = cores.next().unwrap_or_else(|| {
            eprintln!("warning: only one core, so rates and latencies say little about the proxy");
            load
        });
        pin(load)?;
        Ok(Self { load, proxy })
    }
}

pub fn pin(core: usize) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(core);
    sched_setaffinity(None, &set).with_context(|| format!("can't move to core {core}"))
}

/// Raises the file limit as far as it goes, for child processes too, and returns it.
pub fn raise_file_limit() -> Result<u64> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    Ok(maximum.unwrap_or(u64::MAX))
}

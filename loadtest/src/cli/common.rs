//! The options and steps that every measuring command shares.

use std::fs;
use std::io::{self, Write};
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::contender::{Entry, gateway};
use crate::host::machine::Machine;
use crate::host::{self, Cores, namespace};
use crate::report::{Report, Table};
use crate::rounds;
use crate::workload::{Turn, WIDTH, Workload};

/// Also carries the path of the binary that was built into the namespace.
pub const SNIGATE_VARIABLE: &str = "LOADTEST_SNIGATE";

/// What to measure, and where.
#[derive(clap::Args)]
pub struct Subject {
    /// The snigate binary to measure [default: build this workspace's, as for the packages]
    #[arg(long, value_name = "PATH", env = SNIGATE_VARIABLE)]
    snigate: Option<PathBuf>,

    /// Stay in the current network namespace
    #[arg(long)]
    no_namespace: bool,
}

#[derive(clap::Args)]
pub struct Common {
    #[command(flatten)]
    pub subject: Subject,

    /// How many turns each contender gets at each workload
    #[arg(long, value_name = "N", default_value = "20")]
    rounds: NonZeroUsize,

    /// The length of a turn, such as 250ms or 2s
    #[arg(long, value_name = "TIME", default_value = "250ms", value_parser = parse_time)]
    turn: Duration,

    /// Start N connections or round trips a second, and time each from when it was due
    #[arg(long, value_name = "N")]
    rate: Option<NonZeroU32>,

    /// Write results.json and chart.svg into this folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

impl Subject {
    pub fn snigate(&self) -> Result<PathBuf> {
        self.snigate_with(false)
    }

    pub fn snigate_with(&self, offload: bool) -> Result<PathBuf> {
        self.snigate.clone().map_or_else(|| gateway::build(offload), Ok)
    }

    /// Moves into a network namespace, which starts the program over, and onto the load's core.
    pub fn isolate(&self, snigate: Option<&Path>) -> Result<Cores> {
        if !self.no_namespace {
            namespace::enter(snigate.map(|path| (SNIGATE_VARIABLE, path)))?;
        }
        Cores::claim()
    }
}

impl Common {
    /// Plays all rounds and reports on them.
    pub fn measure(
        &self,
        entries: &[Entry],
        workloads: &[Workload],
        idle_connections: usize,
        cores: Option<Cores>,
    ) -> Result<()> {
        if cfg!(debug_assertions) {
            eprintln!("warning: this generator is a debug build, and slow; use --release");
        }
        // HAProxy is the hungriest: two sockets for each connection, and pipes for a quarter.
        let needed = (capacity(idle_connections) * 5 / 2 + 100) as u64;
        let limit = host::raise_file_limit()?;
        ensure!(
            limit >= needed,
            "the file limit is {limit}, and {needed} is needed; raise it, or lower --idle-connections"
        );
        if let Some(out) = &self.out {
            fs::create_dir_all(out).with_context(|| format!("can't make {}", out.display()))?;
        }

        let turn = Turn { length: self.turn, rate: self.rate.map(NonZeroU32::get), idle_connections };
        let results = rounds::play(entries, workloads, self.rounds.get(), turn)?;
        let report = Report::new(Machine::describe(cores), turn, entries, &results);
        if let Some(out) = &self.out {
            report.save(out)?;
        }
        Ok(write!(io::stdout(), "{}", Table(&report))?)
    }
}

/// How many connections a proxy must have room for, counting those that it is still closing.
pub fn capacity(idle_connections: usize) -> usize {
    idle_connections + 4 * WIDTH
}

pub fn parse_time(text: &str) -> Result<Duration, &'static str> {
    [("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("h", 3600.0)]
        .into_iter()
        .find_map(|(unit, seconds)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * seconds))
        .filter(|seconds| (0.01..=86_400.0).contains(seconds))
        .map(Duration::from_secs_f64)
        .ok_or("expected a time from 10ms to 24h, such as 250ms, 2s or 20m")
}

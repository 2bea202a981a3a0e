//! How evenly workers share connections.

use std::time::Duration;

use anyhow::Result;

use super::{Bench, Running};
use crate::load::{Operation, Pace, Script};
use crate::workload::WIDTH;

pub fn share_load(bench: &Bench, workers: usize) -> Result<()> {
    let Running { mut contender, family, .. } = bench.start(10, workers)?;
    let mut load = contender.load()?;
    let count = load.run(Operation::Connect(Script::Visit), WIDTH, Pace::Flat(Duration::from_secs(3)))?.len();
    load.close()?;
    let times = family.cpu_of_threads("worker-");
    let total: Duration = times.iter().sum();
    let shares: Vec<_> =
        times.iter().map(|time| format!("{:.1}%", 100.0 * time.div_duration_f64(total))).collect();
    println!("{workers} workers, {count} connections");
    println!("  shares of CPU time      {}", shares.join(", "));
    Ok(())
}

//! What idle connections cost, up to the limit on open files.

use std::time::Duration;

use anyhow::Result;

use super::{Bench, Running};
use crate::meter::measure;
use crate::workload::hold;

const STEPS: usize = 4;
/// The ports of one address; both legs of each connection need one.
const MOST: usize = 24_000;
/// A connection's one early timer, which turns keepalive on, has fired by then.
const SETTLE: Duration = Duration::from_secs(2);
const WATCH: Duration = Duration::from_secs(5);

pub fn up_to(bench: &Bench, file_limit: u64) -> Result<()> {
    let Running { mut contender, family, .. } = bench.start(1, 1)?;
    // The gateway keeps a few descriptors back for other uses.
    let step = (file_limit as usize / 2 * 90 / 100).min(MOST) / STEPS;
    let mut load = contender.load()?;
    hold(&mut load, 1)?;
    println!("idle connections, with a file limit of {file_limit}");
    let mut before = family.footprint()?;
    for total in (1..=STEPS).map(|steps| steps * step) {
        hold(&mut load, step)?;
        load.wait(SETTLE)?;
        let after = family.footprint()?;
        let bytes = (after.resident_bytes as f64 - before.resident_bytes as f64) / step as f64;
        let descriptors = (after.descriptors - before.descriptors) as f64 / step as f64;
        println!("  up to {total:<17} {bytes:.0} B and {descriptors:.2} descriptors each");
        before = after;
    }
    let ((), spent) = measure(Some(&family), || load.wait(WATCH))?;
    println!("  CPU time in {WATCH:?}          {:.1?}", spent.proxy.unwrap_or_default());
    load.close()
}

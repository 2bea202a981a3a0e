//! What a flood of distinct names leaves in memory, and whether it pushes out the names that are in use.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

use super::{Bench, MIB, Running};
use crate::backend::MOST_ADDRESSES;
use crate::contender::{Contender, gateway};
use crate::host::usage::Family;
use crate::load::{Names, Operation, Pace, Script};
use crate::meter::measure;
use crate::names::{Answers, Dial, Routes, STEADY};
use crate::workload::WIDTH;

/// How many new names come in one go. The steady names have their turns in between, so this divides their periods.
const BATCH: usize = 1000;
/// How many times the resident size is shown on the way.
const READINGS: usize = 10;

pub fn of_names(bench: &Bench, count: usize, answers: Answers) -> Result<()> {
    let routes = Routes::wildcards(1, Dial::Flooded { answers, warm_up: 0 });
    let mut running = bench.start_with(routes, 1)?;
    let length = answers.name(0).len();
    match answers {
        Answers::Usual => println!("\n{count} names of {length} bytes, all with the same address"),
        Answers::Worst => {
            println!("\n{count} names of {length} bytes, each with {MOST_ADDRESSES} addresses of its own")
        }
    }
    flood_and_report(&mut running, count, answers)
        .map_err(|error| anyhow!("the flood failed: {error:#}{}", running.contender.last_words()))
}

fn flood_and_report(running: &mut Running, count: usize, answers: Answers) -> Result<()> {
    let Running { contender, family, admin } = running;
    // Twice, since a name that has been asked for once isn't in steady use.
    for steady in STEADY.iter().chain(&STEADY) {
        visit(contender, Names::Listed(vec![steady.name.into()]), 1)?;
    }
    let before = contender.lookups().context("no nameserver")?;
    println!("  resident before       {:.1} MiB", resident(family)?);
    print!("  on the way           ");
    let ((), spent) = measure(Some(family), || flood(contender, family, count, answers))?;
    let after = contender.lookups().context("no nameserver")?;
    let lookups = after.all - before.all;
    ensure!(lookups >= count, "only {lookups} names were looked up");

    println!("  at the peak           {:.1} MiB", family.peak_resident_bytes()? as f64 / MIB);
    println!("  after                 {:.1} MiB", resident(family)?);
    for path in ["/metrics", "/status"] {
        let start = Instant::now();
        let body = gateway::get(*admin, path)?.with_context(|| format!("{path} was refused"))?;
        let took = start.elapsed();
        let peak = family.peak_resident_bytes()? as f64 / MIB;
        println!("  then {path:<16} {} bytes in {took:.0?}, and the peak is {peak:.1} MiB", body.len());
    }
    let each = spent.proxy.unwrap_or(Duration::ZERO).div_f64(count as f64);
    println!("  took                  {:.1?}, and {each:.0?} of CPU for each name", spent.wall);
    for (at, steady) in STEADY.iter().enumerate().filter(|(_, steady)| steady.period <= count) {
        let label = format!("used once in {}", steady.period);
        let again = after.steady[at] - before.steady[at];
        println!("  {label:<21} looked up again for {again} of {} connections", count / steady.period);
    }
    Ok(())
}

fn flood(contender: &mut Contender, family: &Family, count: usize, answers: Answers) -> Result<()> {
    for done in (0..count).step_by(BATCH) {
        let total = count.min(done + BATCH);
        visit(contender, Names::New(answers), total - done)?;
        for steady in STEADY.iter().filter(|steady| total.is_multiple_of(steady.period)) {
            visit(contender, Names::Listed(vec![steady.name.into()]), 1)?;
        }
        if total * READINGS / count > done * READINGS / count {
            print!(" {:.1}", resident(family)?);
            io::stdout().flush()?;
        }
    }
    println!(" MiB");
    Ok(())
}

fn visit(contender: &mut Contender, names: Names, connections: usize) -> Result<()> {
    contender.target.names = names;
    let mut load = contender.load()?;
    load.run(Operation::Connect(Script::Visit), WIDTH, Pace::Count(connections))?;
    load.close()
}

/// In MiB.
fn resident(family: &Family) -> Result<f64> {
    Ok(family.footprint()?.resident_bytes as f64 / MIB)
}

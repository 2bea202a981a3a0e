//! Short turns in shuffled order, so that a machine's drift hits every contender alike.

use std::io::{self, IsTerminal};

use anyhow::{Result, anyhow};
use rand::seq::SliceRandom;

use crate::contender::{Contender, Entry};
use crate::figure::Sample;
use crate::workload::{self, Turn, Workload};

/// Memory hardly varies, and each idle turn restarts its proxy.
const IDLE_ROUNDS: usize = 3;

/// All turns of one workload.
pub struct Results {
    pub workload: Workload,
    /// By contender, in the order of entry, and then by round.
    pub samples: Vec<Vec<Sample>>,
}

/// Starts every entry, and keeps them all running through all workloads.
pub fn play(entries: &[Entry], workloads: &[Workload], rounds: usize, turn: Turn) -> Result<Vec<Results>> {
    let mut contenders = Vec::new();
    for entry in entries {
        eprintln!("starting {}", entry.name);
        let mut contender = entry.start()?;
        attempt(&mut contender, "its first connections", workload::visit_every_route)?;
        contenders.push(contender);
    }
    // Idle goes last, since it leaves the proxies restarted and cold.
    let mut workloads = workloads.to_vec();
    workloads.sort_by_key(|&workload| workload == Workload::Idle);
    workloads.into_iter().map(|workload| play_one(&mut contenders, workload, rounds, turn)).collect()
}

fn play_one(contenders: &mut [Contender], workload: Workload, rounds: usize, turn: Turn) -> Result<Results> {
    let take_turn = |contender: &mut Contender, turn| {
        attempt(contender, workload.name(), |contender| workload.run(contender, turn))
    };
    let rounds = if workload == Workload::Idle {
        rounds.min(IDLE_ROUNDS)
    } else {
        // Not counted: it grows the pools and buffers that this workload needs.
        for contender in contenders.iter_mut() {
            take_turn(contender, Turn { length: turn.length / 2, ..turn })?;
        }
        rounds
    };

    let mut samples = vec![Vec::new(); contenders.len()];
    let mut order: Vec<usize> = (0..contenders.len()).collect();
    for round in 1..=rounds {
        order.shuffle(&mut rand::rng());
        for &index in &order {
            samples[index].push(take_turn(&mut contenders[index], turn)?);
        }
        show_progress(workload, round, rounds);
    }
    Ok(Results { workload, samples })
}

/// Adds to a failure whose it was, and what the proxy had to say.
fn attempt<T>(
    contender: &mut Contender,
    what: &str,
    work: impl FnOnce(&mut Contender) -> Result<T>,
) -> Result<T> {
    work(contender).map_err(|error| {
        anyhow!("{} failed in {what}: {error:#}{}", contender.entry.name, contender.last_words())
    })
}

fn show_progress(workload: Workload, round: usize, rounds: usize) {
    let line = format!("{}: round {round} of {rounds}", workload.name());
    if io::stderr().is_terminal() && round < rounds {
        eprint!("{line}\r");
    } else if round == rounds || round.is_multiple_of(5) {
        eprintln!("{line}");
    }
}

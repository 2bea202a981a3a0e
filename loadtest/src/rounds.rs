//! Short turns in shuffled order, so that a machine's drift hits every contender alike.

use std::io::{self, IsTerminal};

use anyhow::{Result, anyhow};
use rand::seq::SliceRandom;

use crate::contender::{Contender, Entry, Role, gateway};
use crate::figure::{Figure, Sample};
use crate::host::namespace;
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
        attempt(contender, workload.name(), |contender| {
            // An idle turn starts a new process, with new counters.
            let Some(admin) = contender.offloading.filter(|_| workload != Workload::Idle) else {
                return workload.run(contender, turn);
            };
            let before = gateway::offloaded(admin)?;
            let mut sample = workload.run(contender, turn)?;
            let after = gateway::offloaded(admin)?;
            sample
                .push((Figure::OFFLOADED, 100.0 * (after.0 - before.0) as f64 / (after.1 - before.1) as f64));
            Ok(sample)
        })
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
    if let Some(direct) = contenders.iter().position(|one| one.entry.role() == Role::Direct)
        && namespace::is_split()
    {
        take_out_the_load(&mut samples, direct);
    }
    Ok(Results { workload, samples })
}

/// Leaves of each CPU cost what is beyond the direct connection's in the same round, and adds the same for p50.
fn take_out_the_load(samples: &mut [Vec<Sample>], direct: usize) {
    let alone = samples[direct].clone();
    for (rounds, _) in samples.iter_mut().zip(0..).filter(|(_, contender)| *contender != direct) {
        for (sample, alone) in rounds.iter_mut().zip(&alone) {
            for &(figure, base) in alone {
                let Some(at) = sample.iter().position(|(other, _)| *other == figure) else { continue };
                if figure == Figure::P50 {
                    sample.insert(at, (Figure::ADDED_P50, sample[at].1 - base));
                } else if figure.key == Figure::CPU_PER_GIB.key {
                    sample[at].1 -= base;
                }
            }
        }
    }
    for sample in &mut samples[direct] {
        sample.retain(|(figure, _)| figure.key != Figure::CPU_PER_GIB.key);
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_loads_own_cost_is_taken_out_round_by_round() {
        let turn =
            |cpu, p50| vec![(Figure::CPU_PER_CONNECTION, cpu), (Figure::P50, p50), (Figure::RATE, 7.0)];
        let mut samples =
            [vec![turn(150.0, 30.0), turn(260.0, 45.0)], vec![turn(100.0, 20.0), turn(200.0, 40.0)]];
        take_out_the_load(&mut samples, 1);
        let second = [
            (Figure::CPU_PER_CONNECTION, 60.0),
            (Figure::ADDED_P50, 5.0),
            (Figure::P50, 45.0),
            (Figure::RATE, 7.0),
        ];
        assert_eq!(samples[0][1], second);
        assert_eq!(samples[1][0], [(Figure::P50, 20.0), (Figure::RATE, 7.0)]);
    }
}

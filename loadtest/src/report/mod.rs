//! Turns samples into medians and ratios. The JSON file is this module's types as they are.

mod chart;
mod table;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;

pub use self::table::Table;
use crate::contender::{Entry, Kind, Role};
use crate::figure::{Figure, Sample};
use crate::host::machine::Machine;
use crate::rounds::Results;
use crate::stats::{self, Spread};
use crate::workload::{Turn, Workload};

#[derive(Serialize)]
pub struct Report {
    command: Vec<String>,
    machine: Machine,
    turn_seconds: f64,
    rate: Option<u32>,
    idle_connections: usize,
    contenders: Vec<Participant>,
    workloads: Vec<Section>,
}

#[derive(Serialize)]
struct Participant {
    name: String,
    role: Role,
    version: Option<String>,
    flags: Vec<String>,
    baseline: Option<String>,
}

#[derive(Serialize)]
struct Section {
    workload: Workload,
    rounds: usize,
    figures: Vec<Comparison>,
}

/// One figure across all contenders that have it.
#[derive(Serialize)]
struct Comparison {
    #[serde(flatten)]
    figure: Figure,
    best_peer: Option<String>,
    scores: Vec<Score>,
}

#[derive(Serialize)]
struct Score {
    contender: String,
    #[serde(skip)]
    role: Role,
    value: Spread,
    to_best_peer: Option<Spread>,
    to_baseline: Option<Spread>,
    by_round: Vec<f64>,
}

impl Report {
    pub fn new(machine: Machine, turn: Turn, entries: &[Entry], results: &[Results]) -> Self {
        Self {
            command: std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect(),
            machine,
            turn_seconds: turn.length.as_secs_f64(),
            rate: turn.rate,
            idle_connections: turn.idle_connections,
            contenders: entries.iter().map(Participant::new).collect(),
            workloads: results.iter().map(|results| Section::new(entries, results)).collect(),
        }
    }

    /// Writes `results.json` and `chart.svg`.
    pub fn save(&self, folder: &Path) -> Result<()> {
        let json = serde_json::to_string_pretty(self)? + "\n";
        for (name, text) in [("results.json", json), ("chart.svg", chart::Chart(self).to_string())] {
            let path = folder.join(name);
            fs::write(&path, text).with_context(|| format!("can't write {}", path.display()))?;
            eprintln!("wrote {}", path.display());
        }
        Ok(())
    }

    /// The machine and the pace, in one line.
    fn conditions(&self) -> String {
        let Machine { cpu, cpu_count, kernel, congestion_control, .. } = &self.machine;
        let turn = self.turn_seconds;
        let pace = self.rate.map(|rate| format!(" at {rate} a second")).unwrap_or_default();
        format!("{cpu}, {cpu_count} CPUs, Linux {kernel} with {congestion_control}; turns of {turn} s{pace}")
    }

    fn versions(&self) -> String {
        let mut versions: Vec<_> = self.contenders.iter().filter_map(|one| one.version.as_deref()).collect();
        versions.dedup();
        versions.join("; ")
    }
}

impl Participant {
    fn new(entry: &Entry) -> Self {
        Self {
            name: entry.name.clone(),
            role: entry.role(),
            version: entry.version(),
            flags: match &entry.kind {
                Kind::Gateway(gateway, _) => gateway.flags.clone(),
                _ => Vec::new(),
            },
            baseline: entry.baseline.clone(),
        }
    }
}

impl Section {
    fn new(entries: &[Entry], results: &Results) -> Self {
        // A contender without a process has only some of the figures.
        let fullest = results.samples.iter().flatten().max_by_key(|sample| sample.len());
        let figures = fullest.into_iter().flatten().map(|(figure, _)| *figure);
        Self {
            workload: results.workload,
            rounds: results.samples.first().map_or(0, Vec::len),
            figures: figures.map(|figure| Comparison::new(figure, entries, &results.samples)).collect(),
        }
    }
}

impl Comparison {
    fn new(figure: Figure, entries: &[Entry], samples: &[Vec<Sample>]) -> Self {
        let series = |rounds: &Vec<Sample>| -> Vec<f64> {
            let found = rounds.iter().flatten().filter(|(other, _)| *other == figure);
            found.map(|(_, value)| *value).collect()
        };
        let all: Vec<_> = entries.iter().zip(samples.iter().map(series)).collect();
        let (peers, their_series): (Vec<&Entry>, Vec<&[f64]>) = all
            .iter()
            .filter(|(entry, _)| figure.ranked && entry.role() == Role::Peer)
            .map(|(entry, series)| (*entry, &series[..]))
            .unzip();
        let best_peer = stats::lowest(&their_series).map(|index| peers[index].name.clone());

        let ratio = |series: &[f64], name: Option<&String>| {
            let (_, reference) = all.iter().find(|(entry, _)| Some(&entry.name) == name)?;
            Spread::of_ratios(series, reference).filter(|_| figure.ranked)
        };
        let scores = all.iter().filter_map(|(entry, series)| {
            Some(Score {
                contender: entry.name.clone(),
                role: entry.role(),
                value: Spread::of(series.iter().copied())?,
                to_best_peer: ratio(series, best_peer.as_ref()),
                to_baseline: ratio(series, entry.baseline.as_ref()),
                by_round: series.clone(),
            })
        });
        Self { figure, scores: scores.collect(), best_peer }
    }

    fn score(&self, contender: &str) -> Option<&Score> {
        self.scores.iter().find(|score| score.contender == contender)
    }
}

/// Three digits or so, which is all that a measurement here is good for.
fn quantity(value: f64, unit: &str) -> String {
    let decimals = match value.abs() {
        100.0.. => 0,
        10.0.. => 1,
        _ => 2,
    };
    let gap = if unit.starts_with(char::is_alphabetic) { " " } else { "" };
    format!("{value:.decimals$}{gap}{unit}")
}

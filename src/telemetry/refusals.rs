//! The latest refused connections, kept so that a flood of one kind doesn't push out the others.

use std::collections::VecDeque;

use super::outcome::Outcome;
use super::record::Record;

const KEPT: usize = 50;

/// Oldest first.
#[derive(Default)]
pub struct Refusals(VecDeque<Record>);

impl Refusals {
    /// When full, drops the oldest record of the commonest outcome, preferring one with the new record's name.
    pub fn push(&mut self, new: Record) {
        if self.0.len() == KEPT {
            let kind = |record: &Record| record.outcome.map_or(0, |outcome| outcome as usize);
            let mut counts = [0; Outcome::ALL.len()];
            for record in self.0.iter().chain([&new]) {
                counts[kind(record)] += 1;
            }
            let most = counts.iter().max().copied();
            let is_common = |record: &Record| Some(counts[kind(record)]) == most;
            let repeated = self.0.iter().position(|record| is_common(record) && record.sni == new.sni);
            self.0.remove(repeated.or_else(|| self.0.iter().position(is_common)).unwrap_or(0));
        }
        self.0.push_back(new);
    }

    pub fn newest_first(&self) -> Vec<Record> {
        self.0.iter().rev().cloned().collect()
    }
}

//! The figures of a finished run, and whether they pass.

use std::fmt;
use std::time::Duration;

use super::holdings::Holdings;
use super::ledger::Entries;
use super::lineage::WORKERS;
use super::outcomes::Outcomes;

/// What an allocator may keep after a peak that the warm-up didn't reach.
const MEMORY_SLACK_KIB: u64 = 2048;

/// Each worker keeps up to four spare pipes of each of two sizes.
const SPARE_PIPE_ENDS: usize = WORKERS * 8 * 2;

/// Two backends have the mortal endpoint. The gateway may still be trying it with hellos of its own, which it never answers.
pub const RECHECKS: usize = 2;

pub struct Verdict<'a> {
    pub elapsed: Duration,
    pub cycles: usize,
    pub upgrades: usize,
    /// Summed over the upgrades.
    pub streams_moved: usize,
    /// How many connections were offloaded, and of how many that reached a backend.
    pub offloaded: Option<(u64, u64)>,
    pub offloaded_by_quic: Option<u64>,
    pub dropped_by_firewall: Option<u64>,
    pub failed_queries: u64,
    pub retransmissions: u64,
    pub ledger: &'a Entries,
    pub outcomes: Outcomes,
    pub quic_outcomes: Outcomes,
    /// The first process, before any traffic.
    pub fresh: Holdings,
    /// The last process, after one cycle.
    pub warm: Holdings,
    pub end: Holdings,
}

impl Verdict<'_> {
    pub fn complaints(&self) -> Vec<&'static str> {
        let Self { ledger, outcomes, fresh, warm, end, .. } = self;
        let timeouts = outcomes.get("hello_timeout").copied().unwrap_or(0);
        [
            (ledger.violations.is_empty(), "connections went wrong"),
            (ledger.whole_by_quic > 0, "no QUIC connection got through"),
            (
                self.quic_outcomes.get("idle_timeout") >= Some(&ledger.whole_by_quic),
                "QUIC sessions are missing from the log",
            ),
            (ledger.whole > 0, "no connection got through"),
            (ledger.whole_by_name > 0, "no connection by name got through"),
            (ledger.whole_by_forward > 0, "no connection got through `forward`"),
            (outcomes.values().sum::<u64>() == ledger.made, "the outcomes don't add up"),
            (self.offloaded.is_none_or(|(offloaded, all)| offloaded > all / 2), "too few were offloaded"),
            (
                self.offloaded_by_quic.is_none_or(|offloaded| offloaded > ledger.whole_by_quic / 2),
                "too few QUIC sessions were offloaded",
            ),
            (self.dropped_by_firewall != Some(0), "the firewall forgot no connection"),
            (timeouts == ledger.stalled, "the hello timeouts aren't the stalled hellos"),
            (end.kibibytes <= warm.kibibytes + MEMORY_SLACK_KIB, "memory grew"),
            (end.descriptors <= fresh.descriptors + RECHECKS, "descriptors leaked"),
            (end.pipe_ends <= fresh.pipe_ends + SPARE_PIPE_ENDS, "pipes leaked"),
        ]
        .into_iter()
        .filter_map(|(holds, complaint)| (!holds).then_some(complaint))
        .collect()
    }
}

impl fmt::Display for Verdict<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { elapsed, cycles, upgrades, failed_queries, retransmissions, ledger, outcomes, .. } = self;
        let Entries { made, whole, stalled, lost_to_kill, lost_to_limit, bytes, violations, .. } = ledger;
        writeln!(f, "run          {elapsed:.0?}; cycles of faults: {cycles}; upgrades: {upgrades}")?;
        write!(f, "network      {failed_queries} DNS queries failed, {retransmissions} segments resent, ")?;
        writeln!(f, "{} resets missed", ledger.missed_resets)?;
        writeln!(f, "checked      {} MiB, with {} violations", bytes >> 20, violations.len())?;
        write!(f, "connections  {made}: {whole} whole, {stalled} stalled on purpose, ")?;
        write!(f, "{lost_to_kill} lost to a killed backend, {lost_to_limit} to the limit, ")?;
        writeln!(f, "{} to a failed lookup", ledger.lost_to_lookup)?;
        writeln!(
            f,
            "whole        {} by name, {} through forward",
            ledger.whole_by_name, ledger.whole_by_forward
        )?;
        let each: Vec<_> = outcomes.iter().map(|(outcome, count)| format!("{count} {outcome}")).collect();
        writeln!(f, "outcomes     {}: {}", outcomes.values().sum::<u64>(), each.join(", "))?;
        let each: Vec<_> =
            self.quic_outcomes.iter().map(|(outcome, count)| format!("{count} {outcome}")).collect();
        writeln!(f, "QUIC         {} whole; outcomes: {}", ledger.whole_by_quic, each.join(", "))?;
        writeln!(f, "counters     equal to the access log, through {} processes", upgrades + 1)?;
        writeln!(f, "hand-overs   {} long streams moved", self.streams_moved)?;
        if let Some((offloaded, all)) = self.offloaded {
            writeln!(f, "offloaded    {offloaded} of {all}, with no entry left in the kernel")?;
        }
        if let Some(offloaded) = self.offloaded_by_quic {
            writeln!(f, "offloaded    {offloaded} QUIC sessions")?;
        }
        if let Some(dropped) = self.dropped_by_firewall {
            writeln!(f, "firewall     {dropped} packets dropped as invalid")?;
        }
        for (when, held) in [("at the start", self.fresh), ("warmed up", self.warm), ("at the end", self.end)]
        {
            let Holdings { kibibytes, descriptors, pipe_ends } = held;
            writeln!(f, "{when:12} {kibibytes} KiB, {descriptors} descriptors and {pipe_ends} pipe ends")?;
        }
        Ok(())
    }
}

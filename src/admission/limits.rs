//! The counts that limits are held against, which all workers share, and who makes room when one is passed.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Instant;

use super::clients::{Client, RATES, Tally};
use super::counts::{OpenCounts, Transport};
use super::memory::HelloMemory;
use super::refusal::Refusal;
use crate::model;
use crate::sys::task::ticks;

const NONE_PENDING: u64 = u64::MAX;

/// The counts of one ingress. They carry over reloads, while the settings may change.
pub struct Limits {
    /// Clients are counted only while there is a limit for each.
    pub(super) open: OpenCounts,
    /// How many of the open TCP connections still wait for their hello.
    pub(super) pending: AtomicUsize,
    /// For each worker, when its oldest pending connection came.
    oldest: Box<[AtomicU64]>,
}

impl Limits {
    pub fn new(workers: usize) -> Self {
        Self {
            open: OpenCounts::default(),
            pending: 0.into(),
            oldest: (0..workers).map(|_| NONE_PENDING.into()).collect(),
        }
    }

    /// When the oldest pending connection came, and which worker has it.
    fn oldest(&self) -> Option<(u64, usize)> {
        let oldest = self.oldest.iter().map(|since| since.load(Relaxed)).zip(0..).min();
        oldest.filter(|(since, _)| *since != NONE_PENDING)
    }
}

/// An ingress's guards, with the counts that they are held against.
#[derive(Clone, Copy)]
pub struct IngressScope<'a> {
    pub settings: &'a model::Ingress,
    pub limits: &'a Arc<Limits>,
}

impl IngressScope<'_> {
    /// Judges a client that was admitted under the settings from before a reload.
    pub fn recheck(self, client: IpAddr) -> Result<(), Refusal> {
        if self.settings.guards.admits(client) { Ok(()) } else { Err(Refusal::NoLongerAllowed) }
    }

    /// Applies `allow`, `deny` and `maxRatePerClient`.
    pub(super) fn judge(
        self,
        ip: IpAddr,
        transport: Transport,
        now: Instant,
        tally: Tally,
    ) -> Result<Client, Refusal> {
        let client = Client::from(ip);
        let key = (Arc::as_ptr(self.limits), client, transport);
        match self.settings.guards.max_rate_per_client {
            _ if !self.settings.guards.admits(ip) => Err(Refusal::NotAllowed),
            Some(rate) if !RATES.admits(key, rate, ticks(now), tally) => Err(Refusal::ClientRate),
            _ => Ok(client),
        }
    }

    /// Only TCP can pass the limit, since only its pending connections make room.
    pub fn is_over_limit(self) -> bool {
        self.excess(self.limits.open.of(Transport::Tcp)) > 0
    }

    pub(super) fn excess(self, open: usize) -> usize {
        self.settings.guards.max_connections.map_or(0, |limit| open.saturating_sub(limit))
    }
}

/// How many permits are out in the whole process.
pub type ConnectionCount = Arc<AtomicUsize>;

/// The process's open connections, and how many its limit on open files allows.
#[derive(Clone, Copy)]
pub struct Process<'a> {
    pub open: &'a ConnectionCount,
    pub limit: usize,
}

impl Process<'_> {
    pub fn is_over_limit(self) -> bool {
        self.open.load(Relaxed) > self.limit
    }
}

/// Names a pending connection, and orders it by age.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    /// When the connection came, by a clock that all workers share.
    pub since: u64,
    /// Orders the connections that came together.
    pub id: u64,
    /// Where its worker keeps it.
    pub slot: usize,
}

/// Who has to make room.
#[derive(Debug, PartialEq, Eq)]
pub enum Eviction {
    /// This worker's connection in this slot.
    Slot(usize),
    /// A connection of this other worker, which has to be woken.
    Worker(usize),
}

/// A worker's connections that still wait for their hello. When room is short, the oldest goes first.
pub struct PendingHellos {
    worker: usize,
    /// A queue for each ingress that has a pending connection.
    queues: Vec<IngressQueue>,
    /// The bytes that all pending hellos hold.
    memory: HelloMemory,
    max_memory: usize,
}

struct IngressQueue {
    limits: Arc<Limits>,
    tickets: BTreeSet<Ticket>,
}

impl PendingHellos {
    pub fn new(worker: usize, max_memory: usize) -> Self {
        Self { worker, queues: Vec::new(), memory: HelloMemory::default(), max_memory }
    }

    /// Records a change in the memory that a connection's hello holds. `None` means that it isn't pending.
    pub fn update(
        &mut self,
        limits: &Arc<Limits>,
        ticket: Ticket,
        before: Option<usize>,
        after: Option<usize>,
    ) {
        self.memory.replace(before.unwrap_or(0), after.unwrap_or(0));
        if before.is_some() == after.is_some() {
            return;
        }
        let at = self.position(limits).unwrap_or_else(|| {
            self.queues.push(IngressQueue { limits: limits.clone(), tickets: BTreeSet::new() });
            self.queues.len() - 1
        });
        let tickets = &mut self.queues[at].tickets;
        if after.is_some() {
            tickets.insert(ticket);
            limits.pending.fetch_add(1, Relaxed);
        } else {
            tickets.remove(&ticket);
            limits.pending.fetch_sub(1, Relaxed);
        }
        limits.oldest[self.worker]
            .store(tickets.first().map_or(NONE_PENDING, |ticket| ticket.since), Relaxed);
        if tickets.is_empty() {
            self.queues.swap_remove(at);
        }
    }

    /// The oldest pending connection, on any worker, that counts against a limit which is passed.
    pub fn next_eviction<'a>(
        &self,
        process: Process<'_>,
        all: impl Iterator<Item = IngressScope<'a>>,
    ) -> Option<Eviction> {
        let process_is_over = process.is_over_limit();
        let ((_, worker), limits) = all
            .filter(|scope| process_is_over || scope.is_over_limit())
            .filter_map(|scope| Some((scope.limits.oldest()?, scope.limits)))
            .min_by_key(|(oldest, _)| *oldest)?;
        if worker != self.worker {
            return Some(Eviction::Worker(worker));
        }
        Some(Eviction::Slot(self.queues[self.position(limits)?].tickets.first()?.slot))
    }

    /// The slot of this worker's oldest pending connection, while their hellos hold too much memory.
    pub fn next_over_memory(&self) -> Option<usize> {
        if self.memory.bytes() <= self.max_memory {
            return None;
        }
        self.queues.iter().filter_map(|queue| queue.tickets.first()).min().map(|ticket| ticket.slot)
    }

    fn position(&self, limits: &Arc<Limits>) -> Option<usize> {
        self.queues.iter().position(|queue| Arc::ptr_eq(&queue.limits, limits))
    }
}

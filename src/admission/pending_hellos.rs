//! A worker's connections that still wait for their hello. When room is short, the oldest goes first.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::limits::{IngressScope, Limits, Process};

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

pub struct PendingHellos {
    worker: usize,
    /// A queue for each ingress that has a pending connection.
    queues: Vec<IngressQueue>,
    /// The bytes that all pending hellos hold.
    memory: usize,
    max_memory: usize,
}

struct IngressQueue {
    limits: Arc<Limits>,
    tickets: BTreeSet<Ticket>,
}

impl PendingHellos {
    pub fn new(worker: usize, max_memory: usize) -> Self {
        Self { worker, queues: Vec::new(), memory: 0, max_memory }
    }

    /// Records a change in the memory that a connection's hello holds. `None` means that it isn't pending.
    pub fn update(
        &mut self,
        limits: &Arc<Limits>,
        ticket: Ticket,
        before: Option<usize>,
        after: Option<usize>,
    ) {
        self.memory = self.memory + after.unwrap_or(0) - before.unwrap_or(0);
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
        limits.publish_oldest(self.worker, tickets.first().map(|ticket| ticket.since));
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
        if self.memory <= self.max_memory {
            return None;
        }
        self.queues.iter().filter_map(|queue| queue.tickets.first()).min().map(|ticket| ticket.slot)
    }

    fn position(&self, limits: &Arc<Limits>) -> Option<usize> {
        self.queues.iter().position(|queue| Arc::ptr_eq(&queue.limits, limits))
    }
}

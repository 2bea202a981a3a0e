//! A worker's connections that still wait for their hello. When room is short, the oldest goes first.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::admission::Limits;

/// When a connection came, in ticks, with its id to break ties, and its slot.
pub type Ticket = (u64, u64, usize);

pub struct PendingHellos {
    worker: usize,
    /// One for each ingress that has someone waiting.
    rooms: Vec<(Arc<Limits>, BTreeSet<Ticket>)>,
    /// What all of them hold of their hellos.
    pub memory: usize,
}

impl PendingHellos {
    pub fn new(worker: usize) -> Self {
        Self { worker, rooms: Vec::new(), memory: 0 }
    }

    /// Records a change in the memory that a connection holds; `None` is not being in the pending.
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
        let at = self.rooms.iter().position(|(known, _)| Arc::ptr_eq(known, limits)).unwrap_or_else(|| {
            self.rooms.push((limits.clone(), BTreeSet::new()));
            self.rooms.len() - 1
        });
        let room = &mut self.rooms[at].1;
        if after.is_some() {
            room.insert(ticket);
            limits.waiting.fetch_add(1, Relaxed);
        } else {
            room.remove(&ticket);
            limits.waiting.fetch_sub(1, Relaxed);
        }
        limits.publish_oldest(self.worker, room.first().map(|(since, ..)| *since));
        if room.is_empty() {
            self.rooms.swap_remove(at);
        }
    }

    /// The slot of the oldest at `limits`, or of all.
    pub fn oldest(&self, limits: Option<&Arc<Limits>>) -> Option<usize> {
        let rooms =
            self.rooms.iter().filter(|(known, _)| limits.is_none_or(|limits| Arc::ptr_eq(known, limits)));
        rooms.filter_map(|(_, room)| room.first()).min().map(|(.., slot)| *slot)
    }
}

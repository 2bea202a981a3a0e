//! A worker's connections, with their timers and their turns.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use mio::unix::SourceFd;
use mio::{Interest, Registry};
use slab::Slab;

use super::accept::Accepted;
use super::token::{Key, Source};

use crate::gateway::Shared;
use crate::gateway::connection::{Connection, Context, Ending, Next};
use crate::relay::{Peer, Readiness, Scratch, Watch};
use crate::sys;
use crate::telemetry::Outcome;

pub struct Connections {
    shared: Arc<Shared>,
    scratch: Scratch,
    slots: Slab<Slot>,
    next_serial: usize,
    /// One for each connection. It isn't moved as the connection lives on, but looked at when it fires.
    timers: BTreeSet<(Instant, usize)>,
    /// Bulk flows that can move more, each waiting for its turn.
    turns: VecDeque<Key>,
    /// Connections still waiting for their hello, oldest first, and the memory that they hold.
    greeting: BTreeSet<Key>,
    hello_memory: usize,
}

struct Slot {
    connection: Connection,
    key: Key,
    timer: Option<Instant>,
    has_turn: bool,
    /// Its part of [`Connections::hello_memory`], while it is in [`Connections::greeting`].
    hello_memory: Option<usize>,
}

/// The poller and the time, which every call needs.
#[derive(Clone, Copy)]
pub struct Turn<'a> {
    pub registry: &'a Registry,
    pub now: Instant,
}

impl Connections {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self {
            scratch: Scratch::new(shared.capacity.pipes_per_worker),
            shared,
            slots: Slab::new(),
            next_serial: 0,
            timers: BTreeSet::new(),
            turns: VecDeque::new(),
            greeting: BTreeSet::new(),
            hello_memory: 0,
        }
    }

    /// When there is something to do without an event.
    pub fn due(&self, now: Instant) -> Option<Instant> {
        if self.turns.is_empty() { self.timers.first().map(|(at, _)| *at) } else { Some(now) }
    }

    pub fn admit(&mut self, Accepted { socket, peer, listener }: Accepted, turn: Turn<'_>) {
        let Some(ingress) =
            self.shared.table.load().ingress_of(&socket, listener).map(|(_, ingress)| ingress.clone())
        else {
            return Peer::new(socket).reset_on_close();
        };
        let allowed = ingress.settings.admits(peer.ip());
        let connection = Connection::new(socket, peer, listener, ingress, turn.now);
        let key = Key::new(self.next_serial, self.slots.vacant_key());
        self.next_serial = self.next_serial.wrapping_add(1);
        self.slots.insert(Slot { connection, key, timer: None, has_turn: false, hello_memory: None });
        let others = self.shared.connections.fetch_add(1, Relaxed);
        if !allowed {
            self.finish(key.slot, Ending::new(Outcome::Denied, "the client's address is not allowed"));
        } else if others >= self.shared.capacity.connections {
            self.finish(
                key.slot,
                Ending::new(Outcome::OverLimit, "the limit on open files allows no more connections"),
            );
        } else {
            self.run(key.slot, turn, Connection::advance);
        }
    }

    pub fn on_ready(&mut self, source: Source, ready: Readiness, turn: Turn<'_>) {
        let (Source::Client(key) | Source::Backend(key)) = source else { return };
        let Some(slot) = self.slots.get_mut(key.slot).filter(|slot| slot.key == key) else { return };
        match source {
            Source::Client(_) => slot.connection.client.mark(ready),
            _ => slot.connection.backend().into_iter().for_each(|backend| backend.mark(ready)),
        }
        if !slot.connection.is_bulk() {
            self.run(key.slot, turn, Connection::advance);
        } else if !std::mem::replace(&mut slot.has_turn, true) {
            self.turns.push_back(key);
        }
    }

    /// Gives one bulk flow its turn. The poller is asked between any two, so a small flow waits for one at most.
    pub fn take_turn(&mut self, turn: Turn<'_>) {
        let Some(key) = self.turns.pop_front() else { return };
        if let Some(slot) = self.slots.get_mut(key.slot).filter(|slot| slot.key == key) {
            slot.has_turn = false;
            self.run(key.slot, turn, Connection::advance);
        }
    }

    pub fn fire_timers(&mut self, turn: Turn<'_>) {
        while let Some(&(at, slot)) = self.timers.first()
            && at <= turn.now
        {
            self.timers.pop_first();
            self.slots[slot].timer = None;
            self.run(slot, turn, Connection::on_deadline);
        }
    }

    pub fn cut_all(&mut self) -> usize {
        let slots: Vec<usize> = self.slots.iter().map(|(slot, _)| slot).collect();
        for &slot in &slots {
            self.slots[slot].connection.cut();
            self.finish(slot, Ending::new(Outcome::Drained, ""));
        }
        slots.len()
    }

    /// Gives back what only traffic needs.
    pub fn rest(&mut self) {
        self.scratch.close_spare_pipes();
        if self.slots.is_empty() && self.slots.capacity() > 0 {
            self.slots = Slab::new();
        }
    }

    fn run(
        &mut self,
        at: usize,
        turn: Turn<'_>,
        step: fn(&mut Connection, &mut Context<'_>) -> Result<Next, Ending>,
    ) {
        let slot = &mut self.slots[at];
        let mut cx = Context { shared: &self.shared, scratch: &mut self.scratch, now: turn.now };
        let next = match step(&mut slot.connection, &mut cx) {
            Ok(next) => next,
            Err(ending) => return self.finish(at, ending),
        };
        let client = watch(&mut slot.connection.client, Source::Client(slot.key), turn.registry);
        let backend = slot
            .connection
            .backend()
            .map_or(Ok(()), |backend| watch(backend, Source::Backend(slot.key), turn.registry));
        if client.and(backend).is_err() {
            slot.connection.cut();
            return self.finish(at, Ending::new(Outcome::OverLimit, "the kernel can watch no more sockets"));
        }
        if next == Next::Yield && !std::mem::replace(&mut slot.has_turn, true) {
            self.turns.push_back(slot.key);
        }
        if let Some(deadline) = slot.connection.deadline()
            && slot.timer.is_none_or(|armed| deadline < armed)
        {
            slot.timer.replace(deadline).map(|armed| self.timers.remove(&(armed, at)));
            self.timers.insert((deadline, at));
        }
        let held = slot.connection.hello_memory();
        if held != slot.hello_memory {
            self.account_hello(at, held);
            self.enforce_hello_budget();
        }
    }

    fn account_hello(&mut self, at: usize, held: Option<usize>) {
        let slot = &mut self.slots[at];
        let before = std::mem::replace(&mut slot.hello_memory, held);
        self.hello_memory = self.hello_memory + held.unwrap_or(0) - before.unwrap_or(0);
        match (before, held) {
            (None, Some(_)) => drop(self.greeting.insert(slot.key)),
            (Some(_), None) => drop(self.greeting.remove(&slot.key)),
            _ => {}
        }
    }

    fn enforce_hello_budget(&mut self) {
        while self.hello_memory > self.shared.capacity.hello_memory_per_worker
            && let Some(&oldest) = self.greeting.first()
        {
            self.finish(
                oldest.slot,
                Ending::new(Outcome::OverLimit, "unfinished hellos have used up their memory"),
            );
        }
    }

    /// The one way out. Closing a socket also takes it off the poller.
    fn finish(&mut self, at: usize, ending: Ending) {
        self.account_hello(at, None);
        let Slot { connection, timer, .. } = self.slots.remove(at);
        timer.map(|armed| self.timers.remove(&(armed, at)));
        connection.finish(ending);
        self.shared.connections.fetch_sub(1, Relaxed);
    }
}

fn watch(peer: &mut Peer, source: Source, registry: &Registry) -> io::Result<()> {
    let Some((before, watch)) = peer.take_watch() else { return Ok(()) };
    let interest = match watch {
        Watch::Reads => sys::READ_INTEREST,
        Watch::Writes => Interest::WRITABLE,
        Watch::Both => sys::READ_INTEREST | Interest::WRITABLE,
    };
    let fd = &mut SourceFd(&peer.socket().as_raw_fd());
    if before.is_none() {
        registry.register(fd, source.into(), interest)
    } else {
        registry.reregister(fd, source.into(), interest)
    }
}

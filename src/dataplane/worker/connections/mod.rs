//! A worker's connections, with their timers and their turns.

mod limits;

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
use super::connection_log::ConnectionLog;
use super::pending_hellos::PendingHellos;
use super::token::{Key, Source};
use crate::dataplane::connection_info::{ConnectionInfo, Ending};
use crate::dataplane::shared::Shared;
use crate::dataplane::tcp::relay::{Peer, Readiness, Scratch, Watch};
use crate::dataplane::tcp::{Connection, Context, Next};
use crate::sys;
use crate::telemetry::{Outcome, Record};

pub struct Connections {
    shared: Arc<Shared>,
    scratch: Scratch,
    slots: Slab<Slot>,
    worker: usize,
    accepted: u64,
    /// One for each connection. It isn't moved as the connection lives on, but looked at when it fires.
    timers: BTreeSet<(Instant, usize)>,
    /// Bulk flows that can move more, each waiting for its turn.
    turns: VecDeque<Key>,
    pending: PendingHellos,
    pub log: ConnectionLog,
}

struct Slot {
    connection: Connection,
    key: Key,
    timer: Option<Instant>,
    has_turn: bool,
    /// What the pending knows it to hold, while it is there.
    hello_memory: Option<usize>,
}

/// The poller and the time, which every call needs.
#[derive(Clone, Copy)]
pub struct Turn<'a> {
    pub registry: &'a Registry,
    pub now: Instant,
}

impl Connections {
    pub fn new(worker: usize, shared: Arc<Shared>) -> Self {
        Self {
            log: ConnectionLog::new(shared.access_log.as_ref()),
            scratch: Scratch::new(shared.capacity.pipes_per_worker),
            shared,
            slots: Slab::new(),
            worker,
            accepted: 0,
            timers: BTreeSet::new(),
            turns: VecDeque::new(),
            pending: PendingHellos::new(worker),
        }
    }

    /// When there is something to do without an event.
    pub fn due(&self, now: Instant) -> Option<Instant> {
        let log = self.log.access_log.as_ref().and_then(|batch| batch.due);
        let turn = (!self.turns.is_empty()).then_some(now);
        [self.timers.first().map(|(at, _)| *at), log, turn].into_iter().flatten().min()
    }

    pub fn admit(&mut self, Accepted { socket, peer, listener }: Accepted, turn: Turn<'_>) {
        let Some(ingress) =
            self.shared.table.load().ingress_of(&socket, listener).map(|(_, ingress)| ingress.clone())
        else {
            return Peer::new(socket).reset_on_close();
        };
        self.accepted += 1;
        let id = self.accepted * self.shared.wakers.len() as u64 + self.worker as u64;
        let mut connection =
            Connection::new(socket, listener, ConnectionInfo::new(id, peer, ingress, turn.now));
        let connections = self.shared.connections.fetch_add(1, Relaxed) + 1;
        let verdict = connection
            .judge_peer()
            .and_then(|()| self.find_room(&connection.info.ingress, connections, turn.now));
        let key = Key::new(self.accepted as usize, self.slots.vacant_key());
        self.slots.insert(Slot { connection, key, timer: None, has_turn: false, hello_memory: None });
        match verdict {
            Ok(()) => self.run(key.slot, turn, Connection::advance),
            Err(ending) => self.finish(key.slot, ending, turn.now),
        }
    }

    /// The open connections with the lowest ids above `after`.
    pub fn list(&self, after: u64, limit: usize) -> Vec<Record> {
        let mut visits: Vec<&ConnectionInfo> =
            self.slots.iter().map(|(_, slot)| &slot.connection.info).filter(|info| info.id > after).collect();
        if visits.len() > limit {
            visits.select_nth_unstable_by_key(limit, |info| info.id);
        }
        let now = Instant::now();
        visits.into_iter().take(limit).map(|info| info.record(now)).collect()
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
        if let Some(batch) =
            self.log.access_log.as_mut().filter(|batch| batch.due.is_some_and(|due| due <= turn.now))
        {
            batch.flush();
        }
    }

    pub fn cut_all(&mut self) -> usize {
        let slots: Vec<usize> = self.slots.iter().map(|(slot, _)| slot).collect();
        for &slot in &slots {
            self.slots[slot].connection.cut();
            self.finish(slot, Outcome::Drained.into(), Instant::now());
        }
        self.log.access_log.iter_mut().for_each(|batch| batch.flush());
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
            Err(ending) => return self.finish(at, ending, turn.now),
        };
        let client = watch(&mut slot.connection.client, Source::Client(slot.key), turn.registry);
        let backend = slot
            .connection
            .backend()
            .map_or(Ok(()), |backend| watch(backend, Source::Backend(slot.key), turn.registry));
        if client.and(backend).is_err() {
            slot.connection.cut();
            return self.finish(
                at,
                Ending::refused(Outcome::OverLimit, "the kernel can watch no more sockets"),
                turn.now,
            );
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
            self.enforce_hello_budget(turn.now);
        }
    }

    /// The one way out. Closing a socket also takes it off the poller.
    fn finish(&mut self, at: usize, ending: Ending, now: Instant) {
        self.account_hello(at, None);
        let Slot { connection, timer, .. } = self.slots.remove(at);
        timer.map(|armed| self.timers.remove(&(armed, at)));
        self.log.note(&connection.info, ending, now);
        connection.finish(ending.outcome);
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

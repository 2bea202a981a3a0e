//! A worker's connections, with their timers and their turns.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Instant;

use mio::unix::SourceFd;
use mio::{Poll, Registry};
use slab::Slab;

use super::accept::Accepted;
use crate::admission::{Eviction, PendingHellos, Refusal, Ticket};
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::ending::{ConnectionLog, Ending};
use crate::dataplane::filter::Filter;
use crate::dataplane::handover::saved::SavedFlow;
use crate::dataplane::listen;
use crate::dataplane::offload::{FlowInbox, FlowOwner};
use crate::dataplane::quic::QuicContext;
use crate::dataplane::shared::{Shared, scope, scopes};
use crate::dataplane::tcp::relay::{Readiness, RelaySocket};
use crate::dataplane::tcp::{Cause, Connection, Next, Scratch, TcpContext};
use crate::dataplane::token::{EventTarget, SocketKey};
use crate::dataplane::woken::{WaitingDial, WokenDials};
use crate::model::ListenProtocol;
use crate::protocol::Protocol;
use crate::sys::task::ticks;
use crate::telemetry::{OffloadResult, Outcome};

pub struct Connections {
    pub shared: Arc<Shared>,
    scratch: Scratch,
    slots: Slab<ConnectionSlot>,
    watcher: SocketWatcher,
    /// One timer for each connection. Activity doesn't move it: the real deadline is looked at when it fires.
    timers: BTreeSet<(Instant, usize)>,
    /// The slots and ids of connections that have yielded, in the order of their turns.
    turns: VecDeque<(usize, u64)>,
    pending: PendingHellos,
    pub log: ConnectionLog,
    pub woken: WokenDials,
    flow_news: Arc<FlowInbox>,
}

struct ConnectionSlot {
    connection: Connection,
    timer: Option<Instant>,
    awaits_turn: bool,
    /// The memory on record for its hello, while that is pending.
    hello_memory: Option<usize>,
}

/// The poller, and the time of the worker's last wake-up.
#[derive(Clone, Copy)]
pub struct Wakeup<'a> {
    pub registry: &'a Registry,
    pub now: Instant,
}

impl<'a> Wakeup<'a> {
    pub fn now(poll: &'a Poll) -> Self {
        Self { registry: poll.registry(), now: Instant::now() }
    }
}

impl Connections {
    pub fn new(worker: usize, shared: Arc<Shared>) -> Self {
        let of_inbox = shared.clone();
        Self {
            flow_news: FlowInbox::new(move || drop(of_inbox.wakers[worker].wake())),
            log: ConnectionLog::new(shared.access_log.as_ref(), worker, shared.wakers.len()),
            scratch: Scratch::new(shared.capacity.pipes_per_worker),
            pending: PendingHellos::new(worker, shared.capacity.hello_memory_per_worker),
            woken: WokenDials::new(worker, shared.clone()),
            shared,
            slots: Slab::new(),
            watcher: SocketWatcher::default(),
            timers: BTreeSet::new(),
            turns: VecDeque::new(),
        }
    }

    /// When there is something to do without an event.
    pub fn due(&self, now: Instant) -> Option<Instant> {
        let turn = (!self.turns.is_empty()).then_some(now);
        [self.timers.first().map(|(at, _)| *at), self.log.due(), turn].into_iter().flatten().min()
    }

    pub fn admit(&mut self, Accepted { socket, peer, listener }: Accepted, wakeup: Wakeup<'_>) {
        let table = self.shared.table.load();
        let Some((_, ingress)) = table.ingress_of(listener, || listen::local_addr(&socket)) else {
            let challenges = self.shared.challenges.as_ref();
            return match challenges.filter(|challenges| challenges.addr.overlaps(listener)) {
                Some(challenges) => challenges.server.push(socket.into()),
                None => RelaySocket::new(socket).reset_on_close(),
            };
        };
        let protocol = match ingress.settings.protocol_at(listener) {
            ListenProtocol::Http => Protocol::Http,
            _ if ingress.settings.forwards => Protocol::Tcp,
            _ => Protocol::Tls,
        };
        let mut info = ConnectionInfo::new(self.log.next_id(), peer, ingress.clone(), protocol, wakeup.now);
        let verdict = info.admit(self.shared.process(), &table);
        if verdict.is_ok() && (self.shared.process().is_over_limit() || scope(ingress).is_over_limit()) {
            self.evict(wakeup.now);
        }
        drop(table);
        let at = self.insert(Connection::new(socket, listener, info));
        let connection = &mut self.slots[at].connection;
        match verdict.or_else(|refusal| connection.on_refusal(refusal, &mut self.scratch.buffer)) {
            Ok(()) => self.run(at, Cause::Event, wakeup),
            Err(refusal) => self.finish(at, refusal.into(), wakeup.now),
        }
    }

    /// Takes up a connection from the process before this one, and gives its slot. Nothing is read or written until it is run.
    pub fn hold(&mut self, connection: Connection, registry: &Registry) -> usize {
        let at = self.insert(connection);
        // A failure shows again when the connection is run.
        let _ = self.watcher.update(&mut self.slots[at].connection, at, registry);
        at
    }

    /// Readies the connections to be saved. In the hand-over's format, a relayed socket ends with a FIN when it is closed.
    pub fn freeze(&mut self) {
        let now = Instant::now();
        for connection in self.all() {
            connection.decide_offload(OffloadResult::Upgrade, now);
            if connection.phase.offloading().is_none() {
                connection.client.finish_on_close();
                connection.backends().for_each(|backend| backend.finish_on_close());
            }
        }
    }

    /// Undoes [`Self::freeze`], after an upgrade that has failed.
    pub fn thaw(&mut self) {
        for connection in self.all().filter(|connection| connection.info.endpoint.is_some()) {
            connection.client.reset_if_killed();
            connection.backends().for_each(|backend| backend.reset_if_killed());
        }
    }

    /// What the worker's QUIC sessions run with.
    pub fn lend<'a>(&'a mut self, Wakeup { registry, now }: Wakeup<'a>) -> QuicContext<'a> {
        QuicContext { shared: &self.shared, registry, log: &mut self.log, woken: &self.woken, now }
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut Connection> {
        self.slots.iter_mut().map(|(_, slot)| &mut slot.connection)
    }

    pub fn count_offloaded(&mut self) {
        if self.shared.offload.is_some() {
            self.all().for_each(Connection::count_offloaded);
        }
    }

    /// Takes in what the old process's programs last saw of the offloaded connections with these ids.
    pub fn catch_up(&mut self, flows: &HashMap<u64, SavedFlow>, wakeup: Wakeup<'_>) {
        let mut changed = Vec::new();
        for (at, ConnectionSlot { connection, .. }) in &mut self.slots {
            if let Some(offloading) = connection.phase.offloading().filter(|it| it.awaits_catch_up()) {
                offloading.catch_up(flows.get(&connection.info.id), wakeup.now);
                changed.push(at);
            }
        }
        for at in changed {
            self.run(at, Cause::Event, wakeup);
        }
    }

    /// Lets go of every connection without ending it, since another process has it now.
    pub fn release_all(&mut self) -> Vec<Connection> {
        let slots: Vec<usize> = self.slots.iter().map(|(at, _)| at).collect();
        slots.into_iter().map(|at| self.remove(at)).collect()
    }

    /// While a limit is passed, closes the oldest pending connection, or wakes the worker that has it.
    pub fn evict(&mut self, now: Instant) {
        let table = self.shared.table.load();
        while let Some(eviction) = self.pending.next_eviction(self.shared.process(), scopes(&table)) {
            match eviction {
                Eviction::Slot(at) => self.finish(at, Refusal::Evicted.into(), now),
                Eviction::Worker(worker) => return drop(self.shared.wakers[worker].wake()),
            }
        }
    }

    pub fn infos(&self) -> impl Iterator<Item = &ConnectionInfo> {
        self.slots.iter().map(|(_, slot)| &slot.connection.info)
    }

    pub fn on_ready(&mut self, target: EventTarget, ready: Readiness, wakeup: Wakeup<'_>) {
        if let EventTarget::Client(key) | EventTarget::Backend(key) = target
            && let Some(slot) = self.slots.get_mut(key.slot)
            && let Some(peer) = socket_of(&mut slot.connection, target)
        {
            peer.state.on_ready(ready);
            self.run(key.slot, Cause::Event, wakeup);
        }
    }

    pub fn on_woken(&mut self, at: usize, wakeup: Wakeup<'_>) {
        if self.slots.contains(at) {
            self.run(at, Cause::Event, wakeup);
        }
    }

    /// Runs the connections whose offloaded flows have news.
    pub fn read_flow_news(&mut self, wakeup: Wakeup<'_>) {
        for at in self.flow_news.take() {
            self.on_woken(at, wakeup);
        }
    }

    /// Gives one connection its turn. The poller is asked between any two, so a small flow waits for one at most.
    pub fn take_turn(&mut self, wakeup: Wakeup<'_>) {
        if let Some((at, id)) = self.turns.pop_front()
            && let Some(slot) = self.slots.get_mut(at).filter(|slot| slot.connection.info.id == id)
        {
            slot.awaits_turn = false;
            self.run(at, Cause::Turn, wakeup);
        }
    }

    pub fn fire_timers(&mut self, wakeup: Wakeup<'_>) {
        while let Some(&(due, at)) = self.timers.first()
            && due <= wakeup.now
        {
            self.timers.pop_first();
            self.slots[at].timer = None;
            self.run(at, Cause::Deadline, wakeup);
        }
        if self.log.due().is_some_and(|due| due <= wakeup.now) {
            self.log.flush();
        }
    }

    /// Resets the connections that match, and says how many there were.
    pub fn cut(&mut self, filter: &Filter, outcome: Outcome) -> usize {
        let matching = self.slots.iter().filter(|(_, slot)| filter.matches(&slot.connection.info));
        let slots: Vec<usize> = matching.map(|(at, _)| at).collect();
        for &at in &slots {
            self.slots[at].connection.cut();
            self.finish(at, outcome.into(), Instant::now());
        }
        self.log.flush();
        slots.len()
    }

    /// Gives back what only traffic needs.
    pub fn rest(&mut self) {
        self.scratch.pipes.close_spares();
        if self.slots.is_empty() && self.slots.capacity() > 0 {
            self.slots = Slab::new();
        }
    }

    fn run(&mut self, at: usize, cause: Cause, wakeup: Wakeup<'_>) {
        if let Err(ending) = self.advance(at, cause, wakeup) {
            self.finish(at, ending, wakeup.now);
        }
        while let Some(oldest) = self.pending.next_over_memory() {
            self.finish(oldest, Refusal::HelloMemory.into(), wakeup.now);
        }
    }

    /// Advances a connection, and arranges for the event, the turn or the deadline that it needs next.
    fn advance(&mut self, at: usize, cause: Cause, wakeup: Wakeup<'_>) -> Result<(), Ending> {
        let ConnectionSlot { connection, timer, awaits_turn, .. } = &mut self.slots[at];
        let mut cx = TcpContext { scratch: &mut self.scratch, cause, now: wakeup.now };
        let next = connection.advance(&self.shared, &mut cx)?;
        if self.watcher.update(connection, at, wakeup.registry).is_err() {
            connection.cut();
            return Err(Ending::refused(Outcome::OverLimit, "the kernel can watch no more sockets"));
        }
        match connection.phase.offloading() {
            Some(offloading) => {
                offloading.flow.report_to(|| FlowOwner { inbox: self.flow_news.clone(), place: at })
            }
            None => connection.wake_with(|| self.woken.waker(WaitingDial::Tcp(at))),
        }
        if next == Next::Yield && !std::mem::replace(awaits_turn, true) {
            self.turns.push_back((at, connection.info.id));
        }
        if let Some(deadline) = connection.deadline()
            && timer.is_none_or(|armed| deadline < armed)
        {
            if let Some(armed) = timer.replace(deadline) {
                self.timers.remove(&(armed, at));
            }
            self.timers.insert((deadline, at));
        }
        let held = connection.hello_memory();
        self.account_hello(at, held);
        Ok(())
    }

    fn account_hello(&mut self, at: usize, held: Option<usize>) {
        let slot = &mut self.slots[at];
        let before = std::mem::replace(&mut slot.hello_memory, held);
        if before != held {
            let info = &slot.connection.info;
            let ticket = Ticket { since: ticks(info.accepted), id: info.id, slot: at };
            self.pending.update(&info.ingress.limits, ticket, before, held);
        }
    }

    fn insert(&mut self, connection: Connection) -> usize {
        self.slots.insert(ConnectionSlot { connection, timer: None, awaits_turn: false, hello_memory: None })
    }

    fn remove(&mut self, at: usize) -> Connection {
        self.account_hello(at, None);
        let ConnectionSlot { connection, timer, .. } = self.slots.remove(at);
        if let Some(armed) = timer {
            self.timers.remove(&(armed, at));
        }
        connection
    }

    /// The one way in which a connection ends.
    fn finish(&mut self, at: usize, ending: Ending, now: Instant) {
        let mut connection = self.remove(at);
        if let Some(offloading) = connection.phase.offloading() {
            offloading.flow.cut();
        }
        let ending = connection.settle(ending);
        self.log.note(&connection.info, ending, now);
        connection.finish(ending.outcome);
    }
}

/// Puts connections' sockets on the poller, each under a token of its own.
#[derive(Default)]
struct SocketWatcher {
    last_serial: u32,
}

impl SocketWatcher {
    /// Has the poller report what the connection's sockets now need. Closing a socket takes it off the poller.
    fn update(&mut self, connection: &mut Connection, slot: usize, registry: &Registry) -> io::Result<()> {
        let mut watch = |peer: &mut RelaySocket, target: fn(SocketKey) -> EventTarget| {
            let token = |serial| target(SocketKey::new(serial, slot)).into();
            let interest = peer.state.watch();
            let fd = &mut SourceFd(&peer.socket.as_raw_fd());
            match peer.watched {
                Some(before) if before == interest => {}
                Some(_) => registry.reregister(fd, token(peer.serial), interest)?,
                None => {
                    self.last_serial = self.last_serial.wrapping_add(1);
                    peer.serial = self.last_serial;
                    registry.register(fd, token(peer.serial), interest)?;
                }
            }
            peer.watched = Some(interest);
            io::Result::Ok(())
        };
        watch(&mut connection.client, EventTarget::Client)?;
        connection.backends().try_for_each(|backend| watch(backend, EventTarget::Backend))
    }
}

/// The connection's socket that an event is about. `None` if that socket has been closed.
fn socket_of(connection: &mut Connection, target: EventTarget) -> Option<&mut RelaySocket> {
    let has = |peer: &RelaySocket, key: SocketKey| {
        peer.watched.is_some() && SocketKey::new(peer.serial, key.slot) == key
    };
    match target {
        EventTarget::Client(key) => Some(&mut connection.client).filter(|peer| has(peer, key)),
        EventTarget::Backend(key) => connection.backends().find(|peer| has(peer, key)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An idle connection holds its slot and its hello's name, and no buffer.
    #[test]
    fn a_slot_stays_small() {
        assert!(size_of::<ConnectionSlot>() <= 512, "{} bytes", size_of::<ConnectionSlot>());
    }
}

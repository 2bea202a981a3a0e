//! Reads a worker's UDP sockets, and takes each datagram to its session.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Weak};
use std::time::Instant;

use mio::unix::SourceFd;
use mio::{Interest, Registry};
use slab::Slab;
use smallvec::SmallVec;

use super::context::QuicContext;
use super::ports::{FourTuple, UdpListener};
use super::routing;
use super::session::QuicSession;
use super::sessions::Sessions;
use super::shared::{Inbound, LookupKey, OwnedInbound, Owners, SessionRef};
use super::sockets::PathSockets;
use super::state::{ClientPath, SessionState};
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::token::{EventTarget, SocketKey};
use crate::protocol::Protocol;
use crate::protocol::quic::{
    self, ConnectionId, Header, InitialKeys, LongHeader, MIN_INITIAL, PacketKind, packets,
};
use crate::sys::udp::{Datagram, OwnedDatagram, RecvBatch};
use crate::telemetry::Dropped;

/// An id shorter than this says too little to be followed to another address.
const LEAST_FOLLOWED: usize = 4;
/// An id of this length is no chance match, even where another session began at the same address.
const LEAST_CERTAIN: usize = 8;
const MAX_EARLY: usize = 32;

#[derive(Default)]
pub struct Dispatcher {
    pub sessions: Sessions,
    ports: Slab<Weak<UdpListener>>,
    batch: RecvBatch,
    /// The sockets whose last batch was full. Each is read once in a turn, so that none starves the rest.
    unread: Vec<EventTarget>,
    demux: Demux,
}

impl Dispatcher {
    pub fn new(worker: usize) -> Self {
        Self { sessions: Sessions::new(worker), ..Self::default() }
    }

    /// Reads those of the ports that are this worker's, for as long as they are open.
    pub fn listen(&mut self, ports: &[Arc<UdpListener>], registry: &Registry) {
        self.ports.retain(|_, port| port.strong_count() > 0);
        for port in ports.iter().filter(|port| port.worker == self.sessions.worker) {
            if self.ports.iter().all(|(_, known)| known.as_ptr() != Arc::as_ptr(port)) {
                let token = EventTarget::Port(self.ports.insert(Arc::downgrade(port))).into();
                let fd = port.socket.as_raw_fd();
                if let Err(error) = registry.register(&mut SourceFd(&fd), token, Interest::READABLE) {
                    tracing::error!(address = %port.addr, %error, "can't watch a listening socket");
                }
            }
        }
    }

    /// Leaves the ports, with what is queued on them, and the sessions to the process that has taken over.
    pub fn leave(&mut self, cx: &QuicContext<'_>) {
        for port in self.ports.drain().filter_map(|port| port.upgrade()) {
            let _ = cx.registry.deregister(&mut SourceFd(&port.socket.as_raw_fd()));
        }
        self.sessions.release_all(cx);
    }

    pub fn due(&self, now: Instant) -> Option<Instant> {
        if self.unread.is_empty() { self.sessions.due() } else { Some(now) }
    }

    pub fn on_ready(&mut self, target: EventTarget, cx: &mut QuicContext<'_>) {
        let has_more = match target {
            EventTarget::Port(slot) => self.read_port(slot, cx),
            EventTarget::Upstream(key) => self.read_upstream(key, cx),
            _ => false,
        };
        if has_more && !self.unread.contains(&target) {
            self.unread.push(target);
        }
    }

    pub fn take_turn(&mut self, cx: &mut QuicContext<'_>) {
        for target in std::mem::take(&mut self.unread) {
            self.on_ready(target, cx);
        }
        self.sessions.fire_timers(cx);
    }

    /// Takes the datagrams that other workers have read for this one's sessions.
    pub fn read_inbox(&mut self, cx: &mut QuicContext<'_>) {
        let datagrams = cx.shared.quic.collect(self.sessions.worker);
        self.demux.deliver(datagrams.iter().map(OwnedInbound::inbound), false, &mut self.sessions, cx);
    }

    /// Frees the buffers of a worker that has gone idle.
    pub fn free_buffers(&mut self) {
        self.batch.rest();
        self.demux.early = VecDeque::new();
        self.sessions.rest();
    }

    fn read_port(&mut self, slot: usize, cx: &mut QuicContext<'_>) -> bool {
        let Some(port) = &self.ports.get(slot).and_then(Weak::upgrade) else { return false };
        let has_more = self.batch.receive(&port.socket).unwrap_or(false);
        let inbound = self.batch.arrived().filter_map(|arrived| {
            let tuple =
                FourTuple { client: arrived.remote?, server: (arrived.local?, port.addr.port()).into() };
            Some(arrived.datagrams().map(move |datagram| Inbound { port, tuple, datagram }))
        });
        self.demux.deliver(inbound.flatten(), true, &mut self.sessions, cx);
        has_more
    }

    fn read_upstream(&mut self, key: SocketKey, cx: &mut QuicContext<'_>) -> bool {
        let mut has_more = false;
        self.sessions.run(key.slot, cx, |session, cx| {
            let Some((source, backend)) = session.backend_socket(key.serial) else { return Ok(()) };
            match self.batch.receive(&backend.socket) {
                Ok(is_full) => {
                    has_more = is_full;
                    let datagrams: SmallVec<[_; 64]> =
                        self.batch.arrived().flat_map(|arrived| arrived.datagrams()).collect();
                    session.on_backend(source, &datagrams, cx)
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
                Err(error) => {
                    // A read reports an error first, so datagrams may wait behind it.
                    has_more = true;
                    session.on_backend_error(source, &error, cx)
                }
            }
        });
        has_more
    }
}

/// Decides whose a client's datagram is: a session's, a new one's, or nobody's.
#[derive(Default)]
struct Demux {
    /// 0-RTT datagrams that have overtaken their Initials, oldest first.
    early: VecDeque<(FourTuple, ConnectionId, OwnedDatagram)>,
    /// See [`QuicSession::add_path`].
    extra: Arc<()>,
}

/// What makes a datagram a session's.
enum MatchedBy {
    /// The datagram's address, and a known id or none to go by.
    Path,
    /// The datagram's address alone, where there is no other session.
    NewId,
    /// The datagram's id alone.
    NewPath,
}

/// The work on one batch.
struct DemuxBatch<'a, 'b, 'c> {
    demux: &'a mut Demux,
    sessions: &'a mut Sessions,
    cx: &'a mut QuicContext<'c>,
    /// False for datagrams that another worker has passed on, which go no further.
    may_pass_on: bool,
    /// Datagrams wait here so that those of one session leave together.
    queue: SmallVec<[(SessionRef, FourTuple, Datagram<'b>); 8]>,
}

impl Demux {
    fn deliver<'b>(
        &mut self,
        batch: impl Iterator<Item = Inbound<'b>>,
        may_pass_on: bool,
        sessions: &mut Sessions,
        cx: &mut QuicContext<'_>,
    ) {
        let mut demux = DemuxBatch { demux: self, sessions, cx, may_pass_on, queue: SmallVec::new() };
        batch.for_each(|inbound| demux.take(inbound));
        demux.flush();
    }
}

impl<'b> DemuxBatch<'_, 'b, '_> {
    fn take(&mut self, inbound: Inbound<'b>) {
        let bytes = inbound.datagram.bytes;
        match Header::of(bytes) {
            Header::Short(after) => self.established(inbound, after),
            // An Initial could open another connection at the backend, so none passes unread, wherever it stands.
            Header::Long(first) => match packets(bytes).find(|packet| packet.kind == PacketKind::Initial) {
                Some(initial) if bytes.len() >= MIN_INITIAL => self.initial(inbound, &initial),
                None if first.kind == PacketKind::Handshake => self.established(inbound, &first.destination),
                None if first.kind == PacketKind::ZeroRtt => self.early_data(inbound, first.destination),
                _ => self.cx.note_dropped(Dropped::Unreadable, 1),
            },
            Header::OtherVersion { destination, source }
                if bytes.len() >= MIN_INITIAL && self.is_admitted(inbound.tuple) =>
            {
                inbound.port.reply(inbound.tuple, &quic::version_negotiation(destination, source));
            }
            Header::OtherVersion { .. } | Header::Unreadable => self.cx.note_dropped(Dropped::Unreadable, 1),
        }
    }

    /// `id` begins with the datagram's connection id, whose length a short header doesn't state.
    fn established(&mut self, inbound: Inbound<'b>, id: &[u8]) {
        // Most datagrams follow one of the same session.
        if let Some(&(handle, tuple, _)) = self.queue.last().filter(|(_, tuple, _)| *tuple == inbound.tuple)
            && let Some(QuicSession { state, .. }) = self.sessions.get(handle)
            && state.knows(id)
            && !state.ids[0].is_empty()
        {
            return self.queue.push((handle, tuple, inbound.datagram));
        }
        let (found, matched_by) = self.find(inbound.tuple, id);
        self.cx.note_dropped(Dropped::UnknownId, found.is_empty().into());
        self.pass_on(&found, inbound);
        for handle in found {
            if self.sessions.get(handle).is_none() {
                continue;
            }
            let mut has_path = true;
            let extra = &self.demux.extra;
            self.sessions.run(handle.slot as usize, self.cx, |session, cx| {
                match matched_by {
                    MatchedBy::Path => {}
                    MatchedBy::NewId => session.state.learn(id),
                    MatchedBy::NewPath => has_path = session.add_path(inbound, extra, cx),
                }
                Ok(())
            });
            match has_path {
                true => self.queue.push((handle, inbound.tuple, inbound.datagram)),
                false => self.cx.note_dropped(Dropped::Refused, 1),
            }
        }
    }

    fn find(&mut self, tuple: FourTuple, id: &[u8]) -> (Owners, MatchedBy) {
        let directory = &self.cx.shared.quic.directory;
        let here = directory.find(LookupKey::Path(tuple));
        if let [only] = here[..]
            && self.sessions.get(only).is_some_and(|session| session.state.knows(id))
        {
            return (here, MatchedBy::Path);
        }
        let mut elsewhere = None;
        for id in directory.ids_in(id) {
            let owners = directory.find(LookupKey::Id(id)).into_iter();
            let (known, others): (Owners, Owners) = owners.partition(|owner| directory.is_at(*owner, tuple));
            if !known.is_empty() {
                return (known, MatchedBy::Path);
            }
            let is_followed = || {
                id.len() >= LEAST_CERTAIN
                    || (id.len() >= LEAST_FOLLOWED && directory.find(LookupKey::Origin(tuple)).is_empty())
            };
            if elsewhere.is_none() && !others.is_empty() && is_followed() {
                elsewhere = Some(others);
            }
        }
        match elsewhere {
            Some(owners) => (owners, MatchedBy::NewPath),
            None if here.len() == 1 => (here, MatchedBy::NewId),
            // Only a backend can tell whose new id this is, and the others drop what they can't decrypt.
            None => (here, MatchedBy::Path),
        }
    }

    fn initial(&mut self, inbound: Inbound<'b>, initial: &LongHeader<'_>) {
        self.flush();
        let named = self.named(inbound.tuple, initial.destination);
        let is_elsewhere = self.pass_on(&named, inbound);
        let here = self.cx.shared.quic.directory.find(LookupKey::Path(inbound.tuple));
        for &handle in named.iter().chain(here.iter().filter(|handle| !named.contains(handle))) {
            let Some(session) = self.sessions.get(handle) else { continue };
            let Some(at) = session.state.path_at(inbound.tuple) else { continue };
            if let Some(frames) = session.state.decrypt(initial, inbound.datagram.bytes) {
                return self.sessions.run(handle.slot as usize, self.cx, |session, cx| {
                    session.on_initial(at, &frames, inbound.datagram, cx)
                });
            }
        }
        if !is_elsewhere {
            self.open(inbound, initial);
        }
    }

    fn open(&mut self, Inbound { port, tuple, datagram }: Inbound<'b>, initial: &LongHeader<'_>) {
        let table = self.cx.shared.table.load();
        let mut keys = InitialKeys::new(initial.destination);
        let Some((_, ingress)) = routing::ingress_at(&table, tuple.server) else {
            return self.cx.note_dropped(Dropped::Refused, 1);
        };
        let Some(frames) = keys.open(datagram.bytes) else {
            return self.cx.note_dropped(Dropped::Unreadable, 1);
        };
        if let Some(code) = self.sessions.refusal(LookupKey::Opening(tuple, keys.id), self.cx) {
            if let Some(close) = quic::close(initial.version, &keys, initial.source, code) {
                port.reply(tuple, &close);
            }
            return;
        }
        let now = self.cx.now;
        let info =
            ConnectionInfo::new(self.cx.log.next_id(), tuple.client, ingress.clone(), Protocol::Quic, now);
        let sockets = PathSockets::new(port.clone(), None);
        let state = SessionState::new(ClientPath::new(tuple, sockets, now), initial, keys);
        let at = self.sessions.insert(QuicSession { info, state, offloading: None });
        let early = std::mem::take(&mut self.demux.early).into_iter();
        let (own, others) = early.partition(|(from, id, _)| *from == tuple && *id == keys.id);
        self.demux.early = others;
        self.sessions.run(at, self.cx, |session, cx| {
            routing::judge_address(ingress, tuple.client.ip(), &table, cx)?;
            own.iter().try_for_each(|(.., early)| session.on_client(0, &[early.as_datagram()], cx))?;
            session.on_initial(0, &frames, datagram, cx)
        });
    }

    fn early_data(&mut self, inbound: Inbound<'b>, id: ConnectionId) {
        let named = self.named(inbound.tuple, id);
        if named.is_empty() {
            if self.demux.early.len() == MAX_EARLY {
                self.demux.early.pop_front();
                self.cx.note_dropped(Dropped::UnknownId, 1);
            }
            self.demux.early.push_back((inbound.tuple, id, inbound.datagram.into()));
        }
        self.pass_on(&named, inbound);
        self.queue.extend(named.into_iter().map(|handle| (handle, inbound.tuple, inbound.datagram)));
    }

    /// The sessions at this address that the id of a long header names.
    fn named(&self, tuple: FourTuple, id: ConnectionId) -> Owners {
        let directory = &self.cx.shared.quic.directory;
        let mut found = directory.find(LookupKey::Opening(tuple, id));
        if found.is_empty() {
            found = directory.find(LookupKey::Id(id));
            found.retain(|owner| directory.is_at(*owner, tuple));
        }
        found
    }

    /// Gives the datagram to the other workers that have any of these sessions, and says whether there are any.
    fn pass_on(&self, found: &[SessionRef], inbound: Inbound<'_>) -> bool {
        let mut workers: SmallVec<[usize; 8]> = found.iter().map(|handle| handle.worker as usize).collect();
        workers.retain(|worker| self.may_pass_on && *worker != self.sessions.worker);
        workers.sort_unstable();
        workers.dedup();
        for &worker in &workers {
            match self.cx.shared.quic.post(worker, inbound) {
                Some(true) => drop(self.cx.shared.wakers[worker].wake()),
                Some(false) => {}
                None => self.cx.note_dropped(Dropped::Overflow, 1),
            }
        }
        !workers.is_empty()
    }

    fn flush(&mut self) {
        self.queue.sort_by_key(|(handle, ..)| *handle);
        for run in self.queue.chunk_by(|one, next| (one.0, one.1) == (next.0, next.1)) {
            let (handle, tuple, _) = run[0];
            if let Some(at) = self.sessions.get(handle).and_then(|session| session.state.path_at(tuple)) {
                let datagrams: SmallVec<[_; 64]> = run.iter().map(|(.., datagram)| *datagram).collect();
                self.sessions
                    .run(handle.slot as usize, self.cx, |session, cx| session.on_client(at, &datagrams, cx));
            }
        }
        self.queue.clear();
    }

    fn is_admitted(&self, FourTuple { client, server }: FourTuple) -> bool {
        let table = self.cx.shared.table.load();
        routing::ingress_at(&table, server)
            .is_some_and(|(_, ingress)| ingress.settings.guards.admits(client.ip()))
    }
}

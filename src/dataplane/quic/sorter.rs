//! Decides whose a client's datagram is: a session's, a new one's, or nobody's.

use std::collections::VecDeque;
use std::ops::ControlFlow::Continue;
use std::sync::Arc;

use smallvec::SmallVec;

use super::directory::{Found, Handle, Key, Pair};
use super::path::Path;
use super::routing;
use super::session::Session;
use super::sessions::Sessions;
use super::switchboard::Incoming;
use super::turn::Context;
use crate::dataplane::connection_info::ConnectionInfo;
use crate::protocol::Protocol;
use crate::protocol::quic::{self, ConnectionId, Header, Keys, Kind, Long, MIN_INITIAL, packets};
use crate::sys::udp::Datagram;
use crate::telemetry::Dropped;

/// A shorter id says too little to follow it to another address.
const LEAST_FOLLOWED: usize = 4;
/// An id of this length is no chance match, even where another session began at the same address.
const LEAST_CERTAIN: usize = 8;
const MAX_EARLY: usize = 32;

#[derive(Default)]
pub struct Sorter {
    /// 0-RTT that has overtaken its Initial. Oldest first.
    pub early: VecDeque<EarlyData>,
    /// See [`Session::add_path`].
    spare: Arc<()>,
}

pub struct EarlyData {
    pair: Pair,
    id: ConnectionId,
    bytes: Box<[u8]>,
    ecn: u8,
}

/// What makes a datagram a session's.
#[derive(Clone, Copy, PartialEq)]
enum Claim {
    /// Its address, and a known id or none to go by.
    Path,
    /// Its address alone, where there is no other session.
    NewId,
    /// Its id alone.
    NewPath,
}

/// The work on one batch.
struct Sorting<'a, 'b, 'c> {
    sorter: &'a mut Sorter,
    sessions: &'a mut Sessions,
    cx: &'a mut Context<'c>,
    /// Those that another worker has passed on go no further.
    may_pass_on: bool,
    /// Datagrams wait here so that each session's leave together.
    queue: SmallVec<[(Handle, Pair, Datagram<'b>); 8]>,
}

impl Sorter {
    pub fn sort<'b>(
        &mut self,
        batch: impl Iterator<Item = Incoming<'b>>,
        may_pass_on: bool,
        sessions: &mut Sessions,
        cx: &mut Context<'_>,
    ) {
        let mut sorting = Sorting { sorter: self, sessions, cx, may_pass_on, queue: SmallVec::new() };
        batch.for_each(|incoming| sorting.take(incoming));
        sorting.flush();
    }
}

impl<'b> Sorting<'_, 'b, '_> {
    fn take(&mut self, incoming: Incoming<'b>) {
        let bytes = incoming.datagram.bytes;
        match Header::of(bytes) {
            Header::Short(after) => self.established(incoming, after),
            // An Initial could open another connection at the backend, so none passes unread, wherever it stands.
            Header::Long(first) => match packets(bytes).find(|packet| packet.kind == Kind::Initial) {
                Some(initial) if bytes.len() >= MIN_INITIAL => self.initial(incoming, &initial),
                None if first.kind == Kind::Handshake => self.established(incoming, &first.destination),
                None if first.kind == Kind::ZeroRtt => self.early_data(incoming, first.destination),
                _ => self.cx.note_dropped(Dropped::Unreadable, 1),
            },
            Header::OtherVersion { destination, source }
                if bytes.len() >= MIN_INITIAL && self.is_welcome(incoming.pair) =>
            {
                reply(incoming, &quic::version_negotiation(destination, source));
            }
            Header::OtherVersion { .. } | Header::Unreadable => self.cx.note_dropped(Dropped::Unreadable, 1),
        }
    }

    /// `id` begins with the datagram's.
    fn established(&mut self, incoming: Incoming<'b>, id: &[u8]) {
        // Most datagrams follow one of the same session.
        if let Some(&(handle, pair, _)) = self.queue.last().filter(|(_, pair, _)| *pair == incoming.pair)
            && self
                .sessions
                .get(handle)
                .is_some_and(|session| session.knows(id) && !session.ids[0].is_empty())
        {
            return self.queue.push((handle, pair, incoming.datagram));
        }
        let (found, claim) = self.claim(incoming.pair, id);
        self.cx.note_dropped(Dropped::UnknownId, found.is_empty().into());
        self.pass_on(&found, incoming);
        for handle in found {
            if self.sessions.get(handle).is_none() {
                continue;
            }
            let mut has_path = true;
            let spare = &self.sorter.spare;
            self.sessions.run(handle.slot as usize, self.cx, |session, cx| {
                match claim {
                    Claim::Path => {}
                    Claim::NewId => session.learn(id),
                    Claim::NewPath => has_path = session.add_path(incoming, spare, cx),
                }
                Continue(())
            });
            match has_path {
                true => self.queue.push((handle, incoming.pair, incoming.datagram)),
                false => self.cx.note_dropped(Dropped::Refused, 1),
            }
        }
    }

    fn claim(&mut self, pair: Pair, id: &[u8]) -> (Found, Claim) {
        let directory = &self.cx.shared.quic.directory;
        let here = directory.find(Key::Path(pair));
        if let [only] = here[..]
            && self.sessions.get(only).is_some_and(|session| session.knows(id))
        {
            return (here, Claim::Path);
        }
        let mut elsewhere = None;
        for id in directory.ids_in(id) {
            let (known, others): (Found, Found) = directory
                .find(Key::Id(id))
                .into_iter()
                .partition(|owner| directory.has(Key::Path(pair), *owner));
            if !known.is_empty() {
                return (known, Claim::Path);
            }
            let is_followed = || {
                id.len() >= LEAST_CERTAIN
                    || (id.len() >= LEAST_FOLLOWED && directory.find(Key::Origin(pair)).is_empty())
            };
            if elsewhere.is_none() && !others.is_empty() && is_followed() {
                elsewhere = Some(others);
            }
        }
        match elsewhere {
            Some(owners) => (owners, Claim::NewPath),
            None if here.len() == 1 => (here, Claim::NewId),
            // Only a backend can tell whose new id this is, and the others drop what they can't decrypt.
            None => (here, Claim::Path),
        }
    }

    fn initial(&mut self, incoming: Incoming<'b>, initial: &Long<'_>) {
        self.flush();
        let named = self.named(incoming.pair, initial.destination);
        let is_elsewhere = self.pass_on(&named, incoming);
        let here = self.cx.shared.quic.directory.find(Key::Path(incoming.pair));
        for &handle in named.iter().chain(here.iter().filter(|handle| !named.contains(handle))) {
            let Some(session) = self.sessions.get(handle) else { continue };
            let Some(at) = session.paths.iter().position(|path| path.pair == incoming.pair) else { continue };
            if let Some(frames) = session.open(initial, incoming.datagram.bytes) {
                let step = |session: &mut Session, cx: &Context<'_>| {
                    session.on_initial(at, &frames, incoming.datagram, cx)
                };
                return self.sessions.run(handle.slot as usize, self.cx, step);
            }
        }
        if !is_elsewhere {
            self.open(incoming, initial);
        }
    }

    fn open(&mut self, incoming @ Incoming { port, pair, datagram }: Incoming<'b>, initial: &Long<'_>) {
        let (table, mut keys) = (self.cx.shared.table.load(), Keys::new(initial.destination));
        let Some((_, ingress)) = routing::ingress_at(&table, pair.server) else {
            return self.cx.note_dropped(Dropped::Refused, 1);
        };
        let Some(frames) = keys.open(datagram.bytes) else {
            return self.cx.note_dropped(Dropped::Unreadable, 1);
        };
        if let Some(code) = self.sessions.refusal(Key::Opening(pair, keys.id), self.cx) {
            if let Some(close) = quic::close(initial.version, &keys, initial.source, code) {
                reply(incoming, &close);
            }
            return;
        }
        let info = ConnectionInfo::new(
            self.cx.log.next_id(),
            pair.client,
            ingress.clone(),
            Protocol::Quic,
            self.cx.now,
        );
        let at = self.sessions.insert(Session::new(
            info,
            Path::new(port.clone(), pair, self.cx.now),
            initial,
            keys,
        ));
        let (own, others) = std::mem::take(&mut self.sorter.early)
            .into_iter()
            .partition(|early| early.id == keys.id && early.pair == pair);
        self.sorter.early = others;
        self.sessions.run(at, self.cx, |session, cx| {
            routing::judge_address(ingress, pair.client.ip(), &table, cx)?;
            own.iter().try_for_each(|EarlyData { bytes, ecn, .. }| {
                session.on_client(0, &[Datagram { bytes, ecn: *ecn }], cx)
            })?;
            session.on_initial(0, &frames, datagram, cx)
        });
    }

    fn early_data(&mut self, incoming: Incoming<'b>, id: ConnectionId) {
        let named = self.named(incoming.pair, id);
        if named.is_empty() {
            if self.sorter.early.len() == MAX_EARLY {
                self.sorter.early.pop_front();
                self.cx.note_dropped(Dropped::UnknownId, 1);
            }
            let Datagram { bytes, ecn } = incoming.datagram;
            self.sorter.early.push_back(EarlyData { pair: incoming.pair, id, bytes: bytes.into(), ecn });
        }
        self.pass_on(&named, incoming);
        self.queue.extend(named.into_iter().map(|handle| (handle, incoming.pair, incoming.datagram)));
    }

    /// The sessions at this address that the id of a long header names.
    fn named(&self, pair: Pair, id: ConnectionId) -> Found {
        let directory = &self.cx.shared.quic.directory;
        let mut found = directory.find(Key::Opening(pair, id));
        if found.is_empty() {
            found.extend(
                directory
                    .find(Key::Id(id))
                    .into_iter()
                    .filter(|owner| directory.has(Key::Path(pair), *owner)),
            );
        }
        found
    }

    /// Gives the datagram to the other workers that have any of these sessions, and says whether there are any.
    fn pass_on(&self, found: &[Handle], incoming: Incoming<'_>) -> bool {
        let mut workers: SmallVec<[usize; 8]> = found.iter().map(|handle| handle.worker as usize).collect();
        workers.retain(|worker| self.may_pass_on && *worker != self.sessions.worker);
        workers.sort_unstable();
        workers.dedup();
        for &worker in &workers {
            match self.cx.shared.quic.post(worker, incoming) {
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
            let (handle, pair, _) = run[0];
            let path = self
                .sessions
                .get(handle)
                .and_then(|session| session.paths.iter().position(|path| path.pair == pair));
            if let Some(at) = path {
                let datagrams: SmallVec<[_; 64]> = run.iter().map(|(.., datagram)| *datagram).collect();
                self.sessions
                    .run(handle.slot as usize, self.cx, |session, cx| session.on_client(at, &datagrams, cx));
            }
        }
        self.queue.clear();
    }

    fn is_welcome(&self, Pair { client, server }: Pair) -> bool {
        let table = self.cx.shared.table.load();
        routing::ingress_at(&table, server)
            .is_some_and(|(_, ingress)| ingress.settings.guards.admits(client.ip()))
    }
}

fn reply(Incoming { port, pair, .. }: Incoming<'_>, bytes: &[u8]) {
    port.send(pair, &[Datagram { bytes, ecn: 0 }]);
}

//! A worker's sessions, with their timers, their entries in the directory, and the bounds on the unconfirmed.

use std::collections::{BTreeSet, VecDeque};
use std::ops::ControlFlow::{Break, Continue};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use mio::Interest;
use mio::unix::SourceFd;
use slab::Slab;
use smallvec::SmallVec;

use super::directory::{Digest, Handle, Key};
use super::session::Session;
use super::turn::{Context, End, Step};
use crate::admission::Refusal;
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::ending::Ending;
use crate::dataplane::filter::Filter;
use crate::dataplane::token::{EventTarget, SocketKey};
use crate::protocol::quic::{self, CloseCode};
use crate::sys::udp::Datagram;
use crate::telemetry::Outcome;

/// The rest of a refused flight, and its repeats, are answered alike and not counted again.
const REFUSALS_KEPT: usize = 64;
const REFUSAL_LIFE: Duration = Duration::from_secs(5);

pub struct Sessions {
    pub(super) worker: usize,
    slots: Slab<Slot>,
    /// One for each session. Activity doesn't move it: the real deadline is looked at when it fires.
    timers: BTreeSet<(Instant, usize)>,
    /// These two hold ids and slots, so the oldest comes first.
    unconfirmed: BTreeSet<(u64, usize)>,
    shaking_hands: BTreeSet<(u64, usize)>,
    /// What all the handshakes hold.
    memory: usize,
    refusals: VecDeque<(Digest, CloseCode, Instant)>,
    last_serial: u32,
}

struct Slot {
    session: Session,
    timer: Option<Instant>,
    listed: SmallVec<[Digest; 4]>,
    memory: usize,
}

impl Sessions {
    pub fn new(worker: usize) -> Self {
        let (slots, timers, unconfirmed, shaking_hands, refusals) = Default::default();
        Self { worker, slots, timers, unconfirmed, shaking_hands, memory: 0, refusals, last_serial: 0 }
    }

    pub fn due(&self) -> Option<Instant> {
        self.timers.first().map(|(at, _)| *at)
    }

    pub fn fire_timers(&mut self, cx: &mut Context<'_>) {
        while let Some(&(due, at)) = self.timers.first()
            && due <= cx.now
        {
            self.timers.pop_first();
            self.slots[at].timer = None;
            self.run(at, cx, Session::on_deadline);
        }
    }

    pub fn infos(&self) -> impl Iterator<Item = &ConnectionInfo> {
        self.all().map(|session| &session.info)
    }

    /// Forgets those that match, and says how many there were.
    pub fn cut(&mut self, filter: &Filter, outcome: Outcome, cx: &mut Context<'_>) -> usize {
        let matching = self.slots.iter().filter(|(_, slot)| filter.matches(&slot.session.info));
        let slots: Vec<usize> = matching.map(|(at, _)| at).collect();
        for &at in &slots {
            self.finish(at, End::refusal(outcome), cx);
        }
        slots.len()
    }

    /// Lets go of every session without ending it, since another process has it now.
    pub fn release_all(&mut self, cx: &Context<'_>) {
        for at in self.slots.iter().map(|(at, _)| at).collect::<Vec<_>>() {
            for upstream in self.remove(at, cx).paths.iter().filter_map(|path| path.upstream.as_ref()) {
                let _ = cx.registry.deregister(&mut SourceFd(&upstream.socket.as_raw_fd()));
            }
        }
    }

    /// Gives back what only traffic needs.
    pub fn rest(&mut self) {
        if self.slots.is_empty() {
            self.slots = Slab::new();
        }
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Session> {
        self.slots.iter().map(|(_, slot)| &slot.session)
    }

    pub(super) fn at(&mut self, slot: usize) -> Option<&mut Session> {
        self.slots.get_mut(slot).map(|slot| &mut slot.session)
    }

    /// `None` if it is another worker's, or has ended.
    pub(super) fn get(&mut self, handle: Handle) -> Option<&mut Session> {
        let is_here = handle.worker as usize == self.worker;
        self.at(handle.slot as usize).filter(|session| is_here && session.info.id == handle.id)
    }

    /// It is nowhere on record until it has been run.
    pub(super) fn insert(&mut self, session: Session) -> usize {
        self.slots.insert(Slot { session, timer: None, listed: SmallVec::new(), memory: 0 })
    }

    /// The only way in which a session advances. It may end this one, and older ones that have to make room.
    pub(super) fn run(
        &mut self,
        at: usize,
        cx: &mut Context<'_>,
        step: impl FnOnce(&mut Session, &Context<'_>) -> Step,
    ) {
        let Some(session) = self.at(at) else { return };
        let step = match step(session, cx) {
            Continue(()) if !std::mem::take(&mut session.is_changed) => return,
            Continue(()) => self.settle(at, cx),
            ended => ended,
        };
        if let Break(end) = step {
            self.finish(at, end, cx);
        }
        self.make_room(cx);
    }

    /// How this worker has lately refused the flight with this key.
    pub(super) fn refusal(&self, key: Key, cx: &Context<'_>) -> Option<CloseCode> {
        let digest = cx.shared.quic.directory.digest(key);
        self.refusals
            .iter()
            .find(|(other, _, until)| *other == digest && cx.now < *until)
            .map(|(_, code, _)| *code)
    }

    fn make_room(&mut self, cx: &mut Context<'_>) {
        let capacity = &cx.shared.capacity;
        while let Some(&(_, at)) = self.unconfirmed.first()
            && self.unconfirmed.len() > capacity.quic_unconfirmed_per_worker
        {
            self.finish(at, End::silent(Refusal::Unconfirmed), cx);
        }
        while self.memory > capacity.hello_memory_per_worker {
            match (self.unconfirmed.first(), self.shaking_hands.first()) {
                (Some(&(_, at)), _) => self.finish(at, End::silent(Refusal::HelloMemory), cx),
                // A confirmed one goes on, and only can't send more of its hello.
                (None, Some(&(_, at))) => {
                    self.slots[at].session.handshake = None;
                    let _ = self.settle(at, cx);
                }
                (None, None) => break,
            }
        }
    }

    /// Brings the poller, the directory, the timer and the bounds up to date with the session.
    fn settle(&mut self, at: usize, cx: &Context<'_>) -> Step {
        let handle = self.handle(at);
        let Slot { session, timer, listed, memory } = &mut self.slots[at];
        let directory = &cx.shared.quic.directory;
        let keys = session.directory_keys();
        let before = std::mem::replace(listed, keys.iter().map(|key| directory.digest(*key)).collect());
        for (key, _) in keys.iter().zip(listed.iter()).filter(|(_, digest)| !before.contains(digest)) {
            directory.insert(*key, handle);
        }
        for digest in before.into_iter().filter(|digest| !listed.contains(digest)) {
            directory.remove(digest, handle);
        }
        let deadline = session.deadline();
        if let Some(armed) = timer.replace(deadline) {
            self.timers.remove(&(armed, at));
        }
        self.timers.insert((deadline, at));
        let held = session.handshake.as_ref().map_or(0, |handshake| handshake.memory());
        self.memory = self.memory + held - std::mem::replace(memory, held);
        for (set, is_member) in
            [(&mut self.unconfirmed, !session.is_confirmed()), (&mut self.shaking_hands, held > 0)]
        {
            let _ = if is_member { set.insert((handle.id, at)) } else { set.remove(&(handle.id, at)) };
        }
        for upstream in session.paths.iter_mut().filter_map(|path| path.upstream.as_mut()) {
            if upstream.serial.is_none() {
                self.last_serial = self.last_serial.wrapping_add(1);
                let key = SocketKey::new(self.last_serial, at);
                upstream.serial = Some(key.serial);
                let fd = &mut SourceFd(&upstream.socket.as_raw_fd());
                if cx.registry.register(fd, EventTarget::Upstream(key).into(), Interest::READABLE).is_err() {
                    return Break(End::refusal(Ending::refused(
                        Outcome::OverLimit,
                        "the kernel can watch no more sockets",
                    )));
                }
            }
        }
        Continue(())
    }

    fn handle(&self, at: usize) -> Handle {
        Handle { id: self.slots[at].session.info.id, slot: at as u32, worker: self.worker as u32 }
    }

    fn remove(&mut self, at: usize, cx: &Context<'_>) -> Session {
        let handle = self.handle(at);
        let Slot { session, timer, listed, memory } = self.slots.remove(at);
        for digest in listed {
            cx.shared.quic.directory.remove(digest, handle);
        }
        if let Some(armed) = timer {
            self.timers.remove(&(armed, at));
        }
        self.unconfirmed.remove(&(handle.id, at));
        self.shaking_hands.remove(&(handle.id, at));
        self.memory -= memory;
        session
    }

    /// The one way in which a session ends.
    fn finish(&mut self, at: usize, End { ending, code }: End, cx: &mut Context<'_>) {
        let session = self.remove(at, cx);
        // Once the backend has sent an Initial, the client takes no other id for the server's.
        if let Some((code, handshake)) =
            code.zip(session.handshake.as_ref()).filter(|_| session.ids.is_empty())
        {
            let path = &session.paths[0];
            if let Some(bytes) = quic::close(handshake.version, &session.keys, handshake.client_id, code) {
                path.port.send(path.pair, &[Datagram { bytes: &bytes, ecn: 0 }]);
            }
            self.refusals.truncate(REFUSALS_KEPT - 1);
            let digest = cx.shared.quic.directory.digest(Key::Opening(path.pair, session.keys.id));
            self.refusals.push_front((digest, code, cx.now + REFUSAL_LIFE));
        }
        cx.log.note(&session.info, ending, cx.now);
        session.info.finish(ending.outcome);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An idle session holds its slot, its name and a few entries of the directory, and no buffer.
    #[test]
    fn a_slot_stays_small() {
        assert!(size_of::<Slot>() <= 600, "{} bytes", size_of::<Slot>());
    }
}

//! A worker's sessions, with their timers, their entries in the directory, and the bounds on the unconfirmed.

use std::collections::{BTreeSet, VecDeque};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use mio::Interest;
use mio::unix::SourceFd;
use slab::Slab;
use smallvec::SmallVec;

use super::context::{QuicContext, SessionEnd, SessionStep, refuse};
use super::offloading::QuicOffloading;
use super::session::QuicSession;
use super::shared::{Digest, LookupKey, SessionRef};
use super::sockets::BackendSocket;
use super::state::SessionPhase;
use crate::admission::{HelloMemory, Refusal};
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::filter::Filter;
use crate::dataplane::token::{EventTarget, SocketKey};
use crate::dataplane::woken::WaitingDial;
use crate::protocol::quic::{self, CloseCode};
use crate::telemetry::{Outcome, QuicOffloadResult};

/// Refusals are remembered so that the rest of a refused flight, and its repeats, are answered alike and counted once.
const REFUSALS_KEPT: usize = 64;
const REFUSAL_LIFE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Sessions {
    pub(super) worker: usize,
    slots: Slab<SessionSlot>,
    /// Each session has one timer. Activity doesn't move it: the real deadline is looked at when it fires.
    timers: BTreeSet<(Instant, usize)>,
    /// This set and the next two hold the ids and slots of sessions, so the oldest comes first.
    unconfirmed: BTreeSet<(u64, usize)>,
    handshaking: BTreeSet<(u64, usize)>,
    /// The sessions with datagrams that wait for credit.
    withholding: BTreeSet<(u64, usize)>,
    /// The bytes that all the handshakes and the waiting datagrams take.
    memory: HelloMemory,
    refusals: VecDeque<(Digest, CloseCode, Instant)>,
    last_serial: u32,
}

struct SessionSlot {
    session: QuicSession,
    timer: Option<Instant>,
    listed: SmallVec<[Digest; 4]>,
    memory: usize,
}

impl Sessions {
    pub fn new(worker: usize) -> Self {
        Self { worker, ..Self::default() }
    }

    pub fn due(&self) -> Option<Instant> {
        self.timers.first().map(|(at, _)| *at)
    }

    pub fn fire_timers(&mut self, cx: &mut QuicContext<'_>) {
        while let Some(&(due, at)) = self.timers.first()
            && due <= cx.now
        {
            self.timers.pop_first();
            self.slots[at].timer = None;
            self.run(at, cx, QuicSession::on_deadline);
        }
    }

    pub fn on_woken(&mut self, at: usize, cx: &mut QuicContext<'_>) {
        self.run(at, cx, QuicSession::on_woken);
    }

    pub fn infos(&self) -> impl Iterator<Item = &ConnectionInfo> {
        self.slots.iter().map(|(_, slot)| &slot.session.info)
    }

    /// Brings the counters up to date with what the kernel has forwarded.
    pub fn count_offloaded(&mut self, cx: &QuicContext<'_>) {
        if cx.shared.offload.is_some() {
            self.all_mut().for_each(|session| session.with_offloading(cx, QuicOffloading::count));
        }
    }

    /// Ends the sessions that match, and says how many there were.
    pub fn cut(&mut self, filter: &Filter, outcome: Outcome, cx: &mut QuicContext<'_>) -> usize {
        let matching = self.slots.iter().filter(|(_, slot)| filter.matches(&slot.session.info));
        let slots: Vec<usize> = matching.map(|(at, _)| at).collect();
        for &at in &slots {
            self.finish(at, SessionEnd::from(outcome), cx);
        }
        slots.len()
    }

    /// Lets go of every session without ending it, since another process has it now.
    pub fn release_all(&mut self, cx: &QuicContext<'_>) {
        for at in self.slots.iter().map(|(at, _)| at).collect::<Vec<_>>() {
            self.remove(at, cx).each_backend_socket(|backend| {
                let _ = cx.registry.deregister(&mut SourceFd(&backend.socket.as_raw_fd()));
            });
        }
    }

    /// Frees the slots, if none is in use.
    pub fn rest(&mut self) {
        if self.slots.is_empty() {
            self.slots = Slab::new();
        }
    }

    pub(super) fn all_mut(&mut self) -> impl Iterator<Item = &mut QuicSession> {
        self.slots.iter_mut().map(|(_, slot)| &mut slot.session)
    }

    /// `None` if the session is another worker's, or has ended.
    pub(super) fn get(&mut self, handle: SessionRef) -> Option<&mut QuicSession> {
        let session = &mut self.slots.get_mut(handle.slot as usize)?.session;
        (handle.worker as usize == self.worker && session.info.id == handle.id).then_some(session)
    }

    /// The session has no timer and no entry in the directory until [`Self::run`] has run it.
    pub(super) fn insert(&mut self, session: QuicSession) -> usize {
        self.slots.insert(SessionSlot { session, timer: None, listed: SmallVec::new(), memory: 0 })
    }

    /// The only way in which a session advances. It may end that session, and older ones that have to make room.
    pub(super) fn run(
        &mut self,
        at: usize,
        cx: &mut QuicContext<'_>,
        step: impl FnOnce(&mut QuicSession, &QuicContext<'_>) -> SessionStep,
    ) {
        let Some(SessionSlot { session, .. }) = self.slots.get_mut(at) else { return };
        let step = match step(session, cx) {
            Ok(()) if !std::mem::take(&mut session.state.is_changed) => return,
            Ok(()) => self.sync(at, cx),
            ended => ended,
        };
        if let Err(end) = step {
            self.finish(at, end, cx);
        }
        self.make_room(cx);
    }

    /// How this worker has lately refused the flight with this key.
    pub(super) fn refusal(&self, key: LookupKey, cx: &QuicContext<'_>) -> Option<CloseCode> {
        let digest = cx.shared.quic.directory.digest(key);
        self.refusals
            .iter()
            .find_map(|&(other, code, until)| (other == digest && cx.now < until).then_some(code))
    }

    fn make_room(&mut self, cx: &mut QuicContext<'_>) {
        let capacity = &cx.shared.capacity;
        while let Some(&(_, at)) = self.unconfirmed.first()
            && self.unconfirmed.len() > capacity.quic_unconfirmed_per_worker
        {
            self.finish(at, SessionEnd::silent(Refusal::Unconfirmed), cx);
        }
        while self.memory.bytes() > capacity.hello_memory_per_worker {
            // Datagrams that wait for credit go first, since their backend will send them again.
            if let Some(&(_, at)) = self.withholding.first() {
                self.slots[at].session.drop_withheld();
                let _ = self.sync(at, cx);
                continue;
            }
            match (self.unconfirmed.first(), self.handshaking.first()) {
                (Some(&(_, at)), _) => self.finish(at, SessionEnd::silent(Refusal::HelloMemory), cx),
                // A confirmed session goes on without its handshake, and only can't send more of its hello.
                (None, Some(&(_, at))) => {
                    self.slots[at].session.state.phase = SessionPhase::Established;
                    let _ = self.sync(at, cx);
                }
                (None, None) => break,
            }
        }
    }

    /// Brings the poller, the directory, the timer and the bounds up to date with the session.
    fn sync(&mut self, at: usize, cx: &QuicContext<'_>) -> SessionStep {
        let handle = self.handle(at);
        let SessionSlot { session, timer, listed, memory } = &mut self.slots[at];
        let directory = &cx.shared.quic.directory;
        let keys = session.state.lookup_keys();
        let before = std::mem::replace(listed, keys.iter().map(|key| directory.digest(*key)).collect());
        for (key, _) in keys.iter().zip(listed.iter()).filter(|(_, digest)| !before.contains(digest)) {
            directory.insert(*key, handle);
            if let (Some(offload), LookupKey::Path(tuple)) = (&cx.shared.offload, key)
                && directory.find(*key).len() > 1
            {
                offload.quic.note_shared(tuple.client, tuple.server);
            }
        }
        for digest in before.into_iter().filter(|digest| !listed.contains(digest)) {
            directory.remove(digest, handle);
        }
        if let Some((dial, _)) = session.state.dialing() {
            dial.wake_with(|| cx.woken.waker(WaitingDial::Quic(at)));
        }
        let deadline = session.deadline();
        if let Some(armed) = timer.replace(deadline) {
            self.timers.remove(&(armed, at));
        }
        self.timers.insert((deadline, at));
        let in_handshake = session.state.handshake().map_or(0, |handshake| handshake.memory());
        let withheld = session.withheld_bytes();
        self.memory.replace(std::mem::replace(memory, in_handshake + withheld), in_handshake + withheld);
        for (set, is_member) in [
            (&mut self.unconfirmed, !session.state.is_confirmed()),
            (&mut self.handshaking, in_handshake > 0),
            (&mut self.withholding, withheld > 0),
        ] {
            let _ = if is_member { set.insert((handle.id, at)) } else { set.remove(&(handle.id, at)) };
        }
        let mut step = Ok(());
        session.each_backend_socket(|BackendSocket { socket, serial, .. }| {
            if serial.is_none() {
                self.last_serial = self.last_serial.wrapping_add(1);
                let key = SocketKey::new(self.last_serial, at);
                *serial = Some(key.serial);
                let fd = &mut SourceFd(&socket.as_raw_fd());
                if cx.registry.register(fd, EventTarget::Upstream(key).into(), Interest::READABLE).is_err() {
                    step = refuse(Outcome::OverLimit, "the kernel can watch no more sockets");
                }
            }
        });
        step
    }

    fn handle(&self, at: usize) -> SessionRef {
        SessionRef { id: self.slots[at].session.info.id, slot: at as u32, worker: self.worker as u32 }
    }

    fn remove(&mut self, at: usize, cx: &QuicContext<'_>) -> QuicSession {
        let handle = self.handle(at);
        let SessionSlot { mut session, timer, listed, memory } = self.slots.remove(at);
        session.with_offloading(cx, QuicOffloading::close);
        for digest in listed {
            cx.shared.quic.directory.remove(digest, handle);
        }
        if let Some(armed) = timer {
            self.timers.remove(&(armed, at));
        }
        self.unconfirmed.remove(&(handle.id, at));
        self.handshaking.remove(&(handle.id, at));
        self.withholding.remove(&(handle.id, at));
        if self.memory.replace(memory, 0) {
            self.slots.shrink_to_fit();
        }
        session
    }

    /// The one way in which a session ends.
    fn finish(&mut self, at: usize, SessionEnd { ending, code }: SessionEnd, cx: &mut QuicContext<'_>) {
        let QuicSession { mut info, state, offloading } = self.remove(at, cx);
        // The access log says whether the kernel has ever forwarded the session.
        info.is_offloaded =
            offloading.is_some_and(|offloading| offloading.has_had(QuicOffloadResult::Offloaded));
        // Once the backend has sent an Initial, the client would ignore ours, which has another id.
        if let Some((code, handshake)) = code.zip(state.handshake()).filter(|_| state.ids.is_empty()) {
            let path = &state.paths[0];
            if let Some(bytes) = quic::close(handshake.version, &state.keys, handshake.client_id, code) {
                path.sockets.port.reply(path.tuple, &bytes);
            }
            self.refusals.truncate(REFUSALS_KEPT - 1);
            let digest = cx.shared.quic.directory.digest(LookupKey::Opening(path.tuple, state.keys.id));
            self.refusals.push_front((digest, code, cx.now + REFUSAL_LIFE));
        }
        cx.log.note(&info, ending, cx.now);
        info.finish(ending.outcome);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An idle session holds its slot, its name and a few entries of the directory, and no buffer.
    #[test]
    fn a_slot_stays_small() {
        assert!(size_of::<SessionSlot>() <= 600, "{} bytes", size_of::<SessionSlot>());
    }
}

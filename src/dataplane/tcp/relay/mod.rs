//! Moves bytes between two sockets.
//!
//! [`Relay`] is a state machine: it is told which sockets are ready and what time it is, and it
//! knows nothing of what drives it.

mod closing;
mod flow;
mod peer;
mod quota;
mod state;
#[cfg(test)]
mod tests;

use std::io;
use std::time::{Duration, Instant};

use bytes::Bytes;

use self::closing::{Closing, ClosingStep, RelaySide};
use self::flow::RelayFlow;
pub use self::peer::RelaySocket;
pub use self::quota::Quota;
pub use self::state::{Readiness, Received};
use super::context::{Cause, Next, TcpContext, TcpStep};
use crate::dataplane::ending::Ending;
use crate::dataplane::handover::saved::SavedRelay;
use crate::net::idle::{IdleClock, KEEPALIVE};
use crate::sys;
use crate::telemetry::{Outcome, Party};

/// A connection that ends sooner saves the system calls that turn keepalive on, and those that have a kill reset it.
const KEEPALIVE_AGE: Duration = Duration::from_secs(1);
/// A connection that has carried more than a handshake and a small answer is reset by a kill however young it is.
const SMALL_EXCHANGE: u64 = 16 * 1024;
/// No event says that a send queue has emptied, so it is polled, ever more slowly.
const FLUSH_POLL: std::ops::Range<Duration> = Duration::from_millis(1)..Duration::from_millis(250);

pub struct Relay {
    inbound: RelayFlow,
    outbound: RelayFlow,
    idle: IdleClock,
    keepalive_at: Option<Instant>,
    /// Few connections have either of these, so the others pay only for a pointer.
    flush: Option<Box<Flush>>,
    quota: Option<Box<Quota>>,
    first_to_close: Option<Party>,
    first_to_break: Option<Party>,
}

/// The wait for the send queues to empty before the sockets are closed.
#[derive(Clone, Copy)]
struct Flush {
    since: Instant,
    next_look: Instant,
}

impl Relay {
    /// The backend has had `sent` bytes of the first flight, and gets `unsent` next.
    pub fn new(unsent: Bytes, sent: u64, idle: IdleClock, now: Instant) -> Self {
        Self {
            inbound: RelayFlow::new(unsent, sent),
            outbound: RelayFlow::new(Bytes::new(), 0),
            idle,
            keepalive_at: Some(now + KEEPALIVE_AGE),
            flush: None,
            quota: None,
            first_to_close: None,
            first_to_break: None,
        }
    }

    pub fn with_quota(self, quota: Option<Quota>) -> Self {
        Self { quota: quota.map(Box::new), ..self }
    }

    /// The client has had this many bytes of the backend's already.
    pub fn after_greeting(mut self, len: u64) -> Self {
        self.outbound.delivered = len;
        self
    }

    pub fn save(&mut self, now: Instant) -> io::Result<SavedRelay> {
        let (idle_timeout, idle_for) = self.idle.reading(now);
        Ok(SavedRelay {
            inbound: self.inbound.save()?,
            outbound: self.outbound.save()?,
            idle_timeout,
            idle_for,
            has_keepalive: self.keepalive_at.is_none(),
            quota: self.quota.as_ref().map(|quota| quota.left),
            is_quota_exceeded: self.quota.as_ref().is_some_and(|quota| quota.is_exceeded),
            first_to_close: self.first_to_close,
            first_to_break: self.first_to_break,
        })
    }

    pub fn resume(saved: SavedRelay, saved_at: Instant) -> Self {
        Self {
            inbound: saved.inbound.into(),
            outbound: saved.outbound.into(),
            idle: IdleClock::resume(saved.idle_timeout, saved.idle_for, saved_at),
            keepalive_at: (!saved.has_keepalive).then(|| saved_at + KEEPALIVE_AGE),
            flush: None,
            quota: None,
            first_to_close: saved.first_to_close,
            first_to_break: saved.first_to_break,
        }
        .with_quota(saved.quota.map(|left| Quota::new(left, saved.is_quota_exceeded)))
    }

    /// Bytes delivered to the backend, and to the client.
    pub fn delivered(&self) -> [u64; 2] {
        [self.inbound.delivered, self.outbound.delivered]
    }

    /// When the relay has to run without an event. That time may move later without notice.
    pub fn deadline(&self) -> Option<Instant> {
        let next_look = self.flush.as_ref().map(|flush| flush.next_look);
        let shut_at = self.quota.as_ref().and_then(|quota| quota.shut_at);
        [self.idle.deadline(), self.keepalive_at, next_look, shut_at].into_iter().flatten().min()
    }

    /// All the bytes that have been read from the client, delivered or not.
    pub fn taken_from_client(&self) -> u64 {
        self.inbound.taken()
    }

    /// Whether no byte has come from the backend.
    pub fn is_unanswered(&self) -> bool {
        self.outbound.taken() == 0
    }

    /// If the client has been silent, gives its first bytes once they have come. They are passed on like any others.
    pub fn read_first(&mut self, client: &mut RelaySocket, buffer: &mut [u8]) -> Option<Bytes> {
        (self.inbound.taken() == 0).then(|| self.inbound.read_and_hold(client, buffer))?
    }

    /// Whether the backend's stream is open, and the client has been sent all that has come of it.
    pub fn owes_client_nothing(&self) -> bool {
        self.outbound.end.is_none() && !self.outbound.is_holding()
    }

    /// Sends what [`Self::read_first`] gave, and reads nothing. If the backend takes all of it, this undoes the relay's
    /// keepalive and gives the idle clock, so that the kernel can have the connection.
    pub fn send_first_and_retire(
        &mut self,
        client: &RelaySocket,
        backend: &mut RelaySocket,
        cx: &mut TcpContext<'_>,
    ) -> Option<IdleClock> {
        self.inbound.send_held(backend, cx.scratch);
        self.idle.touch(cx.now);
        if self.inbound.delivered < self.inbound.taken() {
            return None;
        }
        // A socket that sees no packets would take its peer for dead.
        if self.keepalive_at.is_none() {
            let _ = client.socket.set_keepalive(false);
            let _ = backend.socket.set_keepalive(false);
        }
        Some(IdleClock::new(self.idle.reading(cx.now).0, cx.now))
    }

    /// Does what the cause calls for, and gives the ending when closing the sockets is all that is left.
    pub fn run(
        &mut self,
        client: &mut RelaySocket,
        backend: &mut RelaySocket,
        cx: &mut TcpContext<'_>,
    ) -> TcpStep {
        if cx.cause == Cause::Deadline {
            return self.on_deadline(client, backend, cx.now);
        }
        let before = self.delivered();
        self.inbound.pump(client, backend, self.quota.as_deref_mut(), cx);
        self.outbound.pump(backend, client, None, cx);
        let has_moved = self.delivered() != before;
        if let Some(quota) = &mut self.quota {
            let is_holding = self.inbound.is_holding() || self.outbound.is_holding();
            quota.observe(self.outbound.delivered > 0 && !is_holding, has_moved, cx.now);
        }
        self.guard_against_kill(client, backend);
        if has_moved {
            self.idle.touch(cx.now);
            // The small acknowledgements of a running transfer must not shrink its own turns.
            if !self.inbound.is_bulk() && !self.outbound.is_bulk() {
                cx.scratch.last_small_flow = Some(cx.now);
            }
        }
        self.conclude(client, backend, cx.now)?;
        // Both are asked last, since one flow can find a peer broken and so give the other work.
        let has_work = self.inbound.has_work(client, backend) || self.outbound.has_work(backend, client);
        Ok(if has_work { Next::Yield } else { Next::Wait })
    }

    fn on_deadline(&mut self, client: &mut RelaySocket, backend: &mut RelaySocket, now: Instant) -> TcpStep {
        if self.keepalive_at.take_if(|at| *at <= now).is_some() {
            let _ = client.socket.set_tcp_keepalive(&KEEPALIVE);
            let _ = backend.socket.set_tcp_keepalive(&KEEPALIVE);
        }
        if self.quota.as_mut().and_then(|quota| quota.shut_at.take_if(|at| *at <= now)).is_some() {
            backend.shut();
        }
        self.guard_against_kill(client, backend);
        self.conclude(client, backend, now)?;
        let since_last_send =
            || [&client.socket, &backend.socket].into_iter().filter_map(sys::since_last_send).min();
        if self.idle.has_expired(now, since_last_send) {
            client.reset_on_close();
            backend.reset_on_close();
            return Err(Outcome::IdleTimeout.into());
        }
        Ok(Next::Wait)
    }

    /// To set and lift the option would add 3% to the cost of a short connection.
    fn guard_against_kill(&self, client: &RelaySocket, backend: &RelaySocket) {
        if self.keepalive_at.is_none() || self.inbound.taken() + self.outbound.taken() > SMALL_EXCHANGE {
            client.reset_if_killed();
            backend.reset_if_killed();
        }
    }

    /// Carries out what the rules of [`closing`] decide.
    fn conclude(&mut self, client: &mut RelaySocket, backend: &mut RelaySocket, now: Instant) -> TcpStep<()> {
        for (party, peer, flow) in
            [(Party::Client, &*client, &self.inbound), (Party::Backend, backend, &self.outbound)]
        {
            if peer.state.is_closing() || flow.end.is_some() {
                self.first_to_close.get_or_insert(party);
            }
            if peer.state.is_broken() {
                self.first_to_break.get_or_insert(party);
            }
        }
        let is_flushed =
            |side| if side == RelaySide::Client { client.is_flushed() } else { backend.is_flushed() };
        let ClosingStep { fins: [fin_to_backend, fin_to_client], next } =
            closing::decide(self.inbound.direction(backend), self.outbound.direction(client), is_flushed);
        if fin_to_backend {
            backend.shut();
        }
        if fin_to_client {
            client.shut();
        }
        let end = |outcome, by: Option<Party>| Err(Ending::from(outcome).by(by.unwrap_or(Party::Gateway)));
        match next {
            Closing::NotYet => {}
            Closing::Flush => _ = self.keep_flushing(now),
            Closing::Close => {
                client.finish_on_close();
                backend.finish_on_close();
                return end(Outcome::Closed, self.first_to_close);
            }
            Closing::Abandon => return end(Outcome::Reset, self.first_to_break),
            Closing::Reset(side) => {
                let survivor = if side == RelaySide::Client { client } else { backend };
                if closing::may_reset(survivor.is_flushed(), now - self.keep_flushing(now).since) {
                    survivor.reset_on_close();
                    return end(Outcome::Reset, self.first_to_break);
                }
            }
        }
        Ok(())
    }

    fn keep_flushing(&mut self, now: Instant) -> Flush {
        let since = self.flush.as_ref().map_or(now, |flush| flush.since);
        let pause = (now - since).clamp(FLUSH_POLL.start, FLUSH_POLL.end);
        **self.flush.insert(Flush { since, next_look: now + pause }.into())
    }
}

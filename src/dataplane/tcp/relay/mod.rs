//! Moves bytes between two sockets.
//!
//! [`Relay`] is a state machine: it is told which sockets are ready and what time it is, and it
//! knows nothing of what drives it.

mod flow;
mod idle;
mod peer;
mod pipes;

use std::time::{Duration, Instant};

use bytes::Bytes;

use self::flow::{Flow, Progress, SourceEnd};
pub use self::idle::IdleClock;
pub use self::peer::{KEEPALIVE, Peer, Readiness, Received, Watch};
use self::pipes::PipePool;

/// Holds two full TLS records. A read that fills it marks a flow as bulk.
const BUFFER_SIZE: usize = 32 * 1024;
/// Large turns are the cheapest per byte, but a small flow waits behind one. So they shrink while
/// a small flow has moved within the window.
const QUANTUM_ALONE: usize = 2 << 20;
const QUANTUM_IN_COMPANY: usize = 64 << 10;
const COMPANY_WINDOW: Duration = Duration::from_millis(2);
/// A connection that ends sooner saves the system calls that turn keepalive on.
const KEEPALIVE_AGE: Duration = Duration::from_secs(1);
/// Up to a first congestion window, a closed socket's queue can be left to the kernel. More may
/// take so long that the kernel gives up on it, or that the machine is gone after a drain.
const SAFE_TO_ABANDON: u64 = 16 * 1024;
/// No event says that a send queue has emptied, so it is polled, ever more slowly.
const FLUSH_POLL: std::ops::Range<Duration> = Duration::from_millis(1)..Duration::from_millis(250);
/// Where the system doesn't tell what is still queued, it gets this long to send it.
const BLIND_FLUSH: Duration = Duration::from_secs(2);

/// What all the connections of one worker share, so that an idle one holds nothing.
pub struct Scratch {
    pub buffer: Box<[u8]>,
    pipes: PipePool,
    last_small_flow: Option<Instant>,
}

impl Scratch {
    /// With no pipes, everything is copied.
    pub fn new(max_pipes: usize) -> Self {
        Self { buffer: vec![0; BUFFER_SIZE].into(), pipes: PipePool::new(max_pipes), last_small_flow: None }
    }

    /// How much a bulk flow moves before its neighbours get a turn.
    fn quantum(&self, now: Instant) -> usize {
        let has_company = self.last_small_flow.is_some_and(|last| now - last < COMPANY_WINDOW);
        if has_company { QUANTUM_IN_COMPANY } else { QUANTUM_ALONE }
    }

    pub fn close_spare_pipes(&mut self) {
        self.pipes.close_spares();
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Nothing to do until a socket is ready or the deadline comes.
    Wait,
    /// More can move now, but the neighbours get a turn first.
    Yield,
    /// Closing the sockets is all that is left.
    Done(End),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Closed,
    Reset,
    Idle,
}

pub struct Relay {
    inbound: Flow,
    outbound: Flow,
    idle: IdleClock,
    keepalive_at: Option<Instant>,
    flush: Option<Flush>,
}

/// The wait for the send queues to empty before the sockets are closed.
#[derive(Clone, Copy)]
struct Flush {
    since: Instant,
    next_look: Instant,
}

impl Relay {
    /// The backend has had `sent` bytes of the first flight, and gets `unsent` next. An `idle_timeout` of zero is never.
    pub fn new(unsent: Bytes, sent: u64, idle_timeout: Duration, now: Instant) -> Self {
        Self {
            inbound: Flow::new(unsent, sent),
            outbound: Flow::new(Bytes::new(), 0),
            idle: IdleClock::new(idle_timeout, now),
            keepalive_at: Some(now + KEEPALIVE_AGE),
            flush: None,
        }
    }

    /// Bytes delivered to the backend, and to the client.
    pub fn delivered(&self) -> [u64; 2] {
        [self.inbound.delivered, self.outbound.delivered]
    }

    pub fn is_bulk(&self) -> bool {
        self.inbound.is_bulk() || self.outbound.is_bulk()
    }

    /// When [`Self::on_deadline`] is due. It may move later without notice.
    pub fn deadline(&self) -> Option<Instant> {
        [self.idle.deadline(), self.keepalive_at, self.flush.map(|flush| flush.next_look)]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn pump(
        &mut self,
        client: &mut Peer,
        backend: &mut Peer,
        scratch: &mut Scratch,
        now: Instant,
    ) -> Step {
        let before = self.delivered();
        let inbound = self.inbound.pump(client, backend, scratch, now);
        let outbound = self.outbound.pump(backend, client, scratch, now);
        if self.delivered() != before {
            self.idle.touch(now);
            if !self.is_bulk() {
                scratch.last_small_flow = Some(now);
            }
        }
        match self.conclude(client, backend, now) {
            Some(end) => Step::Done(end),
            // Writing to a peer can reveal that it is broken, which gives the other flow work.
            None if inbound == Progress::More
                || outbound == Progress::More
                || self.inbound.can_read(client) =>
            {
                Step::Yield
            }
            None => Step::Wait,
        }
    }

    pub fn on_deadline(&mut self, client: &mut Peer, backend: &mut Peer, now: Instant) -> Step {
        if self.keepalive_at.take_if(|at| *at <= now).is_some() {
            client.start_keepalive();
            backend.start_keepalive();
        }
        if let Some(end) = self.conclude(client, backend, now) {
            return Step::Done(end);
        }
        if self.idle.has_expired(now, || {
            [client.since_last_send(), backend.since_last_send()].into_iter().flatten().min()
        }) {
            client.reset_on_close();
            backend.reset_on_close();
            return Step::Done(End::Idle);
        }
        Step::Wait
    }

    /// Passes on each FIN or reset whose turn has come.
    fn conclude(&mut self, client: &mut Peer, backend: &mut Peer, now: Instant) -> Option<End> {
        let [inbound, outbound] = [self.inbound.finished(), self.outbound.finished()];
        let whole =
            [inbound, outbound] == [Some(SourceEnd::Fin); 2] && self.inbound.lost + self.outbound.lost == 0;
        let settled =
            |flow: &Flow, sink: &Peer| flow.delivered <= SAFE_TO_ABANDON || sink.is_flushed().unwrap_or(true);
        if whole && settled(&self.inbound, backend) && settled(&self.outbound, client) {
            // Closing sends the last FIN.
            return Some(End::Closed);
        }
        if inbound == Some(SourceEnd::Fin) {
            backend.shut();
        }
        if outbound == Some(SourceEnd::Fin) {
            client.shut();
        }
        if whole {
            self.keep_flushing(now);
            return None;
        }
        let survivor = match (client.is_broken(), backend.is_broken()) {
            (true, true) => return Some(End::Reset),
            (true, false) if inbound.is_some() => backend,
            (false, true) if outbound.is_some() => client,
            _ => return None,
        };
        // A reset throws the send queue away, so it waits for the bytes before it.
        let waited = now - self.keep_flushing(now).since;
        survivor.is_flushed().unwrap_or(waited >= BLIND_FLUSH).then(|| {
            survivor.reset_on_close();
            End::Reset
        })
    }

    fn keep_flushing(&mut self, now: Instant) -> Flush {
        let since = self.flush.map_or(now, |flush| flush.since);
        let pause = (now - since).clamp(FLUSH_POLL.start, FLUSH_POLL.end);
        *self.flush.insert(Flush { since, next_look: now + pause })
    }
}

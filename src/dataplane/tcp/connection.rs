//! The life of one connection: read the hello, route, dial, relay.

use std::ops::ControlFlow::{self, Break, Continue};
use std::task::Waker;
use std::time::Instant;

use socket2::Socket;

use super::dial::{Dial, Dialed};
use super::link::{Forwarder, Link, LinkProgress};
use super::offloading::Offloading;
use super::preread::Preread;
use super::relay::{Peer, Readiness, Scratch};
use super::reply::LocalReply;
use super::routing::{Disposition, route};
use super::turn::{Cause, Next};
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::ending::{Ending, or_end};
use crate::dataplane::shared::Shared;
use crate::model::address::ListenAddr;
use crate::net::idle::IdleClock;
use crate::telemetry::{OffloadResult, Outcome, Party};

/// What a connection borrows from its worker while it runs.
pub struct TcpContext<'a> {
    pub shared: &'a Shared,
    pub scratch: &'a mut Scratch,
    pub cause: Cause,
    pub now: Instant,
}

pub struct Connection {
    /// It is declared, and so dropped, before `phase`, for the same reason as [`Link::backend`].
    pub client: Peer,
    pub(super) phase: TcpPhase,
    pub info: ConnectionInfo,
}

pub(super) enum TcpPhase {
    Preread(Preread),
    Replying(LocalReply),
    Dialing(Box<Dial>),
    Linked(Link),
}

impl Connection {
    pub fn new(socket: Socket, listener: ListenAddr, info: ConnectionInfo) -> Self {
        let mut client = Peer::new(socket);
        // The hello is usually there already, and the read is tried before the poller is asked.
        client.mark(Readiness { readable: true, ..Readiness::default() });
        Self { client, phase: TcpPhase::Preread(Preread::new(listener, &info)), info }
    }

    /// Does all that can be done now, and breaks when the connection is over.
    pub fn advance(&mut self, cx: &mut TcpContext<'_>) -> ControlFlow<Ending, Next> {
        let Self { client, phase, info } = self;
        loop {
            let next = match phase {
                TcpPhase::Preread(preread) => {
                    let Some(opening) = preread.read(client, info, &mut cx.scratch.buffer, cx.now)? else {
                        return Continue(Next::Wait);
                    };
                    match route(opening, preread.listener, client, info, cx.shared, cx.now)? {
                        Disposition::Dial(routed) => {
                            let dial = Dial::new(routed, &mut preread.flight, info.client.ip(), cx.now);
                            TcpPhase::Dialing(or_end(dial)?)
                        }
                        Disposition::Reply(reply) => TcpPhase::Replying(reply),
                    }
                }
                TcpPhase::Replying(reply) => return reply.advance(client, &mut cx.scratch.buffer, cx.now),
                TcpPhase::Dialing(dial) => {
                    match or_end(dial.advance(client, info, cx.shared.offload.as_ref(), cx.now))? {
                        Dialed::Pending(_) if client.is_broken() => {
                            dial.abandon();
                            return Break(Ending::from(Outcome::Reset).by(Party::Client));
                        }
                        Dialed::Pending(next) => return Continue(next),
                        Dialed::Connected { backend, endpoint, sent, unsent, flow } => {
                            info.endpoint = Some(endpoint);
                            let idle = IdleClock::new(dial.idle_timeout, cx.now);
                            TcpPhase::Linked(Link::start(client, backend, flow, unsent, sent, idle, cx.now))
                        }
                    }
                }
                TcpPhase::Linked(link) => match link.advance(client, info, cx.scratch, cx.cause, cx.now)? {
                    LinkProgress::Pending(next) => return Continue(next),
                    LinkProgress::DialAgain(dial) => TcpPhase::Dialing(dial),
                },
            };
            phase.enter(next);
            // A deadline belongs to the phase that set it.
            if cx.cause == Cause::Deadline {
                cx.cause = Cause::Event;
            }
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        match &self.phase {
            TcpPhase::Preread(preread) => Some(preread.deadline(&self.info)),
            TcpPhase::Replying(reply) => Some(reply.deadline),
            TcpPhase::Dialing(dial) => Some(dial.deadline()),
            TcpPhase::Linked(link) => link.deadline(),
        }
    }

    /// If the dial waits for a DNS answer or a probe, has `waker` woken when that comes.
    pub fn wake_with(&mut self, waker: impl FnOnce() -> Waker) {
        if let TcpPhase::Dialing(dial) = &mut self.phase {
            dial.failover.wake_with(waker);
        }
    }

    /// Counts what the kernel has forwarded.
    pub fn count_offloaded(&mut self) {
        if let Some(offloading) = self.phase.offloading() {
            offloading.count(&mut self.info);
        }
    }

    /// Makes it final whether the kernel has the connection. If that hasn't been decided, `reason` is why not.
    pub fn decide_offload(&mut self, reason: OffloadResult, now: Instant) {
        if let TcpPhase::Linked(link) = &mut self.phase
            && let Forwarder::Kernel(offloading) = &link.forwarder
        {
            offloading.flow.decline(reason);
            link.follow_offload(&self.client, &mut self.info, now);
        }
    }

    /// The sockets that are open towards endpoints.
    pub fn backends(&mut self) -> impl Iterator<Item = &mut Peer> {
        let (linked, racing) = match &mut self.phase {
            TcpPhase::Linked(link) => (Some(&mut link.backend), None),
            TcpPhase::Dialing(dial) => (None, Some(dial.peers())),
            TcpPhase::Preread(_) | TcpPhase::Replying(_) => (None, None),
        };
        linked.into_iter().chain(racing.into_iter().flatten())
    }

    /// The memory held for the hello, while it is still awaited. A connection that only gets a reply counts as awaiting one,
    /// so that it too can be evicted.
    pub fn hello_memory(&self) -> Option<usize> {
        match &self.phase {
            TcpPhase::Preread(preread) => Some(preread.flight.held()),
            TcpPhase::Replying(reply) => Some(reply.held()),
            _ => None,
        }
    }

    /// Finds out whether a connection that is refused at its accept is only a proxy's probe.
    pub fn look_for_probe(&mut self, buffer: &mut [u8]) {
        if let TcpPhase::Preread(preread) = &mut self.phase
            && self.info.is_from_proxy()
        {
            preread.look_for_probe(&mut self.client, buffer);
        }
    }

    /// The ending to record, whatever caused it: a probe is never refused, and a reply has been given.
    pub fn settle(&self, ending: Ending) -> Ending {
        match &self.phase {
            TcpPhase::Preread(preread) if preread.is_probe => Ending::from(Outcome::NoHello).by(ending.by),
            TcpPhase::Replying(reply) => reply.ending,
            _ => ending,
        }
    }

    /// Makes closing send resets, so that a cut stream never looks whole.
    pub fn cut(&mut self) {
        self.decide_offload(OffloadResult::Unanswered, Instant::now());
        self.client.reset_on_close();
        for backend in self.backends() {
            backend.reset_on_close();
        }
    }

    /// Counts the connection, and then closes it: whoever sees the close finds it counted.
    pub fn finish(self, outcome: Outcome) {
        self.info.finish(outcome);
    }
}

impl TcpPhase {
    /// Moves on to `next`. A link inherits the dial that made it.
    fn enter(&mut self, next: Self) {
        if let Self::Dialing(dial) = std::mem::replace(self, next)
            && let Self::Linked(link) = self
        {
            link.dial = Some(dial);
        }
    }

    pub(super) fn offloading(&mut self) -> Option<&mut Offloading> {
        match self {
            Self::Linked(Link { forwarder: Forwarder::Kernel(offloading), .. }) => Some(offloading),
            _ => None,
        }
    }
}

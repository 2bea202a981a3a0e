//! The life of one connection: read the hello, route, dial, relay.

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Instant;

use socket2::Socket;

use super::dial::{Dial, Dialed};
use super::offloading::Offloading;
use super::preread::Preread;
use super::relay::{IdleClock, Peer, Readiness, Relay, Scratch};
use super::reply::Reply;
use super::routing::{Verdict, route};
use super::turn::{Cause, Next};
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::ending::{Ending, or_end};
use crate::dataplane::offload::Status;
use crate::dataplane::shared::Shared;
use crate::model::address::ListenAddr;
use crate::protocol::Protocol;
use crate::telemetry::{OffloadResult, Outcome, Party};

/// What a connection borrows from its worker while it runs.
pub struct Context<'a> {
    pub shared: &'a Shared,
    pub scratch: &'a mut Scratch,
    pub cause: Cause,
    pub now: Instant,
}

pub struct Connection {
    pub client: Peer,
    pub(super) phase: Phase,
    /// From the route until the endpoint's first byte.
    pub(super) dial: Option<Box<Dial>>,
    pub info: ConnectionInfo,
}

pub(super) enum Phase {
    Preread(Preread),
    Replying(Reply),
    Dialing,
    Relaying(Relay, Peer),
    /// The sockets are dropped before the flow, as that needs.
    Offloading(Peer, Offloading),
}

impl Connection {
    pub fn new(socket: Socket, listener: ListenAddr, info: ConnectionInfo) -> Self {
        let mut client = Peer::new(socket);
        // The hello is usually there already, and the read is tried before the poller is asked.
        client.mark(Readiness { readable: true, ..Readiness::default() });
        Self { client, phase: Phase::Preread(Preread::new(listener, &info)), dial: None, info }
    }

    /// Does all that can be done now, and breaks when the connection is over.
    pub fn advance(&mut self, cx: &mut Context<'_>) -> ControlFlow<Ending, Next> {
        let Self { client, phase, dial, info } = self;
        loop {
            *phase = match (&mut *phase, dial.as_deref_mut()) {
                (Phase::Preread(preread), _) => {
                    let Some(opening) = preread.read(client, info, &mut cx.scratch.buffer, cx.now)? else {
                        return Continue(Next::Wait);
                    };
                    match route(opening, preread, client, info, cx.shared, cx.now)? {
                        Verdict::Dial(routed) => {
                            *dial = Some(or_end(Dial::new(routed, &mut preread.flight, cx.now))?);
                            Phase::Dialing
                        }
                        Verdict::Reply(reply) => Phase::Replying(reply),
                    }
                }
                (Phase::Replying(reply), _) => return reply.advance(client, &mut cx.scratch.buffer, cx.now),
                (Phase::Dialing, Some(dial)) => {
                    match or_end(dial.advance(client, info, cx.shared.offload.as_ref(), cx.now))? {
                        Dialed::Pending(_) if client.is_broken() => {
                            dial.abandon();
                            return Break(Ending::from(Outcome::Reset).by(Party::Client));
                        }
                        Dialed::Pending(next) => return Continue(next),
                        Dialed::Connected { backend, endpoint, sent, unsent, flow } => {
                            info.endpoint = Some(endpoint);
                            let (sent, idle) = (sent as u64, IdleClock::new(dial.idle_timeout(), cx.now));
                            match flow {
                                Some(flow) => {
                                    let offloading =
                                        Offloading::new(flow, [client, &backend], sent, idle, cx.now);
                                    Phase::Offloading(backend, offloading)
                                }
                                None => Phase::Relaying(Relay::new(unsent, sent, idle, cx.now), backend),
                            }
                        }
                    }
                }
                (Phase::Offloading(backend, offloading), _) => {
                    let flow = offloading.advance(client, backend, cx.now);
                    follow_offload(client, phase, dial, info, cx.now);
                    if matches!(phase, Phase::Offloading(..)) {
                        return flow.map_continue(|()| Next::Wait);
                    }
                    cx.cause = Cause::Event;
                    continue;
                }
                (Phase::Dialing, None) => return Break(Outcome::ConnectFailed.into()),
                (Phase::Relaying(relay, backend), _) => {
                    // Only a hello is ever sent twice.
                    dial.take_if(|_| info.protocol != Protocol::Tls);
                    if !must_dial_again(dial, relay, client, backend, info, cx.now) {
                        let next = relay.run(client, backend, cx.scratch, cx.cause, cx.now);
                        info.count_bytes(relay.delivered());
                        if let Some(dial) = dial.take_if(|_| relay.delivered()[1] > 0) {
                            dial.note_answered(info);
                        }
                        return next.map_break(|outcome| Ending::from(outcome).by(relay.ended_by(outcome)));
                    }
                    info.endpoint = None;
                    Phase::Dialing
                }
            };
            // A deadline belongs to the phase that set it.
            if cx.cause == Cause::Deadline {
                cx.cause = Cause::Event;
            }
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        match &self.phase {
            Phase::Preread(preread) => Some(preread.deadline(&self.info)),
            Phase::Replying(reply) => Some(reply.deadline),
            Phase::Dialing => self.dial.as_deref().map(Dial::deadline),
            Phase::Relaying(relay, _) => relay.deadline(),
            Phase::Offloading(_, offloading) => Some(offloading.deadline()),
        }
    }

    /// Counts what the kernel has forwarded.
    pub fn count_offloaded(&mut self) {
        if let Phase::Offloading(_, offloading) = &self.phase {
            offloading.count(&mut self.info);
        }
    }

    /// Makes it final whether the kernel has it. If that hasn't been decided, `reason` is why not.
    pub fn decide_offload(&mut self, reason: OffloadResult, now: Instant) {
        if let Phase::Offloading(_, offloading) = &self.phase {
            offloading.flow.decline(reason);
            follow_offload(&self.client, &mut self.phase, &mut self.dial, &mut self.info, now);
        }
    }

    /// The sockets that it has open towards endpoints.
    pub fn backends(&mut self) -> impl Iterator<Item = &mut Peer> {
        let relayed = match &mut self.phase {
            Phase::Relaying(_, backend) | Phase::Offloading(backend, _) => Some(backend),
            _ => None,
        };
        relayed.into_iter().chain(self.dial.iter_mut().flat_map(|dial| dial.peers()))
    }

    /// The memory held for the hello, while it is still awaited. One that only gets a reply gives way as those do.
    pub fn hello_memory(&self) -> Option<usize> {
        match &self.phase {
            Phase::Preread(preread) => Some(preread.flight.held()),
            Phase::Replying(reply) => Some(reply.held()),
            _ => None,
        }
    }

    /// For one that is refused as it comes.
    pub fn look_for_probe(&mut self, buffer: &mut [u8]) {
        if let Phase::Preread(preread) = &mut self.phase
            && self.info.is_from_proxy()
        {
            preread.look_for_probe(&mut self.client, buffer);
        }
    }

    /// How it counts whatever ends it: a probe is never refused, and a reply has been given.
    pub fn settle(&self, ending: Ending) -> Ending {
        match &self.phase {
            Phase::Preread(preread) if preread.is_probe() => Ending::from(Outcome::NoHello).by(ending.by),
            Phase::Replying(reply) => reply.ending,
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

/// Counts a connection that has been switched, and gives one that has been declined to the relay.
fn follow_offload(
    client: &Peer,
    phase: &mut Phase,
    dial: &mut Option<Box<Dial>>,
    info: &mut ConnectionInfo,
    now: Instant,
) {
    *phase = match std::mem::replace(phase, Phase::Dialing) {
        Phase::Offloading(backend, offloading) => match offloading.count(info) {
            Status::Declined(reason) => {
                Phase::Relaying(offloading.give_up(reason, [client, &backend], now), backend)
            }
            _ => Phase::Offloading(backend, offloading),
        },
        other => other,
    };
    if let Some(dial) = dial.take_if(|_| info.is_offloaded) {
        dial.note_answered(info);
    }
}

/// Whether the endpoint has closed before its first byte, and the hello is to be tried at another.
fn must_dial_again(
    dial: &mut Option<Box<Dial>>,
    relay: &Relay,
    client: &Peer,
    backend: &Peer,
    info: &mut ConnectionInfo,
    now: Instant,
) -> bool {
    // After a client's FIN, to close is the right answer.
    let Some(mut unanswered) = dial.take_if(|_| backend.has_only_its_end() && !client.is_closing()) else {
        return false;
    };
    let client_is_waiting = unanswered.has_all_of(relay.taken_from_client()) && !client.is_readable();
    let retries = relay.is_unanswered() && unanswered.note_unanswered(info, backend, client_is_waiting, now);
    *dial = retries.then_some(unanswered);
    retries
}

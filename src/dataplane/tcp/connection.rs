//! The life of one connection: read the hello, route, dial, relay.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::time::Instant;

use socket2::Socket;

use super::dial::{Dial, Dialed};
use super::preread::Preread;
use super::relay::{Peer, Readiness, Relay, Scratch};
use super::turn::{Cause, Next};
use crate::dataplane::connection_info::{ConnectionInfo, Ending, or_end};
use crate::dataplane::listen;
use crate::dataplane::shared::{Shared, scope};
use crate::model::OnNoMatch;
use crate::model::address::ListenAddr;
use crate::protocol::{Alert, Hello};
use crate::route::{Miss, Routed};
use crate::telemetry::Outcome;

/// What a connection borrows from its worker while it runs.
pub struct Context<'a> {
    pub shared: &'a Shared,
    pub scratch: &'a mut Scratch,
    pub cause: Cause,
    pub now: Instant,
}

pub struct Connection {
    pub client: Peer,
    phase: Phase,
    /// From the route until the endpoint's first byte.
    dial: Option<Box<Dial>>,
    pub info: ConnectionInfo,
}

enum Phase {
    Preread(Preread),
    Dialing,
    Relaying(Relay, Peer),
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
                    let Some(hello) = preread.read(client, info, &mut cx.scratch.buffer, cx.now)? else {
                        return Continue(Next::Wait);
                    };
                    let routed = route(hello, preread.listener, client, info, cx.shared)?;
                    *dial = Some(or_end(Dial::new(routed, &mut preread.flight, cx.now))?);
                    Phase::Dialing
                }
                (Phase::Dialing, Some(dial)) => match or_end(dial.advance(client, info, cx.now))? {
                    Dialed::Pending(_) if client.is_broken() => {
                        dial.abandon();
                        return Break(Outcome::Reset.into());
                    }
                    Dialed::Pending(next) => return Continue(next),
                    Dialed::Connected { backend, endpoint, sent, unsent } => {
                        info.endpoint = Some(endpoint);
                        Phase::Relaying(Relay::new(unsent, sent as u64, dial.idle_timeout(), cx.now), backend)
                    }
                },
                (Phase::Dialing, None) => return Break(Outcome::ConnectFailed.into()),
                (Phase::Relaying(relay, backend), _) => {
                    if !must_dial_again(dial, relay, client, backend, info, cx.now) {
                        let next = relay.run(client, backend, cx.scratch, cx.cause, cx.now);
                        info.count_bytes(relay.delivered());
                        if let Some(dial) = dial.take_if(|_| relay.delivered()[1] > 0) {
                            dial.note_answered(info);
                        }
                        return next.map_break(Ending::from);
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
            Phase::Preread(preread) => Some(preread.deadline),
            Phase::Dialing => self.dial.as_deref().map(Dial::deadline),
            Phase::Relaying(relay, _) => relay.deadline(),
        }
    }

    /// The sockets that it has open towards endpoints.
    pub fn backends(&mut self) -> impl Iterator<Item = &mut Peer> {
        let relayed = if let Phase::Relaying(_, backend) = &mut self.phase { Some(backend) } else { None };
        relayed.into_iter().chain(self.dial.iter_mut().flat_map(|dial| dial.peers()))
    }

    /// The memory held for the hello, while it is still awaited.
    pub fn hello_memory(&self) -> Option<usize> {
        match &self.phase {
            Phase::Preread(preread) => Some(preread.flight.held()),
            _ => None,
        }
    }

    /// Makes closing send resets, so that a cut stream never looks whole.
    pub fn cut(&mut self) {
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

/// Whether the endpoint has closed before its first byte, and the hello is to be tried at another.
fn must_dial_again(
    dial: &mut Option<Box<Dial>>,
    relay: &Relay,
    client: &Peer,
    backend: &Peer,
    info: &ConnectionInfo,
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

fn route(
    hello: Hello,
    listener: ListenAddr,
    client: &mut Peer,
    info: &mut ConnectionInfo,
    shared: &Shared,
) -> ControlFlow<Ending, Routed> {
    let table = shared.table.load();
    // A reload since the accept may have moved the ingress, or given its address to another.
    let ingress = table
        .ingress_of(listener, || listen::local_addr(client.socket()))
        .or_else(|| table.ingress_named(&info.ingress.settings.id));
    let routed = ingress.map_or(Err(Miss::Name), |(at, _)| table.route(at, &hello));
    info.hello = Hello { alpn: hello.alpn.abridged(), ..hello };
    if let Some((_, ingress)) = ingress
        && !Arc::ptr_eq(ingress, &info.ingress)
    {
        or_end(scope(ingress).recheck(info.client.ip()))?;
    }
    let (alert, reason) = match routed {
        Ok(routed) => {
            info.take_route(&routed.action);
            return Continue(routed);
        }
        Err(Miss::Name) => (Alert::UnrecognizedName, "no rule matches this name"),
        Err(Miss::Alpn) => (Alert::NoApplicationProtocol, "the rules for this name want another ALPN id"),
    };
    if info.ingress.settings.on_no_match == OnNoMatch::Alert {
        let _ = client.send(&alert.record(), true);
    }
    Break(Ending::refused(Outcome::NoRoute, reason))
}

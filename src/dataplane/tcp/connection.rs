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
    pub info: ConnectionInfo,
}

enum Phase {
    Preread(Preread),
    Dialing(Dial),
    Relaying(Relay, Peer),
}

impl Connection {
    pub fn new(socket: Socket, listener: ListenAddr, info: ConnectionInfo) -> Self {
        let mut client = Peer::new(socket);
        // The hello is usually there already, and the read is tried before the poller is asked.
        client.mark(Readiness { readable: true, ..Readiness::default() });
        Self { client, phase: Phase::Preread(Preread::new(listener, &info)), info }
    }

    /// Does all that can be done now, and breaks when the connection is over.
    pub fn advance(&mut self, cx: &mut Context<'_>) -> ControlFlow<Ending, Next> {
        let Self { client, phase, info } = self;
        loop {
            *phase = match phase {
                Phase::Preread(preread) => {
                    let Some(hello) = preread.read(client, info, &mut cx.scratch.buffer, cx.now)? else {
                        return Continue(Next::Wait);
                    };
                    let routed = route(hello, preread.listener, client, info, cx.shared)?;
                    Phase::Dialing(or_end(Dial::new(routed, &mut preread.flight, cx.now))?)
                }
                Phase::Dialing(dial) => match or_end(dial.advance(client, info, cx.now))? {
                    Dialed::Pending(next) => return Continue(next),
                    Dialed::Connected { backend, endpoint, sent, unsent } => {
                        info.endpoint = Some(endpoint);
                        Phase::Relaying(Relay::new(unsent, sent as u64, dial.idle_timeout(), cx.now), backend)
                    }
                },
                Phase::Relaying(relay, backend) => {
                    let next = match cx.cause {
                        Cause::Deadline => relay.on_deadline(client, backend, cx.now),
                        cause => relay.pump(client, backend, cx.scratch, cause, cx.now),
                    };
                    info.count_bytes(relay.delivered());
                    return next.map_break(Ending::from);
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
            Phase::Dialing(dial) => Some(dial.deadline()),
            Phase::Relaying(relay, _) => relay.deadline(),
        }
    }

    /// The sockets that it has open towards endpoints.
    pub fn backends(&mut self) -> impl Iterator<Item = &mut Peer> {
        match &mut self.phase {
            Phase::Preread(_) => None,
            Phase::Dialing(dial) => dial.peer(),
            Phase::Relaying(_, backend) => Some(backend),
        }
        .into_iter()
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

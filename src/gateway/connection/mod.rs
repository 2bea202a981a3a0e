//! The life of one connection: read the hello, route, dial, relay.

mod greeting;
mod visit;

use std::sync::Arc;
use std::time::Instant;

use socket2::Socket;

use self::greeting::Greeting;
pub use self::visit::{Ending, Visit};
use super::Shared;
use super::table::Routed;
use crate::address::ListenAddr;
use crate::hello::{Alert, FirstFlight, Hello};
use crate::model::OnNoMatch;
use crate::relay::{Peer, Readiness, Relay, Scratch, Step};
use crate::route::Miss;
use crate::telemetry::Outcome;
use crate::upstream::{Caller, Dial};

/// What a connection borrows from its worker for one turn.
pub struct Context<'a> {
    pub shared: &'a Shared,
    pub scratch: &'a mut Scratch,
    pub now: Instant,
}

/// What a connection that goes on needs next.
#[derive(PartialEq)]
pub enum Next {
    Wait,
    Yield,
}

pub struct Connection {
    pub client: Peer,
    phase: Phase,
    pub visit: Visit,
}

enum Phase {
    Greeting(Greeting),
    Dialing(Dial, Routed),
    Relaying(Relay, Peer),
}

impl Connection {
    pub fn new(socket: Socket, listener: ListenAddr, visit: Visit) -> Self {
        let mut client = Peer::new(socket);
        // The hello is usually there already, and the read is tried before the poller is asked.
        client.mark(Readiness { readable: true, ..Readiness::default() });
        let settings = &visit.ingress.settings;
        let flight = FirstFlight::new(settings.proxy_peers.contains(visit.client.ip()), settings.postgres);
        let greeting = Greeting { listener, deadline: visit.accepted + settings.hello_timeout, flight };
        Self { client, phase: Phase::Greeting(greeting), visit }
    }

    /// Judges the peer now, unless it is a proxy that has yet to say who the client is.
    pub fn judge_peer(&mut self) -> Result<(), Ending> {
        if self.visit.ingress.settings.proxy_peers.contains(self.visit.client.ip()) {
            Ok(())
        } else {
            self.visit.pass_guards()
        }
    }

    /// Does all that can be done now.
    pub fn advance(&mut self, cx: &mut Context<'_>) -> Result<Next, Ending> {
        loop {
            self.phase = match &mut self.phase {
                Phase::Greeting(greeting) => {
                    let Some(hello) =
                        greeting.read(&mut self.client, &mut self.visit, &mut cx.scratch.buffer, cx.now)?
                    else {
                        return Ok(Next::Wait);
                    };
                    let routed =
                        route(hello, greeting.listener, &mut self.client, &mut self.visit, cx.shared)?;
                    let first_flight = greeting.flight.take_bytes().into();
                    Phase::Dialing(
                        Dial::new(
                            &routed.action.shares,
                            first_flight,
                            greeting.flight.ssl_requested(),
                            cx.now,
                        )?,
                        routed,
                    )
                }
                Phase::Dialing(dial, Routed { action, gate }) => {
                    let Visit { client, server, ref hello, .. } = self.visit;
                    let caller = Caller {
                        shares: &action.shares,
                        gate: gate.as_deref(),
                        client,
                        server,
                        socket: self.client.socket(),
                        name: hello.name.as_ref(),
                    };
                    let Some(connected) = dial.advance(&caller, cx.now)? else {
                        return Ok(Next::Wait);
                    };
                    self.visit.endpoint = Some(connected.endpoint);
                    let relay =
                        Relay::new(connected.unsent, connected.sent as u64, action.idle_timeout, cx.now);
                    Phase::Relaying(relay, connected.peer)
                }
                Phase::Relaying(relay, backend) => {
                    let step = relay.pump(&mut self.client, backend, cx.scratch, cx.now);
                    self.visit.count_bytes(relay.delivered());
                    return next(step);
                }
            };
        }
    }

    pub fn on_deadline(&mut self, cx: &mut Context<'_>) -> Result<Next, Ending> {
        match &mut self.phase {
            Phase::Relaying(relay, backend) => next(relay.on_deadline(&mut self.client, backend, cx.now)),
            _ => self.advance(cx),
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        match &self.phase {
            Phase::Greeting(greeting) => Some(greeting.deadline),
            Phase::Dialing(dial, _) => Some(dial.deadline()),
            Phase::Relaying(relay, _) => relay.deadline(),
        }
    }

    pub fn backend(&mut self) -> Option<&mut Peer> {
        match &mut self.phase {
            Phase::Greeting(_) => None,
            Phase::Dialing(dial, _) => dial.peer(),
            Phase::Relaying(_, backend) => Some(backend),
        }
    }

    /// The memory held for the hello, while it is still awaited.
    pub fn hello_memory(&self) -> Option<usize> {
        match &self.phase {
            Phase::Greeting(greeting) => Some(greeting.flight.held()),
            _ => None,
        }
    }

    pub fn is_bulk(&self) -> bool {
        matches!(&self.phase, Phase::Relaying(relay, _) if relay.is_bulk())
    }

    /// Makes closing send resets, so that a cut stream never looks whole.
    pub fn cut(&mut self) {
        self.client.reset_on_close();
        self.backend().inspect(|backend| backend.reset_on_close());
    }

    /// Counts the connection, and then closes it: whoever sees the close finds it counted.
    pub fn finish(self, outcome: Outcome) {
        self.visit.finish(outcome);
    }
}

fn route(
    hello: Hello,
    listener: ListenAddr,
    client: &mut Peer,
    visit: &mut Visit,
    shared: &Shared,
) -> Result<Routed, Ending> {
    let table = shared.table.load();
    // A reload since the accept may have moved the ingress, or given its address to another.
    let ingress = table
        .ingress_of(client.socket(), listener)
        .or_else(|| table.ingress_named(&visit.ingress.settings.id));
    let admitted = ingress.is_none_or(|(_, ingress)| {
        Arc::ptr_eq(ingress, &visit.ingress) || ingress.settings.admits(visit.client.ip())
    });
    let routed = ingress.map_or(Err(Miss::Name), |(at, _)| table.route(at, &hello));
    visit.hello = Hello { alpn: hello.alpn.abridged(), ..hello };
    let (alert, reason) = match routed {
        _ if !admitted => {
            return Err(Ending::refused(Outcome::Denied, "the client's address is no longer allowed"));
        }
        Ok(routed) => {
            visit.take_route(&routed.action);
            return Ok(routed);
        }
        Err(Miss::Name) => (Alert::UnrecognizedName, "no rule matches this name"),
        Err(Miss::Alpn) => (Alert::NoApplicationProtocol, "the rules for this name want another ALPN id"),
    };
    if visit.ingress.settings.on_no_match == OnNoMatch::Alert {
        let _ = client.send(&alert.record(), true);
    }
    Err(Ending::refused(Outcome::NoRoute, reason))
}

fn next(step: Step) -> Result<Next, Ending> {
    match step {
        Step::Wait => Ok(Next::Wait),
        Step::Yield => Ok(Next::Yield),
        Step::Done(end) => Err(Outcome::from(end).into()),
    }
}

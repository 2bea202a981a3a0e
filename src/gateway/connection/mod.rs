//! The life of one connection: read the hello, route, dial, relay.

mod greeting;
mod visit;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use socket2::Socket;

use self::greeting::Greeting;
pub use self::visit::Ending;
use self::visit::Visit;
use super::Shared;
use super::table::{Action, Ingress};
use crate::address::ListenAddr;
use crate::hello::{Alert, Hello};
use crate::model::OnNoMatch;
use crate::relay::{Peer, Readiness, Relay, Scratch, Step};
use crate::route::Miss;
use crate::telemetry::Outcome;
use crate::upstream::Dial;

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
    Dialing(Dial, Arc<Action>),
    Relaying(Relay, Peer),
}

impl Connection {
    /// `local` is the address of the listener that it came from.
    pub fn new(
        socket: Socket,
        peer: SocketAddr,
        local: ListenAddr,
        ingress: Arc<Ingress>,
        now: Instant,
    ) -> Self {
        let mut client = Peer::new(socket);
        // The hello is usually there already, and the read is tried before the poller is asked.
        client.mark(Readiness { readable: true, ..Readiness::default() });
        let greeting = Greeting::new(local, now + ingress.settings.hello_timeout);
        Self { client, phase: Phase::Greeting(greeting), visit: Visit::new(peer, ingress) }
    }

    /// Does all that can be done now.
    pub fn advance(&mut self, cx: &mut Context<'_>) -> Result<Next, Ending> {
        loop {
            self.phase = match &mut self.phase {
                Phase::Greeting(greeting) => {
                    let Some((hello, first_flight)) =
                        greeting.read(&mut self.client, &mut cx.scratch.buffer, cx.now)?
                    else {
                        return Ok(Next::Wait);
                    };
                    let local = greeting.local;
                    self.route(local, hello, first_flight, cx)?
                }
                Phase::Dialing(dial, action) => {
                    let Some(connected) = dial.advance(&action.shares, cx.now)? else {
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
            Phase::Greeting(greeting) => Some(greeting.held()),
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
    pub fn finish(self, ending: Ending) {
        self.visit.finish(ending);
    }

    fn route(
        &mut self,
        local: ListenAddr,
        hello: Hello,
        first_flight: Bytes,
        cx: &Context<'_>,
    ) -> Result<Phase, Ending> {
        let table = cx.shared.table.load();
        // A reload since the accept may have moved the ingress, or given its address to another.
        let ingress = table
            .ingress_of(self.client.socket(), local)
            .or_else(|| table.ingress_named(&self.visit.ingress.settings.id));
        let ingress = ingress.filter(|(_, ingress)| ingress.settings.admits(self.visit.client.ip()));
        let routed = ingress.map_or(Err(Miss::Name), |(at, _)| table.route(at, &hello));
        self.visit.hello = hello;
        let action = routed.map_err(|miss| self.refuse(miss))?.clone();
        self.visit.route = Some(action.route.clone());
        Ok(Phase::Dialing(Dial::new(&action.shares, first_flight, cx.now)?, action))
    }

    fn refuse(&mut self, miss: Miss) -> Ending {
        let (alert, reason) = match miss {
            Miss::Name => (Alert::UnrecognizedName, "no rule matches this name"),
            Miss::Alpn => (Alert::NoApplicationProtocol, "the rules for this name want another ALPN id"),
        };
        if self.visit.ingress.settings.on_no_match == OnNoMatch::Alert {
            let _ = self.client.send(&alert.record(), true);
        }
        Ending::new(Outcome::NoRoute, reason)
    }
}

fn next(step: Step) -> Result<Next, Ending> {
    match step {
        Step::Wait => Ok(Next::Wait),
        Step::Yield => Ok(Next::Yield),
        Step::Done(end) => Err(Ending::new(end.into(), "")),
    }
}

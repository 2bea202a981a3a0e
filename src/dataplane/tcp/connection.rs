//! The life of one connection: read the hello, route, dial, relay.

use std::sync::Arc;
use std::time::Instant;

use socket2::Socket;

use super::dial::{Caller, Dial};
use super::preread::Preread;
use crate::dataplane::connection_info::{ConnectionInfo, Ending};
use crate::dataplane::shared::Shared;
use crate::dataplane::tcp::relay::{End, Peer, Readiness, Relay, Scratch, Step};
use crate::model::OnNoMatch;
use crate::model::address::ListenAddr;
use crate::protocol::{Alert, FirstFlight, Hello};
use crate::route::Miss;
use crate::route::Routed;
use crate::telemetry::Outcome;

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
    pub info: ConnectionInfo,
}

enum Phase {
    Preread(Preread),
    Dialing(Dial, Routed),
    Relaying(Relay, Peer),
}

impl Connection {
    pub fn new(socket: Socket, listener: ListenAddr, info: ConnectionInfo) -> Self {
        let mut client = Peer::new(socket);
        // The hello is usually there already, and the read is tried before the poller is asked.
        client.mark(Readiness { readable: true, ..Readiness::default() });
        let settings = &info.ingress.settings;
        let flight = FirstFlight::new(settings.proxy_peers.contains(info.client.ip()), settings.postgres);
        let preread = Preread { listener, deadline: info.accepted + settings.hello_timeout, flight };
        Self { client, phase: Phase::Preread(preread), info }
    }

    /// Judges the peer now, unless it is a proxy that has yet to say who the client is.
    pub fn judge_peer(&mut self) -> Result<(), Ending> {
        if self.info.ingress.settings.proxy_peers.contains(self.info.client.ip()) {
            Ok(())
        } else {
            self.info.pass_guards()
        }
    }

    /// Does all that can be done now.
    pub fn advance(&mut self, cx: &mut Context<'_>) -> Result<Next, Ending> {
        loop {
            self.phase = match &mut self.phase {
                Phase::Preread(preread) => {
                    let Some(hello) =
                        preread.read(&mut self.client, &mut self.info, &mut cx.scratch.buffer, cx.now)?
                    else {
                        return Ok(Next::Wait);
                    };
                    let routed = route(hello, preread.listener, &mut self.client, &mut self.info, cx.shared)?;
                    let first_flight = preread.flight.take_bytes().into();
                    Phase::Dialing(
                        Dial::new(
                            &routed.action.backends,
                            first_flight,
                            preread.flight.ssl_requested(),
                            cx.now,
                        )?,
                        routed,
                    )
                }
                Phase::Dialing(dial, Routed { action, allowlist }) => {
                    let ConnectionInfo { client, server, ref hello, .. } = self.info;
                    let caller = Caller {
                        backends: &action.backends,
                        allowlist: allowlist.as_deref(),
                        client,
                        server,
                        socket: self.client.socket(),
                        name: hello.name.as_ref(),
                    };
                    let Some(connected) = dial.advance(&caller, cx.now)? else {
                        return Ok(Next::Wait);
                    };
                    self.info.endpoint = Some(connected.endpoint);
                    let relay =
                        Relay::new(connected.unsent, connected.sent as u64, action.idle_timeout, cx.now);
                    Phase::Relaying(relay, connected.peer)
                }
                Phase::Relaying(relay, backend) => {
                    let step = relay.pump(&mut self.client, backend, cx.scratch, cx.now);
                    self.info.count_bytes(relay.delivered());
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
            Phase::Preread(preread) => Some(preread.deadline),
            Phase::Dialing(dial, _) => Some(dial.deadline()),
            Phase::Relaying(relay, _) => relay.deadline(),
        }
    }

    pub fn backend(&mut self) -> Option<&mut Peer> {
        match &mut self.phase {
            Phase::Preread(_) => None,
            Phase::Dialing(dial, _) => dial.peer(),
            Phase::Relaying(_, backend) => Some(backend),
        }
    }

    /// The memory held for the hello, while it is still awaited.
    pub fn hello_memory(&self) -> Option<usize> {
        match &self.phase {
            Phase::Preread(preread) => Some(preread.flight.held()),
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
        self.info.finish(outcome);
    }
}

fn route(
    hello: Hello,
    listener: ListenAddr,
    client: &mut Peer,
    info: &mut ConnectionInfo,
    shared: &Shared,
) -> Result<Routed, Ending> {
    let table = shared.table.load();
    // A reload since the accept may have moved the ingress, or given its address to another.
    let ingress = table
        .ingress_of(client.socket(), listener)
        .or_else(|| table.ingress_named(&info.ingress.settings.id));
    let admitted = ingress.is_none_or(|(_, ingress)| {
        Arc::ptr_eq(ingress, &info.ingress) || ingress.settings.admits(info.client.ip())
    });
    let routed = ingress.map_or(Err(Miss::Name), |(at, _)| table.route(at, &hello));
    info.hello = Hello { alpn: hello.alpn.abridged(), ..hello };
    let (alert, reason) = match routed {
        _ if !admitted => {
            return Err(Ending::refused(Outcome::Denied, "the client's address is no longer allowed"));
        }
        Ok(routed) => {
            info.take_route(&routed.action);
            return Ok(routed);
        }
        Err(Miss::Name) => (Alert::UnrecognizedName, "no rule matches this name"),
        Err(Miss::Alpn) => (Alert::NoApplicationProtocol, "the rules for this name want another ALPN id"),
    };
    if info.ingress.settings.on_no_match == OnNoMatch::Alert {
        let _ = client.send(&alert.record(), true);
    }
    Err(Ending::refused(Outcome::NoRoute, reason))
}

fn next(step: Step) -> Result<Next, Ending> {
    match step {
        Step::Wait => Ok(Next::Wait),
        Step::Yield => Ok(Next::Yield),
        Step::Done(end) => Err(match end {
            End::Closed => Outcome::Closed,
            End::Reset => Outcome::Reset,
            End::Idle => Outcome::IdleTimeout,
        }
        .into()),
    }
}

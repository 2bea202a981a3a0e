//! The life of one connection: read the hello, route, dial, relay.

use std::io;
use std::task::Waker;
use std::time::Instant;

use bytes::Bytes;
use socket2::Socket;

use super::cancel::{Cancel, PostgresSession};
use super::context::{Cause, Next, TcpContext, TcpStep};
use super::dial::{Dial, DialContext, Dialed};
use super::link::{Forwarder, Link, LinkProgress, Offloading};
use super::preread::Preread;
use super::relay::{Readiness, Relay, RelaySocket};
use super::routing::{LocalReply, RouteDecision, end_dial, route, settle_early, wants_more};
use crate::admission::Refusal;
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::ending::Ending;
use crate::dataplane::handover::saved::{
    SavedConnection, SavedListener, SavedPhase, SavedPreread, SavedRecord, SavedTcp,
};
use crate::dataplane::listen;
use crate::dataplane::loops::RelayedFlight;
use crate::dataplane::shared::Shared;
use crate::model::ListenAddr;
use crate::net::idle::IdleClock;
use crate::protocol::postgres::is_first_message;
use crate::protocol::{FirstFlight, Protocol};
use crate::telemetry::{OffloadResult, Outcome, Party};

pub struct Connection {
    /// It is declared, and so dropped, before `phase`, for the same reason as [`Link::backend`].
    pub client: RelaySocket,
    pub phase: TcpPhase,
    pub info: ConnectionInfo,
    postgres: Option<Box<PostgresSession>>,
}

pub enum TcpPhase {
    Preread(Preread),
    Replying(LocalReply),
    Cancelling(Box<Cancel>),
    Dialing(Box<Dial>),
    Linked(Link),
}

impl Connection {
    pub fn new(socket: Socket, listener: ListenAddr, info: ConnectionInfo) -> Self {
        let mut client = RelaySocket::new(socket);
        // The hello is usually there already, and the read is tried before the poller is asked.
        client.state.on_ready(Readiness { readable: true, ..Readiness::default() });
        Self { client, phase: TcpPhase::Preread(Preread::new(listener, &info)), info, postgres: None }
    }

    /// Does all that can be done now, and gives the ending when the connection is over.
    pub fn advance(&mut self, shared: &Shared, cx: &mut TcpContext<'_>) -> TcpStep {
        let Self { client, phase, info, postgres } = self;
        loop {
            let next = match phase {
                TcpPhase::Preread(preread) => {
                    let opening =
                        preread.read(client, info, |info, bytes| wants_more(info, bytes, shared), cx)?;
                    let Some(opening) = opening.or_else(|| settle_early(&mut preread.flight, info, shared))
                    else {
                        return Ok(Next::Wait);
                    };
                    let decision = route(opening, preread, client, info, shared, cx.now)?;
                    if let Some(refusal) =
                        preread.refusal.filter(|_| !matches!(decision, RouteDecision::Cancel(..)))
                    {
                        return Err(refusal.into());
                    }
                    match decision {
                        RouteDecision::Dial(routed, sole) => {
                            let dial = Dial::new(routed, &mut preread.flight, sole, info, cx.now);
                            TcpPhase::Dialing(dial.map_err(|error| end_dial(error, client, info))?)
                        }
                        RouteDecision::Reply(reply) => TcpPhase::Replying(reply),
                        RouteDecision::Cancel(endpoints, len) => {
                            TcpPhase::Cancelling(Cancel::new(&preread.flight.take_bytes()[..len], endpoints))
                        }
                    }
                }
                TcpPhase::Replying(reply) => return reply.advance(client, cx),
                TcpPhase::Cancelling(cancel) => return cancel.advance(client, info, cx.now),
                TcpPhase::Dialing(dial) => {
                    let offload = shared.offload.as_ref();
                    let dialed = dial.advance(&mut DialContext { client, info, offload, now: cx.now });
                    match dialed.map_err(|error| end_dial(error, client, info))? {
                        Dialed::Pending(_) if client.state.is_broken() => {
                            dial.abandon();
                            return Err(Ending::from(Outcome::Reset).by(Party::Client));
                        }
                        Dialed::Pending(next) => return Ok(next),
                        Dialed::Connected(connected) => {
                            *postgres = dial.is_postgres(info).then(|| PostgresSession::open(info)).flatten();
                            let idle = IdleClock::new(dial.idle_timeout, cx.now);
                            TcpPhase::Linked(Link::start(client, connected, idle, cx.now))
                        }
                    }
                }
                TcpPhase::Linked(link) => match on_first_bytes(link, client, info, postgres, cx)? {
                    Some(cancel) => TcpPhase::Cancelling(cancel),
                    None => match link.advance(client, info, cx)? {
                        LinkProgress::Pending(next) => return Ok(next),
                        LinkProgress::DialAgain(dial) => TcpPhase::Dialing(dial),
                    },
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
            TcpPhase::Cancelling(cancel) => cancel.deadline(),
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
        if let TcpPhase::Linked(link) = &mut self.phase {
            link.decide_offload(reason, &mut self.info, now);
        }
    }

    /// The sockets that are open towards endpoints.
    pub fn backends(&mut self) -> impl Iterator<Item = &mut RelaySocket> {
        let (linked, racing, cancelling) = match &mut self.phase {
            TcpPhase::Linked(link) => (Some(&mut link.backend), None, None),
            TcpPhase::Dialing(dial) => (None, Some(dial.peers()), None),
            TcpPhase::Cancelling(cancel) => (None, None, Some(cancel.peers())),
            TcpPhase::Preread(_) | TcpPhase::Replying(_) => (None, None, None),
        };
        linked.into_iter().chain(racing.into_iter().flatten()).chain(cancelling.into_iter().flatten())
    }

    /// The memory held for the hello, while it is still awaited. A connection that only gets a reply counts as awaiting one,
    /// so that it too can be evicted.
    pub fn hello_memory(&self) -> Option<usize> {
        match &self.phase {
            TcpPhase::Preread(preread) => Some(preread.flight.held()),
            TcpPhase::Replying(reply) => Some(reply.unsent.len()),
            _ => None,
        }
    }

    /// See [`Preread::on_refusal`].
    pub fn on_refusal(&mut self, refusal: Refusal, buffer: &mut [u8]) -> Result<(), Refusal> {
        let TcpPhase::Preread(preread) = &mut self.phase else { return Err(refusal) };
        preread.on_refusal(refusal, &mut self.client, &mut self.info, buffer)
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

/// Looks at the first bytes of a client that was dialled for before it had spoken, once they have come.
/// If they are a PostgreSQL cancel request for its other connections, that takes the place of the link.
fn on_first_bytes(
    link: &mut Link,
    client: &mut RelaySocket,
    info: &mut ConnectionInfo,
    postgres: &mut Option<Box<PostgresSession>>,
    cx: &mut TcpContext<'_>,
) -> TcpStep<Option<Box<Cancel>>> {
    let first = (info.protocol == Protocol::Tcp).then(|| link.read_first(client, cx));
    let Some(first) = first.flatten() else { return Ok(None) };
    if let Err(looped) = RelayedFlight::check_unread(&first) {
        link.decide_offload(OffloadResult::Unanswered, info, cx.now);
        client.reset_on_close();
        link.backend.reset_on_close();
        return Err(looped.into());
    }
    if let Some((endpoints, len)) = PostgresSession::cancelled_by(&first, info) {
        link.decide_offload(OffloadResult::Unanswered, info, cx.now);
        client.finish_on_close();
        link.backend.finish_on_close();
        info.endpoint = None;
        return Ok(Some(Cancel::new(&first[..len], endpoints)));
    }
    *postgres = is_first_message(&first).then(|| PostgresSession::open(info)).flatten();
    link.offer_after_first(client, cx);
    Ok(None)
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

    pub fn offloading(&mut self) -> Option<&mut Offloading> {
        match self {
            Self::Linked(Link { forwarder: Forwarder::Kernel(offloading), .. }) => Some(offloading),
            _ => None,
        }
    }
}

/// Converts a connection to and from its hand-over message.
impl Connection {
    /// Does no I/O on the sockets, so the connection can go on here if the upgrade fails.
    pub fn save(&mut self, now: Instant) -> io::Result<SavedConnection> {
        self.decide_offload(OffloadResult::Upgrade, now);
        let read_again = |flight: FirstFlight| SavedPreread {
            // Without an address, the next process finds the ingress by its name.
            listener: listen::local_addr(&self.client.socket)
                .map_or(SavedListener::Every(0), SavedListener::One),
            flight: flight.save(),
            is_probe: false,
        };
        let step = match &mut self.phase {
            TcpPhase::Preread(Preread { refusal: Some(refusal), .. }) => SavedPhase::Replying {
                unsent: Bytes::new(),
                outcome: refusal.outcome(),
                reason: Some(refusal.reason().to_owned()),
            },
            TcpPhase::Preread(Preread { listener, flight, is_probe, refusal: None }) => {
                let listener = match *listener {
                    ListenAddr::Every(port) => SavedListener::Every(port),
                    ListenAddr::One(addr) => SavedListener::One(addr),
                };
                SavedPhase::Preread(SavedPreread { listener, flight: flight.save(), is_probe: *is_probe })
            }
            TcpPhase::Dialing(dial) => SavedPhase::Dialing(read_again(dial.first_flight(self.info.protocol))),
            // The request is read and delivered again, since one that is lost does more harm than one that comes twice.
            TcpPhase::Cancelling(cancel) => {
                SavedPhase::Dialing(read_again(FirstFlight::again(Protocol::Tcp, &cancel.request, false)))
            }
            TcpPhase::Replying(LocalReply { unsent, ending, .. }) => SavedPhase::Replying {
                unsent: unsent.clone(),
                outcome: ending.outcome,
                reason: ending.reason.map(str::to_owned),
            },
            TcpPhase::Linked(Link { backend, forwarder: Forwarder::Relay(relay), .. }) => {
                SavedPhase::Relaying { relay: relay.save(now)?, backend: backend.state.into() }
            }
            TcpPhase::Linked(Link { forwarder: Forwarder::Kernel(offloading), .. }) => {
                SavedPhase::Offloaded(offloading.save(now).into())
            }
        };
        Ok(SavedConnection {
            record: SavedRecord(self.info.record(now)),
            server: self.info.server.as_deref().copied(),
            tcp: SavedTcp {
                client: self.client.state.into(),
                step,
                is_postgres: Some(self.postgres.is_some()),
            },
        })
    }

    /// The sockets that go with [`Self::save`].
    pub fn sockets(&self) -> impl Iterator<Item = &Socket> {
        let backend = if let TcpPhase::Linked(link) = &self.phase { Some(&link.backend) } else { None };
        std::iter::once(&self.client).chain(backend).map(|peer| &peer.socket)
    }

    /// `None` if `sockets` are too few, or the kernel has no room for the flow.
    pub fn resume(
        SavedTcp { client, step, is_postgres }: SavedTcp,
        sockets: Vec<Socket>,
        info: ConnectionInfo,
        shared: &Shared,
        saved_at: Instant,
    ) -> Option<Self> {
        let mut sockets = sockets.into_iter();
        let client = RelaySocket::resume(sockets.next()?, client.into());
        let phase = match step {
            SavedPhase::Preread(saved) | SavedPhase::Dialing(saved) => {
                let listener = match saved.listener {
                    SavedListener::Every(port) => ListenAddr::Every(port),
                    SavedListener::One(addr) => ListenAddr::One(addr),
                };
                TcpPhase::Preread(Preread {
                    listener,
                    flight: saved.flight.into(),
                    is_probe: saved.is_probe,
                    refusal: None,
                })
            }
            SavedPhase::Replying { unsent, outcome, reason } => {
                // Reasons are constants otherwise. These few are leaked once in a process's life.
                let ending =
                    Ending { outcome, by: Party::Gateway, reason: reason.map(|reason| &*reason.leak()) };
                TcpPhase::Replying(LocalReply::new(unsent.into(), ending, Instant::now()))
            }
            SavedPhase::Relaying { relay, backend } => {
                let backend = RelaySocket::resume(sockets.next()?, backend.into());
                TcpPhase::Linked(Link::new(backend, Forwarder::Relay(Relay::resume(relay, saved_at))))
            }
            SavedPhase::Offloaded(saved) => {
                let backend = RelaySocket::new(sockets.next()?);
                let offloading = Offloading::resume(*saved, shared.offload.as_ref()?, saved_at)?;
                TcpPhase::Linked(Link::new(backend, Forwarder::Kernel(offloading)))
            }
        };
        let is_postgres = is_postgres.unwrap_or(info.ingress.settings.postgres);
        let postgres = is_postgres.then(|| PostgresSession::open(&info)).flatten();
        Some(Self { client, phase, info, postgres })
    }
}

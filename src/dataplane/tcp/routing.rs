//! Decides what becomes of a connection, from what it began with, and gives the answers that need no backend.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use hyper::StatusCode;

use super::cancel::PostgresSession;
use super::context::{Next, TcpContext, TcpStep};
use super::preread::{Opening, Preread};
use super::relay::{Received, RelaySocket};
use crate::admission::Refusal;
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::ending::Ending;
use crate::dataplane::listen;
use crate::dataplane::shared::{Shared, scope};
use crate::model::{ListenProtocol, OnNoMatch};
use crate::protocol::http::{self, Request, SoleRequest};
use crate::protocol::{Alert, FirstFlight, Hello, HelloError, OtherProtocol, Protocol, postgres};
use crate::route::{Client, HttpRoute, Index, Miss, Routed, Table};
use crate::telemetry::Outcome;
use crate::upstream::{DialError, Endpoint};

/// To close with a request's body unread would send a reset, which can overtake the response. So the client gets this
/// long to close first.
const LINGER: Duration = Duration::from_secs(2);

pub enum RouteDecision {
    /// With a request, the backend gets that in place of the first flight, and nothing after it.
    Dial(Routed, Option<SoleRequest>),
    Reply(LocalReply),
    /// This many bytes are a PostgreSQL cancel request for these endpoints.
    Cancel(Vec<Arc<Endpoint>>, usize),
}

pub fn route(
    opening: Opening,
    Preread { listener, flight, .. }: &Preread,
    client: &mut RelaySocket,
    info: &mut ConnectionInfo,
    shared: &Shared,
    now: Instant,
) -> TcpStep<RouteDecision> {
    let table = shared.table.load();
    // A reload since the accept may have moved the ingress, or given its address to another.
    let ingress = table
        .ingress_of(*listener, || listen::local_addr(&client.socket))
        .or_else(|| table.ingress_named(&info.ingress.settings.id));
    if let Some((_, ingress)) = ingress.filter(|(_, ingress)| !Arc::ptr_eq(ingress, &info.ingress)) {
        scope(ingress).recheck(info.client.ip())?;
    }
    let mut router = Router { table: &table, ingress: ingress.map(|(at, _)| at), client, info, shared, now };
    match opening {
        Opening::Tls(hello) => router.hello(hello),
        Opening::Http(request) => Ok(router.request(&request, flight.bytes(), listener.port())),
        Opening::Other(protocol) => router.other_protocol(protocol, flight.bytes()),
        Opening::Unread => router.forward(flight.bytes()),
        Opening::Invalid(error) => router.refuse(error),
    }
}

/// Plain HTTP whose name is denied gets the status that a guard gives.
pub fn end_dial(error: DialError, client: &mut RelaySocket, info: &ConnectionInfo) -> Ending {
    if info.protocol == Protocol::Http && matches!(error, DialError::Denied(_)) {
        let _ = client.send(&http::bare_answer(StatusCode::FORBIDDEN), true);
    }
    error.into()
}

/// The opening of a client whose bytes are no hello and too few to tell more, if no further byte could change its fate.
pub fn settle_early(flight: &mut FirstFlight, info: &ConnectionInfo, shared: &Shared) -> Option<Opening> {
    if info.ingress.settings.postgres || !flight.is_undetected() {
        return None;
    }
    if flight.may_be_cancel() {
        let is_settled =
            !PostgresSession::has_any(info.client.ip()) && !wants_more(info, flight.bytes(), shared);
        return is_settled.then_some(Opening::Other(OtherProtocol::Unknown));
    }
    let has_entries = ask_index(info, shared, |index| index.other_protocols().next().is_some());
    (!has_entries).then_some(Opening::Invalid(HelloError::NotTls))
}

/// Whether further bytes could change which entry of `nonTls` takes a client that has sent these.
pub fn wants_more(info: &ConnectionInfo, bytes: &[u8], shared: &Shared) -> bool {
    ask_index(info, shared, |index| index.wants_more_than(bytes, Client::At(info.client.ip())))
}

/// False if the connection's ingress has been removed.
fn ask_index(info: &ConnectionInfo, shared: &Shared, question: impl FnOnce(&Index) -> bool) -> bool {
    let table = shared.table.load();
    table.ingress_named(&info.ingress.settings.id).is_some_and(|(at, _)| question(&table.indexes[at]))
}

struct Router<'a> {
    table: &'a Table,
    /// The place of the connection's ingress in the table, unless the ingress has been removed.
    ingress: Option<usize>,
    client: &'a mut RelaySocket,
    info: &'a mut ConnectionInfo,
    shared: &'a Shared,
    now: Instant,
}

impl Router<'_> {
    fn hello(&mut self, hello: Hello) -> TcpStep<RouteDecision> {
        let routed = self
            .ingress
            .map_or(Err(Miss::Name), |at| self.table.route(at, &hello, Some(self.info.client.ip())));
        self.info.protocol = Protocol::Tls;
        self.info.hello = Hello { alpn: hello.alpn.abridged(), ..hello };
        let miss = match routed {
            Ok(routed) => return self.dial(routed),
            Err(miss) => miss,
        };
        let alert = if miss == Miss::Alpn { Alert::NoApplicationProtocol } else { Alert::UnrecognizedName };
        if self.info.ingress.settings.on_no_match == OnNoMatch::Alert {
            let _ = self.client.send(&alert.record(), true);
        }
        Err(Ending::refused(Outcome::NoRoute, miss.reason()))
    }

    /// `bytes` are any that came with a PROXY header.
    fn forward(&mut self, bytes: &[u8]) -> TcpStep<RouteDecision> {
        self.info.protocol = Protocol::Tcp;
        let choice = self.ingress.and_then(|at| self.table.indexes[at].forward);
        let choice = choice.ok_or(Ending::refused(
            Outcome::NoRoute,
            "no `forward` or TCPRoute takes this ingress's connections",
        ))?;
        let dial = self.dial(self.table.routed(choice))?;
        let cancel = PostgresSession::cancelled_by(bytes, self.info);
        Ok(cancel.map_or(dial, |(endpoints, len)| RouteDecision::Cancel(endpoints, len)))
    }

    /// `bytes` are all that the client has sent, and `port` is the listener's.
    fn request(&mut self, request: &Request, bytes: &[u8], port: u16) -> RouteDecision {
        self.info.hello.name.clone_from(&request.name);
        let challenge = self.shared.challenges.as_ref().zip(request.challenge());
        if let Some(answer) = challenge.and_then(|(challenges, token)| (challenges.answer)(token)) {
            return self.reply(request.answer(StatusCode::OK, &answer), Outcome::Closed.into());
        }
        let Some(route) =
            self.ingress.and_then(|at| self.table.route_http(at, request, self.info.client.ip()))
        else {
            let ending = Ending::refused(Outcome::NoRoute, "no rule matches this Host");
            return self.reply(request.answer(StatusCode::NOT_FOUND, "not found\n"), ending);
        };
        let (HttpRoute::Pass(routed) | HttpRoute::Redirect(routed)) = &route;
        if let Err(refusal) = self.admit(routed) {
            let is_denied = refusal.outcome() == Outcome::Denied;
            let status = if is_denied { StatusCode::FORBIDDEN } else { StatusCode::TOO_MANY_REQUESTS };
            return self.reply(request.answer(status, &format!("{status}\n")), refusal.into());
        }
        if let HttpRoute::Pass(routed) = route {
            let is_confined = routed.action.http.as_ref().is_some_and(|http| !http.paths.is_empty());
            return match is_confined.then(|| SoleRequest::new(bytes)).transpose() {
                Ok(sole) => RouteDecision::Dial(routed, sole),
                Err(error) => self.reply(http::refusal(error), error.into()),
            };
        }
        // A balancer may map the public ports to others, so ours count only for a client that has used them.
        let mut tls = self.info.ingress.settings.addresses(ListenProtocol::Tls);
        let tls = tls.next().filter(|_| request.port == Some(port));
        match request.redirect(tls.map(|addr| addr.port())) {
            Ok(redirect) => self.reply(redirect, Outcome::Closed.into()),
            Err(error) => self.reply(http::refusal(error), error.into()),
        }
    }

    fn other_protocol(&mut self, protocol: OtherProtocol, bytes: &[u8]) -> TcpStep<RouteDecision> {
        if let OtherProtocol::PostgresCancel { len } = protocol
            && let endpoints = PostgresSession::endpoints_of(self.info.client.ip())
            && !endpoints.is_empty()
        {
            self.info.protocol = Protocol::Tcp;
            if !PostgresSession::admits_cancel(self.info.client.ip(), self.now) {
                return Err(Ending::refused(
                    Outcome::OverLimit,
                    "the client has sent too many PostgreSQL cancel requests",
                ));
            }
            return Ok(RouteDecision::Cancel(endpoints, len));
        }
        let index = self.ingress.map(|at| &self.table.indexes[at]);
        let client = Client::At(self.info.client.ip());
        let Some(choice) = index.and_then(|index| index.lookup_other(bytes, client)) else {
            return match protocol {
                OtherProtocol::Unknown
                    if index.is_some_and(|index| index.other_protocols().next().is_some()) =>
                {
                    let reason =
                        "the first bytes are not a TLS handshake, and no entry of `nonTls` takes them";
                    Err(Ending::refused(Outcome::NotTls, reason))
                }
                OtherProtocol::PostgresCancel { .. } => {
                    let reason =
                        "this is a PostgreSQL cancel request, and its client has no connection to cancel in";
                    Err(Ending::refused(Outcome::NotTls, reason))
                }
                OtherProtocol::PlainPostgres => self.refuse(HelloError::PlainPostgres),
                OtherProtocol::Silent | OtherProtocol::Unknown => self.refuse(HelloError::NotTls),
            };
        };
        self.info.protocol = Protocol::Tcp;
        self.dial(self.table.routed(choice))
    }

    fn dial(&mut self, routed: Routed) -> TcpStep<RouteDecision> {
        self.admit(&routed)?;
        Ok(RouteDecision::Dial(routed, None))
    }

    /// Tells the client why, where its protocol has a way to.
    fn refuse(&mut self, error: HelloError) -> TcpStep<RouteDecision> {
        match error {
            HelloError::BadRequest(_) | HelloError::HeadTooLarge => {
                return Ok(self.reply(http::refusal(error), error.into()));
            }
            HelloError::PlainPostgres => _ = self.client.send(&postgres::tls_required(), true),
            _ => {}
        }
        Err(error.into())
    }

    fn admit(&mut self, routed: &Routed) -> Result<(), Refusal> {
        if self.info.readmit(&routed.action) {
            return Ok(());
        }
        // A client that the rule refuses still counts as its route's.
        self.info.note_route(&routed.action);
        self.info.acquire_route(&routed.action, self.shared.process(), self.table, self.now)
    }

    fn reply(&self, response: Vec<u8>, ending: Ending) -> RouteDecision {
        RouteDecision::Reply(LocalReply::new(response, ending, self.now))
    }
}

/// An HTTP response of the gateway's own, and the close after it.
pub struct LocalReply {
    pub unsent: Bytes,
    /// How the connection is recorded, whatever the client does from here on.
    pub ending: Ending,
    pub deadline: Instant,
}

impl LocalReply {
    pub fn new(response: Vec<u8>, ending: Ending, now: Instant) -> Self {
        Self { unsent: response.into(), ending, deadline: now + LINGER }
    }

    pub fn advance(&mut self, client: &mut RelaySocket, cx: &mut TcpContext<'_>) -> TcpStep {
        if !self.unsent.is_empty() {
            let Ok(sent) = client.send(&self.unsent, true) else { return Err(self.ending) };
            self.unsent.advance(sent);
        }
        if self.unsent.is_empty() {
            self.unsent = Bytes::new();
            client.shut();
        }
        match client.recv(&mut cx.scratch.buffer) {
            _ if cx.now >= self.deadline => Err(self.ending),
            Received::Bytes(_) => Ok(Next::Yield),
            Received::Nothing => Ok(Next::Wait),
            Received::Fin if !self.unsent.is_empty() => Ok(Next::Wait),
            Received::Fin | Received::Reset => Err(self.ending),
        }
    }
}

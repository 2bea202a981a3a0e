//! Decides what becomes of a connection, from what it began with.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::time::Instant;

use hyper::StatusCode;

use super::preread::Opening;
use super::relay::Peer;
use super::reply::LocalReply;
use crate::admission::Refusal;
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::ending::{Ending, or_end};
use crate::dataplane::listen;
use crate::dataplane::shared::{Shared, scope};
use crate::model::address::ListenAddr;
use crate::model::{ListenProtocol, OnNoMatch};
use crate::protocol::http::{self, Request};
use crate::protocol::{Alert, Hello, HelloError, OtherProtocol, Protocol, postgres};
use crate::route::{HttpRoute, Miss, Routed, Table};
use crate::telemetry::Outcome;

pub enum Disposition {
    Dial(Routed),
    Reply(LocalReply),
}

pub fn route(
    opening: Opening,
    listener: ListenAddr,
    client: &mut Peer,
    info: &mut ConnectionInfo,
    shared: &Shared,
    now: Instant,
) -> ControlFlow<Ending, Disposition> {
    let table = shared.table.load();
    // A reload since the accept may have moved the ingress, or given its address to another.
    let ingress = table
        .ingress_of(listener, || listen::local_addr(client.socket()))
        .or_else(|| table.ingress_named(&info.ingress.settings.id));
    if let Some((_, ingress)) = ingress.filter(|(_, ingress)| !Arc::ptr_eq(ingress, &info.ingress)) {
        or_end(scope(ingress).recheck(info.client.ip()))?;
    }
    let mut router = Router { table: &table, ingress: ingress.map(|(at, _)| at), client, info, shared, now };
    match opening {
        Opening::Tls(hello) => router.hello(hello),
        Opening::Http(request) => Continue(router.request(&request, listener.port())),
        Opening::Other(protocol) => router.other_protocol(protocol),
        Opening::Invalid(error) => router.refuse(error),
    }
}

struct Router<'a> {
    table: &'a Table,
    /// The place of the connection's ingress in the table, unless the ingress has been removed.
    ingress: Option<usize>,
    client: &'a mut Peer,
    info: &'a mut ConnectionInfo,
    shared: &'a Shared,
    now: Instant,
}

impl Router<'_> {
    fn hello(&mut self, hello: Hello) -> ControlFlow<Ending, Disposition> {
        let routed = self.ingress.map_or(Err(Miss::Name), |at| self.table.route(at, &hello));
        self.info.protocol = Protocol::Tls;
        self.info.hello = Hello { alpn: hello.alpn.abridged(), ..hello };
        let (alert, reason) = match routed {
            Ok(routed) => return or_end(self.admit(&routed).map(|()| Disposition::Dial(routed))),
            Err(Miss::Name) => (Alert::UnrecognizedName, "no rule matches this name"),
            Err(Miss::Alpn) => (Alert::NoApplicationProtocol, "the rules for this name want another ALPN id"),
        };
        if self.info.ingress.settings.on_no_match == OnNoMatch::Alert {
            let _ = self.client.send(&alert.record(), true);
        }
        Break(Ending::refused(Outcome::NoRoute, reason))
    }

    /// `port` is the listener's.
    fn request(&mut self, request: &Request, port: u16) -> Disposition {
        self.info.hello.name.clone_from(&request.name);
        let challenge = self.shared.challenges.as_ref().zip(request.challenge());
        if let Some(answer) = challenge.and_then(|(challenges, token)| (challenges.answer)(token)) {
            return self.reply(request.answer(StatusCode::OK, &answer), Outcome::Closed.into());
        }
        let Some(route) = self.ingress.and_then(|at| self.table.route_http(at, request.name.as_ref())) else {
            let ending = Ending::refused(Outcome::NoRoute, "no rule matches this Host");
            return self.reply(request.answer(StatusCode::NOT_FOUND, "not found\n"), ending);
        };
        let (HttpRoute::Pass(routed) | HttpRoute::Redirect(routed)) = &route;
        if let Err(refusal) = self.admit(routed) {
            let status = if refusal.outcome() == Outcome::Denied {
                StatusCode::FORBIDDEN
            } else {
                StatusCode::TOO_MANY_REQUESTS
            };
            return self.reply(request.answer(status, &format!("{status}\n")), refusal.into());
        }
        if let HttpRoute::Pass(routed) = route {
            return Disposition::Dial(routed);
        }
        // A balancer may map the public ports to others, so ours count only for a client that has used them.
        let mut tls = self.info.ingress.settings.addresses(ListenProtocol::Tls);
        let tls = tls.next().filter(|_| request.port == Some(port));
        self.reply(request.redirect(tls.map(|addr| addr.port())), Outcome::Closed.into())
    }

    fn other_protocol(&mut self, protocol: OtherProtocol) -> ControlFlow<Ending, Disposition> {
        let Some(routed) = self.ingress.and_then(|at| self.table.route_other_protocol(at)) else {
            return self.refuse(protocol.refusal());
        };
        self.info.protocol = Protocol::Tcp;
        or_end(self.admit(&routed).map(|()| Disposition::Dial(routed)))
    }

    /// Tells the client why, where its protocol has a way to.
    fn refuse(&mut self, error: HelloError) -> ControlFlow<Ending, Disposition> {
        match error {
            HelloError::BadRequest(_) | HelloError::HeadTooLarge => {
                return Continue(self.reply(http::refusal(error), error.into()));
            }
            HelloError::PlainPostgres => _ = self.client.send(&postgres::tls_required(), true),
            _ => {}
        }
        Break(error.into())
    }

    fn admit(&mut self, routed: &Routed) -> Result<(), Refusal> {
        self.info.take_route(&routed.action, self.shared.process(), self.table, self.now)
    }

    fn reply(&self, response: Vec<u8>, ending: Ending) -> Disposition {
        Disposition::Reply(LocalReply::new(response, ending, self.now))
    }
}

//! Decides what becomes of a connection, from what it began with.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::time::Instant;

use hyper::StatusCode;

use super::preread::{Opening, Preread};
use super::relay::Peer;
use super::reply::Reply;
use crate::admission::Refusal;
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::ending::{Ending, or_end};
use crate::dataplane::listen;
use crate::dataplane::shared::{Shared, scope};
use crate::model::{ListenProtocol, OnNoMatch};
use crate::protocol::http::{self, Request};
use crate::protocol::{Alert, Hello, HelloError, Protocol, postgres};
use crate::route::{HttpRoute, Miss, Routed, Table};
use crate::telemetry::Outcome;

pub enum Verdict {
    Dial(Routed),
    Reply(Reply),
}

pub fn route(
    opening: Opening,
    preread: &Preread,
    client: &mut Peer,
    info: &mut ConnectionInfo,
    shared: &Shared,
    now: Instant,
) -> ControlFlow<Ending, Verdict> {
    let table = shared.table.load();
    // A reload since the accept may have moved the ingress, or given its address to another.
    let ingress = table
        .ingress_of(preread.listener, || listen::local_addr(client.socket()))
        .or_else(|| table.ingress_named(&info.ingress.settings.id));
    if let Some((_, ingress)) = ingress.filter(|(_, ingress)| !Arc::ptr_eq(ingress, &info.ingress)) {
        or_end(scope(ingress).recheck(info.client.ip()))?;
    }
    let mut router = Router { table: &table, ingress: ingress.map(|(at, _)| at), client, info, shared, now };
    match opening {
        Opening::Hello(hello) => router.hello(hello),
        Opening::Request(request) => Continue(router.request(&request, preread.listener.port())),
        Opening::Unreadable(error) if router.info.protocol == Protocol::Http => {
            Continue(router.reply(http::refusal(error), error.into()))
        }
        Opening::Unreadable(error @ (HelloError::NotTls | HelloError::PlainPostgres))
            if preread.flight.is_other_protocol() == Some(true) =>
        {
            router.other_protocol(error)
        }
        Opening::Unreadable(error) => router.refuse(error),
        Opening::Silence => router.other_protocol(HelloError::NotTls),
    }
}

struct Router<'a> {
    table: &'a Table,
    /// Its place in the table, unless it has been removed.
    ingress: Option<usize>,
    client: &'a mut Peer,
    info: &'a mut ConnectionInfo,
    shared: &'a Shared,
    now: Instant,
}

impl Router<'_> {
    fn hello(&mut self, hello: Hello) -> ControlFlow<Ending, Verdict> {
        let routed = self.ingress.map_or(Err(Miss::Name), |at| self.table.route(at, &hello));
        self.info.hello = Hello { alpn: hello.alpn.abridged(), ..hello };
        let (alert, reason) = match routed {
            Ok(routed) => return or_end(self.admit(&routed).map(|()| Verdict::Dial(routed))),
            Err(Miss::Name) => (Alert::UnrecognizedName, "no rule matches this name"),
            Err(Miss::Alpn) => (Alert::NoApplicationProtocol, "the rules for this name want another ALPN id"),
        };
        if self.info.ingress.settings.on_no_match == OnNoMatch::Alert {
            let _ = self.client.send(&alert.record(), true);
        }
        Break(Ending::refused(Outcome::NoRoute, reason))
    }

    /// `port` is the listener's.
    fn request(&mut self, request: &Request, port: u16) -> Verdict {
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
            return Verdict::Dial(routed);
        }
        // A balancer may map the public ports to others, so ours count only for a client that has used them.
        let tls = self
            .info
            .ingress
            .settings
            .addresses(ListenProtocol::Tls)
            .next()
            .filter(|_| request.port == Some(port));
        self.reply(request.redirect(tls.map(|addr| addr.port())), Outcome::Closed.into())
    }

    /// `error` is what it is refused for where there is no `nonTls`.
    fn other_protocol(&mut self, error: HelloError) -> ControlFlow<Ending, Verdict> {
        let Some(routed) = self.ingress.and_then(|at| self.table.route_other_protocol(at)) else {
            return self.refuse(error);
        };
        self.info.protocol = Protocol::Tcp;
        or_end(self.admit(&routed).map(|()| Verdict::Dial(routed)))
    }

    fn refuse(&mut self, error: HelloError) -> ControlFlow<Ending, Verdict> {
        if error == HelloError::PlainPostgres {
            let _ = self.client.send(&postgres::tls_required(), true);
        }
        Break(error.into())
    }

    fn admit(&mut self, routed: &Routed) -> Result<(), Refusal> {
        self.info.take_route(&routed.action, self.shared.process(), self.table, self.now)
    }

    fn reply(&self, response: Vec<u8>, ending: Ending) -> Verdict {
        Verdict::Reply(Reply::new(response, ending, self.now))
    }
}

//! Connects to the endpoints that [`Failover`] chooses, without blocking. A slow connect is raced by others.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::attempt::{Attempt, proxy_header};
use super::context::Next;
use super::relay::{Quota, RelaySocket};
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::loops::RelayedFlight;
use crate::dataplane::offload::{Offer, Offload};
use crate::model::{ProxyVersion, Shown};
use crate::protocol::http::SoleRequest;
use crate::protocol::{FirstFlight, Protocol, postgres};
use crate::route::Routed;
use crate::sys;
use crate::telemetry::ConnectResult;
use crate::telemetry::log::throttled;
use crate::upstream::connect::{self, ConnectOptions};
use crate::upstream::{DialError, Endpoint, EndpointGuard, Failover, NextDial, RacePermit, probe};

/// How soon to try again for a descriptor, since nothing says when one is free.
const PAUSE: Duration = Duration::from_millis(20);
/// One refusal is retried at once. After that the worker's other connections come first.
const ATTEMPTS_PER_RUN: usize = 2;
/// A further connect takes the place of the oldest, which has had a second by then.
const MAX_RACING: usize = 4;

/// The connection that a dial runs for.
pub struct DialContext<'a> {
    pub client: &'a RelaySocket,
    pub info: &'a mut ConnectionInfo,
    pub offload: Option<&'a Arc<Offload>>,
    pub now: Instant,
}

pub enum Dialed {
    Pending(Next),
    Connected(Connected),
}

pub struct Connected {
    pub backend: RelaySocket,
    /// This many bytes of the first flight went with the connect, and `unsent` is what is left of it.
    pub sent: u64,
    pub unsent: Bytes,
    pub offer: Option<Box<Offer>>,
    pub quota: Option<Quota>,
}

/// A dial lives until the endpoint's first byte, since before that the hello may have to go elsewhere.
pub struct Dial {
    pub failover: Failover,
    pub idle_timeout: Duration,
    first_flight: Bytes,
    /// The first flight is a hello and nothing else, so sending it twice repeats no request.
    is_only_hello: bool,
    /// Each endpoint gets PostgreSQL's preamble before the first flight.
    ssl_request: bool,
    /// Replaces each backend's own.
    proxy_protocol: Option<Option<ProxyVersion>>,
    /// Set if the first flight is the start of a request that has to be the only one.
    quota: Option<Quota>,
    /// The connects under way, oldest first. `permits` has one for each but the first.
    racing: Vec<Racer>,
    permits: Vec<RacePermit>,
    /// When the next attempt is due.
    next_at: Instant,
}

struct Racer {
    attempt: Attempt,
    endpoint: EndpointGuard,
    started: Instant,
    deadline: Instant,
}

impl Dial {
    /// Takes the bytes of `flight`.
    pub fn new(
        routed: Routed,
        flight: &mut FirstFlight,
        sole: Option<SoleRequest>,
        info: &mut ConnectionInfo,
        now: Instant,
    ) -> Result<Box<Self>, DialError> {
        let quota = sole.as_ref().map(|request| Quota::new(request.body_left, request.is_followed));
        let target = &routed.action.target;
        let dials_by_name = target.named_pools().is_some();
        // A loop brings back what was sent, so a request is marked as it is rewritten, and checked as it has come.
        let sent = sole.as_ref().map_or(flight.bytes(), |request| &request.bytes);
        info.relayed = match info.protocol {
            Protocol::Tls => RelayedFlight::of_hello(&info.hello, sent, dials_by_name)?,
            Protocol::Http if dials_by_name => Some(RelayedFlight::of_request(info.client.ip(), sent)?),
            Protocol::Http => RelayedFlight::check_request(flight.bytes()).map(|()| None)?,
            _ => RelayedFlight::check_unread(flight.bytes()).map(|()| None)?,
        };
        let bytes = sole.map_or_else(|| flight.take_bytes(), |request| request.bytes);
        Ok(Box::new(Self {
            failover: Failover::new(target, routed.allowlist.clone(), &info.caller(&routed), now)?,
            idle_timeout: routed.action.idle_timeout,
            is_only_hello: flight.is_only_hello(),
            first_flight: bytes.into(),
            proxy_protocol: routed.action.http.as_ref().and_then(|http| http.proxy_protocol),
            quota,
            ssl_request: flight.ssl_requested,
            racing: Vec::with_capacity(1),
            permits: Vec::new(),
            next_at: now,
        }))
    }

    /// What the client has sent, to be read again.
    pub fn first_flight(&self, protocol: Protocol) -> FirstFlight {
        FirstFlight::again(protocol, &self.first_flight, self.ssl_request)
    }

    /// Whether the client is PostgreSQL's, by its preamble, its ALPN offer, or its first message in plain text.
    pub fn is_postgres(&self, info: &ConnectionInfo) -> bool {
        self.ssl_request
            || info.hello.alpn.ids().eq([postgres::ALPN])
            || postgres::is_first_message(&self.first_flight)
    }

    /// The sockets of the attempts under way.
    pub fn peers(&mut self) -> impl Iterator<Item = &mut RelaySocket> {
        self.racing.iter_mut().map(|racer| &mut racer.attempt.peer)
    }

    pub fn deadline(&self) -> Instant {
        self.racing.iter().map(|racer| racer.deadline).fold(self.next_at, Instant::min)
    }

    pub fn advance(&mut self, cx: &mut DialContext<'_>) -> Result<Dialed, DialError> {
        for attempts in 0.. {
            if let Some(connected) = self.check_racers(cx) {
                return Ok(connected);
            }
            if !self.racing.is_empty() && cx.now < self.next_at {
                break;
            }
            if attempts == ATTEMPTS_PER_RUN {
                // The turn comes first, and this deadline only keeps the timer from firing in a loop.
                self.next_at = cx.now + PAUSE;
                return Ok(Dialed::Pending(Next::Yield));
            }
            let endpoint = if self.racing.is_empty() { self.next_endpoint(cx)? } else { self.next_racer(cx) };
            if !endpoint.is_some_and(|endpoint| self.start(endpoint, cx)) {
                break;
            }
        }
        Ok(Dialed::Pending(Next::Wait))
    }

    /// The client has gone, so what the attempts would have shown is found out in the background.
    pub fn abandon(&mut self) {
        for racer in self.racing.drain(..) {
            Failover::note_abandoned(&racer.endpoint);
        }
    }

    /// Whether this many bytes from the client are its first flight and no more.
    pub fn has_all_of(&self, taken: u64) -> bool {
        taken == self.first_flight.len() as u64
    }

    pub fn note_answered(&self, info: &ConnectionInfo) {
        if let Some(endpoint) = &info.endpoint {
            self.failover.pool().state.note_answered(&info.hello, &endpoint.addr);
            endpoint.note_answered();
        }
    }

    /// The endpoint has closed without a byte. Says whether to dial again, which the client must not have moved past.
    pub fn note_unanswered(
        &mut self,
        info: &mut ConnectionInfo,
        backend: &RelaySocket,
        client_is_waiting: bool,
        now: Instant,
    ) -> bool {
        let Some(endpoint) = &info.endpoint else { return false };
        let error = match backend.state.is_broken() {
            true => "it reset the connection before its first byte",
            false => "it closed the connection before its first byte",
        };
        info.dials.note_failure(&endpoint.backend.name, Some(&endpoint.addr), error);
        self.failover.note_unanswered(endpoint, &info.hello, backend.state.is_broken());
        self.is_only_hello && client_is_waiting && self.failover.retry_hello(now)
    }

    /// Drops the attempts that have failed, and gives the one that has taken the first flight.
    fn check_racers(&mut self, cx: &mut DialContext<'_>) -> Option<Dialed> {
        let mut at = 0;
        while let Some(racer) = self.racing.get_mut(at) {
            let progress = racer.attempt.advance(&self.first_flight);
            let is_late = cx.now >= racer.deadline;
            // Only the first to connect gets a byte, and PostgreSQL's preamble is one.
            if matches!(progress, Ok(Some(_))) || (progress.is_ok() && racer.attempt.awaits_answer()) {
                let winner = self.racing.remove(at);
                while !self.racing.is_empty() {
                    self.overtake_oldest(cx.info);
                }
                at = 0;
                self.next_at = winner.deadline;
                self.racing.push(winner);
            }
            match progress {
                Ok(Some(sent)) => return self.racing.pop().map(|winner| self.succeed(winner, sent, cx.info)),
                Ok(None) if !is_late => at += 1,
                failed => {
                    let Racer { attempt, endpoint, .. } = self.racing.remove(at);
                    let error = failed.err().unwrap_or_else(|| self.failover.timeout_error());
                    let was_accepted = attempt.awaits_answer() || probe::was_accepted(&error);
                    self.fail(&endpoint, was_accepted, &error, cx);
                    self.next_at = cx.now;
                }
            }
        }
        self.permits.truncate(self.racing.len().saturating_sub(1));
        None
    }

    /// `None` if the dial has to wait first.
    fn next_endpoint(&mut self, cx: &mut DialContext<'_>) -> Result<Option<Arc<Endpoint>>, DialError> {
        match self.failover.next(cx.now) {
            NextDial::Try(endpoint) => Ok(Some(endpoint)),
            NextDial::Wait { until } => {
                self.next_at = until;
                Ok(None)
            }
            NextDial::GiveUp(error) => {
                cx.info.dials.note_dead_end(self.failover.pool(), error);
                Err(error)
            }
        }
    }

    /// Chooses the next endpoint to race. Without a spare descriptor it takes the place of the oldest attempt.
    fn next_racer(&mut self, cx: &mut DialContext<'_>) -> Option<Arc<Endpoint>> {
        let backend = &self.failover.pool().state;
        self.next_at = cx.now + backend.race_delay();
        let racing: Vec<&Arc<Endpoint>> = self.racing.iter().map(|racer| &*racer.endpoint).collect();
        let endpoint = self.failover.next_racer(&racing)?;
        match backend.race_permit().filter(|_| racing.len() < MAX_RACING) {
            Some(permit) => self.permits.push(permit),
            None => {
                let oldest = self.overtake_oldest(cx.info);
                self.failover.set_aside(&oldest);
            }
        }
        Some(endpoint)
    }

    /// Starts a connect. False if that has to wait for a descriptor.
    fn start(&mut self, endpoint: Arc<Endpoint>, cx: &mut DialContext<'_>) -> bool {
        let backend = &self.failover.pool().state;
        let endpoint = EndpointGuard::new(endpoint);
        let header =
            proxy_header(self.proxy_protocol.unwrap_or(backend.settings.proxy_protocol), cx.client, cx.info);
        let started = Instant::now();
        let source = backend.settings.transparent.then(|| cx.info.client.ip());
        let options = ConnectOptions { source, speaks_first: !self.first_flight.is_empty() };
        let mut offer = None;
        let make_offer = |socket: &_, addr| {
            // The kernel would pass on whatever follows a request that has to be the only one.
            let offload = cx.offload.filter(|_| self.quota.is_none());
            // A PROXY header replaces both addresses or neither.
            let peer = cx.info.server.is_none().then_some(cx.info.client);
            offer = offload.map(|offload| Offer::new(offload, &cx.client.socket, peer, socket, addr));
        };
        match connect::start(&endpoint.addr, options, make_offer) {
            Ok(socket) => {
                let attempt = Attempt::new(socket, header, self.ssl_request, offer);
                let deadline = self.failover.give_up_at().min(started + backend.settings.connect_timeout);
                self.next_at = started + backend.race_delay();
                self.racing.push(Racer { attempt, endpoint, started, deadline });
            }
            Err(error) if sys::is_shortage(&error) => {
                throttled!(warn, %error, "out of resources for a connection to a backend; waiting");
                self.next_at = cx.now + PAUSE;
                return false;
            }
            Err(error) => {
                self.fail(&endpoint, false, &error, cx);
                self.next_at = cx.now;
            }
        }
        cx.info.dials.note_attempt();
        true
    }

    fn succeed(&mut self, winner: Racer, sent: usize, info: &mut ConnectionInfo) -> Dialed {
        let Racer { attempt, endpoint, started, .. } = winner;
        let now = Instant::now();
        let took = now - started;
        info.dials.note_connected(now - self.failover.started());
        endpoint.backend.add_connect(ConnectResult::Ok, took);
        self.failover.note_connected(&endpoint, took);
        self.permits.clear();
        let unsent =
            if sent < self.first_flight.len() { self.first_flight.slice(sent..) } else { Bytes::new() };
        info.endpoint = Some(endpoint);
        Dialed::Connected(Connected {
            backend: attempt.peer,
            sent: sent as u64,
            unsent,
            offer: attempt.offer,
            quota: self.quota,
        })
    }

    fn overtake_oldest(&mut self, info: &mut ConnectionInfo) -> EndpointGuard {
        let Racer { endpoint, .. } = self.racing.remove(0);
        let error = "no answer yet, so another was tried";
        info.dials.note_failure(&endpoint.backend.name, Some(&endpoint.addr), error);
        endpoint.backend.add_connect(ConnectResult::Timeout, Duration::ZERO);
        Failover::note_overtaken(&endpoint);
        endpoint
    }

    /// What an endpoint does once it `was_accepted` may be the client's doing, as when that sent PostgreSQL's preamble
    /// to another kind of backend.
    fn fail(
        &mut self,
        endpoint: &Arc<Endpoint>,
        was_accepted: bool,
        error: &io::Error,
        cx: &mut DialContext<'_>,
    ) {
        cx.info.dials.note_failed_connect(endpoint, error);
        throttled!(warn, deployment_config = %Shown(&endpoint.backend.name), endpoint = %endpoint.addr, %error, "can't connect");
        let is_transparent = self.failover.settings().transparent;
        if was_accepted && cx.info.protocol == Protocol::Tls {
            self.failover.note_unanswered(endpoint, &cx.info.hello, true);
        } else if was_accepted || is_transparent {
            // There may be no route back to this one client.
            self.failover.note_doubtful_failure(endpoint);
        } else {
            self.failover.note_failure(endpoint, error);
        }
    }
}

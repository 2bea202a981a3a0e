//! Connects to the endpoints that [`Failover`] chooses, one after another, without blocking.

use std::io;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::attempt::Attempt;
use super::relay::Peer;
use super::turn::Next;
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::listen;
use crate::model::text::Shown;
use crate::protocol::FirstFlight;
use crate::protocol::proxy::{self, Addresses};
use crate::route::Routed;
use crate::sys;
use crate::telemetry::ConnectResult;
use crate::telemetry::log::throttled;
use crate::upstream::{Candidates, DialError, EndpointGuard, Failover, NextDial};

/// How soon to look again for a first DNS answer, a first probe or a free descriptor.
const PAUSE: Duration = Duration::from_millis(20);
/// One refusal is retried at once. After that the worker's other connections come first.
const ATTEMPTS_PER_RUN: usize = 2;

pub enum Dialed {
    Pending(Next),
    /// `sent` bytes of the first flight went with the connect, and `unsent` is what is left of it.
    Connected {
        backend: Peer,
        endpoint: EndpointGuard,
        sent: usize,
        unsent: Bytes,
    },
}

pub struct Dial {
    routed: Routed,
    failover: Failover,
    first_flight: Bytes,
    /// Each endpoint gets PostgreSQL's preamble before the first flight.
    ssl_request: bool,
    under_way: Option<UnderWay>,
    deadline: Instant,
}

struct UnderWay {
    attempt: Attempt,
    endpoint: EndpointGuard,
    started: Instant,
}

impl Dial {
    /// Takes the bytes of `flight`.
    pub fn new(routed: Routed, flight: &mut FirstFlight, now: Instant) -> Result<Self, DialError> {
        Ok(Self {
            failover: Failover::new(&routed.action.backends, now)?,
            routed,
            first_flight: flight.take_bytes().into(),
            ssl_request: flight.ssl_requested(),
            under_way: None,
            deadline: now,
        })
    }

    /// The socket of the attempt under way.
    pub fn peer(&mut self) -> Option<&mut Peer> {
        self.under_way.as_mut().map(|under_way| &mut under_way.attempt.peer)
    }

    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    pub fn idle_timeout(&self) -> Duration {
        self.routed.action.idle_timeout
    }

    pub fn advance(
        &mut self,
        client: &Peer,
        info: &ConnectionInfo,
        now: Instant,
    ) -> Result<Dialed, DialError> {
        let mut attempts = 0;
        loop {
            if let Some(dialed) = self.check_attempt(now) {
                return Ok(dialed);
            }
            if attempts == ATTEMPTS_PER_RUN {
                self.deadline = self.failover.give_up_at();
                return Ok(Dialed::Pending(Next::Yield));
            }
            attempts += 1;
            if !self.start_attempt(client, info, now)? {
                self.deadline = now + PAUSE;
                return Ok(Dialed::Pending(Next::Wait));
            }
        }
    }

    /// `None` if no attempt is under way, or it has just failed.
    fn check_attempt(&mut self, now: Instant) -> Option<Dialed> {
        let mut under_way = self.under_way.take()?;
        let error = match under_way.attempt.advance(&self.first_flight) {
            Ok(Some(sent)) => return Some(self.succeed(under_way, sent)),
            Ok(None) if now < self.deadline => {
                self.under_way = Some(under_way);
                return Some(Dialed::Pending(Next::Wait));
            }
            Ok(None) => io::ErrorKind::TimedOut.into(),
            Err(error) => error,
        };
        // A bad answer to the preamble may only show that a client sent one to another kind of backend.
        let blamed_since = (!under_way.attempt.awaits_answer()).then_some(under_way.started);
        self.fail(&under_way.endpoint, blamed_since, &error);
        None
    }

    /// False if it has to wait first.
    fn start_attempt(
        &mut self,
        client: &Peer,
        info: &ConnectionInfo,
        now: Instant,
    ) -> Result<bool, DialError> {
        let candidates = Candidates {
            backends: &self.routed.action.backends,
            allowlist: self.routed.allowlist.as_deref(),
            client: info.client.ip(),
        };
        let (endpoint, backend) = match self.failover.next(candidates, now) {
            NextDial::Try(endpoint, backend) => (EndpointGuard::new(endpoint), backend),
            NextDial::Wait => return Ok(false),
            NextDial::GiveUp(error) => return Err(error),
        };
        let header = backend
            .proxy_protocol
            .map(|version| proxy::header(version, addresses(client, info), info.hello.name.as_ref()));
        let started = Instant::now();
        match Attempt::start(endpoint.addr, header.unwrap_or_default(), self.ssl_request) {
            Ok(attempt) => {
                endpoint.note_attempt(now, backend.connect_timeout);
                self.deadline = self.failover.give_up_at().min(started + backend.connect_timeout);
                self.under_way = Some(UnderWay { attempt, endpoint, started });
            }
            Err(error) if sys::is_shortage(&error) => {
                throttled!(warn, %error, "out of resources for a connection to a backend; waiting");
                return Ok(false);
            }
            Err(error) => self.fail(&endpoint, Some(started), &error),
        }
        Ok(true)
    }

    fn succeed(&mut self, UnderWay { attempt, endpoint, started }: UnderWay, sent: usize) -> Dialed {
        endpoint.note_success();
        endpoint.backend.add_connect(ConnectResult::Ok, started.elapsed());
        self.failover.note_success(&self.routed.action.backends);
        let unsent =
            if sent < self.first_flight.len() { self.first_flight.split_off(sent) } else { Bytes::new() };
        Dialed::Connected { backend: attempt.peer, endpoint, sent, unsent }
    }

    fn fail(&mut self, endpoint: &EndpointGuard, blamed_since: Option<Instant>, error: &io::Error) {
        let result = match error.kind() {
            io::ErrorKind::TimedOut => ConnectResult::Timeout,
            _ => ConnectResult::Error,
        };
        endpoint.backend.add_connect(result, Duration::ZERO);
        if let Some(started) = blamed_since.filter(|_| !endpoint.is_blameless_for(error)) {
            endpoint.note_failure(started, Instant::now());
        }
        throttled!(warn, deployment_config = %Shown(&endpoint.backend.name), endpoint = %endpoint.addr, %error, "can't connect");
        self.failover.note_failure((**endpoint).clone());
    }
}

/// The addresses for a PROXY header. The socket knows what the client connected to, unless a proxy has said.
fn addresses(client: &Peer, info: &ConnectionInfo) -> Option<Addresses> {
    let server = info.server.or_else(|| listen::local_addr(client.socket()))?;
    Some(Addresses { client: info.client, server })
}

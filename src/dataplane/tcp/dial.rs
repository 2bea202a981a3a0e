//! Connects to a rule's backends, one endpoint after another, without blocking.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;
use socket2::Socket;

use super::attempt::Attempt;
use crate::dataplane::tcp::relay::Peer;
use crate::model::address::unmapped;
use crate::model::hostname::Hostname;
use crate::model::text::Shown;
use crate::protocol::proxy::{self, Addresses};
use crate::sys;
use crate::telemetry::ConnectResult;
use crate::telemetry::log::throttled;
use crate::upstream::{Allowlist, Lease, Selection, WeightedBackend};

/// All of a connection's attempts together get this many times `connectTimeout`.
const TIMEOUTS_IN_ALL: u32 = 3;
/// How soon to look again for a first DNS answer, a first probe or a free descriptor.
const PAUSE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug)]
pub enum DialError {
    NoEndpoint,
    Unreachable,
    NotEnforcing,
}

impl DialError {
    pub fn reason(self) -> &'static str {
        match self {
            Self::NoEndpoint => "the backend has no endpoint to dial",
            Self::NotEnforcing => {
                "mTLS is enforced, and no endpoint has been seen to demand a client certificate"
            }
            Self::Unreachable => "no endpoint could be reached",
        }
    }
}

/// Whom a dial is for. Every call on one [`Dial`] takes the same.
pub struct Caller<'a> {
    pub backends: &'a [WeightedBackend],
    pub allowlist: Option<&'a Allowlist>,
    pub client: SocketAddr,
    /// What the client connected to, if a PROXY header said. Otherwise `socket` knows.
    pub server: Option<SocketAddr>,
    pub socket: &'a Socket,
    pub name: Option<&'a Hostname>,
}

pub struct Connected {
    pub peer: Peer,
    pub endpoint: Lease,
    /// How much of the first flight went with the connect, and what is left of it.
    pub sent: usize,
    pub unsent: Bytes,
}

pub struct Dial {
    selection: Selection,
    first_flight: Bytes,
    ssl_request: bool,
    under_way: Option<(Attempt, Lease, Instant)>,
    has_tried: bool,
    started: Instant,
    give_up_at: Instant,
    deadline: Instant,
}

impl Dial {
    /// With `ssl_request`, each endpoint gets PostgreSQL's preamble before the first flight.
    pub fn new(
        backends: &[WeightedBackend],
        first_flight: Bytes,
        ssl_request: bool,
        now: Instant,
    ) -> Result<Self, DialError> {
        let is_broken = |selection: &Selection| selection.weighted(backends).pool.is_broken();
        let selection = Selection::new(backends)
            .filter(|selection| !is_broken(selection))
            .ok_or(DialError::NoEndpoint)?;
        let give_up_at =
            now + selection.weighted(backends).pool.spec.backend.connect_timeout * TIMEOUTS_IN_ALL;
        Ok(Self {
            selection,
            first_flight,
            ssl_request,
            under_way: None,
            has_tried: false,
            started: now,
            give_up_at,
            deadline: now,
        })
    }

    /// The socket of the attempt under way.
    pub fn peer(&mut self) -> Option<&mut Peer> {
        self.under_way.as_mut().map(|(attempt, ..)| &mut attempt.peer)
    }

    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    /// `None` until the socket is ready or the deadline comes.
    pub fn advance(&mut self, caller: &Caller<'_>, now: Instant) -> Result<Option<Connected>, DialError> {
        loop {
            let Some((mut attempt, endpoint, started)) = self.under_way.take() else {
                if !self.start_attempt(caller, now)? {
                    self.deadline = now + PAUSE;
                    return Ok(None);
                }
                continue;
            };
            match attempt.advance(&self.first_flight) {
                Ok(None) if now < self.deadline => {
                    self.under_way = Some((attempt, endpoint, started));
                    return Ok(None);
                }
                ended @ (Ok(None) | Err(_)) => {
                    // A bad answer to the preamble may only show that a client sent one to another kind of backend.
                    let blamed_since = (!attempt.awaits_answer()).then_some(started);
                    self.fail(
                        &endpoint,
                        blamed_since,
                        &ended.err().unwrap_or(io::ErrorKind::TimedOut.into()),
                    );
                }
                Ok(Some(sent)) => {
                    endpoint.note_success();
                    endpoint.backend.add_connect(ConnectResult::Ok, started.elapsed());
                    self.selection.weighted(caller.backends).taken.fetch_add(1, Relaxed);
                    let unsent = if sent < self.first_flight.len() {
                        self.first_flight.split_off(sent)
                    } else {
                        Bytes::new()
                    };
                    return Ok(Some(Connected { peer: attempt.peer, endpoint, sent, unsent }));
                }
            }
        }
    }

    /// False if it has to wait first.
    fn start_attempt(&mut self, caller: &Caller<'_>, now: Instant) -> Result<bool, DialError> {
        let failure = match caller.allowlist {
            _ if self.has_tried => DialError::Unreachable,
            Some(_) => DialError::NotEnforcing,
            None => DialError::NoEndpoint,
        };
        if now >= self.give_up_at {
            return Err(failure);
        }
        let pool = &self.selection.weighted(caller.backends).pool;
        let members = pool.members.load();
        let unknown_yet = (members.resolving && members.list.is_empty())
            || caller.allowlist.is_some_and(Allowlist::is_undecided);
        if unknown_yet && now < self.started + pool.spec.backend.connect_timeout {
            return Ok(false);
        }
        let endpoint = Lease::new(
            self.selection.next(caller.backends, caller.client.ip(), caller.allowlist, now).ok_or(failure)?,
        );
        let backend = &self.selection.weighted(caller.backends).pool.spec.backend;
        let header =
            backend.proxy_protocol.map(|version| proxy::header(version, caller.addresses(), caller.name));
        let started = Instant::now();
        match Attempt::start(endpoint.addr, header.unwrap_or_default(), self.ssl_request) {
            Ok(attempt) => {
                endpoint.note_attempt(now, backend.connect_timeout);
                self.under_way = Some((attempt, endpoint, started));
            }
            Err(error) if sys::is_shortage(&error) => {
                throttled!(warn, %error, "out of resources for a connection to a backend; waiting");
                return Ok(false);
            }
            Err(error) => self.fail(&endpoint, Some(started), &error),
        }
        self.has_tried = true;
        self.deadline = self.give_up_at.min(started + backend.connect_timeout);
        Ok(true)
    }

    fn fail(&mut self, endpoint: &Lease, blamed_since: Option<Instant>, error: &io::Error) {
        let result = if error.kind() == io::ErrorKind::TimedOut {
            ConnectResult::Timeout
        } else {
            ConnectResult::Error
        };
        endpoint.backend.add_connect(result, Duration::ZERO);
        if let Some(started) = blamed_since.filter(|_| !endpoint.is_blameless_for(error)) {
            endpoint.note_failure(started, Instant::now());
        }
        throttled!(warn, deployment_config = %Shown(&endpoint.backend.name), endpoint = %endpoint.addr, %error, "can't connect");
        self.selection.exclude((**endpoint).clone());
    }
}

impl Caller<'_> {
    fn addresses(&self) -> Option<Addresses> {
        let server = self.server.or_else(|| self.socket.local_addr().ok()?.as_socket().map(unmapped))?;
        Some(Addresses { client: self.client, server })
    }
}

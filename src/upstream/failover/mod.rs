//! Decides a connection's next dial: try this endpoint, race that one, wait, or give up. It does no I/O.

mod order;
mod results;
mod waits;

use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Instant;

use super::by_name::Caller;
use super::endpoint::Endpoint;
use super::pool::Pool;
use super::selection::{WeightedBackend, draw};
use super::target::{DialError, DialTarget, NamedDestinations, why_none};
use super::workload::Allowlist;
use crate::model::{Backend, Role};

/// All of a connection's attempts together get this many times `connectTimeout`.
const TIMEOUTS_IN_ALL: u32 = 3;
/// Endpoints that refuse at once use up no time, so attempts are counted too. Those that failed
/// then rest, and the next connection starts with others.
pub(super) const MAX_ATTEMPTS: usize = 32;

pub enum NextDial {
    Try(Arc<Endpoint>),
    /// A first DNS answer, probe or check is still to come. Ask again when [`Failover::wake_with`] wakes, or at `until`.
    Wait {
        until: Instant,
    },
    GiveUp(DialError),
}

/// Draws a destination by weight, stays with it until none of its healthy endpoints is left or
/// several have failed, and draws again. Standbys come next, then endpoints that are unchecked, and those that rest last of all.
pub struct Failover {
    backends: Arc<[WeightedBackend]>,
    /// Set if some of `backends` are for the client's name.
    named: Option<Box<NamedDestinations>>,
    /// An endpoint that this doesn't admit is never tried.
    allowlist: Option<Arc<Allowlist>>,
    client: IpAddr,
    drawn: usize,
    current: usize,
    /// The endpoints that failed, each with the index of its destination. The bound on attempts keeps this short.
    failed: Vec<(usize, Arc<Endpoint>)>,
    /// The places in `failed` of the endpoints that were only slow.
    set_aside: Vec<usize>,
    started: Instant,
    give_up_at: Instant,
    /// Once a hello has been retried, no other destination is tried.
    hello_retries: u8,
    max_attempts: usize,
    /// When the hello went to the endpoint that has it, until that endpoint's silence has been noted.
    sent_at: Option<Instant>,
    /// Ends when what [`NextDial::Wait`] was for has come.
    wait: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
}

impl Failover {
    /// Draws the first destination. An endpoint that `allowlist` doesn't admit is never tried.
    pub fn new(
        target: &DialTarget,
        allowlist: Option<Arc<Allowlist>>,
        caller: &Caller<'_>,
        now: Instant,
    ) -> Result<Self, DialError> {
        let named = NamedDestinations::new(target, caller, allowlist.is_some(), now).map(Box::new);
        let backends = match (&named, target) {
            (Some(named), _) => &named.backends,
            (None, DialTarget::Pools(backends)) => backends,
            (None, _) => return Err(DialError::Refused),
        };
        let of_role = |role| draw(backends, |at| backends[at].role == role);
        let drawn =
            of_role(Role::Primary).or_else(|| of_role(Role::Standby)).ok_or_else(|| why_none(backends))?;
        let pool = &backends[drawn].pool;
        if pool.is_broken() {
            return Err(DialError::NoEndpoint);
        }
        // No probe will ever vouch for an endpoint of a backend by name, so there is nothing to wait for.
        let is_hopeless = allowlist.is_some() && backends.iter().all(|to| to.pool.is_by_name());
        if let Some(denial) = named.as_ref().filter(|_| is_hopeless).and_then(|named| named.denial()) {
            return Err(denial);
        }
        let give_up_at = now + pool.spec.backend.connect_timeout * TIMEOUTS_IN_ALL;
        Ok(Self {
            backends: backends.clone(),
            named,
            allowlist,
            client: caller.ip,
            drawn,
            current: drawn,
            failed: Vec::new(),
            set_aside: Vec::new(),
            started: now,
            give_up_at,
            hello_retries: 0,
            max_attempts: MAX_ATTEMPTS,
            sent_at: None,
            wait: None,
        })
    }

    /// A QUIC dial makes no endpoint rest, so the next client would meet the same silent ones. It needs more attempts.
    pub fn with_max_attempts(self, max_attempts: usize) -> Self {
        Self { max_attempts, ..self }
    }

    pub fn next(&mut self, now: Instant) -> NextDial {
        let failures = self.failed.len();
        let give_up = NextDial::GiveUp(match self.allowlist {
            _ if failures > 0 => DialError::Unreachable,
            Some(_) => DialError::NotEnforcing,
            None => DialError::NoEndpoint,
        });
        if now >= self.give_up_at || failures >= self.max_attempts {
            return give_up;
        }
        let until = self.give_up_at.min(self.started + self.settings().connect_timeout);
        self.wait = match (self.awaited_lookup(), &self.allowlist) {
            _ if now >= until => None,
            (Some(pool), _) => Some(Box::pin(pool.clone().looked_up())),
            (_, Some(allowlist)) if allowlist.is_undecided() => Some(Box::pin(allowlist.clone().decided())),
            _ => None,
        };
        if self.wait.is_some() {
            return NextDial::Wait { until };
        }
        if let Some(until) = self.await_first_checks(now, until) {
            return NextDial::Wait { until };
        }
        if let Some(endpoint) = self.pick().or_else(|| self.take_back()) {
            return NextDial::Try(endpoint);
        }
        self.backends.iter().for_each(|backend| backend.pool.look_up_unresolved());
        let denial = self.named.as_ref().and_then(|named| named.denial());
        match denial.unwrap_or_else(|| why_none(&self.backends)) {
            error @ (DialError::Drained | DialError::Unhealthy | DialError::Denied(_)) if failures == 0 => {
                NextDial::GiveUp(error)
            }
            _ => give_up,
        }
    }

    /// After [`NextDial::Wait`], has `waker` woken when the wait is over, which may be at once. Otherwise it does nothing.
    pub fn wake_with(&mut self, waker: impl FnOnce() -> Waker) {
        let Some(wait) = &mut self.wait else { return };
        let waker = waker();
        if wait.as_mut().poll(&mut Context::from_waker(&waker)).is_ready() {
            self.wait = None;
            waker.wake();
        }
    }

    pub fn started(&self) -> Instant {
        self.started
    }

    /// No attempt may last beyond this.
    pub fn give_up_at(&self) -> Instant {
        self.give_up_at
    }

    /// The pool of the latest endpoint, or of the first destination drawn.
    pub fn pool(&self) -> &Arc<Pool> {
        &self.backends[self.current].pool
    }

    /// How the endpoints of [`Self::pool`] are dialled.
    pub fn settings(&self) -> &Backend {
        &self.pool().spec.backend
    }

    /// The error of a connect that has had no answer in time.
    pub fn timeout_error(&self) -> io::Error {
        if !self.settings().transparent {
            return io::ErrorKind::TimedOut.into();
        }
        let why = "timed out; with `transparent`, the endpoint answers to the client's address, and a route or a rule that brings those answers to the gateway may be missing";
        io::Error::new(io::ErrorKind::TimedOut, why)
    }
}

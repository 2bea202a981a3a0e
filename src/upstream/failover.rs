//! Decides a connection's next dial: try this endpoint, race that one, wait, or give up. It does no I/O.

use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use super::allowlist::Allowlist;
use super::endpoint::Endpoint;
use super::pool::{Member, Pool};
use super::recheck;
use super::selection::{MAX_ATTEMPTS, Selection, WeightedBackend};
use crate::model::{Backend, Balance, Role};
use crate::protocol::Hello;

/// All of a connection's attempts together get this many times `connectTimeout`.
const TIMEOUTS_IN_ALL: u32 = 3;
/// A hello that every endpoint closes on, or that crashes them, reaches no more than three.
const MAX_HELLO_RETRIES: u8 = 2;
/// A sole endpoint gets every client whatever its state, so a hello of our own is tried there only after this
/// many, and after a reset. A port with nothing behind it resets, since it never reads the hello.
const UNANSWERED_WHEN_ALONE: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", self.reason())]
pub enum DialError {
    NoEndpoint,
    Drained,
    Unreachable,
    NotEnforcing,
    Refused,
}

impl DialError {
    pub fn reason(self) -> &'static str {
        match self {
            Self::NoEndpoint => "the backend has no endpoint to dial",
            Self::Drained => "all of the rule's destinations or endpoints are drained",
            Self::NotEnforcing => {
                "mTLS is enforced, and no endpoint has been seen to demand a client certificate"
            }
            Self::Unreachable => "no endpoint could be reached",
            Self::Refused => "the rule refuses every client",
        }
    }
}

/// Where an action leads. A dial, over TCP or QUIC, knows it only through a [`Failover`].
pub enum DialTarget {
    Pools(Arc<[WeightedBackend]>),
    Refuse,
}

impl DialTarget {
    /// The destinations that the configuration declares.
    pub fn backends(&self) -> &[WeightedBackend] {
        match self {
            Self::Pools(backends) => backends,
            Self::Refuse => &[],
        }
    }
}

pub enum NextDial {
    Try(Arc<Endpoint>),
    /// A first DNS answer or a first probe is still to come. Ask again when [`Failover::wake_with`] wakes, or at `until`.
    Wait {
        until: Instant,
    },
    GiveUp(DialError),
}

pub struct Failover {
    selection: Selection,
    started: Instant,
    give_up_at: Instant,
    hello_retries: u8,
    /// Ends when what [`NextDial::Wait`] was for has come.
    wait: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
}

impl Failover {
    /// Draws the first destination. An endpoint that `allowlist` doesn't admit is never tried.
    pub fn new(
        target: &DialTarget,
        allowlist: Option<Arc<Allowlist>>,
        client: IpAddr,
        now: Instant,
    ) -> Result<Self, DialError> {
        let DialTarget::Pools(backends) = target else { return Err(DialError::Refused) };
        let selection = Selection::new(backends, allowlist, client).ok_or_else(|| why_none(backends))?;
        let pool = &selection.destination().pool;
        if pool.is_broken() {
            return Err(DialError::NoEndpoint);
        }
        let give_up_at = now + pool.spec.backend.connect_timeout * TIMEOUTS_IN_ALL;
        Ok(Self { selection, started: now, give_up_at, hello_retries: 0, wait: None })
    }

    pub fn next(&mut self, now: Instant) -> NextDial {
        let failures = self.selection.failures();
        let give_up = NextDial::GiveUp(match self.selection.allowlist {
            _ if failures > 0 => DialError::Unreachable,
            Some(_) => DialError::NotEnforcing,
            None => DialError::NoEndpoint,
        });
        if now >= self.give_up_at || failures >= MAX_ATTEMPTS {
            return give_up;
        }
        let until = self.give_up_at.min(self.started + self.settings().connect_timeout);
        self.wait = match &self.selection.allowlist {
            _ if now >= until => None,
            _ if self.pool().awaits_lookup() => Some(Box::pin(self.pool().clone().looked_up())),
            Some(allowlist) if allowlist.is_undecided() => Some(Box::pin(allowlist.clone().decided())),
            _ => None,
        };
        if self.wait.is_some() {
            return NextDial::Wait { until };
        }
        match self.selection.next().or_else(|| self.selection.take_back()) {
            Some(endpoint) => NextDial::Try(endpoint),
            None if failures == 0 && why_none(&self.selection.backends) == DialError::Drained => {
                NextDial::GiveUp(DialError::Drained)
            }
            None => give_up,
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

    /// Another endpoint of the same destination, to race those in `racing`, which have not answered yet.
    pub fn next_racer(&self, racing: &[&Arc<Endpoint>]) -> Option<Arc<Endpoint>> {
        let latest = racing.last()?;
        let members = self.pool().members.load();
        let leader = members.list.iter().find(|member| Arc::ptr_eq(&member.endpoint, latest))?;
        let may_race = |member: &Member| {
            // An endpoint that is known to be bad must not win against one that is only slow.
            (member.is_healthy() || !leader.is_healthy())
                // A race must not move a client whose place is fixed.
                && (self.settings().balance != Balance::SourceHash || member.origin == leader.origin)
                && !racing.iter().any(|racer| Arc::ptr_eq(racer, &member.endpoint))
        };
        // Where one address family is broken, all its addresses are.
        let is_of_other_family = |member: &Member| member.endpoint.addr.is_ipv4() != latest.addr.is_ipv4();
        let racer = self.selection.pick_here(|member| may_race(member) && is_of_other_family(member));
        let racer = racer.or_else(|| self.selection.pick_here(may_race));
        racer.filter(|_| self.selection.failures() + racing.len() < MAX_ATTEMPTS)
    }

    /// The pool of the latest endpoint, or of the first destination drawn.
    pub fn pool(&self) -> &Arc<Pool> {
        &self.selection.destination().pool
    }

    /// How the endpoints of [`Self::pool`] are dialled.
    pub fn settings(&self) -> &Backend {
        &self.pool().spec.backend
    }

    /// The endpoint rests until a connect succeeds, and this connection doesn't try it again.
    pub fn note_failure(&mut self, endpoint: &Arc<Endpoint>, error: &io::Error) {
        if !endpoint.is_blameless_for(error) {
            endpoint.note_connect_failure(error);
            recheck::start(endpoint, None);
        }
        self.selection.exclude(endpoint.clone());
    }

    /// The failure may be this client's alone, so the gateway finds out for itself. This connection moves on.
    pub fn note_doubtful_failure(&mut self, endpoint: &Arc<Endpoint>) {
        recheck::start(endpoint, None);
        self.selection.exclude(endpoint.clone());
    }

    /// This connection moves on, and the failure says nothing of the endpoint over TCP.
    pub fn pass_over(&mut self, endpoint: &Arc<Endpoint>) {
        self.selection.exclude(endpoint.clone());
    }

    /// A connect was given up before it had an answer, so the gateway finds out for itself.
    pub fn note_overtaken(endpoint: &Arc<Endpoint>) {
        recheck::start(endpoint, None);
    }

    /// The endpoint's connect gave way to another for want of a descriptor, so it is tried again after all the others.
    pub fn set_aside(&mut self, endpoint: &Arc<Endpoint>) {
        self.selection.set_aside(endpoint.clone());
    }

    /// The endpoint accepted, and then closed without a byte. The fault may be the hello's, so it doesn't rest yet.
    pub fn note_unanswered(&mut self, endpoint: &Arc<Endpoint>, hello: &Hello, was_reset: bool) {
        let is_alone = self.selection.backends.len() == 1 && self.pool().members.load().list.len() == 1;
        let in_a_row = endpoint.note_unanswered();
        if !is_alone || (was_reset && in_a_row >= UNANSWERED_WHEN_ALONE) {
            recheck::start(endpoint, Some(hello));
        }
        self.selection.exclude(endpoint.clone());
    }

    /// Whether an unanswered hello goes to another endpoint, which [`Self::next`] then gives.
    pub fn retry_hello(&mut self, now: Instant) -> bool {
        if !self.settings().retry_hello
            || self.hello_retries == MAX_HELLO_RETRIES
            || self.selection.failures() >= MAX_ATTEMPTS
            || self.selection.pick_here(|_| true).is_none()
        {
            return false;
        }
        self.hello_retries += 1;
        self.give_up_at = now + self.settings().connect_timeout * TIMEOUTS_IN_ALL;
        self.selection.confine();
        true
    }

    pub fn note_connected(&self, endpoint: &Endpoint, took: Duration) {
        endpoint.note_connected();
        self.pool().state.note_connect(took);
        self.note_taken();
    }

    /// Counts the connection for the destination that took it, once.
    pub fn note_taken(&self) {
        self.selection.destination().taken.fetch_add((self.hello_retries == 0).into(), Relaxed);
    }
}

fn why_none(backends: &[WeightedBackend]) -> DialError {
    let is_drained = |backend: &WeightedBackend| {
        let members = backend.pool.members.load();
        backend.role == Role::Drained
            || (!members.list.is_empty() && members.list.iter().all(|member| member.is_draining))
    };
    if !backends.is_empty() && backends.iter().all(is_drained) {
        DialError::Drained
    } else {
        DialError::NoEndpoint
    }
}

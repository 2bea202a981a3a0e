//! Decides a connection's next dial: try this endpoint, race that one, wait, or give up. It does no I/O.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::allowlist::Allowlist;
use super::backend::BackendState;
use super::endpoint::Endpoint;
use super::pool::{EndpointState, Member, Pool};
use super::recheck;
use super::selection::{MAX_ATTEMPTS, Selection, WeightedBackend};
use crate::model::{Balance, Role};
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
        }
    }
}

/// Where a connection may go. Every call on one [`Failover`] must get the same candidates.
#[derive(Clone, Copy)]
pub struct Candidates<'a> {
    pub backends: &'a [WeightedBackend],
    pub allowlist: Option<&'a Allowlist>,
    pub client: IpAddr,
}

pub enum NextDial {
    Try(Arc<Endpoint>),
    /// A first DNS answer or a first probe is still to come, so ask again soon.
    Wait,
    GiveUp(DialError),
}

pub struct Failover {
    selection: Selection,
    started: Instant,
    give_up_at: Instant,
    hello_retries: u8,
}

impl Failover {
    /// Draws the first destination.
    pub fn new(backends: &[WeightedBackend], now: Instant) -> Result<Self, DialError> {
        let selection = Selection::new(backends).ok_or_else(|| why_none(backends))?;
        let pool = &selection.destination(backends).pool;
        if pool.is_broken() {
            return Err(DialError::NoEndpoint);
        }
        Ok(Self {
            selection,
            started: now,
            hello_retries: 0,
            give_up_at: now + pool.spec.backend.connect_timeout * TIMEOUTS_IN_ALL,
        })
    }

    pub fn next(&mut self, candidates: Candidates<'_>, now: Instant) -> NextDial {
        let Candidates { backends, allowlist, client } = candidates;
        let give_up = NextDial::GiveUp(match allowlist {
            _ if self.selection.failures() > 0 => DialError::Unreachable,
            Some(_) => DialError::NotEnforcing,
            None => DialError::NoEndpoint,
        });
        if now >= self.give_up_at || self.selection.failures() >= MAX_ATTEMPTS {
            return give_up;
        }
        let pool = &self.selection.destination(backends).pool;
        let members = pool.members.load();
        let unknown_yet =
            (members.resolving && members.list.is_empty()) || allowlist.is_some_and(Allowlist::is_undecided);
        if unknown_yet && now < self.started + pool.spec.backend.connect_timeout {
            return NextDial::Wait;
        }
        match self.selection.next(backends, client, allowlist).or_else(|| self.selection.take_back(allowlist))
        {
            Some(endpoint) => NextDial::Try(endpoint),
            None if self.selection.failures() == 0 && why_none(backends) == DialError::Drained => {
                NextDial::GiveUp(DialError::Drained)
            }
            None => give_up,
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
    pub fn next_racer(&self, candidates: Candidates<'_>, racing: &[&Arc<Endpoint>]) -> Option<Arc<Endpoint>> {
        let Candidates { backends, allowlist, client } = candidates;
        let pool = &self.selection.destination(backends).pool;
        let latest = racing.last()?;
        let members = pool.members.load();
        let leader = members.list.iter().find(|member| Arc::ptr_eq(&member.endpoint, latest))?;
        let may_race = |member: &Member| {
            // An endpoint that is known to be bad must not win against one that is only slow.
            (member.state() == EndpointState::Healthy || leader.state() != EndpointState::Healthy)
                // A race must not move a client whose place is fixed.
                && (pool.spec.backend.balance != Balance::SourceHash || member.origin == leader.origin)
                && !racing.iter().any(|racer| Arc::ptr_eq(racer, &member.endpoint))
        };
        // Where one address family is broken, all its addresses are.
        let is_of_other_family = |member: &Member| member.endpoint.addr.is_ipv4() != latest.addr.is_ipv4();
        let pick =
            |wanted: &dyn Fn(&Member) -> bool| self.selection.pick_here(backends, client, allowlist, wanted);
        let racer =
            pick(&|member| may_race(member) && is_of_other_family(member)).or_else(|| pick(&may_race));
        racer.filter(|_| self.selection.failures() + racing.len() < MAX_ATTEMPTS)
    }

    /// The pool of the latest endpoint, or of the first destination drawn.
    pub fn pool<'a>(&self, backends: &'a [WeightedBackend]) -> &'a Pool {
        &self.selection.destination(backends).pool
    }

    /// What the endpoints of [`Self::pool`] share.
    pub fn backend<'a>(&self, backends: &'a [WeightedBackend]) -> &'a BackendState {
        &self.pool(backends).state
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
    pub fn note_unanswered(
        &mut self,
        backends: &[WeightedBackend],
        endpoint: &Arc<Endpoint>,
        hello: &Hello,
        was_reset: bool,
    ) {
        let is_alone =
            backends.len() == 1 && self.selection.destination(backends).pool.members.load().list.len() == 1;
        let in_a_row = endpoint.note_unanswered();
        if !is_alone || (was_reset && in_a_row >= UNANSWERED_WHEN_ALONE) {
            recheck::start(endpoint, Some(hello));
        }
        self.selection.exclude(endpoint.clone());
    }

    /// Whether an unanswered hello goes to another endpoint, which [`Self::next`] then gives.
    pub fn retry_hello(&mut self, candidates: Candidates<'_>, now: Instant) -> bool {
        let Candidates { backends, allowlist, client } = candidates;
        let settings = &self.backend(backends).settings;
        let has_other = || self.selection.pick_here(backends, client, allowlist, |_| true).is_some();
        if !settings.retry_hello
            || self.hello_retries == MAX_HELLO_RETRIES
            || self.selection.failures() >= MAX_ATTEMPTS
            || !has_other()
        {
            return false;
        }
        self.hello_retries += 1;
        self.give_up_at = now + settings.connect_timeout * TIMEOUTS_IN_ALL;
        self.selection.confine();
        true
    }

    /// Counts the connection for the destination that took it, once.
    pub fn note_connected(&self, backends: &[WeightedBackend], endpoint: &Endpoint, took: Duration) {
        endpoint.note_connected();
        self.backend(backends).note_connect(took);
        self.note_taken(backends);
    }

    pub fn note_taken(&self, backends: &[WeightedBackend]) {
        self.selection.destination(backends).taken.fetch_add((self.hello_retries == 0).into(), Relaxed);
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

//! Decides a connection's next dial: try this endpoint, race that one, wait, or give up. It does no I/O.

use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use super::endpoint::Endpoint;
use super::pool::{Member, Pool};
use super::recheck;
use super::selection::{WeightedBackend, draw};
use super::workload::Allowlist;
use crate::model::{Backend, Balance, Role};
use crate::protocol::Hello;

/// All of a connection's attempts together get this many times `connectTimeout`.
const TIMEOUTS_IN_ALL: u32 = 3;
/// A hello that every endpoint closes on, or that crashes them, reaches no more than three.
const MAX_HELLO_RETRIES: u8 = 2;
/// A sole endpoint gets every client whatever its state, so a hello of our own is tried there only after this
/// many, and after a reset. A port with nothing behind it resets, since it never reads the hello.
const UNANSWERED_WHEN_ALONE: u32 = 3;
/// After this many failures a destination gives way to the others, so that a large dead one can't
/// use up all of a connection's attempts.
const FAILURES_PER_DESTINATION: usize = 8;
/// Endpoints that refuse at once use up no time, so attempts are counted too. Those that failed
/// then rest, and the next connection starts with others.
pub(super) const MAX_ATTEMPTS: usize = 32;
/// Whom a connection tries, in order: a role, and whether its endpoints have to be healthy.
const TIERS: [(Role, bool); 4] =
    [(Role::Primary, true), (Role::Standby, true), (Role::Primary, false), (Role::Standby, false)];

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

/// Draws a destination by weight, stays with it until none of its healthy endpoints is left or
/// several have failed, and draws again. Standbys come next, and endpoints that are down or resting last of all.
pub struct Failover {
    backends: Arc<[WeightedBackend]>,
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
        let of_role = |role| draw(backends, |at| backends[at].role == role);
        let drawn =
            of_role(Role::Primary).or_else(|| of_role(Role::Standby)).ok_or_else(|| why_none(backends))?;
        let pool = &backends[drawn].pool;
        if pool.is_broken() {
            return Err(DialError::NoEndpoint);
        }
        Ok(Self {
            backends: backends.clone(),
            allowlist,
            client,
            drawn,
            current: drawn,
            failed: Vec::new(),
            set_aside: Vec::new(),
            started: now,
            give_up_at: now + pool.spec.backend.connect_timeout * TIMEOUTS_IN_ALL,
            hello_retries: 0,
            wait: None,
        })
    }

    pub fn next(&mut self, now: Instant) -> NextDial {
        let failures = self.failed.len();
        let give_up = NextDial::GiveUp(match self.allowlist {
            _ if failures > 0 => DialError::Unreachable,
            Some(_) => DialError::NotEnforcing,
            None => DialError::NoEndpoint,
        });
        if now >= self.give_up_at || failures >= MAX_ATTEMPTS {
            return give_up;
        }
        let until = self.give_up_at.min(self.started + self.settings().connect_timeout);
        self.wait = match &self.allowlist {
            _ if now >= until => None,
            _ if self.pool().awaits_lookup() => Some(Box::pin(self.pool().clone().looked_up())),
            Some(allowlist) if allowlist.is_undecided() => Some(Box::pin(allowlist.clone().decided())),
            _ => None,
        };
        if self.wait.is_some() {
            return NextDial::Wait { until };
        }
        match self.pick().or_else(|| self.take_back()) {
            Some(endpoint) => NextDial::Try(endpoint),
            None if failures == 0 && why_none(&self.backends) == DialError::Drained => {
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
        let racer = self.pick_here(|member| may_race(member) && is_of_other_family(member));
        let racer = racer.or_else(|| self.pick_here(may_race));
        racer.filter(|_| self.failed.len() + racing.len() < MAX_ATTEMPTS)
    }

    /// The pool of the latest endpoint, or of the first destination drawn.
    pub fn pool(&self) -> &Arc<Pool> {
        &self.backends[self.current].pool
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
        self.pass_over(endpoint);
    }

    /// The failure may be this client's alone, so the gateway finds out for itself. This connection moves on.
    pub fn note_doubtful_failure(&mut self, endpoint: &Arc<Endpoint>) {
        recheck::start(endpoint, None);
        self.pass_over(endpoint);
    }

    /// This connection moves on, and the failure says nothing of the endpoint over TCP.
    pub fn pass_over(&mut self, endpoint: &Arc<Endpoint>) {
        self.failed.push((self.current, endpoint.clone()));
    }

    /// A connect was given up before it had an answer, so the gateway finds out for itself.
    pub fn note_overtaken(endpoint: &Arc<Endpoint>) {
        recheck::start(endpoint, None);
    }

    /// The endpoint's connect gave way to another for want of a descriptor, so it is tried again after all the others.
    pub fn set_aside(&mut self, endpoint: &Arc<Endpoint>) {
        self.set_aside.push(self.failed.len());
        self.pass_over(endpoint);
    }

    /// The endpoint accepted, and then closed without a byte. The fault may be the hello's, so it doesn't rest yet.
    pub fn note_unanswered(&mut self, endpoint: &Arc<Endpoint>, hello: &Hello, was_reset: bool) {
        let is_alone = self.backends.len() == 1 && self.pool().members.load().list.len() == 1;
        let in_a_row = endpoint.note_unanswered();
        if !is_alone || (was_reset && in_a_row >= UNANSWERED_WHEN_ALONE) {
            recheck::start(endpoint, Some(hello));
        }
        self.pass_over(endpoint);
    }

    /// Whether an unanswered hello goes to another endpoint, which [`Self::next`] then gives.
    pub fn retry_hello(&mut self, now: Instant) -> bool {
        if !self.settings().retry_hello
            || self.hello_retries == MAX_HELLO_RETRIES
            || self.failed.len() >= MAX_ATTEMPTS
            || self.pick_here(|_| true).is_none()
        {
            return false;
        }
        self.hello_retries += 1;
        self.give_up_at = now + self.settings().connect_timeout * TIMEOUTS_IN_ALL;
        true
    }

    pub fn note_connected(&self, endpoint: &Endpoint, took: Duration) {
        endpoint.note_connected();
        self.pool().state.note_connect(took);
        self.note_taken();
    }

    /// Counts the connection for the destination that took it, once.
    pub fn note_taken(&self) {
        self.backends[self.current].taken.fetch_add((self.hello_retries == 0).into(), Relaxed);
    }

    /// An endpoint that was set aside, for when no other is left.
    fn take_back(&mut self) -> Option<Arc<Endpoint>> {
        loop {
            let (destination, endpoint) = &self.failed[self.set_aside.pop()?];
            if (self.hello_retries == 0 || *destination == self.current) && self.admits(endpoint) {
                self.current = *destination;
                return Some(endpoint.clone());
            }
        }
    }

    fn pick(&mut self) -> Option<Arc<Endpoint>> {
        if self.hello_retries > 0 {
            return self.pick_here(Member::is_healthy).or_else(|| self.pick_here(|_| true));
        }
        // Primaries that only seem healthy must leave the standbys some attempts.
        let mut tiers = TIERS;
        if self.failed.len() >= MAX_ATTEMPTS - FAILURES_PER_DESTINATION {
            tiers.swap(0, 1);
        }
        let (at, endpoint) =
            tiers.into_iter().find_map(|(role, healthy_only)| self.pick_in_tier(role, healthy_only))?;
        self.current = at;
        Some(endpoint)
    }

    /// An endpoint of the current destination that hasn't failed this connection, and is `wanted`.
    fn pick_here(&self, wanted: impl Fn(&Member) -> bool) -> Option<Arc<Endpoint>> {
        self.pool().pick(self.client, true, |member| wanted(member) && self.is_untried(member))
    }

    /// Gives an endpoint, and the index of its destination.
    fn pick_in_tier(&self, role: Role, healthy_only: bool) -> Option<(usize, Arc<Endpoint>)> {
        let backends = &*self.backends;
        let eligible = |member: &Member| (!healthy_only || member.is_healthy()) && self.is_untried(member);
        let pick =
            |at: usize| Some((at, backends[at].pool.pick(self.client, !self.failed.is_empty(), eligible)?));
        let has_eligible = |at: usize| {
            let pool = &backends[at].pool;
            let can_take = |member: &Member| pool.may_dial(member, self.client) && eligible(member);
            backends[at].role == role && pool.members.load().list.iter().any(can_take)
        };
        Some(if healthy_only { self.current } else { self.drawn })
            .filter(|&at| backends[at].role == role && !self.gives_way(at))
            .and_then(pick)
            .or_else(|| pick(draw(backends, |at| !self.gives_way(at) && has_eligible(at))?))
            .or_else(|| pick(draw(backends, |at| self.gives_way(at) && has_eligible(at))?))
    }

    fn admits(&self, endpoint: &Endpoint) -> bool {
        self.allowlist.as_ref().is_none_or(|allowlist| allowlist.admits(&endpoint.addr))
    }

    fn is_untried(&self, member: &Member) -> bool {
        self.admits(&member.endpoint)
            && !self.failed.iter().any(|(_, failed)| Arc::ptr_eq(failed, &member.endpoint))
    }

    fn gives_way(&self, destination: usize) -> bool {
        self.failed.iter().filter(|(at, _)| *at == destination).count() >= FAILURES_PER_DESTINATION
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

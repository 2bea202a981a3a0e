//! Decides a connection's next dial: try this endpoint, race that one, wait, or give up. It does no I/O.

use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use super::by_name::Caller;
use super::endpoint::{Endpoint, Failure, Unanswered};
use super::health::{Check, Verdict};
use super::pool::{Member, Pool, Readiness};
use super::recheck;
use super::selection::{WeightedBackend, draw};
use super::target::{DialError, DialTarget, NamedDestinations, why_none};
use super::workload::Allowlist;
use crate::model::{Backend, Balance, Role, duration};
use crate::protocol::Hello;
use crate::sys::task::notified_until;

/// All of a connection's attempts together get this many times `connectTimeout`.
const TIMEOUTS_IN_ALL: u32 = 3;
/// A hello that every endpoint closes on, or that crashes them, reaches no more than three.
const MAX_HELLO_RETRIES: u8 = 2;
/// A client that leaves sooner than this has not given the endpoint time to answer.
const LEAST_PATIENCE: Duration = Duration::from_millis(500);
/// Where checks choose among several endpoints, as between a primary and its replicas, a guess can do harm. So
/// clients wait for a check until it is this old, which is just over the default `timeout`.
const FIRST_CHECK_WAIT: Duration = Duration::from_millis(2250);
/// The same, where the check has nothing to choose from, or a healthy standby could serve.
const BRIEF_FIRST_CHECK_WAIT: Duration = Duration::from_millis(250);
/// After this many failures a destination gives way to the others, so that a large dead one can't
/// use up all of a connection's attempts.
const FAILURES_PER_DESTINATION: usize = 8;
/// Endpoints that refuse at once use up no time, so attempts are counted too. Those that failed
/// then rest, and the next connection starts with others.
pub(super) const MAX_ATTEMPTS: usize = 32;
/// Whom a connection tries, in order.
const TIERS: [(Readiness, Role); 6] = [
    (Readiness::Ready, Role::Primary),
    (Readiness::Ready, Role::Standby),
    (Readiness::Unchecked, Role::Primary),
    (Readiness::Unchecked, Role::Standby),
    (Readiness::LastResort, Role::Primary),
    (Readiness::LastResort, Role::Standby),
];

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

    /// Another endpoint of the same destination, to race those in `racing`, which have not answered yet.
    pub fn next_racer(&self, racing: &[&Arc<Endpoint>]) -> Option<Arc<Endpoint>> {
        let latest = racing.last()?;
        let members = self.pool().members.load();
        let leader = members.list.iter().find(|member| Arc::ptr_eq(&member.endpoint, latest))?;
        let may_race = |member: &Member| {
            // An endpoint that is known to be bad must not win against one that is only slow.
            member.readiness() <= leader.readiness().or(Some(Readiness::Ready))
                // A race must not move a client whose place is fixed.
                && (self.settings().balance != Balance::SourceHash || member.origin == leader.origin)
                && !racing.iter().any(|racer| Arc::ptr_eq(racer, &member.endpoint))
        };
        // Where one address family is broken, all its addresses are.
        let is_of_other_family = |member: &Member| member.endpoint.addr.is_ipv4() != latest.addr.is_ipv4();
        let racer = self.pick_here(|member| may_race(member) && is_of_other_family(member));
        let racer = racer.or_else(|| self.pick_here(may_race));
        racer.filter(|_| self.failed.len() + racing.len() < self.max_attempts)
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
        endpoint.look_up_again();
        recheck::start(endpoint, None);
        self.pass_over(endpoint);
    }

    /// This connection moves on, and the failure says nothing of the endpoint over TCP.
    pub fn pass_over(&mut self, endpoint: &Arc<Endpoint>) {
        self.failed.push((self.current, endpoint.clone()));
    }

    /// The endpoint was passed over and has answered after all, so its destination is the current one again.
    pub fn return_to(&mut self, endpoint: &Arc<Endpoint>) {
        if let Some((at, _)) = self.failed.iter().find(|(_, failed)| Arc::ptr_eq(failed, endpoint)) {
            self.current = *at;
        }
    }

    /// A connect was given up before it had an answer, so the gateway finds out for itself.
    pub fn note_overtaken(endpoint: &Arc<Endpoint>) {
        if endpoint.is_by_name {
            return endpoint.note_connect_failure(&io::ErrorKind::TimedOut.into());
        }
        endpoint.look_up_again();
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
        let is_repeated = count_unanswered(endpoint, hello, "closes them without answering the hello");
        // A sole endpoint gets every client whatever its state, so a hello of our own is tried there only if it
        // may settle something. A port with nothing behind it resets, since it never reads the hello.
        if !is_alone || (is_repeated && (was_reset || endpoint.has_answered.load(Relaxed))) {
            recheck::start(endpoint, Some(hello));
        }
        self.pass_over(endpoint);
    }

    /// When the endpoint that has the hello counts as silent.
    pub fn answer_due(&self) -> Option<Instant> {
        self.sent_at.map(|sent_at| sent_at + self.settings().connect_timeout.max(LEAST_PATIENCE))
    }

    /// The endpoint has had the hello, and has sent no byte so far. `is_over` says that the client has closed.
    pub fn note_silence(&mut self, endpoint: &Arc<Endpoint>, hello: &Hello, is_over: bool, now: Instant) {
        let due =
            if is_over { self.sent_at.map(|sent_at| sent_at + LEAST_PATIENCE) } else { self.answer_due() };
        if let Some(sent_at) = self.sent_at.take_if(|_| due.is_some_and(|due| now >= due)) {
            let waited =
                duration::format(Duration::from_millis((now - sent_at).as_millis() as u64 / 100 * 100));
            count_unanswered(endpoint, hello, &format!("a hello got no answer in {waited}"));
        }
    }

    /// Whether an unanswered hello goes to another endpoint, which [`Self::next`] then gives.
    pub fn retry_hello(&mut self, now: Instant) -> bool {
        if !self.settings().retry_hello
            || self.hello_retries == MAX_HELLO_RETRIES
            || self.failed.len() >= MAX_ATTEMPTS
            || self.pick_here(is_for_retry).is_none()
        {
            return false;
        }
        self.hello_retries += 1;
        self.give_up_at = now + self.settings().connect_timeout * TIMEOUTS_IN_ALL;
        true
    }

    pub fn note_connected(&mut self, endpoint: &Endpoint, took: Duration) {
        self.sent_at = Some(Instant::now());
        endpoint.note_connected();
        self.pool().state.note_connect(took);
        self.note_taken();
    }

    /// Counts the connection for the destination that took it, once.
    pub fn note_taken(&self) {
        let declared = self.named.as_ref().map_or(&self.backends, |named| &named.declared);
        declared[self.current].taken.fetch_add((self.hello_retries == 0).into(), Relaxed);
    }

    /// The current pool if its lookup is under way. Once that pool has nothing left, the client's name at another
    /// destination is waited for too, since nothing else would look it up.
    fn awaited_lookup(&self) -> Option<&Arc<Pool>> {
        let current = self.pool();
        let is_spent =
            || !current.members.load().list.iter().any(|it| it.readiness().is_some() && self.is_left(it));
        let mut others = self.named.iter().flat_map(|named| named.backends.iter()).map(|to| &to.pool);
        let other = || others.find(|pool| pool.is_by_name() && pool.awaits_lookup()).filter(|_| is_spent());
        Some(current).filter(|pool| pool.awaits_lookup()).or_else(other)
    }

    /// Starts a wait if no primary is ready and a first check may soon give a better endpoint. Gives its end.
    fn await_first_checks(&mut self, now: Instant, limit: Instant) -> Option<Instant> {
        let checked = || {
            let in_use = self.backends.iter().filter(|backend| backend.role != Role::Drained);
            in_use.filter(|backend| backend.pool.spec.backend.health_check.is_some())
        };
        let is = |readiness, pool: &Pool, member: &Member| {
            member.readiness() == Some(readiness)
                && pool.may_dial(member, self.client)
                && self.is_left(member)
        };
        let has_ready = |role| {
            let mut pools =
                self.backends.iter().filter(|backend| backend.role == role).map(|backend| &backend.pool);
            pools.any(|pool| pool.members.load().list.iter().any(|member| is(Readiness::Ready, pool, member)))
        };
        let background = &checked().next()?.pool.state.background;
        if self.hello_retries > 0 || has_ready(Role::Primary) {
            return None;
        }
        let has_standby = has_ready(Role::Standby);
        let mut awaited: Vec<Arc<Check>> = Vec::new();
        for WeightedBackend { pool, .. } in
            checked().filter(|backend| !has_standby || backend.role == Role::Primary)
        {
            let members = pool.members.load();
            let unchecked = members.list.iter().filter(|member| is(Readiness::Unchecked, pool, member));
            awaited.extend(unchecked.filter_map(|member| member.check.clone()));
        }
        let all = checked().map(|backend| backend.pool.members.load());
        let has_choice = all.map(|members| members.list.len() + members.unresolved.len()).sum::<usize>() > 1;
        let wait = if has_choice && !has_standby { FIRST_CHECK_WAIT } else { BRIEF_FIRST_CHECK_WAIT };
        let until = limit.min(awaited.iter().map(|check| check.started).max()? + wait);
        if now >= until {
            return None;
        }
        let background = background.clone();
        let has_news = move || awaited.iter().any(|check| check.verdict() != Verdict::Unchecked);
        self.wait = Some(Box::pin(async move { notified_until(&background.first_verdicts, has_news).await }));
        Some(until)
    }

    /// An endpoint that was set aside, for when no other is left.
    fn take_back(&mut self) -> Option<Arc<Endpoint>> {
        loop {
            let (destination, endpoint) = &self.failed[self.set_aside.pop()?];
            let members = self.backends[*destination].pool.members.load();
            let is_barred =
                |member: &Member| Arc::ptr_eq(&member.endpoint, endpoint) && member.readiness().is_none();
            if (self.hello_retries == 0 || *destination == self.current)
                && self.admits(endpoint)
                && !members.list.iter().any(is_barred)
            {
                self.current = *destination;
                return Some(endpoint.clone());
            }
        }
    }

    fn pick(&mut self) -> Option<Arc<Endpoint>> {
        if self.hello_retries > 0 {
            let is_ready = |member: &Member| member.readiness() == Some(Readiness::Ready);
            return self.pick_here(is_ready).or_else(|| self.pick_here(is_for_retry));
        }
        // Primaries that only seem healthy must leave the standbys some attempts.
        let mut tiers = TIERS;
        if self.failed.len() >= MAX_ATTEMPTS - FAILURES_PER_DESTINATION {
            tiers.swap(0, 1);
        }
        let (at, endpoint) =
            tiers.into_iter().find_map(|(readiness, role)| self.pick_in_tier(readiness, role))?;
        self.current = at;
        Some(endpoint)
    }

    /// An endpoint of the current destination that hasn't failed this connection, and is `wanted`.
    fn pick_here(&self, wanted: impl Fn(&Member) -> bool) -> Option<Arc<Endpoint>> {
        self.pool().pick(self.client, true, |member| wanted(member) && self.is_left(member))
    }

    /// Gives an endpoint, and the index of its destination.
    fn pick_in_tier(&self, readiness: Readiness, role: Role) -> Option<(usize, Arc<Endpoint>)> {
        let backends = &*self.backends;
        let eligible = |member: &Member| member.readiness() <= Some(readiness) && self.is_left(member);
        let pick =
            |at: usize| Some((at, backends[at].pool.pick(self.client, !self.failed.is_empty(), eligible)?));
        let has_eligible = |at: usize| {
            let pool = &backends[at].pool;
            let can_take = |member: &Member| pool.may_dial(member, self.client) && eligible(member);
            backends[at].role == role && pool.members.load().list.iter().any(can_take)
        };
        Some(if readiness == Readiness::Ready { self.current } else { self.drawn })
            .filter(|&at| backends[at].role == role && !self.gives_way(at))
            .and_then(pick)
            .or_else(|| pick(draw(backends, |at| !self.gives_way(at) && has_eligible(at))?))
            .or_else(|| pick(draw(backends, |at| self.gives_way(at) && has_eligible(at))?))
    }

    fn admits(&self, endpoint: &Endpoint) -> bool {
        self.allowlist.as_ref().is_none_or(|allowlist| allowlist.admits(&endpoint.addr))
    }

    /// Whether this connection may still try it.
    fn is_left(&self, member: &Member) -> bool {
        self.admits(&member.endpoint)
            && self.named.as_ref().is_none_or(|named| !named.is_guarded(member))
            && !self.failed.iter().any(|(_, failed)| Arc::ptr_eq(failed, &member.endpoint))
    }

    fn gives_way(&self, destination: usize) -> bool {
        self.failed.iter().filter(|(at, _)| *at == destination).count() >= FAILURES_PER_DESTINATION
    }
}

/// A hello that one endpoint has closed on is no reason to give it to another before that one's first check.
fn is_for_retry(member: &Member) -> bool {
    member.readiness() != Some(Readiness::Unchecked)
}

/// Says whether several hellos in a row have had no answer. Then the endpoint is failing, as it is at once if it has
/// never answered one.
fn count_unanswered(endpoint: &Arc<Endpoint>, hello: &Hello, fault: &str) -> bool {
    let is_repeated = endpoint.note_unanswered();
    if is_repeated || !endpoint.has_answered.load(Relaxed) {
        let failure = Failure::now(format_args!("it accepts connections, but {fault}"));
        recheck::watch(endpoint, Unanswered { failure, hello: hello.clone() });
    }
    is_repeated
}

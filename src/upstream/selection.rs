//! The order in which a connection tries endpoints.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::allowlist::Allowlist;
use super::endpoint::Endpoint;
use super::pool::{Member, Pool};
use crate::model::Role;

/// After this many failures a destination gives way to the others, so that a large dead one can't
/// use up all of a connection's attempts.
const FAILURES_PER_DESTINATION: usize = 8;
/// Endpoints that refuse at once use up no time, so attempts are counted too. Those that failed
/// then rest, and the next connection starts with others.
pub(super) const MAX_ATTEMPTS: usize = 32;
/// Whom a connection tries, in order: a role, and whether its endpoints have to be healthy.
const TIERS: [(Role, bool); 4] =
    [(Role::Primary, true), (Role::Standby, true), (Role::Primary, false), (Role::Standby, false)];

/// A destination of a rule.
pub struct WeightedBackend {
    pub pool: Arc<Pool>,
    pub weight: u32,
    pub role: Role,
    /// The connections that it has really taken.
    pub taken: AtomicU64,
}

impl WeightedBackend {
    /// What was taken under other weights would say nothing about these, and starts from zero.
    pub fn carry_over(old: &[Self], new: &[Self]) {
        let same = |(old, new): (&Self, &Self)| {
            (old.weight, old.role) == (new.weight, new.role)
                && old.pool.spec.backend.id == new.pool.spec.backend.id
        };
        if old.len() == new.len() && old.iter().zip(new).all(same) {
            for (old, new) in old.iter().zip(new) {
                new.taken.store(old.taken.load(Relaxed), Relaxed);
            }
        }
    }
}

/// Draws a destination by weight, stays with it until none of its healthy endpoints is left or
/// several have failed, and draws again. Standbys come next, and endpoints that are down or resting last of all.
pub struct Selection {
    pub backends: Arc<[WeightedBackend]>,
    /// An endpoint that this doesn't admit is never tried.
    pub allowlist: Option<Arc<Allowlist>>,
    client: IpAddr,
    drawn: usize,
    current: usize,
    /// No other destination is tried any more.
    is_confined: bool,
    /// The endpoints that failed, each with the index of its destination. The bound on attempts keeps this short.
    failed: Vec<(usize, Arc<Endpoint>)>,
    /// The places in `failed` of the endpoints that were only slow.
    set_aside: Vec<usize>,
}

impl Selection {
    /// `None` if there is no destination that takes connections.
    pub fn new(
        backends: &Arc<[WeightedBackend]>,
        allowlist: Option<Arc<Allowlist>>,
        client: IpAddr,
    ) -> Option<Self> {
        let of_role = |role| draw(backends, |at| backends[at].role == role);
        let drawn = of_role(Role::Primary).or_else(|| of_role(Role::Standby))?;
        Some(Self {
            backends: backends.clone(),
            allowlist,
            client,
            drawn,
            current: drawn,
            is_confined: false,
            failed: Vec::new(),
            set_aside: Vec::new(),
        })
    }

    /// The destination of the latest endpoint, or the first one drawn.
    pub fn destination(&self) -> &WeightedBackend {
        &self.backends[self.current]
    }

    pub fn exclude(&mut self, endpoint: Arc<Endpoint>) {
        self.failed.push((self.current, endpoint));
    }

    pub fn set_aside(&mut self, endpoint: Arc<Endpoint>) {
        self.set_aside.push(self.failed.len());
        self.exclude(endpoint);
    }

    /// An endpoint that was set aside, for when no other is left.
    pub fn take_back(&mut self) -> Option<Arc<Endpoint>> {
        loop {
            let (destination, endpoint) = &self.failed[self.set_aside.pop()?];
            if (!self.is_confined || *destination == self.current) && self.admits(endpoint) {
                self.current = *destination;
                return Some(endpoint.clone());
            }
        }
    }

    pub fn failures(&self) -> usize {
        self.failed.len()
    }

    pub fn next(&mut self) -> Option<Arc<Endpoint>> {
        if self.is_confined {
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
    pub fn pick_here(&self, wanted: impl Fn(&Member) -> bool) -> Option<Arc<Endpoint>> {
        self.destination().pool.pick(self.client, true, |member| wanted(member) && self.is_untried(member))
    }

    pub fn confine(&mut self) {
        self.is_confined = true;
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

/// Draws by weight in one pass: each destination replaces the choice so far with the odds that make it fair.
fn draw(backends: &[WeightedBackend], eligible: impl Fn(usize) -> bool) -> Option<usize> {
    let mut total = 0;
    let mut choice = None;
    for (at, backend) in
        backends.iter().enumerate().filter(|(at, backend)| backend.weight > 0 && eligible(*at))
    {
        total += u64::from(backend.weight);
        if choice.is_none() || rand::random_range(0..total) < backend.weight.into() {
            choice = Some(at);
        }
    }
    choice
}

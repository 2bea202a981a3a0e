//! The order in which a connection tries endpoints.

use std::sync::Arc;
use std::time::Instant;

use super::{Failover, MAX_ATTEMPTS, TIMEOUTS_IN_ALL};
use crate::model::{Balance, Role};
use crate::upstream::endpoint::Endpoint;
use crate::upstream::pool::{Member, Readiness};
use crate::upstream::selection::draw;

/// A hello that every endpoint closes on, or that crashes them, reaches no more than three.
const MAX_HELLO_RETRIES: u8 = 2;
/// After this many failures a destination gives way to the others, so that a large dead one can't
/// use up all of a connection's attempts.
const FAILURES_PER_DESTINATION: usize = 8;
/// Whom a connection tries, in order.
const TIERS: [(Readiness, Role); 6] = [
    (Readiness::Ready, Role::Primary),
    (Readiness::Ready, Role::Standby),
    (Readiness::Unchecked, Role::Primary),
    (Readiness::Unchecked, Role::Standby),
    (Readiness::LastResort, Role::Primary),
    (Readiness::LastResort, Role::Standby),
];

impl Failover {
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

    /// An endpoint that was set aside, for when no other is left.
    pub(super) fn take_back(&mut self) -> Option<Arc<Endpoint>> {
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

    pub(super) fn pick(&mut self) -> Option<Arc<Endpoint>> {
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
    pub(super) fn is_left(&self, member: &Member) -> bool {
        self.admits(&member.endpoint)
            && self.named.as_ref().is_none_or(|named| named.guard_of(member).is_none())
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

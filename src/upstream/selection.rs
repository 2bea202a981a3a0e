//! The order in which a connection tries endpoints.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::allowlist::Allowlist;
use super::endpoint::Endpoint;
use super::pool::{Member, Pool, State};

/// A destination of a rule.
pub struct WeightedBackend {
    pub pool: Arc<Pool>,
    pub weight: u32,
    /// The connections that it has really taken.
    pub taken: AtomicU64,
}

impl WeightedBackend {
    /// What was taken under other weights would say nothing about these, and starts from zero.
    pub fn carry_over(old: &[Self], new: &[Self]) {
        let same = |(old, new): (&Self, &Self)| {
            old.weight == new.weight && old.pool.spec.backend.id == new.pool.spec.backend.id
        };
        if old.len() == new.len() && old.iter().zip(new).all(same) {
            old.iter().zip(new).for_each(|(old, new)| new.taken.store(old.taken.load(Relaxed), Relaxed));
        }
    }
}

/// Draws a destination by weight, stays with it until none of its healthy endpoints is left, and
/// draws again. Endpoints that are down or resting come last of all.
pub struct Selection {
    drawn: usize,
    current: usize,
    failed: Vec<Arc<Endpoint>>,
}

impl Selection {
    /// `None` if there is no destination.
    pub fn new(backends: &[WeightedBackend]) -> Option<Self> {
        let drawn = draw(backends, |_| true)?;
        Some(Self { drawn, current: drawn, failed: Vec::new() })
    }

    pub fn weighted<'a>(&self, backends: &'a [WeightedBackend]) -> &'a WeightedBackend {
        &backends[self.current]
    }

    pub fn exclude(&mut self, endpoint: Arc<Endpoint>) {
        self.failed.push(endpoint);
    }

    /// An endpoint that `allowlist` doesn't admit is never tried.
    pub fn next(
        &mut self,
        backends: &[WeightedBackend],
        client: IpAddr,
        allowlist: Option<&Allowlist>,
        now: Instant,
    ) -> Option<Arc<Endpoint>> {
        for (first, healthy_only) in [(self.current, true), (self.drawn, false)] {
            let eligible = |member: &Member| {
                (!healthy_only || member.state(now) == State::Healthy)
                    && allowlist.is_none_or(|allowlist| allowlist.admits(member.endpoint.addr))
                    && !self.failed.iter().any(|failed| Arc::ptr_eq(failed, &member.endpoint))
            };
            let pick =
                |at: usize| Some((at, backends[at].pool.pick(client, !self.failed.is_empty(), eligible)?));
            let picked = pick(first)
                .or_else(|| pick(draw(backends, |pool| pool.members.load().list.iter().any(eligible))?));
            if let Some((at, endpoint)) = picked {
                self.current = at;
                return Some(endpoint);
            }
        }
        None
    }
}

/// One pass, in which each weighted takes the place of the choice so far with the odds that make it fair.
fn draw(backends: &[WeightedBackend], eligible: impl Fn(&Pool) -> bool) -> Option<usize> {
    let (mut total, mut choice) = (0, None);
    for (at, weighted) in
        backends.iter().enumerate().filter(|(_, weighted)| weighted.weight > 0 && eligible(&weighted.pool))
    {
        total += u64::from(weighted.weight);
        if choice.is_none() || rand::random_range(0..total) < weighted.weight.into() {
            choice = Some(at);
        }
    }
    choice
}

//! A rule's destinations, and the draw among them by weight.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::pool::Pool;
use crate::model::Role;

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

/// Draws by weight in one pass: each destination replaces the choice so far with the odds that make it fair.
pub(super) fn draw(backends: &[WeightedBackend], eligible: impl Fn(usize) -> bool) -> Option<usize> {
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

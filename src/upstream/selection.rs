//! The order in which a connection tries endpoints.

use std::sync::Arc;

use rand::RngExt;

use super::endpoint::Endpoint;
use super::pool::Pool;

/// A destination of a rule.
pub struct Share {
    pub pool: Arc<Pool>,
    pub weight: u32,
}

/// Draws a destination by weight, stays with it until none of its endpoints is left, and draws again.
pub struct Selection {
    current: usize,
    failed: Vec<Arc<Endpoint>>,
}

impl Selection {
    /// `None` if there is no destination.
    pub fn new(shares: &[Share]) -> Option<Self> {
        Some(Self { current: draw(shares, |_| true)?, failed: Vec::new() })
    }

    pub fn pool<'a>(&self, shares: &'a [Share]) -> &'a Pool {
        &shares[self.current].pool
    }

    pub fn exclude(&mut self, endpoint: Arc<Endpoint>) {
        self.failed.push(endpoint);
    }

    pub fn next_in_pool(&self, shares: &[Share]) -> Option<Arc<Endpoint>> {
        self.pool(shares).pick(!self.failed.is_empty(), |endpoint| self.is_untried(endpoint))
    }

    pub fn next_elsewhere(&mut self, shares: &[Share]) -> Option<Arc<Endpoint>> {
        self.current = draw(shares, |pool| {
            pool.members.load().endpoints.iter().any(|endpoint| self.is_untried(endpoint))
        })?;
        self.next_in_pool(shares)
    }

    fn is_untried(&self, endpoint: &Arc<Endpoint>) -> bool {
        !self.failed.iter().any(|failed| Arc::ptr_eq(failed, endpoint))
    }
}

/// One pass, in which each share takes the place of the choice so far with the odds that make it fair.
fn draw(shares: &[Share], eligible: impl Fn(&Pool) -> bool) -> Option<usize> {
    let (mut total, mut choice) = (0, None);
    for (at, share) in
        shares.iter().enumerate().filter(|(_, share)| share.weight > 0 && eligible(&share.pool))
    {
        total += u64::from(share.weight);
        if choice.is_none() || rand::rng().random_range(0..total) < share.weight.into() {
            choice = Some(at);
        }
    }
    choice
}

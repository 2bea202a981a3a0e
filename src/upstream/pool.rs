//! The endpoints of one backend at one port. They change without a new table.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use arc_swap::ArcSwap;

use super::endpoint::Endpoint;
use crate::model::Destination;

pub struct Pool {
    /// Its weight means nothing here: rules with different weights share the pool.
    pub spec: Destination,
    pub members: ArcSwap<Members>,
    pub turn: AtomicUsize,
}

#[derive(Default)]
pub struct Members {
    pub endpoints: Vec<Arc<Endpoint>>,
    /// A name's first lookup is still under way.
    pub resolving: bool,
}

impl Pool {
    /// The endpoint whose turn it is, among those that are `eligible`.
    /// A retry takes no turn, or it would favour the failed endpoint's neighbour.
    pub fn pick(&self, is_retry: bool, eligible: impl Fn(&Arc<Endpoint>) -> bool) -> Option<Arc<Endpoint>> {
        let members = self.members.load();
        let mut candidates = members.endpoints.iter().filter(|endpoint| eligible(endpoint));
        match candidates.clone().count() {
            0 | 1 => candidates.next().cloned(),
            count if is_retry => candidates.nth(rand::random_range(0..count)).cloned(),
            count => candidates.nth(self.turn.fetch_add(1, Relaxed) % count).cloned(),
        }
    }
}

//! The pools that a table is compiled with.

use std::sync::Arc;

use foldhash::HashMap;

use crate::model::{ActionTarget, Destination, ObjectId};
use crate::upstream::by_name::NamedPools;
use crate::upstream::pool::Pool;
use crate::upstream::selection::WeightedBackend;
use crate::upstream::target::DialTarget;

/// A backend, with a destination's own ports for TLS and for plain HTTP.
pub type PoolKey = (ObjectId, Option<u16>, Option<u16>);

/// The pools of the configuration last given to [`Upstreams::pools_for`](super::Upstreams::pools_for).
pub struct Pools(pub(super) HashMap<PoolKey, Arc<Pool>>, pub(super) Option<Arc<NamedPools>>);

impl Pools {
    pub fn target(&self, target: &ActionTarget) -> DialTarget {
        let weighted = |destination: &Destination| {
            Some(WeightedBackend {
                pool: self.0.get(&key(destination))?.clone(),
                weight: destination.weight,
                role: destination.role,
                taken: 0.into(),
            })
        };
        let ActionTarget::Destinations(all) = target else { return DialTarget::Refuse };
        let backends = all.iter().filter_map(weighted).collect();
        match self.1.clone().filter(|_| all.iter().any(|to| to.backend.by_name.is_some())) {
            Some(names) => DialTarget::ByName(Box::new((backends, names))),
            None => DialTarget::Pools(backends),
        }
    }

    /// Whether [`Self::target`] would give these very pools and weights.
    pub fn would_give(&self, target: &ActionTarget, compiled: &DialTarget) -> bool {
        let refuses = matches!(compiled, DialTarget::Refuse);
        let ActionTarget::Destinations(destinations) = target else { return refuses };
        let backends = compiled.backends();
        let is_same = |(wanted, had): (&Destination, &WeightedBackend)| {
            (wanted.weight, wanted.role) == (had.weight, had.role)
                && self.0.get(&key(wanted)).is_some_and(|pool| Arc::ptr_eq(pool, &had.pool))
        };
        !refuses && destinations.len() == backends.len() && destinations.iter().zip(backends).all(is_same)
    }
}

pub fn key(destination: &Destination) -> PoolKey {
    (destination.backend.id.clone(), destination.port, destination.http_port)
}

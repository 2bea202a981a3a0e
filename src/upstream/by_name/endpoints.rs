//! The addresses that clients' names have led to. Names that have the same address share its endpoint, and so its
//! count of connections.

use std::sync::{Arc, Mutex, Weak};

use foldhash::HashMap;

use crate::model::{Address, Backend, ObjectId};
use crate::sys::task::locked;
use crate::telemetry::Stats;
use crate::upstream::backend::BackendState;
use crate::upstream::endpoint::Endpoint;

/// It outlives the backends by name, as their connections do.
pub struct NamedEndpoints {
    stats: Arc<Stats>,
    known: Mutex<HashMap<EndpointKey, Weak<Endpoint>>>,
}

/// A backend's id and label, and an address.
type EndpointKey = (ObjectId, Arc<str>, Address);

impl NamedEndpoints {
    pub fn new(stats: Arc<Stats>) -> Self {
        Self { stats, known: Mutex::default() }
    }

    pub fn get(&self, state: &Arc<BackendState>, addr: &Address) -> Arc<Endpoint> {
        let Backend { id, label, .. } = &*state.settings;
        let mut known = locked(&self.known);
        // Dead entries are dropped only when the map is about to grow, so that many lookups don't each walk it.
        if known.len() == known.capacity() {
            known.retain(|_, endpoint| endpoint.strong_count() > 0);
            let live = known.len();
            known.reserve(live / 4);
        }
        let slot = known.entry((id.clone(), label.clone(), addr.clone())).or_default();
        slot.upgrade().unwrap_or_else(|| {
            let endpoint =
                Arc::new(Endpoint::new(addr.clone(), self.stats.backend(label, Some(id)), state.clone()));
            *slot = Arc::downgrade(&endpoint);
            endpoint
        })
    }

    pub fn all(&self) -> Vec<Arc<Endpoint>> {
        locked(&self.known).values().filter_map(Weak::upgrade).collect()
    }
}

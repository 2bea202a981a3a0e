//! Gives all who dial one address of a backend the same endpoint, and so one count of connections.

use std::sync::{Arc, Mutex, Weak};

use foldhash::HashMap;

use super::backend::BackendState;
use super::endpoint::Endpoint;
use crate::model::{Address, Backend, ObjectId};
use crate::sys::task::locked;
use crate::telemetry::Stats;

/// An endpoint lives on, with all that is known of it, while a pool or a connection has it.
pub struct EndpointRegistry {
    stats: Arc<Stats>,
    known: Mutex<HashMap<EndpointKey, Weak<Endpoint>>>,
}

/// A backend's id and label, and an address. A backend whose label changes counts under the new one, so it needs new endpoints.
type EndpointKey = (ObjectId, Arc<str>, Address);

impl EndpointRegistry {
    pub fn new(stats: Arc<Stats>) -> Self {
        Self { stats, known: Mutex::default() }
    }

    pub fn get(&self, state: &Arc<BackendState>, addr: &Address) -> Arc<Endpoint> {
        let Backend { id, label, .. } = &*state.settings;
        let mut known = locked(&self.known);
        // Dead entries are dropped only when the map is about to grow, so that many changes don't each walk it.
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

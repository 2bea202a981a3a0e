//! What is known of the endpoints' health, as it passes to the next process in an upgrade.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::discovery::Upstreams;
use super::endpoint::{Endpoint, Failure, SavedFailures};
use super::pool::{Member, Pool};
use super::recheck;

/// The health of the endpoints that have a check, or have ever rested.
#[derive(Serialize, Deserialize)]
pub struct SavedHealth(Vec<SavedEndpoint>);

#[derive(Serialize, Deserialize)]
struct SavedEndpoint {
    backend: Arc<str>,
    addr: SocketAddr,
    failures: Option<SavedFailures>,
    check: Option<SavedCheck>,
}

#[derive(Serialize, Deserialize)]
struct SavedCheck {
    is_healthy: bool,
    last_error: Option<Failure>,
}

/// Finds the endpoints of connections that another process has made.
pub struct EndpointsByLabel<'a> {
    upstreams: &'a Upstreams,
    pools: HashMap<Arc<str>, Arc<Pool>>,
}

impl Upstreams {
    pub fn save(&self) -> SavedHealth {
        let mut saved = Vec::new();
        self.for_each_member(|Member { endpoint, check, .. }| {
            let failures = endpoint.save();
            let check = check
                .as_ref()
                .map(|check| SavedCheck { is_healthy: check.is_healthy(), last_error: check.last_error() });
            if failures.is_some() || check.is_some() {
                saved.push(SavedEndpoint {
                    backend: endpoint.backend.name.clone(),
                    addr: endpoint.addr,
                    failures,
                    check,
                });
            }
        });
        SavedHealth(saved)
    }

    pub fn restore(&self, SavedHealth(saved): SavedHealth) {
        let mut saved: HashMap<_, _> =
            saved.into_iter().map(|saved| ((saved.backend.clone(), saved.addr), saved)).collect();
        self.for_each_member(|Member { endpoint, check, .. }| {
            let Some(saved) = saved.remove(&(endpoint.backend.name.clone(), endpoint.addr)) else { return };
            if let Some((check, saved)) = check.as_ref().zip(saved.check) {
                check.restore(saved.is_healthy, saved.last_error);
            }
            let suspect = saved.failures.and_then(|failures| endpoint.restore(failures));
            if endpoint.is_resting() {
                recheck::start(endpoint, suspect.as_deref());
            }
        });
    }

    pub fn by_label(&self) -> EndpointsByLabel<'_> {
        let pools = self.pools().into_iter().map(|pool| (pool.spec.backend.label.clone(), pool));
        EndpointsByLabel { upstreams: self, pools: pools.collect() }
    }

    fn for_each_member(&self, mut each: impl FnMut(&Member)) {
        for pool in self.pools() {
            pool.members.load().list.iter().for_each(&mut each);
        }
    }
}

impl EndpointsByLabel<'_> {
    /// An endpoint that is no longer served is made, and shows as removed.
    pub fn get(&self, backend: &str, addr: SocketAddr) -> Arc<Endpoint> {
        self.upstreams.endpoint_in(self.pools.get(backend).map(Arc::as_ref), backend, addr)
    }
}

//! The endpoints of `/status`.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::Arc;

use jiff::Timestamp;
use serde::Serialize;

use super::search::Search;
use crate::controller::Gateway;
use crate::upstream::{self, Failure, State};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Endpoint {
    deployment_config: Arc<str>,
    address: String,
    state: &'static str,
    active_connections: u32,
    /// What is wrong with it now.
    error: Option<String>,
    error_at: Option<Timestamp>,
    /// The same, and it stays once the endpoint has recovered.
    last_error: Option<String>,
    last_error_at: Option<Timestamp>,
}

impl Endpoint {
    fn new(endpoint: &upstream::Endpoint, state: &'static str, failure: Option<Failure>) -> Self {
        let (last_error, last_error_at) = parts(failure.clone().or_else(|| endpoint.last_failure()));
        let (error, error_at) = parts(failure);
        Self {
            deployment_config: endpoint.backend.name.clone(),
            address: endpoint.addr.to_string(),
            state,
            active_connections: endpoint.connections(),
            error,
            error_at,
            last_error,
            last_error_at,
        }
    }

    pub fn is_found(&self, search: &Search, backends: &HashSet<&str>) -> bool {
        search.is_in(&self.deployment_config)
            || search.is_in(&self.address)
            || backends.contains(&*self.deployment_config)
    }

    /// Exact matches come first, then the unhealthy, then the busiest.
    pub fn rank(&self, search: &Search) -> impl Ord + use<> {
        let is_exact = search.is(&self.deployment_config) || search.is(&self.address);
        (!is_exact, self.state == State::Healthy.as_str(), Reverse(self.active_connections))
    }
}

fn parts(failure: Option<Failure>) -> (Option<String>, Option<Timestamp>) {
    failure.map(|failure| (failure.error, failure.at)).unzip()
}

pub fn all(gateway: &Gateway) -> Vec<Endpoint> {
    let (mut endpoints, mut seen) = (Vec::new(), HashSet::new());
    for pool in gateway.upstreams.pools() {
        let (backend, members) = (pool.spec.backend.id.label(), pool.members.load());
        // One address can be in the pools of several ports.
        let new = members.list.iter().filter(|member| seen.insert((backend.clone(), member.endpoint.addr)));
        endpoints.extend(
            new.map(|member| Endpoint::new(&member.endpoint, member.state().as_str(), member.failure())),
        );
        endpoints.extend(members.unresolved.iter().map(|name| {
            let (last_error, last_error_at) = parts(name.failure());
            Endpoint {
                deployment_config: backend.clone(),
                address: name.target.to_string(),
                state: "unresolved",
                active_connections: 0,
                error: last_error.clone().or_else(|| Some("the first lookup is under way".to_owned())),
                error_at: last_error_at,
                last_error,
                last_error_at,
            }
        }));
    }
    let mut removed = gateway.upstreams.endpoints_in_use();
    removed.retain(|endpoint| !seen.contains(&(endpoint.backend.name.clone(), endpoint.addr)));
    removed.sort_by_key(|endpoint| (endpoint.backend.name.clone(), endpoint.addr));
    endpoints.extend(removed.iter().map(|endpoint| Endpoint::new(endpoint, "removed", None)));
    endpoints
}

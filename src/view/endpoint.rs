//! The view of an endpoint, which only a running gateway has.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::upstream::{Allowlist, Endpoint, Failure, Pool, State};

const UNRESOLVED: &str = "unresolved";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EndpointView {
    pub deployment_config: Arc<str>,
    pub address: String,
    pub state: String,
    pub active_connections: u32,
    /// What is wrong with the endpoint now.
    pub error: Option<String>,
    pub error_at: Option<Timestamp>,
    /// The latest error, which stays once the endpoint has recovered.
    pub last_error: Option<String>,
    pub last_error_at: Option<Timestamp>,
}

impl EndpointView {
    /// The pool's addresses and then its unresolved names, each with whether `allowlist` admits it.
    pub fn of_pool(pool: &Pool, allowlist: Option<&Allowlist>) -> Vec<(Self, bool)> {
        let members = pool.members.load();
        let resolved = members.list.iter().map(|member| {
            let view = Self::of_address(&member.endpoint, member.state().as_str(), member.failure());
            (view, allowlist.is_none_or(|allowlist| allowlist.admits(member.endpoint.addr)))
        });
        let unresolved = members.unresolved.iter().map(|name| {
            let (last_error, last_error_at) = parts(name.failure());
            let view = Self {
                deployment_config: pool.spec.backend.label.clone(),
                address: name.target.to_string(),
                state: UNRESOLVED.to_owned(),
                active_connections: 0,
                error: last_error.clone().or_else(|| Some("the first lookup is under way".to_owned())),
                error_at: last_error_at,
                last_error,
                last_error_at,
            };
            (view, allowlist.is_none())
        });
        resolved.chain(unresolved).collect()
    }

    pub fn of_address(endpoint: &Endpoint, state: &str, failure: Option<Failure>) -> Self {
        let (last_error, last_error_at) = parts(failure.clone().or_else(|| endpoint.last_failure()));
        let (error, error_at) = parts(failure);
        Self {
            deployment_config: endpoint.backend.name.clone(),
            address: endpoint.addr.to_string(),
            state: state.to_owned(),
            active_connections: endpoint.connections(),
            error,
            error_at,
            last_error,
            last_error_at,
        }
    }

    pub fn is(&self, state: State) -> bool {
        self.state == state.as_str()
    }

    /// Whether it would be dialled, if only as a last resort.
    pub fn is_in_service(&self) -> bool {
        !self.is(State::Draining) && self.state != UNRESOLVED
    }
}

fn parts(failure: Option<Failure>) -> (Option<String>, Option<Timestamp>) {
    failure.map(|failure| (failure.error, failure.at)).unzip()
}

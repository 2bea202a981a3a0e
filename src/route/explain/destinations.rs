//! A rule's destinations in an explanation, and their endpoints as the gateway knows them.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::{Destination, Endpoints, Role, Rule};
use crate::route::shares::{among_first, draining, shares};
use crate::route::table::Routed;
use crate::upstream::{Allowlist, DialError, Pool, State};

const UNRESOLVED: &str = "unresolved";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WeightedBackend {
    pub deployment_config: Arc<str>,
    pub weight: u32,
    /// From 0 to 1, while every endpoint works.
    pub share: f64,
    pub drain: bool,
    pub standby: bool,
    pub transparent: bool,
    #[serde(default)]
    pub quic: bool,
    pub endpoints: Vec<String>,
    pub draining: Vec<String>,
    /// Only a running gateway knows these two.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share_now: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub states: Option<Vec<EndpointState>>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EndpointState {
    pub address: String,
    pub state: String,
    pub active_connections: u32,
    /// The last one, even if the endpoint has recovered.
    pub error: Option<String>,
    pub error_at: Option<Timestamp>,
    /// False if mTLS is enforced for the host, and the endpoint wasn't seen to demand a certificate.
    pub admitted: bool,
}

impl EndpointState {
    fn is(&self, state: State) -> bool {
        self.state == state.as_str()
    }
}

impl WeightedBackend {
    /// The addresses that would be dialled, if only as a last resort, were no mTLS enforced.
    fn in_service(&self) -> impl Iterator<Item = &EndpointState> {
        let states = self.states.iter().flatten();
        states.filter(|endpoint| !self.drain && !endpoint.is(State::Draining) && endpoint.state != UNRESOLVED)
    }

    /// Whether its endpoints are only a last resort. `None` if it has none to dial.
    fn is_down(&self) -> Option<bool> {
        let admitted = self.in_service().filter(|endpoint| endpoint.admitted);
        admitted.map(|endpoint| !endpoint.is(State::Healthy)).min()
    }

    fn is_drained(&self) -> bool {
        let states = self.states.as_deref().unwrap_or_default();
        self.drain || (!states.is_empty() && states.iter().all(|endpoint| endpoint.is(State::Draining)))
    }
}

pub fn weighted(rule: &Rule, endpoints: &Endpoints) -> Vec<WeightedBackend> {
    let describe = |(destination, share): (&Destination, f64)| WeightedBackend {
        deployment_config: destination.backend.id.label().clone(),
        weight: destination.weight,
        share,
        drain: destination.role == Role::Drained,
        standby: destination.role == Role::Standby,
        transparent: destination.backend.transparent,
        quic: destination.backend.quic,
        endpoints: destination
            .targets(&endpoints.of(&destination.backend.id))
            .map(|to| to.to_string())
            .collect(),
        draining: draining(destination, endpoints).iter().map(ToString::to_string).collect(),
        share_now: None,
        states: None,
    };
    rule.action.destinations().iter().zip(shares(rule, endpoints)).map(describe).collect()
}

pub fn add_states(destinations: &mut [WeightedBackend], routed: &Routed) {
    for (destination, compiled) in destinations.iter_mut().zip(&routed.action.backends) {
        destination.states = Some(states(&compiled.pool, routed.allowlist.as_deref()));
    }
    // A backend without endpoints keeps its share, and refuses it.
    let refused: f64 = destinations.iter().filter(|to| to.endpoints.is_empty()).map(|to| to.share).sum();
    let rank = |to: &WeightedBackend| (to.weight, to.is_down().map(|is_down| (is_down, to.standby)));
    let shares = among_first(&destinations.iter().map(rank).collect::<Vec<_>>());
    for (destination, share) in destinations.iter_mut().zip(shares) {
        destination.share_now = Some(share * (1.0 - refused));
    }
}

/// What a connection can expect if no destination has an endpoint that works and may have it.
pub fn obstacle(destinations: &[WeightedBackend]) -> Option<DialError> {
    let drawn = destinations.iter().filter(|to| to.share_now.is_some_and(|share| share > 0.0));
    match drawn.filter_map(WeightedBackend::is_down).min() {
        Some(is_down) => is_down.then_some(DialError::Unreachable),
        None if !destinations.is_empty() && destinations.iter().all(WeightedBackend::is_drained) => {
            Some(DialError::Drained)
        }
        None if destinations.iter().flat_map(WeightedBackend::in_service).any(|to| !to.admitted) => {
            Some(DialError::NotEnforcing)
        }
        None => Some(DialError::NoEndpoint),
    }
}

fn states(pool: &Pool, allowlist: Option<&Allowlist>) -> Vec<EndpointState> {
    let members = pool.members.load();
    let resolved = members.list.iter().map(|member| {
        let failure = member.failure().or_else(|| member.endpoint.last_failure());
        let (error, error_at) = failure.map(|failure| (failure.error, failure.at)).unzip();
        EndpointState {
            address: member.endpoint.addr.to_string(),
            state: member.state().as_str().to_owned(),
            active_connections: member.endpoint.connections(),
            error,
            error_at,
            admitted: allowlist.is_none_or(|allowlist| allowlist.admits(member.endpoint.addr)),
        }
    });
    let unresolved = members.unresolved.iter().map(|name| {
        let (error, error_at) = name.failure().map(|failure| (failure.error, failure.at)).unzip();
        EndpointState {
            address: name.target.to_string(),
            state: UNRESOLVED.to_owned(),
            active_connections: 0,
            error,
            error_at,
            admitted: allowlist.is_none(),
        }
    });
    resolved.chain(unresolved).collect()
}

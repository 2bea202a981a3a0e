//! A rule's destinations in an explanation, and what their endpoints' states come to.

use serde::{Deserialize, Serialize};

use crate::model::{Destination, Endpoints};
use crate::route::Routed;
use crate::upstream::{DialError, State};
use crate::view::endpoint::EndpointView;
use crate::view::objects::{BackendFlags, DestinationView};
use crate::view::shares::{among_first, draining};
use crate::view::values::strings;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ExplainedDestination {
    #[serde(flatten)]
    pub view: DestinationView,
    #[serde(flatten)]
    pub flags: BackendFlags,
    pub endpoints: Vec<String>,
    pub draining: Vec<String>,
    /// Only a running gateway knows the share now, and the states.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share_now: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub states: Option<Vec<ExplainedEndpoint>>,
}

#[derive(Serialize, Deserialize)]
pub struct ExplainedEndpoint {
    /// Its `error` is the latest one, even if the endpoint has recovered.
    #[serde(flatten)]
    pub view: EndpointView,
    /// False if mTLS is enforced for the host, and the endpoint wasn't seen to demand a certificate.
    pub admitted: bool,
}

impl ExplainedDestination {
    pub fn new(view: DestinationView, destination: &Destination, endpoints: &Endpoints) -> Self {
        Self {
            view,
            flags: BackendFlags::new(&destination.backend),
            endpoints: strings(destination.targets(&endpoints.of(&destination.backend.id))),
            draining: strings(draining(destination, endpoints)),
            share_now: None,
            states: None,
        }
    }

    /// The endpoints that would be dialled, were no mTLS enforced.
    fn in_service(&self) -> impl Iterator<Item = &ExplainedEndpoint> {
        self.states.iter().flatten().filter(|endpoint| !self.view.drain && endpoint.view.is_in_service())
    }

    /// Whether its endpoints are only a last resort. `None` if it has none to dial.
    fn is_down(&self) -> Option<bool> {
        let admitted = self.in_service().filter(|endpoint| endpoint.admitted);
        admitted.map(|endpoint| !endpoint.view.is(State::Healthy)).min()
    }

    fn is_drained(&self) -> bool {
        let states = self.states.as_deref().unwrap_or_default();
        self.view.drain
            || (!states.is_empty() && states.iter().all(|endpoint| endpoint.view.is(State::Draining)))
    }
}

pub fn add_states(destinations: &mut [ExplainedDestination], routed: &Routed) {
    let explain = |(view, admitted): (EndpointView, bool)| {
        let view = EndpointView { error: view.last_error.clone(), error_at: view.last_error_at, ..view };
        ExplainedEndpoint { view, admitted }
    };
    for (destination, compiled) in destinations.iter_mut().zip(&routed.action.backends) {
        let states = EndpointView::of_pool(&compiled.pool, routed.allowlist.as_deref());
        destination.states = Some(states.into_iter().map(explain).collect());
    }
    // A backend without endpoints keeps its share, and refuses it.
    let refused: f64 = destinations.iter().filter(|to| to.endpoints.is_empty()).map(|to| to.view.share).sum();
    let rank =
        |to: &ExplainedDestination| (to.view.weight, to.is_down().map(|is_down| (is_down, to.view.standby)));
    let shares = among_first(&destinations.iter().map(rank).collect::<Vec<_>>());
    for (destination, share) in destinations.iter_mut().zip(shares) {
        destination.share_now = Some(share * (1.0 - refused));
    }
}

/// What a connection can expect if no destination has an endpoint that works and may have it.
pub fn obstacle(destinations: &[ExplainedDestination]) -> Option<DialError> {
    let drawn = destinations.iter().filter(|to| to.share_now.is_some_and(|share| share > 0.0));
    match drawn.filter_map(ExplainedDestination::is_down).min() {
        Some(is_down) => is_down.then_some(DialError::Unreachable),
        None if !destinations.is_empty() && destinations.iter().all(ExplainedDestination::is_drained) => {
            Some(DialError::Drained)
        }
        None if destinations.iter().flat_map(ExplainedDestination::in_service).any(|to| !to.admitted) => {
            Some(DialError::NotEnforcing)
        }
        None => Some(DialError::NoEndpoint),
    }
}

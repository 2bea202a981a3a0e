//! The view of an endpoint's state, which only a running gateway has.

use std::sync::Arc;

use jiff::Timestamp;

use super::objects::view;
use crate::upstream::{Allowlist, Endpoint, EndpointState, Failure, Pool};

const UNRESOLVED: &str = "unresolved";
/// The state of an endpoint with `$sni` or a group, which has no address of its own.
const BY_NAME: &str = "by name";
/// The state of an address that a client's name has led to, and that isn't dialled.
const DENIED: &str = "denied";

view! {
    EndpointView(
        backend => &Arc<str>,
        address => String,
        state => &str,
        connections => u32,
        failure => Option<Failure>,
        latest => Option<Failure>,
    ) {
        deployment_config: Arc<str> = backend.clone(),
        address: String = address,
        state: String = state.to_owned(),
        /// It counts as healthy, but has no check and was never dialled.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        untried: bool = false,
        /// It is unhealthy, and still gets clients when no other is left.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        last_resort: bool = false,
        active_connections: u32 = connections,
        /// What is wrong with the endpoint now.
        error: Option<String> = failure.as_ref().map(|failure| failure.error.clone()),
        error_at: Option<Timestamp> = failure.map(|failure| failure.at),
        /// The latest error, which stays once the endpoint has recovered.
        last_error: Option<String> = latest.as_ref().map(|failure| failure.error.clone()),
        last_error_at: Option<Timestamp> = latest.map(|failure| failure.at),
    }
}

impl EndpointView {
    /// The pool's addresses and then its unresolved names, denied addresses and templates, each with whether `allowlist` admits it.
    pub fn of_pool(pool: &Pool, allowlist: Option<&Allowlist>) -> Vec<(Self, bool)> {
        let members = pool.members.load();
        let resolved = members.list.iter().map(|member| {
            let state = member.state();
            let view = Self {
                untried: member.is_untried(),
                last_resort: state == EndpointState::Unhealthy && member.readiness().is_some(),
                ..Self::of_address(&member.endpoint, state.as_str(), member.failure())
            };
            (view, allowlist.is_none_or(|allowlist| allowlist.admits(&member.endpoint.addr)))
        });
        let unresolved = members.unresolved.iter().map(|name| {
            let backend = &pool.spec.backend.label;
            let failure = name.failure();
            let mut view =
                Self::new(backend, name.target.to_string(), UNRESOLVED, 0, failure.clone(), failure);
            view.error.get_or_insert_with(|| "the first lookup is under way".to_owned());
            (view, allowlist.is_none())
        });
        let row = |address, state, error: Option<&str>| {
            let view = Self::new(&pool.spec.backend.label, address, state, 0, None, None);
            (Self { error: error.map(str::to_owned), ..view }, true)
        };
        let barred =
            members.barred.iter().map(|(addr, why)| row(addr.to_string(), DENIED, Some(why.reason())));
        let templates = pool.spec.targets(&members.written).filter(|to| to.host.template().is_some());
        let templates = templates.map(|mut to| {
            to.port = pool.spec.http_port.unwrap_or(to.port);
            row(to.to_string(), BY_NAME, None)
        });
        resolved.chain(unresolved).chain(barred).chain(templates).collect()
    }

    pub fn of_address(endpoint: &Endpoint, state: &str, failure: Option<Failure>) -> Self {
        let latest = failure.clone().or_else(|| endpoint.last_failure());
        let address = endpoint.addr.to_string();
        Self::new(&endpoint.backend.name, address, state, endpoint.connections(), failure, latest)
    }

    pub fn is(&self, state: EndpointState) -> bool {
        self.state == state.as_str()
    }

    /// Whether nothing is known against it.
    pub fn is_well(&self) -> bool {
        self.is(EndpointState::Healthy) || self.state == BY_NAME
    }

    /// For an address that a client's name has led to, and that is dialled.
    pub fn of_name(endpoint: &Endpoint) -> Self {
        Self::of_address(endpoint, BY_NAME, None)
    }

    pub fn denied(self, why: &str) -> Self {
        Self { state: DENIED.to_owned(), untried: false, error: Some(why.to_owned()), ..self }
    }

    /// The state as people are shown it.
    pub fn shown_state(&self) -> &str {
        if self.untried { "untried" } else { &self.state }
    }

    /// Whether it would be dialled, if only as a last resort.
    pub fn is_in_service(&self) -> bool {
        !self.is(EndpointState::Draining)
            && ![UNRESOLVED, DENIED].contains(&&*self.state)
            && (!self.is(EndpointState::Unhealthy) || self.last_resort)
    }
}

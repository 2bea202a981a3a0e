//! Picks out open connections, to list or to cut them.

use std::collections::HashSet;
use std::sync::Arc;

use ipnet::IpNet;

use super::connection_info::ConnectionInfo;
use crate::model::{Address, NamePattern, untranslated};
use crate::upstream::Endpoint;

/// A connection must meet every condition that is set.
#[derive(Clone, Default)]
pub struct Filter {
    pub client: Option<IpNet>,
    /// The route's full name.
    pub route: Option<String>,
    pub sni: Option<NamePattern>,
    pub endpoint: Option<EndpointFilter>,
}

/// Endpoints, each by its backend's name and its address.
#[derive(Clone)]
pub struct EndpointFilter(pub HashSet<(Arc<str>, Address)>);

impl EndpointFilter {
    pub fn matches(&self, endpoint: &Endpoint) -> bool {
        self.0.contains(&(endpoint.backend.name.clone(), endpoint.addr.clone()))
    }
}

impl Filter {
    pub fn is_empty(&self) -> bool {
        self.client.is_none() && self.route.is_none() && self.sni.is_none() && self.endpoint.is_none()
    }

    pub(super) fn matches(&self, info: &ConnectionInfo) -> bool {
        let client = info.client.ip();
        self.client.is_none_or(|network| network.contains(&client) || network.contains(&untranslated(client)))
            && self.route.as_deref().is_none_or(|route| info.route_name() == Some(route))
            && self.sni.as_ref().is_none_or(|pattern| pattern.matches(info.hello.name.as_ref()))
            && self
                .endpoint
                .as_ref()
                .is_none_or(|filter| info.endpoint.as_ref().is_some_and(|endpoint| filter.matches(endpoint)))
    }
}

//! Domains in the model: hosts whose certificate and mapping the gateway looks after.

use std::time::Duration;

use jiff::Timestamp;

use super::{Destination, ObjectId, ObjectName};
use crate::model::hostname::Hostname;

#[derive(Clone, Debug, PartialEq)]
pub struct Domain {
    pub name: ObjectName,
    pub host: Hostname,
    pub strategy: Strategy,
    pub renew_before: Option<Duration>,
    pub mtls: bool,
    pub owner: Owner,
    /// Only Kubernetes knows this.
    pub created: Option<Timestamp>,
    /// Its host was granted to it before, which beats age.
    pub on_record: bool,
}

impl Domain {
    /// Whether it has been granted its host in a cluster, where no other namespace may take that.
    pub fn is_settled(&self) -> bool {
        self.on_record && self.created.is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strategy {
    Platform,
    Custom,
}

/// What a Domain's `routeRef` leads to.
#[derive(Clone, Debug, PartialEq)]
pub enum Owner {
    /// Gone or disabled, in words.
    Absent(String),
    /// Of no use, in words.
    Unusable(String),
    Route {
        id: ObjectId,
        ingresses: Vec<usize>,
        destination: Destination,
        tls_enabled: bool,
    },
    /// By its place in [`Model::routes`](super::Model::routes).
    TlsRoute(usize),
}

/// Ties a Domain's host to the routes that serve it.
#[derive(Clone, Debug, PartialEq)]
pub struct Mapping {
    pub domain: ObjectName,
    pub host: Hostname,
    /// One for each ingress that serves the host.
    pub routes: Vec<usize>,
    pub enforcement: Enforcement,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Enforcement {
    None,
    /// The host's traffic goes only to endpoints that were seen to demand a client certificate.
    Enforced,
    /// The Domain wants that and has failed, so its own route serves the host to nobody.
    Closed,
}

/// What a Route says, from a file or from Kubernetes.
pub struct RouteContract {
    pub host: Hostname,
    pub enabled: bool,
    pub tls_enabled: bool,
    pub path: String,
}

impl RouteContract {
    /// Why it can't own a Domain for `host`, if it can't. `route` is its name.
    pub fn objection(&self, route: &str, host: &Hostname) -> Option<Owner> {
        use Owner::{Absent, Unusable};
        if !self.enabled {
            Some(Absent(format!(
                "its Route `{route}` is disabled; set `enabled: true`, or remove the Domain"
            )))
        } else if self.host != *host {
            Some(Unusable(format!(
                "its Route `{route}` has another host, {}; make the two the same",
                self.host
            )))
        } else if !matches!(self.path.as_str(), "" | "/") {
            Some(Unusable(format!(
                "its Route `{route}` has a path, which a gateway that never decrypts can't see; use `path: /`"
            )))
        } else {
            None
        }
    }
}

//! Domains: hosts whose certificate and mapping the gateway looks after.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::backend::Destination;
use super::builder::{ActionSpec, RouteBuilder};
use super::hostname::{Hostname, NamePattern};
use super::id::ObjectId;
use super::ingress::Ingress;
use super::names::ObjectName;
use super::route::{Match, Route, Section};

/// What a Domain asks for.
#[derive(Clone, Debug, PartialEq)]
pub struct Domain {
    pub name: ObjectName,
    pub host: Hostname,
    pub strategy: Strategy,
    pub renew_before: Option<Duration>,
    pub mtls: bool,
}

impl Domain {
    /// Stands in for one that can't be read whole, and keeps its host from being served unchecked.
    pub fn placeholder(name: ObjectName, host: Hostname, mtls: bool) -> Self {
        Self { name, host, strategy: Strategy::Custom, renew_before: None, mtls }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strategy {
    Platform,
    Custom,
}

/// A Domain with what decides whether it gets its host.
#[derive(Clone, Debug, PartialEq)]
pub struct DeclaredDomain {
    pub domain: Domain,
    pub owner: Owner,
    /// Only Kubernetes knows this.
    pub created: Option<Timestamp>,
    /// Its host was granted to it before, which beats age.
    pub on_record: bool,
}

impl DeclaredDomain {
    /// The routes that serve its host once it is mapped, if its owner is a Route.
    pub fn routes(&self, all: &[Ingress]) -> Vec<Route> {
        let Owner::Route { id, ingresses, destination, .. } = &self.owner else { return Vec::new() };
        let matches = Match::of_names(vec![NamePattern::Exact(self.domain.host.clone())]);
        let route = |(at, section): &(usize, Option<Arc<Section>>)| {
            let builder = RouteBuilder::new(id.clone(), all, *at).within(section.as_ref());
            builder.tls(matches.clone(), vec![destination.clone()], &ActionSpec::default()).finish()
        };
        ingresses.iter().map(route).collect()
    }
}

/// What a Domain's `routeRef` leads to.
#[derive(Clone, Debug, PartialEq)]
pub enum Owner {
    /// Gone or disabled.
    Absent(Reason),
    Unusable(Reason),
    Route {
        id: ObjectId,
        /// The place of each, with the settings of the Gateway's listener there, if it has any.
        ingresses: Vec<(usize, Option<Arc<Section>>)>,
        destination: Destination,
        tls_enabled: bool,
    },
    TlsRoute(ObjectId),
}

/// Whether a Domain has its host.
#[derive(Clone, Debug, PartialEq)]
pub enum Claim {
    Mapped {
        tls_enabled: bool,
    },
    /// Its owner is gone or disabled. With `keeps_host`, no other Domain may have the host meanwhile.
    Waiting {
        why: Reason,
        keeps_host: bool,
    },
    Refused {
        why: Reason,
        keeps_host: bool,
    },
}

impl Claim {
    pub fn has_host(&self) -> bool {
        match self {
            Self::Mapped { .. } => true,
            Self::Waiting { keeps_host, .. } | Self::Refused { keeps_host, .. } => *keeps_host,
        }
    }
}

/// Why a Domain isn't mapped, and what to do about it.
#[derive(Clone, Debug, PartialEq)]
pub struct Reason {
    pub cause: String,
    pub help: String,
}

impl Reason {
    pub fn new(cause: impl Into<String>, help: impl Into<String>) -> Self {
        Self { cause: cause.into(), help: help.into() }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.cause, self.help)
    }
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
        let reason = |cause: &str, help| Reason::new(format!("its Route `{route}` {cause}"), help);
        if !self.enabled {
            Some(Owner::Absent(reason("is disabled", "set `enabled: true`, or remove the Domain")))
        } else if self.host != *host {
            Some(Owner::Unusable(reason(
                &format!("has another host, {}", self.host),
                "make the two the same",
            )))
        } else if !matches!(self.path.as_str(), "" | "/") {
            Some(Owner::Unusable(reason(
                "has a path, which a gateway that never decrypts can't see",
                "use `path: /`",
            )))
        } else {
            None
        }
    }
}

//! The plain model that every source of configuration lowers its objects to.
//!
//! Nothing here can be wrong any more: references are resolved, defaults are filled in, and
//! weights are final.

mod backend;
mod domain;
mod ingress;
mod names;

use std::sync::Arc;
use std::time::Duration;

pub use self::backend::{Backend, Balance, Destination, HealthCheck, ProxyVersion};
pub use self::domain::{Domain, Enforcement, Mapping, Owner, RouteContract, Strategy};
pub use self::ingress::{Ingress, Networks, OnNoMatch};
pub use self::names::{ObjectName, parse_fqdn};
use crate::address::ListenAddr;
use crate::hostname::{Hostname, NamePattern};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Model {
    pub ingresses: Vec<Ingress>,
    /// In the order that breaks ties: of two equally specific routes, the earlier wins.
    pub routes: Vec<Route>,
    /// As sources give them. Settling their claims turns them into routes and mappings.
    pub domains: Vec<Domain>,
    pub mappings: Vec<Mapping>,
}

impl Model {
    pub fn listen_addrs(&self) -> Vec<ListenAddr> {
        self.ingresses.iter().flat_map(|ingress| ingress.listen.iter().copied()).collect()
    }

    pub fn destinations(&self) -> impl Iterator<Item = &Destination> {
        self.routes.iter().flat_map(|route| &route.rules).flat_map(|rule| &rule.destinations)
    }
}

/// Names an object for people, and tells it from others across reloads.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Identity {
    /// The full name, as logs and metrics show it.
    pub name: Arc<str>,
    /// Tells apart objects whose full names read the same, such as those of two kinds.
    pub variant: u8,
}

impl Identity {
    pub fn named(name: &str) -> Self {
        Self { name: name.into(), variant: 0 }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub id: Identity,
    pub namespace: Arc<str>,
    /// Its place in [`Model::ingresses`].
    pub ingress: usize,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    /// The rule holds if any of these does.
    pub matches: Vec<Match>,
    pub destinations: Vec<Destination>,
    /// Zero is never.
    pub idle_timeout: Duration,
}

impl Rule {
    /// Whether it holds for the host, with some ALPN id or other.
    pub fn names(&self, host: &Hostname) -> bool {
        self.matches.iter().flat_map(|condition| &condition.names).any(|pattern| pattern.matches(Some(host)))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Match {
    pub names: Vec<NamePattern>,
    /// The client must offer one of these, unless there are none.
    pub alpn: Vec<Arc<str>>,
}

impl Match {
    /// In words, for one of its names.
    pub fn describe(&self, name: &NamePattern) -> String {
        if self.alpn.is_empty() {
            name.to_string()
        } else {
            format!("{name} with ALPN {}", self.alpn.join(" or "))
        }
    }
}

//! The plain model that every source of configuration lowers its objects to.
//!
//! Nothing here can be wrong any more: references are resolved, defaults are filled in, and
//! weights are final.

pub mod address;
mod backend;
mod domain;
pub mod duration;
pub mod hostname;
mod id;
mod ingress;
mod names;
mod route;
pub mod text;

use self::address::ListenAddr;
pub use self::backend::{Backend, Balance, Destination, Endpoints, HealthCheck, ProxyVersion};
pub use self::domain::{Domain, Enforcement, Mapping, Owner, RouteContract, Strategy};
pub use self::id::{DEFAULT_NAMESPACE, Kind, ObjectId, Scope, ScopeRef};
pub use self::ingress::{Ingress, Networks, OnNoMatch};
pub use self::names::{ObjectName, parse_fqdn};
pub use self::route::{Match, Route, Rule};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Model {
    pub ingresses: Vec<Ingress>,
    /// In the order that breaks ties: of two equally specific routes, the earlier wins.
    pub routes: Vec<Route>,
    /// As sources give them. Settling their claims turns them into routes and mappings.
    pub domains: Vec<Domain>,
    pub mappings: Vec<Mapping>,
    pub endpoints: Endpoints,
}

impl Model {
    pub fn listen_addrs(&self) -> Vec<ListenAddr> {
        self.ingresses.iter().flat_map(|ingress| ingress.listen.iter().copied()).collect()
    }

    pub fn destinations(&self) -> impl Iterator<Item = &Destination> {
        self.routes.iter().flat_map(|route| &route.rules).flat_map(|rule| &rule.destinations)
    }
}

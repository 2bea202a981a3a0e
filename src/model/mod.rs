//! Plain values: ids, names, addresses and durations, and a configuration as [declared](Declared) and as
//! [resolved](Routing).

pub mod address;
mod backend;
mod config;
mod domain;
pub mod duration;
pub mod hostname;
mod id;
mod ingress;
mod names;
mod route;
pub mod text;

pub use self::backend::{Backend, Balance, Destination, Endpoints, HealthCheck, ProxyVersion};
pub use self::config::{Access, Declared, HostPolicy, Routing};
pub use self::domain::{Claim, DeclaredDomain, Domain, Owner, Reason, RouteContract, Strategy};
pub use self::id::{ByLabel, DEFAULT_NAMESPACE, Kind, ObjectId, Scope, ScopeRef};
pub use self::ingress::{Ingress, Networks, OnNoMatch};
pub use self::names::{ObjectName, parse_fqdn};
pub use self::route::{Match, Route, Rule};

//! Plain values: ids, names, addresses and durations, and a configuration as [declared](Declared) and as
//! [resolved](Routing).

mod address;
mod backend;
pub mod base64;
mod builder;
mod config;
mod domain;
pub mod duration;
mod guards;
mod hostname;
mod id;
mod ingress;
mod nat64;
mod route;
mod text;

pub use self::address::{
    Address, AddressError, Host, HostPort, ListenAddr, ScopedIp, Target, UnixPath, any_like, parse_port,
    source_for, unmapped,
};
pub use self::backend::{
    Backend, Balance, CheckProtocol, Destination, Endpoints, HealthCheck, ProxyVersion, Role,
};
pub use self::builder::{ActionSpec, RouteBuilder};
pub use self::config::{Access, ClosedWay, Declared, HostPolicy, Routing};
pub use self::domain::{
    Claim, DeclaredDomain, Domain, ObjectName, Owner, Reason, RouteContract, Strategy, parse_fqdn,
};
pub use self::guards::{ClientSet, Guards, Networks, parse_network};
pub use self::hostname::{Hostname, NameError, NamePattern};
pub use self::id::{DEFAULT_NAMESPACE, Kind, ObjectId, Scope, ScopeRef};
pub use self::ingress::{Ingress, ListenProtocol, Listener, OnNoMatch};
pub use self::nat64::untranslated;
#[cfg(any(test, feature = "kubernetes"))]
pub use self::route::Section;
pub use self::route::{Action, ActionTarget, Condition, Match, Route, Rule};
pub use self::text::{Shown, counted, fold, is_invisible, near_miss, with_causes};

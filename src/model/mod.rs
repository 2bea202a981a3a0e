//! Plain values: ids, names, addresses and durations, and a configuration as [declared](Declared) and as
//! [resolved](Routing).

mod address;
mod backend;
pub mod base64;
mod builder;
mod client_set;
mod config;
mod domain;
pub mod duration;
mod guards;
mod hostname;
mod id;
mod ingress;
mod nat64;
mod opening;
mod rate;
mod reach;
mod regex;
mod route;
mod template;
mod text;

pub use self::address::{
    Address, AddressError, Host, HostPort, ListenAddr, Locality, ScopedIp, Target, UnixPath, any_like,
    parse_nameserver, parse_port, source_for, unmapped,
};
pub use self::backend::{
    Backend, Balance, ByName, CheckProtocol, Destination, DnsSettings, Endpoints, Family, HealthCheck,
    ProxyVersion, Role,
};
pub use self::builder::{ActionSpec, RouteBuilder};
pub use self::client_set::{ClientClass, ClientClasses, ClientSet};
pub use self::config::{Access, ClosedWay, Declared, GuardedDestination, HostPolicy, Pairing, Routing};
pub use self::domain::{
    Claim, DeclaredDomain, Domain, ObjectName, Owner, Reason, RouteContract, Strategy, parse_fqdn,
};
pub use self::guards::{Guards, Networks, parse_network};
pub use self::hostname::{Hostname, NameError, NamePattern};
pub use self::id::{DEFAULT_NAMESPACE, Kind, ObjectId, Scope, ScopeRef};
pub use self::ingress::{Ingress, ListenProtocol, Listener, OnNoMatch};
pub use self::nat64::untranslated;
pub use self::opening::{KnownProtocol, OtherMatch, Signature};
pub use self::rate::Rate;
pub use self::reach::{Barred, OwnAddresses, Reach, inner_ipv4};
pub use self::regex::{Effort, NameRegex, NameRegexSet, RegexError};
#[cfg(any(test, feature = "kubernetes"))]
pub use self::route::Section;
pub use self::route::{Action, ActionTarget, Condition, HttpSettings, Match, Route, Rule};
pub use self::template::{AskedName, Template};
pub use self::text::{Shown, counted, fold, is_invisible, near_miss, with_causes};

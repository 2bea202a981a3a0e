//! Backends at run time. Discovery finds endpoints, checks and failures tell their health, and
//! selection chooses the one to dial, for as long as failover goes on.

mod backend;
pub mod budget;
mod by_name;
pub mod connect;
mod discovery;
mod dns;
mod endpoint;
mod failover;
mod health;
mod http_check;
mod pool;
pub mod probe;
mod recheck;
mod registry;
mod saved;
mod selection;
mod target;
#[cfg(test)]
mod tests;
mod workload;

pub use backend::RacePermit;
pub use by_name::{Caller, own_addresses};
pub use discovery::{InheritedAnswers, Pools, Upstreams};
pub use endpoint::{Endpoint, EndpointGuard, Failure};
pub use failover::{Failover, NextDial};
pub use pool::{EndpointState, Member, Pool, Readiness};
pub use saved::{EndpointsByLabel, SavedHealth};
pub use selection::WeightedBackend;
pub use target::{DialError, DialTarget, NamedDestinations};
pub use workload::{Allowlist, ClientOffer, ProbeTarget, Workload};

//! Backends at run time. Discovery finds endpoints, checks and failures tell their health, and
//! selection chooses the one to dial, for as long as failover goes on.

mod allowlist;
mod discovery;
mod dns;
mod endpoint;
mod failover;
mod health;
mod pool;
pub mod probe;
mod selection;
mod workload;

pub use allowlist::Allowlist;
pub use discovery::{Pools, Upstreams};
pub use endpoint::EndpointGuard;
pub use failover::{Candidates, DialError, Failover, NextDial};
pub use pool::{Pool, State};
pub use selection::WeightedBackend;
pub use workload::{ProbeTarget, Workload};

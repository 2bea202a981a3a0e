//! Backends at run time. Discovery finds endpoints, checks and failures tell their health, and
//! selection chooses the one to dial.

mod allowlist;
mod discovery;
mod dns;
mod endpoint;
mod health;
mod pool;
pub mod probe;
mod selection;
mod workload;

pub use allowlist::Allowlist;
pub use discovery::{Pools, Upstreams};
pub use endpoint::Lease;
pub use pool::{Pool, State};
pub use selection::{Selection, WeightedBackend};
pub use workload::{ProbeTarget, Workload};

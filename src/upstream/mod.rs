//! Backends at run time. Discovery finds endpoints, checks and failures tell their health, and
//! selection chooses the one to dial.

mod attempt;
mod dial;
mod discovery;
mod dns;
mod endpoint;
mod gate;
mod health;
mod pool;
pub mod probe;
mod selection;

pub use dial::{Caller, Dial, DialError};
pub use discovery::{Pools, Upstreams};
pub use endpoint::Lease;
pub use gate::Gate;
pub use pool::{Pool, State};
pub use selection::Share;

//! Backends at run time: finding their endpoints, and choosing and dialling one.

mod dial;
mod discovery;
mod endpoint;
mod pool;
mod selection;

pub use dial::{Dial, DialError};
pub use discovery::{Pools, Upstreams};
pub use endpoint::Lease;
pub use selection::Share;

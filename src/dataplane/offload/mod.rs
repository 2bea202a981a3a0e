//! Lets the kernel forward established connections.
//!
//! A flow is armed just before its hello goes to the endpoint. At the endpoint's first byte, the programs in `bpf`
//! switch it or decline it. They keep its counts in memory that this process reads without a system call.

#[cfg(not(feature = "offload"))]
#[path = "absent.rs"]
mod kernel;
#[cfg(feature = "offload")]
mod kernel;

mod engine;
mod flow;
#[cfg(feature = "offload")]
mod hooks;
mod offer;
mod saved;
mod settings;
#[cfg(all(test, feature = "offload"))]
mod tests;
mod tuple;

pub use engine::Offload;
pub use flow::{Flow, Status};
pub use offer::Offer;
pub use settings::{OffloadError, OffloadSettings};

//! What carries traffic: the listeners, the workers, and the connections on them.

mod connection_info;
mod ending;
mod filter;
pub mod handover;
mod leftovers;
pub mod listen;
mod listeners;
mod loops;
pub mod offload;
mod quic;
mod running;
mod shared;
pub mod tcp;
mod token;
mod woken;
mod worker;

pub use filter::{EndpointFilter, Filter};
pub use handover::Frozen;
pub use leftovers::Leftover;
pub use listeners::Plan;
pub use running::{Dataplane, DataplaneSettings, Retired};
pub use shared::Challenges;

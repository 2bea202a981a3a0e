//! What carries traffic: the listeners, the workers, and the connections on them.

mod capacity;
mod connection_info;
pub mod handover;
pub mod listen;
mod listeners;
mod running;
mod shared;
pub mod tcp;
mod worker;

pub use listeners::Plan;
pub use running::{Dataplane, Retired, Settings};

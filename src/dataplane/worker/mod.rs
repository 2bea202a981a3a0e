//! The workers: threads that each have a runtime, a poller and connections of their own.

mod accept;
mod connections;
mod event_loop;
mod pool;
mod transfer;
mod watcher;

pub use pool::{Workers, poller};
pub use transfer::Frozen;

//! What the gateway says of itself: outcomes, counters, metrics and logs.

mod carried;
pub mod log;
mod outcome;
mod prometheus;
mod sink;
mod stats;

pub use outcome::Outcome;
pub use stats::{BackendStats, ConnectResult, IngressStats, RouteStats, Stats};

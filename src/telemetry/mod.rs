//! What the gateway says of itself: outcomes, counters, metrics and logs.

pub mod access_log;
pub mod log;
mod outcome;
mod prometheus;
mod record;
mod registry;
mod sink;
mod stats;

pub use outcome::Outcome;
pub use prometheus::label;
pub use record::Record;
pub use stats::{BackendStats, ConnectResult, IngressStats, RouteStats, Stats};

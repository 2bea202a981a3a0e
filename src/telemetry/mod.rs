//! What the gateway says of itself: outcomes, counters, metrics and logs.

pub mod access_log;
mod labels;
pub mod log;
mod prometheus;
mod record;
mod registry;
mod saved;
mod sink;
mod stats;

pub(crate) use labels::label_enum;
pub use labels::{OffloadResult, Outcome, Party, QuicOffloadResult};
pub use prometheus::label;
pub use record::{DialFailure, Record, Refusals};
pub use saved::SavedStats;
pub use stats::{BackendStats, ConnectResult, Dropped, IngressStats, QuicStats, RouteStats, Stats};

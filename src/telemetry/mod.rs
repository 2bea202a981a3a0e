//! What the gateway says of itself: outcomes, counters, metrics and logs.

pub mod access_log;
mod labels;
pub mod log;
mod offload;
mod outcome;
mod prometheus;
mod quic;
mod record;
mod registry;
mod saved;
mod sink;
mod stats;

pub(crate) use labels::label_enum;
pub use offload::OffloadResult;
pub use outcome::{Outcome, Party};
pub use prometheus::label;
pub use quic::{Dropped, QuicStats};
pub use record::{DialFailure, Record, Refusals};
pub use saved::SavedStats;
pub use stats::{BackendStats, ConnectResult, IngressStats, RouteStats, Stats};

//! What every worker reads.

use std::sync::atomic::AtomicUsize;

use arc_swap::ArcSwap;

use super::capacity::Capacity;
use crate::route::Table;
use crate::telemetry::access_log::AccessLog;

pub struct Shared {
    pub table: ArcSwap<Table>,
    pub capacity: Capacity,
    pub connections: AtomicUsize,
    /// One for each worker.
    pub wakers: Vec<mio::Waker>,
    pub access_log: Option<AccessLog>,
}

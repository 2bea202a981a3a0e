//! What every worker reads.

use arc_swap::ArcSwap;

use super::capacity::Capacity;
use crate::admission::{ConnectionCount, Process, Scope};
use crate::route::{Ingress, Table};
use crate::telemetry::access_log::AccessLog;

pub struct Shared {
    pub table: ArcSwap<Table>,
    pub capacity: Capacity,
    /// How many connections are open.
    pub connections: ConnectionCount,
    /// One for each worker.
    pub wakers: Vec<mio::Waker>,
    pub access_log: Option<AccessLog>,
}

impl Shared {
    pub fn process(&self) -> Process<'_> {
        Process { open: &self.connections, limit: self.capacity.connections }
    }
}

/// An ingress as admission sees it.
pub fn scope(ingress: &Ingress) -> Scope<'_> {
    Scope { settings: &ingress.settings, limits: &ingress.limits }
}

pub fn scopes(table: &Table) -> impl Iterator<Item = Scope<'_>> {
    table.ingresses.iter().map(|ingress| scope(ingress))
}

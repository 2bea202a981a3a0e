//! What every worker reads.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arc_swap::ArcSwap;

use super::capacity::Capacity;
use super::offload::Offload;
use super::quic::switchboard::Switchboard;
use crate::admission::{ConnectionCount, IngressScope, Process};
use crate::model::address::ListenAddr;
use crate::route::{Ingress, Table};
use crate::sys::backlog::Backlog;
use crate::telemetry::access_log::AccessLog;

type TokenAnswer = dyn Fn(&str) -> Option<String> + Send + Sync;

/// The gateway's own ACME challenges. Workers accept at their address, so that a reload can give it to an ingress.
pub struct Challenges {
    pub addr: ListenAddr,
    /// Gives the answer to a token, without waiting.
    pub answer: Box<TokenAnswer>,
    /// Takes the connections to `addr` while no ingress has it.
    pub server: Arc<Backlog>,
}

pub struct Shared {
    pub table: ArcSwap<Table>,
    pub capacity: Capacity,
    /// How many connections are open.
    pub connections: ConnectionCount,
    /// One for each worker.
    pub wakers: Vec<mio::Waker>,
    pub access_log: Option<AccessLog>,
    pub challenges: Option<Challenges>,
    pub offload: Option<Arc<Offload>>,
    pub quic: Switchboard,
}

impl Shared {
    pub fn process(&self) -> Process<'_> {
        let Capacity { connections, connections_with_quic, .. } = self.capacity;
        let limit = if self.quic.is_on.load(Relaxed) { connections_with_quic } else { connections };
        Process { open: &self.connections, limit }
    }
}

/// An ingress as admission sees it.
pub fn scope(ingress: &Ingress) -> IngressScope<'_> {
    IngressScope { settings: &ingress.settings, limits: &ingress.limits }
}

pub fn scopes(table: &Table) -> impl Iterator<Item = IngressScope<'_>> {
    table.ingresses.iter().map(|ingress| scope(ingress))
}

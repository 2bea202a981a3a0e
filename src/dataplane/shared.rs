//! What every worker reads.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arc_swap::ArcSwap;

use super::offload::Offload;
use super::quic::shared::QuicShared;
use crate::admission::{ConnectionCount, IngressScope, Process};
use crate::model::ListenAddr;
use crate::route::{CompiledIngress, Table};
use crate::sys::backlog::Backlog;
use crate::telemetry::access_log::AccessLog;
use crate::upstream::budget::{SHARES, share_of};

/// For the admin listener, reloads and the state folder, which must work when the gateway is full.
const SPARE_DESCRIPTORS: usize = 256;
/// A worker's runtime, poller and listeners.
const DESCRIPTORS_PER_WORKER: usize = 8;
/// An unprivileged user may have this many pipes of 256 KiB by default.
const MAX_PIPES: usize = 256;
/// Room for 500 of the largest hellos, or 30,000 usual ones.
const HELLO_MEMORY: usize = 64 << 20;
/// QUIC sessions whose address may be forged. Each has one descriptor.
const MAX_UNCONFIRMED: usize = 4096;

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
    pub quic: QuicShared,
}

impl Shared {
    pub fn process(&self) -> Process<'_> {
        let Capacity { connections, connections_with_quic, .. } = self.capacity;
        let limit = if self.quic.is_on.load(Relaxed) { connections_with_quic } else { connections };
        Process { open: &self.connections, limit }
    }
}

/// An ingress as admission sees it.
pub fn scope(ingress: &CompiledIngress) -> IngressScope<'_> {
    IngressScope { settings: &ingress.settings, limits: &ingress.limits }
}

pub fn scopes(table: &Table) -> impl Iterator<Item = IngressScope<'_>> {
    table.ingresses.iter().map(|ingress| scope(ingress))
}

/// Shares the process's descriptors and memory out among its uses.
#[derive(Debug)]
pub struct Capacity {
    pub connections: usize,
    /// The limit on connections while QUIC is on, and takes the next three shares.
    pub connections_with_quic: usize,
    pub quic_unconfirmed_per_worker: usize,
    /// Third and fourth paths of sessions.
    pub quic_paths_per_worker: usize,
    /// Sockets of all workers' QUIC dials, beyond the first of each.
    pub quic_racers: usize,
    pub pipes_per_worker: usize,
    pub hello_memory_per_worker: usize,
}

impl Capacity {
    pub fn new(file_limit: usize, workers: usize, splice: bool) -> Self {
        let pipes_per_worker = if splice { (MAX_PIPES.min(file_limit / 128) / workers).max(1) } else { 0 };
        let spare = (file_limit / 32).clamp(16, SPARE_DESCRIPTORS) + SHARES * share_of(file_limit);
        let reserved = spare + workers * (DESCRIPTORS_PER_WORKER + 2 * pipes_per_worker);
        let unconfirmed = ((file_limit / 16).min(MAX_UNCONFIRMED) / workers).max(4);
        let paths = unconfirmed / 4;
        let port = 1;
        let racers = workers * paths;
        let for_quic = workers * (unconfirmed + paths + port) + racers;
        Self {
            connections_with_quic: (file_limit.saturating_sub(reserved + for_quic) / 2).max(4),
            quic_unconfirmed_per_worker: unconfirmed,
            quic_paths_per_worker: paths,
            quic_racers: racers,
            connections: (file_limit.saturating_sub(reserved) / 2).max(4),
            pipes_per_worker,
            hello_memory_per_worker: (HELLO_MEMORY / workers).max(1 << 20),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connections_and_pipes_fit_the_limit_and_use_most_of_it() {
        for (limit, workers) in [(1024, 1), (1024, 8), (20_000, 2), (1 << 20, 64)] {
            let capacity = Capacity::new(limit, workers, true);
            assert!(2 * (capacity.connections + workers * capacity.pipes_per_worker) < limit, "{capacity:?}");
            assert!(2 * capacity.connections > limit * 8 / 10, "{capacity:?}");
        }
    }
}

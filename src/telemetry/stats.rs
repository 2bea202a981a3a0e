//! The counters that workers write: plain atomics, found once when a table is compiled.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use once_cell::race::OnceBox;

use super::labels::{OffloadResult, Outcome, QuicOffloadResult, label_enum};
use super::registry::{Labelled, Registry};
use crate::model::ObjectId;

/// From a neighbour on loopback to the default `connectTimeout`, in microseconds.
pub const CONNECT_BUCKETS: [u64; 12] =
    [100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 100_000, 250_000, 1_000_000, 5_000_000];

#[derive(Default)]
pub struct Stats {
    pub(super) ingresses: Registry<1, IngressStats>,
    pub(super) routes: Registry<2, RouteStats>,
    pub(super) backends: Registry<1, BackendStats>,
    pub reloads_ok: AtomicU64,
    pub reloads_failed: AtomicU64,
    pub upgrades_ok: AtomicU64,
    pub upgrades_failed: AtomicU64,
    pub stale: AtomicBool,
    pub access_log_dropped: AtomicU64,
    /// By [`OffloadResult`].
    pub offload: [AtomicU64; OffloadResult::ALL.len()],
    pub quic: Arc<QuicStats>,
}

impl Stats {
    /// Each of these takes labels, and the objects that have them unless another process has sent the labels alone.
    pub fn ingress(&self, label: &Arc<str>, id: Option<&ObjectId>) -> Arc<IngressStats> {
        let unrouted = || self.route([label, &"".into()], id.map(|id| [id, id]));
        let create = || IngressStats { name: label.clone(), active: 0.into(), unrouted: unrouted() };
        self.ingresses.get([label], id.map(|id| [id]), create)
    }

    /// For an ingress and a route.
    pub fn route(&self, labels: [&Arc<str>; 2], ids: Option<[&ObjectId; 2]>) -> Arc<RouteStats> {
        let create =
            || RouteStats { ingress: labels[0].clone(), route: labels[1].clone(), counts: OnceBox::new() };
        self.routes.get(labels, ids, create)
    }

    pub fn backend(&self, label: &Arc<str>, id: Option<&ObjectId>) -> Arc<BackendStats> {
        self.backends
            .get([label], id.map(|id| [id]), || BackendStats { name: label.clone(), counts: OnceBox::new() })
    }

    pub fn prune(&self) {
        let now = Instant::now();
        self.ingresses.prune(now, |_| false);
        self.routes.prune(now, |route| route.counts().is_some());
        self.backends.prune(now, |backend| backend.counts().is_some());
    }
}

pub struct IngressStats {
    pub name: Arc<str>,
    /// Open connections, for display. Limits are held against the counts in `admission`.
    pub active: AtomicUsize,
    /// For connections that end before they have a route.
    pub unrouted: Arc<RouteStats>,
}

impl Labelled<1> for IngressStats {
    fn labels(&self) -> [&Arc<str>; 1] {
        [&self.name]
    }
}

pub struct RouteStats {
    pub ingress: Arc<str>,
    pub route: Arc<str>,
    /// Made by the first connection, so that an unused route costs neither memory nor series.
    counts: OnceBox<RouteCounts>,
}

#[derive(Default)]
pub struct RouteCounts {
    pub active: AtomicU64,
    /// By [`Outcome`].
    pub outcomes: [AtomicU64; Outcome::ALL.len()],
    /// From the client, and to it.
    pub bytes: [AtomicU64; 2],
}

impl Labelled<2> for RouteStats {
    fn labels(&self) -> [&Arc<str>; 2] {
        [&self.ingress, &self.route]
    }
}

impl RouteStats {
    /// The counts to add to.
    pub fn used(&self) -> &RouteCounts {
        self.counts.get_or_init(Box::default)
    }

    pub fn add_outcome(&self, outcome: Outcome) {
        self.used().outcomes[outcome as usize].fetch_add(1, Relaxed);
    }

    pub fn counts(&self) -> Option<&RouteCounts> {
        self.counts.get()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ConnectResult {
    Ok,
    Error,
    Timeout,
}

impl ConnectResult {
    /// In the order of [`BackendCounts::results`].
    pub const NAMES: [&str; 3] = ["ok", "error", "timeout"];
}

pub struct BackendStats {
    pub name: Arc<str>,
    counts: OnceBox<BackendCounts>,
}

#[derive(Default)]
pub struct BackendCounts {
    pub results: [AtomicU64; ConnectResult::NAMES.len()],
    /// Successful connects by [`CONNECT_BUCKETS`], each in one bucket, and last the slower ones.
    pub buckets: [AtomicU64; CONNECT_BUCKETS.len() + 1],
    pub total_micros: AtomicU64,
}

impl Labelled<1> for BackendStats {
    fn labels(&self) -> [&Arc<str>; 1] {
        [&self.name]
    }
}

impl BackendStats {
    pub(super) fn used(&self) -> &BackendCounts {
        self.counts.get_or_init(Box::default)
    }

    pub fn add_connect(&self, result: ConnectResult, took: Duration) {
        let counts = self.used();
        counts.results[result as usize].fetch_add(1, Relaxed);
        if result == ConnectResult::Ok {
            let micros = took.as_micros() as u64;
            counts.buckets[CONNECT_BUCKETS.partition_point(|&bound| bound < micros)].fetch_add(1, Relaxed);
            counts.total_micros.fetch_add(micros, Relaxed);
        }
    }

    pub fn counts(&self) -> Option<&BackendCounts> {
        self.counts.get()
    }
}

label_enum! {
    /// Why a datagram went no further.
    pub enum Dropped {
        /// The datagram belongs to no session: the client has migrated, or its session has ended.
        UnknownId = "unknown_id",
        Unreadable = "unreadable",
        /// The datagram came from an address that a guard or a limit keeps out.
        Refused = "refused",
        /// The client's address is unconfirmed, and has had three times what it sent.
        Amplification = "amplification",
        SendFailed = "send_failed",
        /// There was no room to hold the datagram, or to pass it to its session's worker.
        Overflow = "overflow",
    }
}

#[derive(Default)]
pub struct QuicStats {
    /// Indexed by [`Dropped`].
    pub dropped: [AtomicU64; Dropped::ALL.len()],
    pub rebindings: AtomicU64,
    /// Indexed by [`QuicOffloadResult`].
    pub offload: [AtomicU64; QuicOffloadResult::ALL.len()],
}

impl QuicStats {
    pub fn add_dropped(&self, reason: Dropped, count: usize) {
        if count > 0 {
            self.dropped[reason as usize].fetch_add(count as u64, Relaxed);
        }
    }
}

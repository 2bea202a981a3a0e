//! The counts that limits are held against. All workers share them.

use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::clients::ClientCounts;
use super::refusal::Refusal;
use crate::model;

const NONE_PENDING: u64 = u64::MAX;

/// The counts of one ingress. They carry over reloads, while the settings may change.
pub struct Limits {
    pub(super) open: AtomicUsize,
    /// How many of the open connections still wait for their hello.
    pub(super) pending: AtomicUsize,
    /// For each worker, when its oldest pending connection came.
    oldest: Box<[AtomicU64]>,
    /// Clients are counted only while there is a limit for each.
    pub(super) clients: ClientCounts,
}

impl Limits {
    pub fn new(workers: usize) -> Self {
        Self {
            open: 0.into(),
            pending: 0.into(),
            oldest: (0..workers).map(|_| NONE_PENDING.into()).collect(),
            clients: ClientCounts::new(),
        }
    }

    pub(super) fn publish_oldest(&self, worker: usize, since: Option<u64>) {
        self.oldest[worker].store(since.unwrap_or(NONE_PENDING), Relaxed);
    }

    /// When the oldest pending connection came, and which worker has it.
    pub(super) fn oldest(&self) -> Option<(u64, usize)> {
        let oldest = self.oldest.iter().map(|since| since.load(Relaxed)).zip(0..).min();
        oldest.filter(|(since, _)| *since != NONE_PENDING)
    }
}

/// An ingress's guards, with the counts that they are held against.
#[derive(Clone, Copy)]
pub struct IngressScope<'a> {
    pub settings: &'a model::Ingress,
    pub limits: &'a Arc<Limits>,
}

impl IngressScope<'_> {
    /// Judges a client that was admitted under the settings from before a reload.
    pub fn recheck(self, client: IpAddr) -> Result<(), Refusal> {
        if self.settings.guards.admits(client) { Ok(()) } else { Err(Refusal::NoLongerAllowed) }
    }

    pub fn is_over_limit(self) -> bool {
        self.excess(self.limits.open.load(Relaxed)) > 0
    }

    pub(super) fn excess(self, open: usize) -> usize {
        self.settings.guards.max_connections.map_or(0, |limit| open.saturating_sub(limit))
    }
}

/// How many permits are out in the whole process.
#[derive(Clone)]
pub struct ConnectionCount(Arc<AtomicUsize>);

impl From<usize> for ConnectionCount {
    fn from(count: usize) -> Self {
        Self(Arc::new(count.into()))
    }
}

impl Deref for ConnectionCount {
    type Target = AtomicUsize;

    fn deref(&self) -> &AtomicUsize {
        &self.0
    }
}

/// The process's open connections, and how many its limit on open files allows.
#[derive(Clone, Copy)]
pub struct Process<'a> {
    pub open: &'a ConnectionCount,
    pub limit: usize,
}

impl Process<'_> {
    pub fn is_over_limit(self) -> bool {
        self.open.load(Relaxed) > self.limit
    }
}

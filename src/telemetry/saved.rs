//! The counters, as they pass to the next process in an upgrade.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::labels::{OffloadResult, Outcome, QuicOffloadResult};
use super::stats::{Dropped, Stats};

#[derive(Serialize, Deserialize)]
pub struct SavedStats {
    routes: Vec<SavedRouteStats>,
    backends: Vec<SavedBackendStats>,
    reloads_ok: u64,
    reloads_failed: u64,
    access_log_dropped: u64,
    offload: Vec<(OffloadResult, u64)>,
    quic_dropped: Vec<(Dropped, u64)>,
    quic_rebindings: u64,
    /// Only the results that some session has had.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    quic_offload: Vec<(QuicOffloadResult, u64)>,
    /// How many upgrades have worked, and how many have failed. Format 1 may leave this out.
    #[serde(skip_serializing_if = "Option::is_none")]
    upgrades: Option<[u64; 2]>,
}

#[derive(Serialize, Deserialize)]
struct SavedRouteStats {
    ingress: Arc<str>,
    route: Arc<str>,
    outcomes: Vec<(Outcome, u64)>,
    bytes: Vec<u64>,
}

#[derive(Serialize, Deserialize)]
struct SavedBackendStats {
    name: Arc<str>,
    results: Vec<u64>,
    buckets: Vec<u64>,
    total_micros: u64,
}

impl Stats {
    pub fn save(&self) -> SavedStats {
        let routes =
            self.routes.collect(|route| route.counts().is_some()).into_iter().map(|stats| SavedRouteStats {
                ingress: stats.ingress.clone(),
                route: stats.route.clone(),
                outcomes: Outcome::ALL
                    .into_iter()
                    .zip(read(&stats.used().outcomes))
                    .filter(|(_, count)| *count > 0)
                    .collect(),
                bytes: read(&stats.used().bytes),
            });
        let backends = self.backends.collect(|backend| backend.counts().is_some()).into_iter().map(|stats| {
            SavedBackendStats {
                name: stats.name.clone(),
                results: read(&stats.used().results),
                buckets: read(&stats.used().buckets),
                total_micros: stats.used().total_micros.load(Relaxed),
            }
        });
        SavedStats {
            routes: routes.collect(),
            backends: backends.collect(),
            reloads_ok: self.reloads_ok.load(Relaxed),
            reloads_failed: self.reloads_failed.load(Relaxed),
            access_log_dropped: self.access_log_dropped.load(Relaxed),
            offload: OffloadResult::ALL.into_iter().zip(read(&self.offload)).collect(),
            quic_dropped: Dropped::ALL.into_iter().zip(read(&self.quic.dropped)).collect(),
            quic_rebindings: self.quic.rebindings.load(Relaxed),
            quic_offload: QuicOffloadResult::ALL
                .into_iter()
                .zip(read(&self.quic.offload))
                .filter(|(_, count)| *count > 0)
                .collect(),
            upgrades: Some([self.upgrades_ok.load(Relaxed), self.upgrades_failed.load(Relaxed)]),
        }
    }

    pub fn restore(&self, saved: &SavedStats) {
        for route in &saved.routes {
            let stats = self.route([&route.ingress, &route.route], None);
            for &(outcome, count) in &route.outcomes {
                stats.used().outcomes[outcome as usize].fetch_add(count, Relaxed);
            }
            add(&stats.used().bytes, &route.bytes);
        }
        for backend in &saved.backends {
            let stats = self.backend(&backend.name, None);
            add(&stats.used().results, &backend.results);
            add(&stats.used().buckets, &backend.buckets);
            stats.used().total_micros.fetch_add(backend.total_micros, Relaxed);
        }
        self.reloads_ok.fetch_add(saved.reloads_ok, Relaxed);
        self.reloads_failed.fetch_add(saved.reloads_failed, Relaxed);
        self.access_log_dropped.fetch_add(saved.access_log_dropped, Relaxed);
        self.quic.rebindings.fetch_add(saved.quic_rebindings, Relaxed);
        let [ok, failed] = saved.upgrades.unwrap_or_default();
        self.upgrades_ok.fetch_add(ok, Relaxed);
        self.upgrades_failed.fetch_add(failed, Relaxed);
        for &(reason, count) in &saved.quic_dropped {
            self.quic.dropped[reason as usize].fetch_add(count, Relaxed);
        }
        for &(result, count) in &saved.quic_offload {
            self.quic.offload[result as usize].fetch_add(count, Relaxed);
        }
        for &(result, count) in &saved.offload {
            self.offload[result as usize].fetch_add(count, Relaxed);
        }
    }
}

fn read(counters: &[AtomicU64]) -> Vec<u64> {
    counters.iter().map(|counter| counter.load(Relaxed)).collect()
}

fn add(counters: &[AtomicU64], counts: &[u64]) {
    for (counter, count) in counters.iter().zip(counts) {
        counter.fetch_add(*count, Relaxed);
    }
}

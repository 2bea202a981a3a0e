//! One address of a backend, and what its failures have shown.

use std::io;
use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use crate::model::address::source_for;
use crate::sys;
use crate::sys::task::ticks;
use crate::telemetry::BackendStats;

/// A failed endpoint rests for the first of these, and twice as long after each further failure.
const REST: std::ops::Range<Duration> = Duration::from_millis(500)..Duration::from_secs(10);

pub struct Endpoint {
    pub addr: SocketAddr,
    pub backend: Arc<BackendStats>,
    connections: AtomicU32,
    /// Failures in a row. The two times below, in [`ticks`], mean something only while this is above zero.
    failures: AtomicU32,
    failed_at: AtomicU64,
    rests_until: AtomicU64,
}

impl Endpoint {
    pub fn new(addr: SocketAddr, backend: Arc<BackendStats>) -> Self {
        Self {
            addr,
            backend,
            connections: 0.into(),
            failures: 0.into(),
            failed_at: 0.into(),
            rests_until: 0.into(),
        }
    }

    pub fn connections(&self) -> u32 {
        self.connections.load(Relaxed)
    }

    pub fn is_resting(&self, now: Instant) -> bool {
        self.failures.load(Relaxed) > 0 && ticks(now) < self.rests_until.load(Relaxed)
    }

    /// Whether the error is our own shortage. Running out of source ports reads like having no
    /// address of the endpoint's family, so the two are told apart.
    pub fn is_blameless_for(&self, error: &io::Error) -> bool {
        sys::is_shortage(error)
            || (error.kind() == io::ErrorKind::AddrNotAvailable && source_for(self.addr).is_ok())
    }

    /// After a rest one connection goes ahead, and the others stay away until it knows.
    pub fn note_attempt(&self, now: Instant, timeout: Duration) {
        if self.failures.load(Relaxed) > 0 {
            self.rests_until.fetch_max(ticks(now + timeout.min(REST.end)), Relaxed);
        }
    }

    pub fn note_success(&self) {
        if self.failures.load(Relaxed) > 0 {
            self.failures.store(0, Relaxed);
        }
    }

    /// Attempts that were under way together count as one failure.
    pub fn note_failure(&self, started: Instant, now: Instant) {
        if self.failures.load(Relaxed) > 0 && ticks(started) <= self.failed_at.load(Relaxed) {
            return;
        }
        let earlier = self.failures.load(Relaxed).min(8);
        self.failed_at.store(ticks(now), Relaxed);
        self.rests_until.store(ticks(now + (REST.start * (1 << earlier)).min(REST.end)), Relaxed);
        self.failures.store(earlier + 1, Relaxed);
    }
}

/// Counts as one of an endpoint's connections for as long as it lives.
pub struct EndpointGuard(Arc<Endpoint>);

impl EndpointGuard {
    pub fn new(endpoint: Arc<Endpoint>) -> Self {
        endpoint.connections.fetch_add(1, Relaxed);
        Self(endpoint)
    }
}

impl Deref for EndpointGuard {
    type Target = Arc<Endpoint>;

    fn deref(&self) -> &Arc<Endpoint> {
        &self.0
    }
}

impl Drop for EndpointGuard {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ObjectId;
    use crate::telemetry::Stats;

    #[test]
    fn rests_double_up_to_ten_seconds_and_end_with_a_success() {
        let endpoint = Endpoint::new(
            ([127, 0, 0, 1], 1).into(),
            Stats::default().backend(&ObjectId::unscoped(crate::model::Kind::TlsRoute, "a")),
        );
        let mut now = Instant::now() + Duration::from_secs(1);
        for millis in [500, 1000, 2000, 4000, 8000, 10_000, 10_000] {
            // Two that fail together.
            endpoint.note_failure(now, now);
            endpoint.note_failure(now, now);
            now += Duration::from_millis(millis);
            assert!(
                endpoint.is_resting(now - Duration::from_millis(1)) && !endpoint.is_resting(now),
                "{millis}"
            );
        }
        endpoint.note_attempt(now, Duration::from_secs(5));
        assert!(endpoint.is_resting(now));
        endpoint.note_success();
        assert!(!endpoint.is_resting(now));
    }
}

//! The running parts that the controller changes and the admin address tells of.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use jiff::Timestamp;

use super::status::Published;
use crate::dataplane::Dataplane;
use crate::domain::Domains;
use crate::telemetry::Stats;
use crate::upstream::Upstreams;

pub struct Gateway {
    pub dataplane: Dataplane,
    pub upstreams: Upstreams,
    pub domains: Arc<Domains>,
    pub stats: Arc<Stats>,
    pub config: Published,
    pub started_at: Timestamp,
    is_leaving: AtomicBool,
}

impl Gateway {
    pub fn new(dataplane: Dataplane, upstreams: Upstreams, domains: Domains, stats: Arc<Stats>) -> Self {
        Self {
            dataplane,
            upstreams,
            domains: Arc::new(domains),
            config: Published::new(stats.clone()),
            stats,
            started_at: Timestamp::now(),
            is_leaving: AtomicBool::new(false),
        }
    }

    pub fn is_ready(&self) -> bool {
        !self.is_leaving.load(Relaxed) && self.config.get().generation > 0
    }

    /// Fails the readiness check from now on.
    pub fn announce_leaving(&self) {
        self.is_leaving.store(true, Relaxed);
    }
}

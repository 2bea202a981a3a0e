//! What is known of a connection, counted once when it ends.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::gateway::table::Ingress;
use crate::hello::{Hello, HelloError};
use crate::telemetry::log::throttled;
use crate::telemetry::{Outcome, RouteStats};
use crate::text::Shown;
use crate::upstream::{DialError, Lease};

#[derive(Clone, Copy, Debug)]
pub struct Ending {
    pub outcome: Outcome,
    /// For people; empty where the outcome says it all.
    pub reason: &'static str,
}

impl Ending {
    pub fn new(outcome: Outcome, reason: &'static str) -> Self {
        Self { outcome, reason }
    }
}

impl From<HelloError> for Ending {
    fn from(error: HelloError) -> Self {
        Self::new(error.into(), error.reason())
    }
}

impl From<DialError> for Ending {
    fn from(error: DialError) -> Self {
        Self::new(Outcome::ConnectFailed, error.reason())
    }
}

pub struct Visit {
    pub client: SocketAddr,
    pub ingress: Arc<Ingress>,
    pub hello: Hello,
    pub route: Option<Arc<RouteStats>>,
    pub endpoint: Option<Lease>,
    /// From the client and to it, as far as they have been counted.
    bytes: [u64; 2],
}

impl Visit {
    pub fn new(client: SocketAddr, ingress: Arc<Ingress>) -> Self {
        ingress.stats.active.fetch_add(1, Relaxed);
        Self { client, ingress, hello: Hello::default(), route: None, endpoint: None, bytes: [0; 2] }
    }

    pub fn count_bytes(&mut self, totals: [u64; 2]) {
        for (direction, total) in totals.into_iter().enumerate() {
            if total > self.bytes[direction] {
                self.stats().add_bytes(direction, total - self.bytes[direction]);
                self.bytes[direction] = total;
            }
        }
    }

    pub fn finish(self, Ending { outcome, reason }: Ending) {
        self.stats().add_outcome(outcome);
        if !reason.is_empty() {
            let sni = self.hello.name.as_ref().map(|name| name.as_str());
            let ingress = Shown(&self.ingress.stats.name);
            throttled!(info, client = %self.client, %ingress, sni, outcome = %outcome.as_str(), reason, "connection refused");
        }
    }

    fn stats(&self) -> &RouteStats {
        self.route.as_ref().unwrap_or(&self.ingress.stats.unrouted)
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.ingress.stats.active.fetch_sub(1, Relaxed);
    }
}

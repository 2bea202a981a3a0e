//! One address of a backend.

use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::telemetry::BackendStats;

pub struct Endpoint {
    pub addr: SocketAddr,
    pub backend: Arc<BackendStats>,
    connections: AtomicU32,
}

impl Endpoint {
    pub fn new(addr: SocketAddr, backend: Arc<BackendStats>) -> Self {
        Self { addr, backend, connections: AtomicU32::new(0) }
    }
}

/// Counts as one of an endpoint's connections for as long as it lives.
pub struct Lease(Arc<Endpoint>);

impl Lease {
    pub fn new(endpoint: Arc<Endpoint>) -> Self {
        endpoint.connections.fetch_add(1, Relaxed);
        Self(endpoint)
    }
}

impl Deref for Lease {
    type Target = Arc<Endpoint>;

    fn deref(&self) -> &Arc<Endpoint> {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, Relaxed);
    }
}

//! What is known of a connection, whatever its transport, and how it ends.

use std::net::SocketAddr;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use jiff::Timestamp;

use super::shared::{scope, scopes};
use crate::admission::{Permit, Process, Refusal};
use crate::protocol::proxy::Addresses;
use crate::protocol::{Hello, HelloError};
use crate::route::{Action, Ingress, Table};
use crate::telemetry::{Outcome, Record, RouteStats};
use crate::upstream::{DialError, EndpointGuard};

#[derive(Clone, Copy, Debug)]
pub struct Ending {
    pub outcome: Outcome,
    /// Why the gateway refused the connection, if it did.
    pub reason: Option<&'static str>,
}

impl Ending {
    pub fn refused(outcome: Outcome, reason: &'static str) -> Self {
        Self { outcome, reason: Some(reason) }
    }
}

impl From<Outcome> for Ending {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, reason: None }
    }
}

impl From<HelloError> for Ending {
    fn from(error: HelloError) -> Self {
        Self::refused(error.into(), error.reason())
    }
}

impl From<DialError> for Ending {
    fn from(error: DialError) -> Self {
        let outcome =
            if matches!(error, DialError::NotEnforcing) { Outcome::Denied } else { Outcome::ConnectFailed };
        Self::refused(outcome, error.reason())
    }
}

impl From<Refusal> for Ending {
    fn from(refusal: Refusal) -> Self {
        Self::refused(refusal.outcome(), refusal.reason())
    }
}

/// Lets a failure end the connection.
pub fn or_end<T>(result: Result<T, impl Into<Ending>>) -> ControlFlow<Ending, T> {
    match result {
        Ok(value) => ControlFlow::Continue(value),
        Err(error) => ControlFlow::Break(error.into()),
    }
}

pub struct ConnectionInfo {
    pub id: u64,
    pub accepted: Instant,
    /// The real client: what a believed PROXY header says, else the peer.
    pub client: SocketAddr,
    /// What the client connected to, if a PROXY header said.
    pub server: Option<SocketAddr>,
    pub ingress: Arc<Ingress>,
    pub hello: Hello,
    pub endpoint: Option<EndpointGuard>,
    route: Option<(Arc<RouteStats>, usize)>,
    /// `None` for a connection that was refused as it came.
    permit: Option<Permit>,
    /// The bytes from the client, and to it, that the metrics already include.
    bytes: [u64; 2],
}

impl ConnectionInfo {
    pub fn new(id: u64, peer: SocketAddr, ingress: Arc<Ingress>, accepted: Instant) -> Self {
        ingress.stats.active.fetch_add(1, Relaxed);
        Self {
            id,
            accepted,
            client: peer,
            server: None,
            ingress,
            hello: Hello::default(),
            endpoint: None,
            route: None,
            permit: None,
            bytes: [0; 2],
        }
    }

    /// Whether the peer has to send a PROXY header. Ask before that has been read.
    pub fn is_from_proxy(&self) -> bool {
        self.ingress.settings.proxy_peers.contains(self.client.ip())
    }

    /// Takes a permit. The client behind a proxy is judged later, by [`Self::identify`].
    pub fn admit(&mut self, process: Process<'_>, table: &Table) -> Result<(), Refusal> {
        let client = (!self.is_from_proxy()).then(|| self.client.ip());
        self.permit = Some(Permit::acquire(process, scope(&self.ingress), scopes(table), client)?);
        Ok(())
    }

    /// Takes the client from a PROXY header, and judges it. A header without addresses stands for the peer.
    pub fn identify(&mut self, addresses: Option<Addresses>) -> Result<(), Refusal> {
        if let Some(Addresses { client, server }) = addresses {
            (self.client, self.server) = (client, Some(server));
        }
        let permit = self.permit.as_mut().ok_or(Refusal::NotAllowed)?;
        permit.identify(scope(&self.ingress), self.client.ip())
    }

    pub fn take_route(&mut self, action: &Action) {
        action.route.used().active.fetch_add(1, Relaxed);
        self.route = Some((action.route.clone(), action.rule));
    }

    pub fn count_bytes(&mut self, totals: [u64; 2]) {
        for (direction, total) in totals.into_iter().enumerate() {
            if total > self.bytes[direction] {
                self.stats().used().bytes[direction].fetch_add(total - self.bytes[direction], Relaxed);
                self.bytes[direction] = total;
            }
        }
    }

    pub fn record(&self, now: Instant) -> Record {
        let age = now - self.accepted;
        let started = Timestamp::now().as_millisecond() - age.as_millis() as i64;
        Record {
            time: Timestamp::from_millisecond(started).unwrap_or_default(),
            id: self.id,
            client: self.client,
            ingress: self.ingress.stats.name.clone(),
            sni: self.hello.name.clone(),
            alpn: self.hello.alpn.clone(),
            route: self.route.as_ref().map(|(stats, _)| stats.route.clone()),
            rule: self.route.as_ref().map(|(_, rule)| *rule),
            deployment_config: self.endpoint.as_ref().map(|endpoint| endpoint.backend.name.clone()),
            endpoint: self.endpoint.as_ref().map(|endpoint| endpoint.addr),
            outcome: None,
            reason: None,
            bytes_in: self.bytes[0],
            bytes_out: self.bytes[1],
            duration_ms: age.as_millis() as u64,
        }
    }

    pub fn finish(self, outcome: Outcome) {
        self.stats().add_outcome(outcome);
    }

    fn stats(&self) -> &RouteStats {
        self.route.as_ref().map_or(&self.ingress.stats.unrouted, |(stats, _)| stats)
    }
}

impl Drop for ConnectionInfo {
    fn drop(&mut self) {
        self.ingress.stats.active.fetch_sub(1, Relaxed);
        if let Some((stats, _)) = &self.route {
            stats.used().active.fetch_sub(1, Relaxed);
        }
    }
}

//! What is known of a connection, whatever its transport.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::loops::RelayedFlight;
use super::shared::{scope, scopes};
use crate::admission::{Permit, Process, Refusal, RoutePermit, RuleScope, Transport};
use crate::model::Address;
use crate::protocol::proxy::Addresses;
use crate::protocol::{Hello, Protocol};
use crate::route::{CompiledAction, CompiledIngress, Routed, Table};
use crate::telemetry::{ConnectResult, DialFailure, Outcome, Record, RouteStats};
use crate::upstream::{Caller, DialError, Endpoint, EndpointGuard, Pool};

pub struct ConnectionInfo {
    pub id: u64,
    pub accepted: Instant,
    /// The real client: what a believed PROXY header says, else the peer.
    pub client: SocketAddr,
    /// What the client connected to, if a PROXY header said.
    pub server: Option<Box<SocketAddr>>,
    pub ingress: Arc<CompiledIngress>,
    pub protocol: Protocol,
    pub hello: Hello,
    pub endpoint: Option<EndpointGuard>,
    pub dials: DialHistory,
    pub is_offloaded: bool,
    /// Set if its rule dials by name.
    pub relayed: Option<RelayedFlight>,
    route: Option<Arc<RouteStats>>,
    /// The number of the route's rule. It is apart from `route`, and this small, so that it fits beside the flags.
    rule: u32,
    /// `None` for a connection that was refused as it came.
    permit: Option<Permit>,
    route_permit: Option<RoutePermit>,
    /// A rule of the process before this one has let the connection in, so no limit refuses it now.
    was_admitted: bool,
    /// The bytes from the client, and to it, that the metrics already include.
    bytes: [u64; 2],
}

impl ConnectionInfo {
    pub fn new(
        id: u64,
        peer: SocketAddr,
        ingress: Arc<CompiledIngress>,
        protocol: Protocol,
        accepted: Instant,
    ) -> Self {
        ingress.stats.active.fetch_add(1, Relaxed);
        Self {
            id,
            accepted,
            client: peer,
            server: None,
            ingress,
            protocol,
            hello: Hello::default(),
            endpoint: None,
            dials: DialHistory::default(),
            is_offloaded: false,
            relayed: None,
            route: None,
            rule: 0,
            permit: None,
            route_permit: None,
            was_admitted: false,
            bytes: [0; 2],
        }
    }

    /// Goes on from what another process knew at `saved_at`. It has no permit, route or endpoint yet.
    pub fn resume(record: &Record, ingress: Arc<CompiledIngress>, saved_at: Instant) -> Self {
        let accepted = saved_at.checked_sub(Duration::from_millis(record.duration_ms)).unwrap_or(saved_at);
        let mut info = Self::new(record.id, record.client, ingress, record.protocol, accepted);
        info.hello = Hello { name: record.sni.clone(), alpn: record.alpn.clone() };
        info.dials = record.into();
        info.bytes = [record.bytes_in, record.bytes_out];
        info.was_admitted = record.route.is_some();
        info.is_offloaded = record.offloaded;
        info
    }

    pub fn resume_permit(&mut self, process: Process<'_>, is_anonymous: bool) {
        let client = (!is_anonymous).then(|| self.client.ip());
        self.permit = Permit::resume(process, scope(&self.ingress), client, self.transport());
    }

    /// `scope` is that of any rule of the route, unless the route is gone.
    pub fn resume_route(&mut self, stats: Arc<RouteStats>, rule: usize, scope: Option<&RuleScope>) {
        self.set_route(stats, rule);
        self.route_permit =
            scope.and_then(|scope| RoutePermit::resume(scope, self.client.ip(), self.transport()));
    }

    /// Whether the peer has to send a PROXY header. Ask before that has been read.
    pub fn is_from_proxy(&self) -> bool {
        self.ingress.settings.proxy_peers.contains(self.client.ip())
    }

    /// Takes a permit. The client behind a proxy is judged later, by [`Self::identify`].
    pub fn admit(&mut self, process: Process<'_>, table: &Table) -> Result<(), Refusal> {
        let client = (!self.is_from_proxy()).then(|| self.client.ip());
        let ingress = scope(&self.ingress);
        let permit =
            Permit::acquire(process, ingress, scopes(table), client, self.transport(), self.accepted)?;
        self.permit = Some(permit);
        Ok(())
    }

    pub fn has_permit(&self) -> bool {
        self.permit.is_some()
    }

    pub fn take_addresses(&mut self, Addresses { client, server }: Addresses) {
        self.client = client;
        self.server = Some(server.into());
    }

    /// Takes the client from a PROXY header, and judges it. A header without addresses stands for the peer.
    pub fn identify(&mut self, addresses: Option<Addresses>, now: Instant) -> Result<(), Refusal> {
        if let Some(addresses) = addresses {
            self.take_addresses(addresses);
        }
        let permit = self.permit.as_mut().ok_or(Refusal::NotAllowed)?;
        permit.identify(scope(&self.ingress), self.client.ip(), now)
    }

    /// Takes the route past its limits, if the process before an upgrade had admitted this client and the rule does too.
    pub fn readmit(&mut self, action: &CompiledAction) -> bool {
        let is_admitted = self.was_admitted && action.scope.admits(self.client.ip());
        if is_admitted {
            self.resume_route(action.route.clone(), action.scope.rule as usize, Some(&action.scope));
        }
        is_admitted
    }

    /// Counts the connection as the route's, though against none of its limits.
    pub fn note_route(&mut self, action: &CompiledAction) {
        self.set_route(action.route.clone(), action.scope.rule as usize);
        // A QUIC session has counted its hello by now, and the metrics show only the bytes of routes.
        if self.protocol == Protocol::Quic {
            self.stats().used().bytes[0].fetch_add(self.bytes[0], Relaxed);
        }
    }

    pub fn acquire_route(
        &mut self,
        action: &CompiledAction,
        process: Process<'_>,
        table: &Table,
        now: Instant,
    ) -> Result<(), Refusal> {
        let permit = RoutePermit::acquire(&action.scope, self.client.ip(), self.transport(), now)?;
        if table.routing.routes.len() > 1 {
            action.scope.limits.respect_reserve(process, scopes(table), self.transport())?;
        }
        self.route_permit = Some(permit);
        Ok(())
    }

    pub fn count_bytes(&mut self, totals: [u64; 2]) {
        self.relayed.take_if(|_| self.protocol == Protocol::Http && totals[1] > 0);
        for (direction, total) in totals.into_iter().enumerate() {
            if total > self.bytes[direction] {
                self.stats().used().bytes[direction].fetch_add(total - self.bytes[direction], Relaxed);
                self.bytes[direction] = total;
            }
        }
    }

    /// `direction` is 0 from the client, and 1 to it.
    pub fn add_bytes(&mut self, direction: usize, bytes: u64) {
        self.bytes[direction] += bytes;
        self.stats().used().bytes[direction].fetch_add(bytes, Relaxed);
    }

    pub fn record(&self, now: Instant) -> Record {
        let age = now - self.accepted;
        let started = Timestamp::now().as_millisecond() - age.as_millis() as i64;
        let failed = self.dials.failures().last().filter(|_| self.endpoint.is_none());
        let backend = self.endpoint.as_ref().map(|endpoint| &endpoint.backend.name);
        let address = self.endpoint.as_ref().map(|endpoint| &endpoint.addr);
        Record {
            time: Timestamp::from_millisecond(started).unwrap_or_default(),
            id: self.id,
            client: self.client,
            ingress: self.ingress.stats.name.clone(),
            protocol: self.protocol,
            sni: self.hello.name.clone(),
            alpn: self.hello.alpn.clone(),
            route: self.route.as_ref().map(|stats| stats.route.clone()),
            rule: self.route.as_ref().map(|_| self.rule as usize),
            deployment_config: backend.or(failed.map(|failed| &failed.deployment_config)).cloned(),
            endpoint: address.or_else(|| failed?.endpoint.as_ref()).cloned(),
            outcome: None,
            reason: None,
            ended_by: None,
            attempts: self.dials.attempts,
            connect_ms: self.endpoint.as_ref().map(|_| self.dials.connect_ms),
            error: self.dials.standing_error(),
            failures: self.dials.failures().to_vec(),
            offloaded: self.is_offloaded,
            bytes_in: self.bytes[0],
            bytes_out: self.bytes[1],
            duration_ms: age.as_millis() as u64,
        }
    }

    pub fn caller(&self, routed: &Routed) -> Caller<'_> {
        let asked = routed.asked(self.hello.name.as_ref());
        Caller { ip: self.client.ip(), asked, http: routed.action.http.clone() }
    }

    pub fn route_name(&self) -> Option<&str> {
        self.route.as_ref().map(|stats| &*stats.route)
    }

    pub fn finish(self, outcome: Outcome) {
        self.stats().add_outcome(outcome);
    }

    fn set_route(&mut self, stats: Arc<RouteStats>, rule: usize) {
        stats.used().active.fetch_add(1, Relaxed);
        self.route = Some(stats);
        self.rule = rule as u32;
    }

    fn transport(&self) -> Transport {
        if self.protocol == Protocol::Quic { Transport::Quic } else { Transport::Tcp }
    }

    fn stats(&self) -> &RouteStats {
        self.route.as_deref().unwrap_or(&self.ingress.stats.unrouted)
    }
}

impl Drop for ConnectionInfo {
    fn drop(&mut self) {
        self.ingress.stats.active.fetch_sub(1, Relaxed);
        if let Some(stats) = &self.route {
            stats.used().active.fetch_sub(1, Relaxed);
        }
    }
}

/// What became of a connection's attempts to reach an endpoint.
#[derive(Default)]
pub struct DialHistory {
    pub attempts: u8,
    pub connect_ms: u32,
    /// No connect has worked since the last failure.
    is_failing: bool,
    #[allow(clippy::box_collection, reason = "most connections have none, and pay for one pointer")]
    failures: Option<Box<Vec<DialFailure>>>,
}

impl DialHistory {
    pub fn note_attempt(&mut self) {
        self.attempts = self.attempts.saturating_add(1);
    }

    pub fn note_connected(&mut self, took: Duration) {
        self.connect_ms = took.as_millis().try_into().unwrap_or(u32::MAX);
        self.is_failing = false;
    }

    pub fn note_failure(&mut self, backend: &Arc<str>, endpoint: Option<&Address>, error: impl ToString) {
        let endpoint = endpoint.cloned();
        let failure =
            DialFailure { deployment_config: backend.clone(), endpoint, error: error.to_string().into() };
        self.failures.get_or_insert_default().push(failure);
        self.is_failing = true;
    }

    /// Says why a dial has ended without trying any endpoint, if it has tried none.
    pub fn note_dead_end(&mut self, pool: &Pool, error: DialError) {
        if self.attempts == 0 {
            self.note_failure(
                &pool.spec.backend.label,
                None,
                pool.lookup_error().unwrap_or_else(|| error.to_string()),
            );
        }
    }

    /// Also counts the connect as a failed one of the endpoint's backend.
    pub fn note_failed_connect(&mut self, endpoint: &Endpoint, error: &io::Error) {
        let is_late = error.kind() == io::ErrorKind::TimedOut;
        let result = if is_late { ConnectResult::Timeout } else { ConnectResult::Error };
        endpoint.backend.add_connect(result, Duration::ZERO);
        self.note_failure(&endpoint.backend.name, Some(&endpoint.addr), error);
    }

    /// Forgets all but this many failures.
    pub fn keep_latest(&mut self, count: usize) {
        if let Some(failures) = &mut self.failures {
            failures.drain(..failures.len().saturating_sub(count));
        }
    }

    pub fn failures(&self) -> &[DialFailure] {
        self.failures.as_deref().map_or(&[], Vec::as_slice)
    }

    pub fn standing_error(&self) -> Option<Arc<str>> {
        self.failures().last().filter(|_| self.is_failing).map(|failure| failure.error.clone())
    }
}

impl From<&Record> for DialHistory {
    fn from(record: &Record) -> Self {
        Self {
            attempts: record.attempts,
            connect_ms: record.connect_ms.unwrap_or(0),
            is_failing: record.error.is_some(),
            failures: (!record.failures.is_empty()).then(|| record.failures.clone().into()),
        }
    }
}

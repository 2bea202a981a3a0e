//! A connection's place within the limits of the process and its ingress, and then of its rule and its route.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::clients::{Client, RATES, Tally};
use super::counts::{Counted, OpenCounts, Transport};
use super::limits::{ConnectionCount, IngressScope, Process};
use super::refusal::Refusal;
use crate::model::Guards;
use crate::sys::task::ticks;

/// The last twentieth of the file limit is kept for routes that hold less than a twentieth.
const RESERVE_PARTS: usize = 20;

/// Counts as one open connection for as long as it lives.
pub struct Permit {
    in_ingress: Counted,
    process: ConnectionCount,
}

impl Permit {
    /// Admits a connection to `scope`, which is one of `all`. `client` is `None` behind a proxy
    /// that has yet to name it, and [`Self::identify`] judges it then.
    ///
    /// A limit may be passed by as many connections as are pending, and the caller then evicts those.
    pub fn acquire<'a>(
        process: Process<'_>,
        scope: IngressScope<'_>,
        all: impl Iterator<Item = IngressScope<'a>>,
        client: Option<IpAddr>,
        transport: Transport,
        now: Instant,
    ) -> Result<Self, Refusal> {
        // The client is judged first, so that one who is refused never causes an eviction.
        let client = client.map(|ip| scope.judge(ip, transport, now, Tally::Count)).transpose()?;
        let per_client = client.zip(scope.settings.guards.max_connections_per_client);
        let (in_ingress, in_scope) =
            scope.limits.open.add(transport, per_client).ok_or(Refusal::ClientLimit)?;
        let in_process = process.open.fetch_add(1, Relaxed) + 1;
        let permit = Self { in_ingress, process: process.open.clone() };
        fit(process, scope, all, transport, in_scope, in_process).map(|()| permit)
    }

    /// What [`Self::acquire`] would say now. It counts nothing.
    pub fn peek<'a>(
        process: Process<'_>,
        scope: IngressScope<'_>,
        all: impl Iterator<Item = IngressScope<'a>>,
        ip: IpAddr,
        transport: Transport,
        now: Instant,
    ) -> Result<(), Refusal> {
        let client = scope.judge(ip, transport, now, Tally::Peek)?;
        let open = &scope.limits.open;
        let per_client = scope.settings.guards.max_connections_per_client;
        if per_client.is_some_and(|limit| open.of_client(client, transport) >= limit) {
            return Err(Refusal::ClientLimit);
        }
        fit(process, scope, all, transport, open.of(transport) + 1, process.open.load(Relaxed) + 1)
    }

    /// Counts a connection that another process has admitted, whatever the limits say.
    pub fn resume(
        process: Process<'_>,
        scope: IngressScope<'_>,
        client: Option<IpAddr>,
        transport: Transport,
    ) -> Option<Self> {
        let client = client.filter(|_| scope.settings.guards.max_connections_per_client.is_some());
        let (in_ingress, _) = scope.limits.open.add(transport, client.map(|ip| (ip.into(), usize::MAX)))?;
        process.open.fetch_add(1, Relaxed);
        Some(Self { in_ingress, process: process.open.clone() })
    }

    /// Judges the client that a proxy has named, which only TCP can do. `scope` is the one that gave this permit.
    pub fn identify(&mut self, scope: IngressScope<'_>, ip: IpAddr, now: Instant) -> Result<(), Refusal> {
        let client = scope.judge(ip, Transport::Tcp, now, Tally::Count)?;
        match scope.settings.guards.max_connections_per_client {
            Some(limit) if !self.in_ingress.assign(client, limit) => Err(Refusal::ClientLimit),
            _ => Ok(()),
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.process.fetch_sub(1, Relaxed);
    }
}

/// The counts of one route, which all its rules are held against. They carry over reloads.
#[derive(Default)]
pub struct RouteLimits {
    open: OpenCounts,
}

impl RouteLimits {
    pub fn is_in_use(&self) -> bool {
        self.open.total() > 0
    }

    /// Refuses a large route the room that is kept for small ones. Pending hellos take none, since they give way.
    /// The connection that asks has been counted.
    pub fn respect_reserve<'a>(
        &self,
        process: Process<'_>,
        all: impl Iterator<Item = IngressScope<'a>>,
        transport: Transport,
    ) -> Result<(), Refusal> {
        let reserve = process.limit / RESERVE_PARTS;
        let excess = process.open.load(Relaxed).saturating_sub(process.limit - reserve);
        let pending = || all.map(|scope| scope.limits.pending.load(Relaxed)).sum();
        let held = match transport {
            Transport::Tcp => self.open.of(Transport::Tcp),
            Transport::Quic => self.open.total(),
        };
        if reserve > 0 && excess > 0 && held > reserve && excess > pending() {
            return Err(Refusal::Reserve);
        }
        Ok(())
    }
}

/// A rule as admission sees it.
#[derive(Clone)]
pub struct RuleScope {
    pub rule: u32,
    pub guards: Option<Arc<Guards>>,
    pub limits: Arc<RouteLimits>,
    /// Whether any rule of the route has `maxConnectionsPerClient`.
    pub counts_clients: bool,
    /// The scope of the Gateway's listener, if the rule is behind one that has settings.
    pub outer: Option<Arc<RuleScope>>,
}

impl RuleScope {
    pub fn admits(&self, client: IpAddr) -> bool {
        self.guards.as_ref().is_none_or(|guards| guards.admits(client))
    }

    /// Applies `allow`, `deny` and `maxRatePerClient`.
    fn judge(&self, ip: IpAddr, transport: Transport, now: Instant, tally: Tally) -> Result<Client, Refusal> {
        let client = Client::from(ip);
        let key = (Arc::as_ptr(&self.limits), self.rule, client, transport);
        match self.guards.as_ref().and_then(|guards| guards.max_rate_per_client) {
            _ if self.guards.as_deref() == Some(&Guards::closed()) => Err(Refusal::RuleRefuses),
            _ if !self.admits(ip) => Err(Refusal::NotAllowedByRule),
            Some(rate) if !RATES.admits(key, rate, ticks(now), tally) => Err(Refusal::RuleClientRate),
            _ => Ok(client),
        }
    }

    /// Counts a connection, and also gives how many the route has with it. `None` if the client has `per_client` already.
    fn count(&self, client: Client, transport: Transport, per_client: usize) -> Option<(Counted, usize)> {
        self.limits.open.add(transport, self.counts_clients.then_some((client, per_client)))
    }
}

/// Counts as one of a route's open connections for as long as it lives.
pub struct RoutePermit {
    _in_route: Counted,
    _outer: Option<Box<RoutePermit>>,
}

impl RoutePermit {
    pub fn acquire(
        scope: &RuleScope,
        ip: IpAddr,
        transport: Transport,
        now: Instant,
    ) -> Result<Self, Refusal> {
        let guards = scope.guards.as_deref();
        let client = scope.judge(ip, transport, now, Tally::Count)?;
        let per_client = guards.and_then(|guards| guards.max_connections_per_client).unwrap_or(usize::MAX);
        let (in_route, open) = scope.count(client, transport, per_client).ok_or(Refusal::RuleClientLimit)?;
        let outer = scope.outer.as_ref().map(|outer| Self::acquire(outer, ip, transport, now)).transpose()?;
        match guards.and_then(|guards| guards.max_connections) {
            Some(limit) if open > limit => Err(Refusal::RuleLimit),
            _ => Ok(Self { _in_route: in_route, _outer: outer.map(Box::new) }),
        }
    }

    /// What [`Self::acquire`] would say now. It counts nothing.
    pub fn peek(scope: &RuleScope, ip: IpAddr, transport: Transport, now: Instant) -> Result<(), Refusal> {
        if let Some(outer) = &scope.outer {
            Self::peek(outer, ip, transport, now)?;
        }
        let client = scope.judge(ip, transport, now, Tally::Peek)?;
        let Some(guards) = &scope.guards else { return Ok(()) };
        let open = &scope.limits.open;
        if guards.max_connections_per_client.is_some_and(|limit| open.of_client(client, transport) >= limit) {
            Err(Refusal::RuleClientLimit)
        } else if guards.max_connections.is_some_and(|limit| open.of(transport) >= limit) {
            Err(Refusal::RuleLimit)
        } else {
            Ok(())
        }
    }

    /// Counts a connection that another process has admitted, whatever the limits say.
    pub fn resume(scope: &RuleScope, ip: IpAddr, transport: Transport) -> Option<Self> {
        let (in_route, _) = scope.count(ip.into(), transport, usize::MAX)?;
        let outer = scope.outer.as_ref().and_then(|outer| Self::resume(outer, ip, transport));
        Some(Self { _in_route: in_route, _outer: outer.map(Box::new) })
    }
}

/// Whether these many connections are within the limits, once the pending ones have given way. Both numbers include
/// the newcomer, and `in_scope` counts only its transport.
fn fit<'a>(
    process: Process<'_>,
    scope: IngressScope<'_>,
    all: impl Iterator<Item = IngressScope<'a>>,
    transport: Transport,
    in_scope: usize,
    in_process: usize,
) -> Result<(), Refusal> {
    let pending = |scope: IngressScope<'_>| scope.limits.pending.load(Relaxed);
    let giving_way = if transport == Transport::Tcp { pending(scope) } else { 0 };
    if scope.excess(in_scope) > giving_way {
        return Err(Refusal::IngressLimit);
    }
    match transport {
        Transport::Tcp => {
            let fits = in_process <= process.limit || in_process - process.limit <= all.map(pending).sum();
            if fits { Ok(()) } else { Err(Refusal::FileLimit) }
        }
        // Descriptors can't be counted apart, so the sessions leave as much room free as they take.
        Transport::Quic => {
            let mut needed = in_process + in_scope;
            let mut room = process.limit;
            for other in all {
                room += pending(other);
                if !Arc::ptr_eq(other.limits, scope.limits) {
                    needed += other.limits.open.of(Transport::Quic);
                }
            }
            if needed <= room { Ok(()) } else { Err(Refusal::QuicShare) }
        }
    }
}

//! A connection's place within the limits of the process and its ingress, and then of its rule and its route.

use std::net::IpAddr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::clients::{Client, ClientCounts, RATES, Tally};
use super::limits::{ConnectionCount, IngressScope, Limits, Process};
use super::refusal::Refusal;
use crate::model::Guards;
use crate::sys::task::ticks;

/// The last twentieth of the file limit is kept for routes that hold less than a twentieth.
const RESERVE_PARTS: usize = 20;

/// Counts as one open connection for as long as it lives.
pub struct Permit {
    limits: Arc<Limits>,
    process: ConnectionCount,
    client: Option<Client>,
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
        now: Instant,
    ) -> Result<Self, Refusal> {
        // The client is judged first, so that one who is refused never causes an eviction.
        let client = client.map(|ip| count_client(scope, ip, now)).transpose()?.flatten();
        let in_scope = scope.limits.open.fetch_add(1, Relaxed) + 1;
        let in_process = process.open.fetch_add(1, Relaxed) + 1;
        let permit = Self { limits: scope.limits.clone(), process: process.open.clone(), client };
        fit(process, scope, all, in_scope, in_process).map(|()| permit)
    }

    /// What [`Self::acquire`] would say now. It counts nothing.
    pub fn peek<'a>(
        process: Process<'_>,
        scope: IngressScope<'_>,
        all: impl Iterator<Item = IngressScope<'a>>,
        ip: IpAddr,
        now: Instant,
    ) -> Result<(), Refusal> {
        let client = scope.judge(ip, now, Tally::Peek)?;
        let of_client = || scope.limits.clients.count(client);
        if scope.settings.guards.max_connections_per_client.is_some_and(|limit| of_client() >= limit) {
            return Err(Refusal::ClientLimit);
        }
        fit(process, scope, all, scope.limits.open.load(Relaxed) + 1, process.open.load(Relaxed) + 1)
    }

    /// Counts a connection that another process has admitted, whatever the limits say.
    pub fn resume(process: Process<'_>, scope: IngressScope<'_>, client: Option<IpAddr>) -> Self {
        let client = client.map(Client::from).filter(|client| {
            scope.settings.guards.max_connections_per_client.is_some()
                && scope.limits.clients.try_add(*client, usize::MAX)
        });
        scope.limits.open.fetch_add(1, Relaxed);
        process.open.fetch_add(1, Relaxed);
        Self { limits: scope.limits.clone(), process: process.open.clone(), client }
    }

    /// Judges the client that a proxy has named. `scope` is the one that gave this permit.
    pub fn identify(&mut self, scope: IngressScope<'_>, client: IpAddr, now: Instant) -> Result<(), Refusal> {
        self.release_client();
        self.client = count_client(scope, client, now)?;
        Ok(())
    }

    fn release_client(&mut self) {
        if let Some(client) = self.client.take() {
            self.limits.clients.remove(client);
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.release_client();
        self.limits.open.fetch_sub(1, Relaxed);
        self.process.fetch_sub(1, Relaxed);
    }
}

/// The counts of one route, which all its rules are held against. They carry over reloads.
#[derive(Default)]
pub struct RouteLimits {
    open: AtomicUsize,
    clients: OnceLock<Box<ClientCounts>>,
}

impl RouteLimits {
    pub fn is_in_use(&self) -> bool {
        self.open.load(Relaxed) > 0
    }
}

/// A rule as admission sees it.
#[derive(Clone)]
pub struct RuleScope {
    pub rule: usize,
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
    fn judge(&self, ip: IpAddr, now: Instant, tally: Tally) -> Result<Client, Refusal> {
        let client = Client::from(ip);
        let key = (Arc::as_ptr(&self.limits), self.rule, client);
        match self.guards.as_ref().and_then(|guards| guards.max_rate_per_client) {
            _ if !self.admits(ip) => Err(Refusal::NotAllowedByRule),
            Some(rate) if !RATES.admits(key, rate, ticks(now), tally) => Err(Refusal::RuleClientRate),
            _ => Ok(client),
        }
    }
}

/// Counts as one of a route's open connections for as long as it lives.
pub struct RoutePermit {
    limits: Arc<RouteLimits>,
    client: Option<Client>,
    outer: Option<Box<RoutePermit>>,
}

impl RoutePermit {
    pub fn acquire(scope: &RuleScope, ip: IpAddr, now: Instant) -> Result<Self, Refusal> {
        let guards = scope.guards.as_deref();
        let client = scope.judge(ip, now, Tally::Count)?;
        let per_client = guards.and_then(|guards| guards.max_connections_per_client).unwrap_or(usize::MAX);
        let (mut permit, before) = Self::count(scope, client, per_client).ok_or(Refusal::RuleClientLimit)?;
        permit.outer =
            scope.outer.as_ref().map(|outer| Self::acquire(outer, ip, now).map(Box::new)).transpose()?;
        match guards.and_then(|guards| guards.max_connections) {
            Some(limit) if before >= limit => Err(Refusal::RuleLimit),
            _ => Ok(permit),
        }
    }

    /// What [`Self::acquire`] would say now. It counts nothing.
    pub fn peek(scope: &RuleScope, ip: IpAddr, now: Instant) -> Result<(), Refusal> {
        if let Some(outer) = &scope.outer {
            Self::peek(outer, ip, now)?;
        }
        let client = scope.judge(ip, now, Tally::Peek)?;
        let Some(guards) = &scope.guards else { return Ok(()) };
        let of_client = || scope.limits.clients.get().map_or(0, |clients| clients.count(client));
        if guards.max_connections_per_client.is_some_and(|limit| of_client() >= limit) {
            Err(Refusal::RuleClientLimit)
        } else if guards.max_connections.is_some_and(|limit| scope.limits.open.load(Relaxed) >= limit) {
            Err(Refusal::RuleLimit)
        } else {
            Ok(())
        }
    }

    /// Counts a connection that another process has admitted, whatever the limits say.
    pub fn resume(scope: &RuleScope, ip: IpAddr) -> Option<Self> {
        let (mut permit, _) = Self::count(scope, ip.into(), usize::MAX)?;
        permit.outer = scope.outer.as_ref().and_then(|outer| Self::resume(outer, ip)).map(Box::new);
        Some(permit)
    }

    /// Counts a connection, and also gives how many the route had before. `None` if the client has `per_client` already.
    fn count(scope: &RuleScope, client: Client, per_client: usize) -> Option<(Self, usize)> {
        if scope.counts_clients
            && !scope.limits.clients.get_or_init(|| ClientCounts::new().into()).try_add(client, per_client)
        {
            return None;
        }
        let before = scope.limits.open.fetch_add(1, Relaxed);
        let client = scope.counts_clients.then_some(client);
        Some((Self { outer: None, limits: scope.limits.clone(), client }, before))
    }

    /// Refuses a large route the room that is kept for small ones. Pending hellos take none, since they give way.
    pub fn respect_reserve<'a>(
        &self,
        process: Process<'_>,
        all: impl Iterator<Item = IngressScope<'a>>,
    ) -> Result<(), Refusal> {
        let reserve = process.limit / RESERVE_PARTS;
        let excess = process.open.load(Relaxed).saturating_sub(process.limit - reserve);
        let pending = || all.map(|scope| scope.limits.pending.load(Relaxed)).sum();
        if reserve > 0 && excess > 0 && self.limits.open.load(Relaxed) > reserve && excess > pending() {
            return Err(Refusal::Reserve);
        }
        Ok(())
    }
}

impl Drop for RoutePermit {
    fn drop(&mut self) {
        if let Some((client, clients)) = self.client.zip(self.limits.clients.get()) {
            clients.remove(client);
        }
        self.limits.open.fetch_sub(1, Relaxed);
    }
}

/// Applies the guards on clients, and gives the client if it has been counted.
fn count_client(scope: IngressScope<'_>, ip: IpAddr, now: Instant) -> Result<Option<Client>, Refusal> {
    let client = scope.judge(ip, now, Tally::Count)?;
    let Some(limit) = scope.settings.guards.max_connections_per_client else { return Ok(None) };
    if scope.limits.clients.try_add(client, limit) { Ok(Some(client)) } else { Err(Refusal::ClientLimit) }
}

/// Whether these many connections are within the limits, once the pending ones have given way.
fn fit<'a>(
    process: Process<'_>,
    scope: IngressScope<'_>,
    all: impl Iterator<Item = IngressScope<'a>>,
    in_scope: usize,
    in_process: usize,
) -> Result<(), Refusal> {
    let pending = |scope: IngressScope<'_>| scope.limits.pending.load(Relaxed);
    if scope.excess(in_scope) > pending(scope) {
        return Err(Refusal::IngressLimit);
    }
    if in_process > process.limit && in_process - process.limit > all.map(pending).sum() {
        return Err(Refusal::FileLimit);
    }
    Ok(())
}

//! A connection's place within the limits of its rule and its route.

use std::net::IpAddr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::clients::{Client, ClientCounts};
use super::limits::{IngressScope, Process};
use super::rates::RATES;
use super::refusal::Refusal;
use crate::model::Guards;
use crate::sys::task::ticks;

/// The last twentieth of the file limit is kept for routes that hold less than a twentieth.
const RESERVE_PARTS: usize = 20;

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
        let client = Client::from(ip);
        if !scope.admits(ip) {
            return Err(Refusal::NotAllowedByRule);
        }
        if let Some(rate) = guards.and_then(|guards| guards.max_rate_per_client)
            && !RATES.try_add((Arc::as_ptr(&scope.limits), scope.rule, client), rate, ticks(now))
        {
            return Err(Refusal::RuleClientRate);
        }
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
        let (Some(guards), client) = (scope.guards.as_deref(), Client::from(ip)) else { return Ok(()) };
        let key = (Arc::as_ptr(&scope.limits), scope.rule, client);
        let of_client = || scope.limits.clients.get().map_or(0, |clients| clients.count(client));
        if !guards.admits(ip) {
            Err(Refusal::NotAllowedByRule)
        } else if guards.max_rate_per_client.is_some_and(|rate| !RATES.has_room(key, rate, ticks(now))) {
            Err(Refusal::RuleClientRate)
        } else if guards.max_connections_per_client.is_some_and(|limit| of_client() >= limit) {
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

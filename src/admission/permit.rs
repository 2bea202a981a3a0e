//! A connection's place within the limits.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::clients::Client;
use super::limits::{ConnectionCount, IngressScope, Limits, Process};
use super::rates::RATES;
use super::refusal::Refusal;
use crate::sys::task::ticks;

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
        let guards = &scope.settings.guards;
        let client = Client::from(ip);
        if !guards.admits(ip) {
            return Err(Refusal::NotAllowed);
        }
        let key = (Arc::as_ptr(scope.limits), client);
        if guards.max_rate_per_client.is_some_and(|rate| !RATES.has_room(key, rate, ticks(now))) {
            return Err(Refusal::ClientRate);
        }
        if guards.max_connections_per_client.is_some_and(|limit| scope.limits.clients.count(client) >= limit)
        {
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

/// Applies the guards on clients, and gives the client if it has been counted.
fn count_client(scope: IngressScope<'_>, ip: IpAddr, now: Instant) -> Result<Option<Client>, Refusal> {
    if !scope.settings.guards.admits(ip) {
        return Err(Refusal::NotAllowed);
    }
    let client = Client::from(ip);
    if let Some(rate) = scope.settings.guards.max_rate_per_client
        && !RATES.try_add((Arc::as_ptr(scope.limits), client), rate, ticks(now))
    {
        return Err(Refusal::ClientRate);
    }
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

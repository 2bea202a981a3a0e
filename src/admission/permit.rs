//! A connection's place within the limits.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::clients::Client;
use super::limits::{ConnectionCount, Limits, Process, Scope};
use super::refusal::Refusal;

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
        scope: Scope<'_>,
        all: impl Iterator<Item = Scope<'a>>,
        client: Option<IpAddr>,
    ) -> Result<Self, Refusal> {
        // The client is judged first, so that one who is refused never causes an eviction.
        let client = client.map(|ip| count_client(scope, ip)).transpose()?.flatten();
        let in_scope = scope.limits.open.fetch_add(1, Relaxed) + 1;
        let in_process = process.open.fetch_add(1, Relaxed) + 1;
        let permit = Self { limits: scope.limits.clone(), process: process.open.clone(), client };

        let pending = |scope: Scope<'_>| scope.limits.pending.load(Relaxed);
        if scope.excess(in_scope) > pending(scope) {
            return Err(Refusal::IngressLimit);
        }
        if in_process > process.limit && in_process - process.limit > all.map(pending).sum() {
            return Err(Refusal::FileLimit);
        }
        Ok(permit)
    }

    /// Judges the client that a proxy has named. `scope` is the one that gave this permit.
    pub fn identify(&mut self, scope: Scope<'_>, client: IpAddr) -> Result<(), Refusal> {
        self.release_client();
        self.client = count_client(scope, client)?;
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
fn count_client(scope: Scope<'_>, ip: IpAddr) -> Result<Option<Client>, Refusal> {
    if !scope.settings.admits(ip) {
        return Err(Refusal::NotAllowed);
    }
    let Some(limit) = scope.settings.max_connections_per_client else { return Ok(None) };
    let client = Client::from(ip);
    if scope.limits.clients.try_add(client, limit) { Ok(Some(client)) } else { Err(Refusal::ClientLimit) }
}

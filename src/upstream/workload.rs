//! The endpoints behind a Domain's host: those that the reconciler probes, and those that it has let traffic go to.

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use tokio::sync::Notify;

use super::pool::Pool;
use crate::model::{Address, Hostname, ObjectId, ProxyVersion};
use crate::sys::task::notified_until;

pub struct Workload {
    host: Hostname,
    pools: Vec<(Arc<Pool>, ClientOffer)>,
    /// Only where mTLS is enforced.
    allowlist: Option<Arc<Allowlist>>,
}

/// What the clients that reach an endpoint may send first.
#[derive(Clone, PartialEq, Hash)]
pub struct ClientOffer {
    /// Clients may begin with PostgreSQL's preamble.
    pub postgres: bool,
    /// Clients offer one of these ALPN ids, unless there are none.
    pub alpn: Arc<[Arc<str>]>,
}

/// An address to probe.
#[derive(Clone, PartialEq, Hash)]
pub struct ProbeTarget {
    pub addr: Address,
    pub backend: ObjectId,
    pub proxy: Option<ProxyVersion>,
    pub offer: ClientOffer,
    /// A change in this makes an endpoint worth another look: it may have been restarted as something else.
    resting: bool,
}

impl Workload {
    pub fn new(
        host: Hostname,
        pools: Vec<(Arc<Pool>, ClientOffer)>,
        allowlist: Option<Arc<Allowlist>>,
    ) -> Self {
        Self { host, pools, allowlist }
    }

    /// What was proven under one name says nothing of another.
    pub fn allowlist_for(&self, host: &Hostname) -> Option<Arc<Allowlist>> {
        self.allowlist.clone().filter(|_| self.host == *host)
    }

    /// Its host and that host's allowlist, if mTLS is enforced.
    pub fn enforced(&self) -> Option<(&Hostname, &Allowlist)> {
        Some((&self.host, self.allowlist.as_deref()?))
    }

    pub fn endpoints(&self) -> Vec<ProbeTarget> {
        let mut targets = Vec::new();
        for (pool, offer) in &self.pools {
            for member in pool.members.load().list.iter().filter(|member| !member.is_draining) {
                targets.push(ProbeTarget {
                    addr: member.endpoint.addr.clone(),
                    backend: pool.spec.backend.id.clone(),
                    offer: offer.clone(),
                    proxy: pool.spec.backend.proxy_protocol,
                    resting: member.endpoint.is_resting(),
                });
            }
        }
        // Where several rules lead to an endpoint, the one that lets in the most kinds of client counts.
        targets.sort_by_key(|target| {
            (target.addr.clone(), !target.offer.postgres, !target.offer.alpn.is_empty())
        });
        targets.dedup_by(|a, b| a.addr == b.addr);
        targets
    }

    pub fn is_resolving(&self) -> bool {
        self.pools.iter().any(|(pool, _)| pool.members.load().resolving)
    }

    /// Whether traffic is waiting to be told where it may go.
    pub fn awaits_verdict(&self) -> bool {
        self.allowlist.as_ref().is_some_and(|allowlist| allowlist.is_undecided()) && !self.is_resolving()
    }

    /// Lets the host's traffic go to these endpoints and no others, if mTLS is enforced.
    pub fn admit(&self, proven: Vec<Address>) {
        if let Some(allowlist) = &self.allowlist {
            allowlist.admit(proven);
        }
    }
}

/// The endpoints that may have one host's traffic, where mTLS is enforced. It admits none until the first probes have ended.
#[derive(Default)]
pub struct Allowlist {
    /// Sorted.
    proven: ArcSwapOption<Vec<Address>>,
    changes: Notify,
}

impl Allowlist {
    pub fn closed() -> Self {
        Self { proven: ArcSwapOption::from_pointee(Vec::new()), changes: Notify::new() }
    }

    pub fn admit(&self, mut proven: Vec<Address>) {
        proven.sort();
        self.proven.store(Some(Arc::new(proven)));
        self.changes.notify_waiters();
    }

    pub fn proven(&self) -> Option<Vec<Address>> {
        self.proven.load().as_deref().cloned()
    }

    /// Takes the verdict of the process before this one, unless this one's probes have ended.
    pub fn inherit(&self, proven: Vec<Address>) {
        self.proven.compare_and_swap(&None::<Arc<_>>, Some(Arc::new(proven)));
        self.changes.notify_waiters();
    }

    pub fn is_undecided(&self) -> bool {
        self.proven.load().is_none()
    }

    /// Ends once [`Self::is_undecided`] is false.
    pub(super) async fn decided(self: Arc<Self>) {
        notified_until(&self.changes, || !self.is_undecided()).await;
    }

    pub fn admits(&self, endpoint: &Address) -> bool {
        self.proven.load().as_ref().is_some_and(|proven| proven.binary_search(endpoint).is_ok())
    }
}

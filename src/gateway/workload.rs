//! What stands behind a Domain's host, as the reconciler sees it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use crate::hostname::Hostname;
use crate::model::ProxyVersion;
use crate::upstream::{Gate, Pool};

pub struct Workload {
    pub(super) host: Hostname,
    pub(super) pools: Vec<Arc<Pool>>,
    /// With enforced mTLS.
    pub(super) gate: Option<Arc<Gate>>,
}

/// An address to probe.
#[derive(Clone, Copy, PartialEq, Hash)]
pub struct ProbeTarget {
    pub addr: SocketAddr,
    pub proxy: Option<ProxyVersion>,
    /// A change in this makes an endpoint worth another look: it may have been restarted as something else.
    resting: bool,
}

impl Workload {
    pub fn endpoints(&self) -> Vec<ProbeTarget> {
        let (mut targets, now) = (Vec::new(), Instant::now());
        for pool in &self.pools {
            targets.extend(pool.members.load().list.iter().map(|member| ProbeTarget {
                addr: member.endpoint.addr,
                proxy: pool.spec.backend.proxy_protocol,
                resting: member.endpoint.is_resting(now),
            }));
        }
        targets.sort_by_key(|target| target.addr);
        targets.dedup_by_key(|target| target.addr);
        targets
    }

    pub fn is_resolving(&self) -> bool {
        self.pools.iter().any(|pool| pool.members.load().resolving)
    }

    /// Whether traffic is waiting to be told where it may go.
    pub fn awaits_verdict(&self) -> bool {
        self.gate.as_ref().is_some_and(|gate| gate.is_undecided()) && !self.is_resolving()
    }

    /// Lets the host's traffic go to these endpoints and no others, if mTLS is enforced.
    pub fn admit(&self, proven: Vec<SocketAddr>) {
        self.gate.iter().for_each(|gate| gate.admit(proven.clone()));
    }
}

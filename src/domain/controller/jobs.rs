//! The background jobs of Domain controllers, and the limits that they share.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::{Mutex, Semaphore, watch};
use tokio::task::JoinSet;

use crate::domain::delivery::{self, DeliveryError};
use crate::domain::issuer::{IssueError, IssueJob, Issuer};
use crate::domain::observe::Observer;
use crate::domain::probe;
use crate::domain::reconcile::{CertificateKind, ProbeError, Probes};
use crate::domain::store::StoreKey;
use crate::model::Domain;
use crate::model::hostname::Hostname;
use crate::pki::Certificate;
use crate::sys;
use crate::upstream::ProbeTarget;
use crate::upstream::budget::Budget;

/// A probe takes under a millisecond of CPU.
const PROBES_PER_SECOND: u32 = 500;
const LOCAL_JOBS_AT_ONCE: usize = 8;
const SHORTAGE_PAUSE: Duration = Duration::from_secs(1);

/// What all Domain controllers share.
pub struct DomainContext {
    pub observer: Observer,
    /// Signals whenever a status changes.
    pub changes: watch::Sender<()>,
    probes: Budget,
    /// Bounds the jobs that write to the store or run a program.
    local_jobs: Semaphore,
    platform: Mutex<()>,
}

impl DomainContext {
    pub fn new(observer: Observer) -> Self {
        Self {
            observer,
            changes: watch::Sender::new(()),
            probes: Budget::new(PROBES_PER_SECOND),
            local_jobs: Semaphore::new(LOCAL_JOBS_AT_ONCE),
            platform: Mutex::default(),
        }
    }

    pub async fn issue(&self, domain: &Domain, job: IssueJob) -> Result<(), IssueError> {
        let store = self.observer.store.clone();
        if matches!(job.issuer, Issuer::Acme(..)) {
            return job.run(store).await;
        }
        let lock = self.lock_if_shared(&job.slot).await;
        // Another Domain may have just replaced the shared certificate.
        let current_job = || self.observer.observe(domain, CertificateKind::Certificate).1;
        if lock.is_some() && current_job().is_none_or(|now| now.predecessors != job.predecessors) {
            return Ok(());
        }
        let _permit = self.local_jobs.acquire().await;
        job.run(store).await
    }

    pub async fn deliver(
        &self,
        domain: &Domain,
        kind: CertificateKind,
        certificate: Certificate,
    ) -> Result<(), DeliveryError> {
        let slot = self.observer.slot(domain, kind);
        let _lock = self.lock_if_shared(&slot).await;
        let _permit = self.local_jobs.acquire().await;
        delivery::deliver(&self.observer, domain, slot, certificate).await
    }

    pub async fn probe(self: Arc<Self>, targets: &ProbeRound) -> Probes {
        let at = Timestamp::now();
        let mut probes = JoinSet::new();
        for target in targets.endpoints.clone() {
            let context = self.clone();
            let host = targets.host.clone();
            let enforced = targets.enforced;
            probes.spawn(async move {
                let _permit = context.probes.acquire(&target.backend, 1).await;
                loop {
                    match probe::probe(&target, &host, enforced).await {
                        // Our own shortage says nothing of the endpoint.
                        Err(error) if sys::is_shortage(&error) => tokio::time::sleep(SHORTAGE_PAUSE).await,
                        result => return (target.addr, result.map_err(ProbeError::from)),
                    }
                }
            });
        }
        let mut results = probes.join_all().await;
        results.sort_by(|(a, _), (b, _)| a.cmp(b));
        Probes { at, results }
    }

    /// Only the platform's slot is written by more than one controller.
    async fn lock_if_shared(&self, slot: &StoreKey) -> Option<tokio::sync::MutexGuard<'_, ()>> {
        if *slot == StoreKey::Platform { Some(self.platform.lock().await) } else { None }
    }
}

/// The endpoints to probe, and the settings to probe them with.
#[derive(Clone, PartialEq)]
pub struct ProbeRound {
    pub host: Hostname,
    pub enforced: bool,
    pub endpoints: Vec<ProbeTarget>,
}

impl ProbeRound {
    pub fn are_for(&self, domain: &Domain) -> bool {
        self.host == domain.host && self.enforced == domain.mtls
    }
}

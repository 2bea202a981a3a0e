//! The background jobs of Domain controllers (issuance, delivery and probes), and the limits that they share.

use std::io;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::sync::{Mutex, MutexGuard, Semaphore, watch};
use tokio::task::JoinSet;

use super::issuer::{IssueError, IssueJob, Issuer};
use super::observe::Observer;
use super::probe;
use super::reconcile::{CertificateKind, Probes};
use super::store::{Annotation, CERTIFICATE, Slot, StoreKey};
use crate::model::{Domain, Hostname, Shown};
use crate::pki::Certificate;
use crate::sys;
use crate::upstream::ProbeTarget;
use crate::upstream::budget::Budget;

/// A probe takes under a millisecond of CPU.
const PROBES_PER_SECOND: u32 = 500;
const LOCAL_JOBS_AT_ONCE: usize = 8;
const SHORTAGE_PAUSE: Duration = Duration::from_secs(1);
const PROGRAM_DEADLINE: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum DeliveryError {
    #[error("can't copy the platform's certificate and key: {0}")]
    Copy(io::Error),
    #[error(transparent)]
    Record(io::Error),
    #[error("`--on-certificate` can't be started: {0}")]
    Start(io::Error),
    #[error("`--on-certificate` ended with {0}")]
    Failed(ExitStatus),
    #[error("`--on-certificate` was lost: {0}")]
    Wait(io::Error),
    #[error("`--on-certificate` took more than {:?}", PROGRAM_DEADLINE)]
    TimedOut,
}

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
        if matches!(job.issuer, Issuer::Acme(..)) {
            return job.run().await;
        }
        let lock = self.lock_if_shared(&job.slot).await;
        // Another Domain may have just replaced the shared certificate.
        let current_job = || self.observer.observe(domain, CertificateKind::Certificate).1;
        if lock.is_some() && current_job().is_none_or(|now| now.predecessors != job.predecessors) {
            return Ok(());
        }
        let _permit = self.local_jobs.acquire().await;
        job.run().await
    }

    pub fn awaits_delivery(&self, domain: &Domain, slot: &Slot, certificate: &Certificate) -> bool {
        if slot.key == StoreKey::Platform && slot.store.copies_platform_certificate() {
            let files = slot.store.read(&StoreKey::Certificate(domain.name.clone())).unwrap_or_default();
            let copy = files.get(CERTIFICATE).and_then(|chain| Certificate::from_pem(chain).ok());
            return copy.is_none_or(|copy| copy.fingerprint != certificate.fingerprint);
        }
        let delivered = || slot.note(Annotation::Delivered).ok().flatten();
        self.observer.settings.on_certificate.is_some()
            && delivered().as_deref() != Some(certificate.fingerprint.as_str().as_bytes())
    }

    /// Gives a stored certificate and key to their workload: by `--on-certificate`, or as a copy.
    pub async fn deliver(
        &self,
        domain: &Domain,
        kind: CertificateKind,
        certificate: Certificate,
    ) -> Result<(), DeliveryError> {
        let slot = self.observer.slot(domain, kind);
        let _lock = self.lock_if_shared(&slot).await;
        let _permit = self.local_jobs.acquire().await;
        // The platform's certificate is shared, and another Domain may have just done this.
        if !self.awaits_delivery(domain, &slot, &certificate) {
            return Ok(());
        }
        let Some(program) = &self.observer.settings.on_certificate else {
            let own = StoreKey::Certificate(domain.name.clone());
            let copied = slot.change(move |store, key| store.write(&own, store.read(key)?));
            return copied.await.map_err(DeliveryError::Copy);
        };
        run_program(program, &slot.place()).await?;
        let note = certificate.fingerprint.as_str().into();
        slot.set_note(Annotation::Delivered, Some(note)).await.map_err(DeliveryError::Record)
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
                let result = loop {
                    match probe::probe(&target, &host, enforced).await {
                        // Our own shortage says nothing of the endpoint.
                        Err(error) if sys::is_shortage(&error) => tokio::time::sleep(SHORTAGE_PAUSE).await,
                        result => break result,
                    }
                };
                (target.addr, result.map_err(|error| Shown(&error.to_string()).to_string()))
            });
        }
        let mut results = probes.join_all().await;
        results.sort_by(|(a, _), (b, _)| a.cmp(b));
        Probes { at, results }
    }

    /// Only the platform's slot is written by more than one controller.
    async fn lock_if_shared(&self, slot: &Slot) -> Option<MutexGuard<'_, ()>> {
        if slot.key == StoreKey::Platform { Some(self.platform.lock().await) } else { None }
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

/// What the program prints joins our log, and stays out of an access log on standard output.
async fn run_program(program: &Path, folder: &str) -> Result<(), DeliveryError> {
    let mut command = tokio::process::Command::new(program);
    command.arg(folder).stdin(Stdio::null()).stdout(io::stderr()).process_group(0).kill_on_drop(true);
    let mut child = command.spawn().map_err(DeliveryError::Start)?;
    match tokio::time::timeout(PROGRAM_DEADLINE, child.wait()).await {
        Ok(Ok(status)) if status.success() => Ok(()),
        Ok(Ok(status)) => Err(DeliveryError::Failed(status)),
        Ok(Err(error)) => Err(DeliveryError::Wait(error)),
        Err(_) => {
            if let Some(group) = child.id().and_then(|id| Pid::from_raw(id as i32)) {
                let _ = kill_process_group(group, Signal::KILL);
            }
            Err(DeliveryError::TimedOut)
        }
    }
}

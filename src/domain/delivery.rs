//! Delivers a stored certificate and key to their workload: by `--on-certificate`, or as a copy.

use std::io;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};

use super::observe::Observer;
use super::store::{Annotation, CERTIFICATE, Slot, StoreKey};
use crate::model::Domain;
use crate::pki::Certificate;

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

pub fn is_due(observer: &Observer, domain: &Domain, slot: &Slot, certificate: &Certificate) -> bool {
    if slot.key == StoreKey::Platform && slot.store.copies_platform_certificate() {
        let files = slot.store.read(&StoreKey::Certificate(domain.name.clone())).unwrap_or_default();
        let copy = files.get(CERTIFICATE).and_then(|chain| Certificate::from_pem(chain).ok());
        return copy.is_none_or(|copy| copy.fingerprint != certificate.fingerprint);
    }
    let delivered = || slot.note(Annotation::Delivered).ok().flatten();
    observer.settings.on_certificate.is_some()
        && delivered().as_deref() != Some(certificate.fingerprint.as_str().as_bytes())
}

pub async fn deliver(
    observer: &Observer,
    domain: &Domain,
    slot: Slot,
    certificate: Certificate,
) -> Result<(), DeliveryError> {
    // The platform's certificate is shared, and another Domain may have just done this.
    if !is_due(observer, domain, &slot, &certificate) {
        return Ok(());
    }
    let Some(program) = &observer.settings.on_certificate else {
        let own = StoreKey::Certificate(domain.name.clone());
        let copied = slot.change(move |store, key| store.write(&own, store.read(key)?));
        return copied.await.map_err(DeliveryError::Copy);
    };
    run(program, &slot.place()).await?;
    let note = certificate.fingerprint.as_str().into();
    slot.set_note(Annotation::Delivered, Some(note)).await.map_err(DeliveryError::Record)
}

/// What the program prints joins our log, and stays out of an access log on standard output.
async fn run(program: &Path, folder: &str) -> Result<(), DeliveryError> {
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

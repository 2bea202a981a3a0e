//! Decides a Domain's status and next actions from its spec and what was observed. It uses no I/O and no clock.

mod assessment;
mod certificate;
mod observed;
mod schedule;
mod workload;

use jiff::Timestamp;

use self::assessment::Assessment;
use self::certificate::{reconcile_certificate, served_too_early};
pub use self::observed::{
    Attempts, Blocker, CertificateKind, CertificateState, ClientCheck, Issued, Observed, ProbeError,
    ProbeHandshake, Probes, RenewalAdvice,
};
pub use self::schedule::DomainAction;
use self::schedule::Schedule;
use self::workload::{assess_workload, next_probe};
use super::status::{Condition, Phase, Reference, Status, TlsStatus};
use crate::model::{Claim, Domain, Strategy};

#[derive(Debug)]
pub struct Reconciled {
    pub status: Status,
    pub actions: Vec<DomainAction>,
    /// When to decide again even if no change is observed.
    pub requeue_at: Option<Timestamp>,
}

/// `observed` is `None` for a Domain that isn't mapped.
pub fn reconcile(domain: &Domain, claim: &Claim, observed: Option<&Observed>, now: Timestamp) -> Reconciled {
    let mut schedule = Schedule { now, actions: Vec::new(), requeue_at: None };
    let (Claim::Mapped { tls_enabled }, Some(observed)) = (claim, observed) else {
        let assessment = match claim {
            Claim::Refused { why, .. } => Assessment::new(Phase::Failed, "ClaimRefused", why.to_string()),
            Claim::Waiting { why, .. } => Assessment::new(Phase::Pending, "RouteAbsent", why.to_string()),
            Claim::Mapped { .. } => {
                Assessment::new(Phase::Pending, "Accepted", "work on it is about to start")
            }
        };
        let status = status(domain, claim, Err(&assessment), &assessment, None, now);
        return Reconciled { status, actions: Vec::new(), requeue_at: None };
    };
    let mut warnings = Vec::new();
    let window = domain.renew_before.filter(|_| domain.strategy == Strategy::Custom);
    let mut assess =
        |state, kind, window| reconcile_certificate(state, kind, window, &mut schedule, &mut warnings);
    let certificate = if *tls_enabled {
        assess(&observed.certificate, CertificateKind::Certificate, window)
    } else {
        let why = "its Route has `tlsEnabled: false`, so it gets no certificate";
        Err(Assessment::new(Phase::Pending, "TlsDisabled", why))
    };
    let identity = observed.identity.as_ref().map(|state| assess(state, CertificateKind::Identity, None));
    let (mut overall, mut settled) = match &certificate {
        Ok(issued) => assess_workload(domain, issued, observed, &mut schedule, &mut warnings),
        Err(assessment) => {
            (assessment.clone(), observed.probes.as_ref().is_some_and(Probes::all_demand_identity))
        }
    };
    if let (Phase::Ready, Some(probes)) = (overall.phase, &observed.probes)
        && let Some(fault) = served_too_early(probes, &observed.certificate.place, now)
    {
        overall = fault;
        settled = false;
    }
    if certificate.is_ok() || domain.mtls {
        schedule.at(next_probe(observed, domain.mtls, settled), Some(DomainAction::Probe));
    }
    if let (Ok(_), Some(Err(Assessment { phase, message: why, .. }))) = (&certificate, identity) {
        overall = Assessment::new(phase, "IdentityNotReady", format!("its identity: {why}"));
    }
    for warning in warnings {
        overall.message += &format!("; {warning}");
    }
    let stored = observed.certificate.current.as_ref().filter(|_| *tls_enabled);
    let expires_at = stored.map(|issued| issued.certificate.not_after);
    Reconciled {
        status: status(domain, claim, certificate.as_ref().map(drop), &overall, expires_at, now),
        actions: schedule.actions,
        requeue_at: schedule.requeue_at,
    }
}

fn status(
    domain: &Domain,
    claim: &Claim,
    certificate: Result<(), &Assessment>,
    overall: &Assessment,
    expires_at: Option<Timestamp>,
    now: Timestamp,
) -> Status {
    let Assessment { phase, reason, message } = overall;
    let mapped = matches!(claim, Claim::Mapped { .. });
    let reference = |name: String| Reference { name, namespace: domain.name.namespace().to_owned() };
    let condition = |kind, outcome: Result<(&str, &str), &Assessment>| match outcome {
        Ok((reason, message)) => Condition::new(kind, true, reason, message, now),
        Err(Assessment { reason, message, .. }) => Condition::new(kind, false, reason, message, now),
    };
    Status {
        phase: *phase,
        message: message.clone(),
        cert_issued: certificate.is_ok(),
        tls_status: match (claim, phase) {
            (Claim::Mapped { tls_enabled: false } | Claim::Waiting { .. }, _) => TlsStatus::Disabled,
            (_, Phase::Ready) => TlsStatus::Active,
            (_, Phase::Failed) => TlsStatus::Failed,
            (_, Phase::Pending | Phase::Provisioning) => TlsStatus::Provisioning,
        },
        domain_ready: *phase == Phase::Ready,
        certificate_ref: (expires_at.is_some() && domain.strategy == Strategy::Custom)
            .then(|| reference(format!("{}-tls", domain.name.name()))),
        domain_mapping_ref: mapped.then(|| reference(domain.host.to_string())),
        conditions: vec![
            condition(
                "DomainClaimReady",
                if mapped { Ok(("Mapped", "the host is mapped to the workload")) } else { Err(overall) },
            ),
            condition("CertificateReady", certificate.map(|()| ("Issued", "a valid certificate is stored"))),
            condition("Ready", if *phase == Phase::Ready { Ok((reason, message)) } else { Err(overall) }),
        ],
        expires_at,
        claimed_host: claim.has_host().then(|| domain.host.to_string()),
    }
}

#[cfg(test)]
mod tests;

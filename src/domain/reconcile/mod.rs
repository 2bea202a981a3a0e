//! Decides a Domain's status and next actions from its spec and what was observed. It uses no I/O and no clock.

mod certificate;
mod observed;
mod readiness;
mod schedule;
mod workload;

use jiff::Timestamp;

use self::certificate::{reconcile_certificate, served_too_early};
pub use self::observed::{
    Attempts, Blocker, CertificateKind, CertificateState, ClientCheck, Handshake, Issued, Observed,
    ProbeError, Probes, RenewalAdvice,
};
use self::readiness::Readiness;
pub use self::schedule::Action;
use self::schedule::Schedule;
use self::workload::{assess_workload, next_probe};
use super::status::{Condition, Phase, Reference, Status, TlsStatus};
use crate::model::Claim;
use crate::model::{Domain, Strategy};

#[derive(Debug)]
pub struct Decision {
    pub status: Status,
    pub actions: Vec<Action>,
    /// When to decide again even if no change is observed.
    pub requeue_at: Option<Timestamp>,
}

/// `observed` is `None` for a Domain that isn't mapped.
pub fn reconcile(domain: &Domain, claim: &Claim, observed: Option<&Observed>, now: Timestamp) -> Decision {
    let mut schedule = Schedule { now, actions: Vec::new(), requeue_at: None };
    let (Claim::Mapped { tls_enabled }, Some(observed)) = (claim, observed) else {
        let readiness = match claim {
            Claim::Refused { why, .. } => Readiness::new(Phase::Failed, "ClaimRefused", why.to_string()),
            Claim::Waiting { why, .. } => Readiness::new(Phase::Pending, "RouteAbsent", why.to_string()),
            Claim::Mapped { .. } => {
                Readiness::new(Phase::Pending, "Accepted", "work on it is about to start")
            }
        };
        return Decision {
            status: status(domain, claim, Err(&readiness), &readiness, None, now),
            actions: Vec::new(),
            requeue_at: None,
        };
    };
    let mut warnings = Vec::new();
    let window = domain.renew_before.filter(|_| domain.strategy == Strategy::Custom);
    let certificate = match tls_enabled {
        true => reconcile_certificate(
            &observed.certificate,
            CertificateKind::Certificate,
            window,
            &mut schedule,
            &mut warnings,
        ),
        false => Err(Readiness::new(
            Phase::Pending,
            "TlsDisabled",
            "its Route has `tlsEnabled: false`, so it gets no certificate",
        )),
    };
    let identity = observed.identity.as_ref().map(|identity| {
        reconcile_certificate(identity, CertificateKind::Identity, None, &mut schedule, &mut warnings)
    });
    let (mut overall, mut settled) = match &certificate {
        Ok(issued) => assess_workload(domain, issued, observed, &mut schedule, &mut warnings),
        Err(readiness) => {
            (readiness.clone(), observed.probes.as_ref().is_some_and(Probes::all_demand_identity))
        }
    };
    if let (Phase::Ready, Some(probes)) = (overall.phase, &observed.probes)
        && let Some(fault) = served_too_early(probes, &observed.certificate.place, now)
    {
        (overall, settled) = (fault, false);
    }
    if certificate.is_ok() || domain.mtls {
        schedule.at(next_probe(observed, domain.mtls, settled), Some(Action::Probe));
    }
    if let (Ok(_), Some(Err(Readiness { phase, message: why, .. }))) = (&certificate, identity) {
        overall = Readiness::new(phase, "IdentityNotReady", format!("its identity: {why}"));
    }
    for warning in warnings {
        overall.message += &format!("; {warning}");
    }
    let expires_at = observed
        .certificate
        .current
        .as_ref()
        .filter(|_| *tls_enabled)
        .map(|issued| issued.certificate.not_after);
    Decision {
        status: status(domain, claim, certificate.as_ref().map(drop), &overall, expires_at, now),
        actions: schedule.actions,
        requeue_at: schedule.requeue_at,
    }
}

fn status(
    domain: &Domain,
    claim: &Claim,
    certificate: Result<(), &Readiness>,
    overall: &Readiness,
    expires_at: Option<Timestamp>,
    now: Timestamp,
) -> Status {
    let Readiness { phase, reason, message } = overall;
    let mapped = matches!(claim, Claim::Mapped { .. });
    let reference = |name: String| Reference { name, namespace: domain.name.namespace().to_owned() };
    let condition = |kind, outcome: Result<(&str, &str), &Readiness>| match outcome {
        Ok((reason, message)) => Condition::new(kind, true, reason, message, now),
        Err(Readiness { reason, message, .. }) => Condition::new(kind, false, reason, message, now),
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

//! From what is wanted and what was seen to a status and the next actions. No I/O, and no clock.

mod pair;
mod seen;
mod workload;

use jiff::Timestamp;

use self::pair::tend;
pub use self::seen::{Attempts, Handshake, Holding, Issued, Obstacle, Probes, Seen};
use self::workload::{judge_workload, next_probe};
use super::mapping::Claim;
use super::status::{Condition, Phase, Reference, Status, TlsStatus};
use crate::model::{Domain, Strategy};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pair {
    Certificate,
    Identity,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    Issue(Pair),
    Deliver(Pair),
    Probe,
}

#[derive(Debug)]
pub struct Decision {
    pub status: Status,
    pub actions: Vec<Action>,
    /// When to decide again even if nothing is seen to change.
    pub again_at: Option<Timestamp>,
}

/// One finding: how it leaves the Domain, in a word and in a sentence.
#[derive(Clone)]
struct Finding(Phase, &'static str, String);

/// `seen` is `None` for a Domain that isn't mapped, of which nothing is looked at.
pub fn reconcile(domain: &Domain, claim: &Claim, seen: Option<&Seen>, now: Timestamp) -> Decision {
    let mut agenda = Agenda { now, actions: Vec::new(), again_at: None };
    let (Claim::Mapped { tls_enabled }, Some(seen)) = (claim, seen) else {
        let finding = match claim {
            Claim::Refused { why, .. } => Finding(Phase::Failed, "ClaimRefused", why.clone()),
            Claim::Waiting { why, .. } => Finding(Phase::Pending, "RouteAbsent", why.clone()),
            Claim::Mapped { .. } => {
                Finding(Phase::Pending, "Accepted", "work on it is about to start".to_owned())
            }
        };
        return Decision {
            status: status(domain, claim, Err(&finding), &finding, None, now),
            actions: Vec::new(),
            again_at: None,
        };
    };
    let mut notes = Vec::new();
    let window = domain.renew_before.filter(|_| domain.strategy == Strategy::Custom);
    let certificate = match tls_enabled {
        true => tend(&seen.certificate, Pair::Certificate, window, &mut agenda, &mut notes),
        false => Err(Finding(
            Phase::Pending,
            "TlsDisabled",
            "its Route has `tlsEnabled: false`, so it gets no certificate".to_owned(),
        )),
    };
    let identity =
        seen.identity.as_ref().map(|identity| tend(identity, Pair::Identity, None, &mut agenda, &mut notes));
    let (mut overall, settled) = match &certificate {
        Ok(issued) => judge_workload(domain, issued, seen, &mut agenda, &mut notes),
        Err(finding) => (finding.clone(), seen.probes.as_ref().is_some_and(Probes::all_demand_identity)),
    };
    if certificate.is_ok() || domain.mtls {
        agenda.at(next_probe(seen, domain.mtls, settled), Some(Action::Probe));
    }
    if let (Ok(_), Some(Err(Finding(phase, _, why)))) = (&certificate, identity) {
        overall = Finding(phase, "IdentityNotReady", format!("its identity: {why}"));
    }
    notes.iter().for_each(|note| overall.2 += &format!("; {note}"));
    let expires_at =
        seen.certificate.current.as_ref().filter(|_| *tls_enabled).map(|issued| issued.certificate.not_after);
    Decision {
        status: status(domain, claim, certificate.as_ref().map(drop), &overall, expires_at, now),
        actions: agenda.actions,
        again_at: agenda.again_at,
    }
}

struct Agenda {
    now: Timestamp,
    actions: Vec<Action>,
    again_at: Option<Timestamp>,
}

impl Agenda {
    /// Takes the action if its time has come, and otherwise comes back then.
    fn at(&mut self, time: Timestamp, action: Option<Action>) {
        if time <= self.now {
            self.actions.extend(action);
        } else {
            self.again_at = Some(self.again_at.map_or(time, |again| again.min(time)));
        }
    }
}

fn status(
    domain: &Domain,
    claim: &Claim,
    certificate: Result<(), &Finding>,
    overall: &Finding,
    expires_at: Option<Timestamp>,
    now: Timestamp,
) -> Status {
    let Finding(phase, reason, message) = overall;
    let mapped = matches!(claim, Claim::Mapped { .. });
    let reference = |name: String| Reference { name, namespace: domain.name.namespace().to_owned() };
    let condition = |kind, outcome: Result<(&str, &str), &Finding>| match outcome {
        Ok((reason, message)) => Condition::new(kind, true, reason, message, now),
        Err(Finding(_, reason, message)) => Condition::new(kind, false, reason, message, now),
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

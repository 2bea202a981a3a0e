//! From what is wanted and what was seen to a status and the next actions. No I/O, and no clock.

mod seen;

use std::time::Duration;

use jiff::Timestamp;

pub use self::seen::{Attempts, Handshake, Holding, Issued, Obstacle, Probes, Seen};
use super::mapping::Claim;
use super::status::{Condition, Phase, Reference, Status, TlsStatus};
use crate::model::{Domain, Strategy};
use crate::text::Shown;

/// While anything is amiss the probes come ever less often, within these bounds.
const UNSETTLED_PROBES: std::ops::Range<Duration> = Duration::from_millis(250)..Duration::from_secs(8);
const SETTLED_PROBES: Duration = Duration::from_secs(180);
/// Traffic depends on these, since an endpoint that stops demanding certificates must lose it.
const ENFORCED_PROBES: Duration = Duration::from_secs(30);
/// However wide the window, a certificate serves this part of its life, so that renewal can't loop.
const LEAST_SERVICE: u32 = 20;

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

/// Keeps a pair issued, renewed and delivered. Gives it if it is valid now.
fn tend<'a>(
    holding: &'a Holding,
    pair: Pair,
    window: Option<Duration>,
    agenda: &mut Agenda,
    notes: &mut Vec<String>,
) -> Result<&'a Issued, Finding> {
    let now = agenda.now;
    let due_at = holding
        .current
        .as_ref()
        .filter(|_| !holding.new_key_requested)
        .map_or(now, |issued| renewal_time(issued, window));
    let retry_at = holding.attempts.as_ref().map_or(now, |attempts| attempts.retry_at);
    agenda.at(due_at.max(retry_at), holding.obstacle.is_none().then_some(Action::Issue(pair)));
    let failure = |attempts: &Attempts| {
        Some(format!("{}; the next try is at {:.0}", attempts.error.as_ref()?, attempts.retry_at))
    };
    let trouble = match (&holding.obstacle, holding.attempts.as_ref().and_then(failure)) {
        (Some(Obstacle::Broken(why)), _) => Finding(Phase::Failed, "Damaged", why.clone()),
        (Some(Obstacle::NoIssuer(why)), _) => Finding(Phase::Pending, "NoIssuer", why.clone()),
        (_, Some(why)) => Finding(Phase::Failed, "IssuanceFailed", why),
        (Some(Obstacle::Elsewhere(why)), None) => Finding(Phase::Provisioning, "Issuing", why.clone()),
        (None, None) => Finding(Phase::Provisioning, "Issuing", "a certificate is being issued".to_owned()),
    };
    let Some(issued) = &holding.current else { return Err(trouble) };
    let not_after = issued.certificate.not_after;
    if not_after <= now {
        return Err(Finding(
            Phase::Failed,
            "Expired",
            format!("the certificate in {} expired at {not_after}; {}", holding.place, trouble.2),
        ));
    }
    agenda.at(not_after, None);
    if trouble.0 == Phase::Failed && (due_at <= now || holding.obstacle.is_some()) {
        notes.push(format!("it can't be renewed: {}", trouble.2));
    }
    if let Some(attempts) = &holding.undelivered {
        agenda.at(attempts.as_ref().map_or(now, |attempts| attempts.retry_at), Some(Action::Deliver(pair)));
        notes.extend(attempts.as_ref().and_then(failure));
    }
    Ok(issued)
}

/// `window` before the end; a third of the lifetime if there is none, or it is longer than that.
fn renewal_time(issued: &Issued, window: Option<Duration>) -> Timestamp {
    let (start, end) = (issued.issued_at.max(issued.certificate.not_before), issued.certificate.not_after);
    let lifetime = end.duration_since(start).try_into().unwrap_or(Duration::ZERO);
    let window = window.filter(|window| *window < lifetime).unwrap_or(lifetime / 3);
    start + (lifetime - window).max(lifetime / LEAST_SERVICE).max(Duration::from_secs(1))
}

/// Ready means seen. Also says whether nothing at all is amiss, so that probes can slow down.
fn judge_workload(
    domain: &Domain,
    issued: &Issued,
    seen: &Seen,
    agenda: &mut Agenda,
    notes: &mut Vec<String>,
) -> (Finding, bool) {
    let waiting = |reason, message: &str| (Finding(Phase::Provisioning, reason, message.to_owned()), false);
    let Some(probes) = &seen.probes else {
        return waiting("Probing", "looking at what the workload serves");
    };
    let place = &seen.certificate.place;
    let (mut serving, mut faults, mut aside) = (0, Vec::new(), Vec::new());
    for (endpoint, result) in &probes.results {
        let served = match result {
            Err(why) => {
                aside.push(("Unreachable", format!("no TLS handshake with {endpoint} ({why}); have the workload serve the certificate in {place}")));
                continue;
            }
            Ok(handshake) if domain.mtls && !handshake.demands_identity => {
                let why = format!(
                    "{endpoint} doesn't refuse clients without a certificate, so it gets no traffic; run `snigate sidecar --client-ca` there"
                );
                aside.push(("MtlsNotEnforced", why));
                continue;
            }
            Ok(handshake) => &handshake.certificate,
        };
        let is_current = served.fingerprint == issued.certificate.fingerprint;
        // A verdict of expiry waits for a look that was taken after it.
        agenda.at(served.not_after, (probes.at < served.not_after).then_some(Action::Probe));
        if served.not_after <= probes.at && served.covers(&domain.host) {
            let why = format!(
                "{endpoint} serves a certificate that expired at {}; have it load the one in {place}",
                served.not_after
            );
            faults.insert(0, Finding(Phase::Failed, "Expired", why));
        } else if is_current
            || (issued.predecessors.contains(&served.fingerprint) && served.covers(&domain.host))
        {
            serving += 1;
            aside.extend((!is_current).then(|| {
                ("", format!("{endpoint} still serves an earlier one, which expires at {}", served.not_after))
            }));
        } else {
            let why = format!(
                "{endpoint} serves another certificate, for [{}]; have it load the one in {place}",
                Shown(&served.dns_names.join(", "))
            );
            faults.push(Finding(Phase::Provisioning, "WrongCertificate", why));
        }
    }
    match (faults.into_iter().next(), aside.first()) {
        (Some(fault), _) => (fault, false),
        (None, Some((reason, why))) if serving == 0 => waiting(reason, why),
        (None, None) if serving == 0 => {
            waiting("NoEndpoints", "the workload has no endpoint; start it, or check its name in DNS")
        }
        (None, first) => {
            notes.extend(first.map(|(_, why)| why.clone()));
            (
                Finding(Phase::Ready, "Serving", "the workload serves the certificate".to_owned()),
                first.is_none(),
            )
        }
    }
}

fn next_probe(seen: &Seen, enforced: bool, settled: bool) -> Timestamp {
    let Some(probes) = seen.probes.as_ref().filter(|probes| probes.at >= seen.changed_at) else {
        return Timestamp::MIN;
    };
    let unsettled_for = probes.at.duration_since(seen.changed_at).unsigned_abs();
    probes.at
        + match (settled, enforced) {
            (true, true) => ENFORCED_PROBES,
            (true, false) => SETTLED_PROBES,
            (false, _) => (unsettled_for / 2).clamp(UNSETTLED_PROBES.start, UNSETTLED_PROBES.end),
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

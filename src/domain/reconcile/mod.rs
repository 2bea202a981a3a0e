//! Decides a Domain's status and next actions from its spec and what was observed. It uses no I/O and no clock.

mod observed;
#[cfg(test)]
mod tests;

use std::time::Duration;

use jiff::Timestamp;

pub use self::observed::{
    Attempts, Blocker, CertificateKind, CertificateState, ClientCheck, Issued, Observed, ProbeHandshake,
    Probes, RenewalAdvice,
};
use super::status::{Phase, Reference, Status, StatusCondition, TlsStatus};
use crate::model::{Claim, Domain, Shown, Strategy};

/// However wide the window, renewal waits for the lifetime divided by this, so that it can't loop.
const MIN_AGE_DIVISOR: u32 = 20;
/// A renewal that the CA advises may be about a revocation, so it waits less: two hours of 90 days.
const MIN_ADVISED_AGE_DIVISOR: u32 = 1000;
/// While there is a problem, probes back off, within these bounds.
const UNSETTLED_PROBES: std::ops::Range<Duration> = Duration::from_millis(250)..Duration::from_secs(8);
const SETTLED_PROBES: Duration = Duration::from_secs(180);
/// Enforced hosts are probed more often, since an endpoint that stops demanding certificates must lose its traffic.
const ENFORCED_PROBES: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DomainAction {
    Issue(CertificateKind),
    Deliver(CertificateKind),
    /// Asks the ACME server when to renew.
    AskRenewal,
    Probe,
}

/// What the checks of one pass have found to do, and to warn of.
#[derive(Default)]
pub struct Schedule {
    now: Timestamp,
    pub actions: Vec<DomainAction>,
    /// When to decide again even if no change is observed.
    pub requeue_at: Option<Timestamp>,
    warnings: Vec<String>,
}

impl Schedule {
    /// Takes the action if its time has come, and otherwise comes back then.
    fn at(&mut self, time: Timestamp, action: Option<DomainAction>) {
        if time <= self.now {
            self.actions.extend(action);
        } else {
            self.requeue_at = Some(self.requeue_at.map_or(time, |again| again.min(time)));
        }
    }
}

/// `observed` is `None` for a Domain that isn't mapped.
pub fn reconcile(
    domain: &Domain,
    claim: &Claim,
    observed: Option<&Observed>,
    now: Timestamp,
) -> (Status, Schedule) {
    let mut schedule = Schedule { now, ..Schedule::default() };
    let (Claim::Mapped { tls_enabled }, Some(observed)) = (claim, observed) else {
        let assessment = match claim {
            Claim::Refused { why, .. } => Assessment::new(Phase::Failed, "ClaimRefused", why),
            Claim::Waiting { why, .. } => Assessment::new(Phase::Pending, "RouteAbsent", why),
            Claim::Mapped { .. } => {
                Assessment::new(Phase::Pending, "Accepted", "work on it is about to start")
            }
        };
        return (status(domain, claim, Err(&assessment), &assessment, None, now), schedule);
    };
    let window = domain.renew_before.filter(|_| domain.strategy == Strategy::Custom);
    let mut assess = |state, kind, window| reconcile_certificate(state, kind, window, &mut schedule);
    let certificate = if *tls_enabled {
        assess(&observed.certificate, CertificateKind::Certificate, window)
    } else {
        let why = "its Route has `tlsEnabled: false`, so it gets no certificate";
        Err(Assessment::new(Phase::Pending, "TlsDisabled", why))
    };
    let identity = observed.identity.as_ref().map(|state| assess(state, CertificateKind::Identity, None));
    let (mut overall, mut settled) = match &certificate {
        Ok(issued) => assess_workload(domain, issued, observed, &mut schedule),
        Err(fault) => (fault.clone(), observed.probes.as_ref().is_some_and(Probes::all_demand_identity)),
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
    for warning in &schedule.warnings {
        overall.message += &format!("; {warning}");
    }
    let stored = observed.certificate.current.as_ref().filter(|_| *tls_enabled);
    let expires_at = stored.map(|issued| issued.certificate.not_after);
    (status(domain, claim, certificate.as_ref().map(drop), &overall, expires_at, now), schedule)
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
        Ok((reason, message)) => StatusCondition::new(kind, true, reason, message, now),
        Err(Assessment { reason, message, .. }) => StatusCondition::new(kind, false, reason, message, now),
    };
    let mapping = if mapped { Ok(("Mapped", "the host is mapped to the workload")) } else { Err(overall) };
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
            condition("DomainClaimReady", mapping),
            condition("CertificateReady", certificate.map(|()| ("Issued", "a valid certificate is stored"))),
            condition("Ready", if *phase == Phase::Ready { Ok((reason, message)) } else { Err(overall) }),
        ],
        expires_at,
        claimed_host: claim.has_host().then(|| domain.host.to_string()),
    }
}

/// The phase that a check leaves the Domain in, with the reason and the message for its condition.
#[derive(Clone)]
struct Assessment {
    phase: Phase,
    reason: &'static str,
    message: String,
}

impl Assessment {
    fn new(phase: Phase, reason: &'static str, message: impl ToString) -> Self {
        Self { phase, reason, message: message.to_string() }
    }
}

/// Schedules issuance, renewal and delivery. Gives the certificate if it is valid now.
fn reconcile_certificate<'a>(
    state: &'a CertificateState,
    kind: CertificateKind,
    window: Option<Duration>,
    schedule: &mut Schedule,
) -> Result<&'a Issued, Assessment> {
    let now = schedule.now;
    let due_at = state
        .current
        .as_ref()
        .filter(|_| !state.new_key_requested)
        .filter(|issued| !(state.is_builtin && now < issued.certificate.not_before))
        .map_or(now, |issued| renewal_time(issued, window, state.advice.and_then(|advice| advice.renew_at)));
    let retry_at = |attempts: &Option<Attempts>| attempts.as_ref().map_or(now, |attempts| attempts.retry_at);
    let issue_at = due_at.max(retry_at(&state.attempts));
    schedule.at(issue_at, state.blocker.is_none().then_some(DomainAction::Issue(kind)));
    let failure = |attempts: &Attempts| {
        Some(format!("{}; the next try is at {:.0}", attempts.error.as_ref()?, attempts.retry_at))
    };
    let unissued = match (&state.blocker, state.attempts.as_ref().and_then(failure)) {
        (Some(Blocker::Broken(why)), _) => Assessment::new(Phase::Failed, "Damaged", why),
        (Some(Blocker::EarlyAuthority(why)), _) => {
            return Err(Assessment::new(Phase::Failed, "NotYetValid", why));
        }
        (Some(Blocker::NoIssuer(why)), _) => Assessment::new(Phase::Pending, "NoIssuer", why),
        (_, Some(why)) => Assessment::new(Phase::Failed, "IssuanceFailed", why),
        (Some(Blocker::External(why)), None) => Assessment::new(Phase::Provisioning, "Issuing", why),
        (None, None) => Assessment::new(Phase::Provisioning, "Issuing", "a certificate is being issued"),
    };
    let Some(issued) = &state.current else { return Err(unissued) };
    let not_after = issued.certificate.not_after;
    if not_after <= now {
        let why = format!("the certificate in {} expired at {not_after}; {}", state.place, unissued.message);
        return Err(Assessment::new(Phase::Failed, "Expired", why));
    }
    let not_before = issued.certificate.not_before;
    if now < not_before {
        schedule.at(not_before, None);
        // Another CA's next certificate would start no earlier, so only our own is replaced.
        let advice = if state.is_builtin { &unissued.message } else { "check this machine's clock" };
        let why = format!("the certificate in {} is not valid before {not_before}; {advice}", state.place);
        return Err(Assessment::new(Phase::Failed, "NotYetValid", why));
    }
    schedule.at(not_after, None);
    if let Some(advice) = state.advice {
        schedule.at(advice.ask_at, Some(DomainAction::AskRenewal));
    }
    if unissued.phase == Phase::Failed && (due_at <= now || state.blocker.is_some()) {
        schedule.warnings.push(format!("it can't be renewed: {}", unissued.message));
    }
    if let Some(attempts) = &state.undelivered {
        schedule.at(retry_at(attempts), Some(DomainAction::Deliver(kind)));
        schedule.warnings.extend(attempts.as_ref().and_then(failure));
    }
    Ok(issued)
}

/// An earlier certificate counts as served only if its validity has begun.
fn served_too_early(probes: &Probes, place: &str, now: Timestamp) -> Option<Assessment> {
    probes.results.iter().find_map(|(endpoint, result)| {
        let not_before = result.as_ref().ok()?.certificate.not_before;
        (now < not_before).then(|| {
            let why = format!(
                "{endpoint} serves a certificate that is not valid before {not_before}; have it load the one in {place}"
            );
            Assessment::new(Phase::Failed, "NotYetValid", why)
        })
    })
}

/// Renewal starts `window` before expiry. A third of the lifetime stands in for a window that is
/// missing, or longer than the lifetime. The CA's advice can only bring it forward.
fn renewal_time(issued: &Issued, window: Option<Duration>, advised: Option<Timestamp>) -> Timestamp {
    let start = issued.issued_at.max(issued.certificate.not_before);
    let end = issued.certificate.not_after;
    let lifetime = end.duration_since(start).try_into().unwrap_or(Duration::ZERO);
    let window = window.filter(|window| *window < lifetime).unwrap_or(lifetime / 3);
    let after = |age: Duration| start.checked_add(age.max(Duration::from_secs(1))).unwrap_or(Timestamp::MAX);
    let usual = after((lifetime - window).max(lifetime / MIN_AGE_DIVISOR));
    advised.map_or(usual, |advised| advised.max(after(lifetime / MIN_ADVISED_AGE_DIVISOR)).min(usual))
}

/// A Domain is Ready only once a probe has found its certificate being served.
/// The flag says that no endpoint has any problem, so that probes can slow down.
fn assess_workload(
    domain: &Domain,
    issued: &Issued,
    observed: &Observed,
    schedule: &mut Schedule,
) -> (Assessment, bool) {
    let waiting = |reason, message: &str| (Assessment::new(Phase::Provisioning, reason, message), false);
    let Some(probes) = &observed.probes else {
        return waiting("Probing", "looking at what the workload serves");
    };
    let place = &observed.certificate.place;
    let mut serving = 0;
    let mut faults = Vec::new();
    let mut remarks = Vec::new();
    for (endpoint, result) in &probes.results {
        let served = match result {
            Err(why) => {
                remarks.push(("Unreachable", format!("no TLS handshake with {endpoint} ({why}); have the workload serve the certificate in {place}")));
                continue;
            }
            Ok(handshake) if domain.mtls && !handshake.demands_identity() => {
                let fault = what_it_does(handshake.clients);
                let why = format!(
                    "{endpoint} {fault}, so it gets no traffic; run `snigate sidecar --client-ca` in front of it, or have it refuse in the handshake"
                );
                remarks.push(("MtlsNotEnforced", why));
                continue;
            }
            Ok(handshake) => &handshake.certificate,
        };
        let is_current = served.fingerprint == issued.certificate.fingerprint;
        // A served certificate counts as expired only if a probe after its expiry still finds it.
        schedule.at(served.not_after, (probes.at < served.not_after).then_some(DomainAction::Probe));
        if served.not_after <= probes.at && served.covers(&domain.host) {
            let why = format!(
                "{endpoint} serves a certificate that expired at {}; have it load the one in {place}",
                served.not_after
            );
            faults.insert(0, Assessment::new(Phase::Failed, "Expired", why));
        } else if is_current
            || (issued.predecessors.contains(&served.fingerprint) && served.covers(&domain.host))
        {
            serving += 1;
            if !is_current {
                let why =
                    format!("{endpoint} still serves an earlier one, which expires at {}", served.not_after);
                remarks.push(("", why));
            }
        } else {
            let why = format!(
                "{endpoint} serves another certificate, for [{}]; have it load the one in {place}",
                Shown(&served.dns_names.join(", "))
            );
            faults.push(Assessment::new(Phase::Provisioning, "WrongCertificate", why));
        }
    }
    match (faults.into_iter().next(), remarks.first()) {
        (Some(fault), _) => (fault, false),
        (None, Some((reason, why))) if serving == 0 => waiting(reason, why),
        (None, None) if serving == 0 => {
            waiting("NoEndpoints", "the workload has no endpoint; start it, or check its name in DNS")
        }
        (None, first) => {
            schedule.warnings.extend(first.map(|(_, why)| why.clone()));
            (Assessment::new(Phase::Ready, "Serving", "the workload serves the certificate"), first.is_none())
        }
    }
}

fn what_it_does(check: ClientCheck) -> String {
    match check {
        ClientCheck::Demands => "refuses clients without a certificate".to_owned(),
        ClientCheck::NeverAsks => "doesn't refuse clients without a certificate: it asks for none, and serves anybody".to_owned(),
        ClientCheck::ServesAnybody => "doesn't refuse clients without a certificate: it asks for one, and then serves anybody".to_owned(),
        ClientCheck::RefusesInHttp(status) => format!(
            "finishes the handshake without a client certificate and refuses only in HTTP (status {status}), as nginx does, which proves nothing of other requests"
        ),
        ClientCheck::Unproven => "doesn't refuse clients without a certificate in the handshake, though it asks for one and may refuse them later".to_owned(),
    }
}

fn next_probe(observed: &Observed, enforced: bool, settled: bool) -> Timestamp {
    let Some(probes) = observed.probes.as_ref().filter(|probes| probes.at >= observed.changed_at) else {
        return Timestamp::MIN;
    };
    let unsettled_for = probes.at.duration_since(observed.changed_at).unsigned_abs();
    probes.at
        + match (settled, enforced) {
            (true, true) => ENFORCED_PROBES,
            (true, false) => SETTLED_PROBES,
            (false, _) => (unsettled_for / 2).clamp(UNSETTLED_PROBES.start, UNSETTLED_PROBES.end),
        }
}

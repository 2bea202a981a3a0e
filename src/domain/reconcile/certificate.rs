//! When a stored certificate is issued, renewed and delivered.

use std::time::Duration;

use jiff::Timestamp;

use super::assessment::Assessment;
use super::observed::{Attempts, Blocker, CertificateKind, CertificateState, Issued, Probes};
use super::schedule::{DomainAction, Schedule};
use crate::domain::status::Phase;

/// However wide the window, renewal waits for the lifetime divided by this, so that it can't loop.
const MIN_AGE_DIVISOR: u32 = 20;
/// A renewal that the CA advises may be about a revocation, so it waits less: two hours of 90 days.
const MIN_ADVISED_AGE_DIVISOR: u32 = 1000;

/// Schedules issuance, renewal and delivery. Gives the certificate if it is valid now.
pub(super) fn reconcile_certificate<'a>(
    state: &'a CertificateState,
    kind: CertificateKind,
    window: Option<Duration>,
    schedule: &mut Schedule,
    warnings: &mut Vec<String>,
) -> Result<&'a Issued, Assessment> {
    let now = schedule.now;
    let due_at = state
        .current
        .as_ref()
        .filter(|_| !state.new_key_requested)
        .filter(|issued| !(state.is_builtin && now < issued.certificate.not_before))
        .map_or(now, |issued| renewal_time(issued, window, state.advice.and_then(|advice| advice.renew_at)));
    let retry_at = state.attempts.as_ref().map_or(now, |attempts| attempts.retry_at);
    schedule.at(due_at.max(retry_at), state.blocker.is_none().then_some(DomainAction::Issue(kind)));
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
        warnings.push(format!("it can't be renewed: {}", unissued.message));
    }
    if let Some(attempts) = &state.undelivered {
        schedule.at(
            attempts.as_ref().map_or(now, |attempts| attempts.retry_at),
            Some(DomainAction::Deliver(kind)),
        );
        warnings.extend(attempts.as_ref().and_then(failure));
    }
    Ok(issued)
}

/// An earlier certificate counts as served only if its validity has begun.
pub(super) fn served_too_early(probes: &Probes, place: &str, now: Timestamp) -> Option<Assessment> {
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

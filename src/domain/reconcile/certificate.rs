//! When a stored certificate is issued, renewed and delivered.

use std::time::Duration;

use jiff::Timestamp;

use super::observed::{Attempts, Blocker, CertificateKind, CertificateState, Issued};
use super::readiness::Readiness;
use super::schedule::{Action, Schedule};
use crate::domain::status::Phase;

/// However wide the window, renewal waits for the lifetime divided by this, so that it can't loop.
const MIN_AGE_DIVISOR: u32 = 20;

/// Schedules issuance, renewal and delivery. Gives the certificate if it is valid now.
pub(super) fn reconcile_certificate<'a>(
    state: &'a CertificateState,
    kind: CertificateKind,
    window: Option<Duration>,
    schedule: &mut Schedule,
    warnings: &mut Vec<String>,
) -> Result<&'a Issued, Readiness> {
    let now = schedule.now;
    let due_at = state
        .current
        .as_ref()
        .filter(|_| !state.new_key_requested)
        .map_or(now, |issued| renewal_time(issued, window));
    let retry_at = state.attempts.as_ref().map_or(now, |attempts| attempts.retry_at);
    schedule.at(due_at.max(retry_at), state.blocker.is_none().then_some(Action::Issue(kind)));
    let failure = |attempts: &Attempts| {
        Some(format!("{}; the next try is at {:.0}", attempts.error.as_ref()?, attempts.retry_at))
    };
    let unissued = match (&state.blocker, state.attempts.as_ref().and_then(failure)) {
        (Some(Blocker::Broken(why)), _) => Readiness::new(Phase::Failed, "Damaged", why),
        (Some(Blocker::NoIssuer(why)), _) => Readiness::new(Phase::Pending, "NoIssuer", why),
        (_, Some(why)) => Readiness::new(Phase::Failed, "IssuanceFailed", why),
        (Some(Blocker::External(why)), None) => Readiness::new(Phase::Provisioning, "Issuing", why),
        (None, None) => Readiness::new(Phase::Provisioning, "Issuing", "a certificate is being issued"),
    };
    let Some(issued) = &state.current else { return Err(unissued) };
    let not_after = issued.certificate.not_after;
    if not_after <= now {
        return Err(Readiness::new(
            Phase::Failed,
            "Expired",
            format!("the certificate in {} expired at {not_after}; {}", state.place, unissued.message),
        ));
    }
    schedule.at(not_after, None);
    if unissued.phase == Phase::Failed && (due_at <= now || state.blocker.is_some()) {
        warnings.push(format!("it can't be renewed: {}", unissued.message));
    }
    if let Some(attempts) = &state.undelivered {
        schedule.at(attempts.as_ref().map_or(now, |attempts| attempts.retry_at), Some(Action::Deliver(kind)));
        warnings.extend(attempts.as_ref().and_then(failure));
    }
    Ok(issued)
}

/// Renewal starts `window` before expiry. A third of the lifetime stands in for a window that is
/// missing, or longer than the lifetime.
fn renewal_time(issued: &Issued, window: Option<Duration>) -> Timestamp {
    let (start, end) = (issued.issued_at.max(issued.certificate.not_before), issued.certificate.not_after);
    let lifetime = end.duration_since(start).try_into().unwrap_or(Duration::ZERO);
    let window = window.filter(|window| *window < lifetime).unwrap_or(lifetime / 3);
    let age = (lifetime - window).max(lifetime / MIN_AGE_DIVISOR).max(Duration::from_secs(1));
    start.checked_add(age).unwrap_or(Timestamp::MAX)
}

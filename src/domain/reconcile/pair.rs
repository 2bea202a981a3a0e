//! When a stored pair is issued, renewed and delivered.

use std::time::Duration;

use jiff::Timestamp;

use super::{Action, Agenda, Attempts, Finding, Holding, Issued, Obstacle, Pair};
use crate::domain::status::Phase;

/// However wide the window, a certificate serves this part of its life, so that renewal can't loop.
const LEAST_SERVICE: u32 = 20;

/// Keeps a pair issued, renewed and delivered. Gives it if it is valid now.
pub(super) fn tend<'a>(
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

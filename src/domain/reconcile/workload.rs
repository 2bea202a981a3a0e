//! What the probes say of the workload, and when to probe again.

use std::time::Duration;

use jiff::Timestamp;

use super::{Action, Agenda, Finding, Issued, Seen};
use crate::domain::status::Phase;
use crate::model::Domain;
use crate::model::text::Shown;

/// While anything is amiss the probes come ever less often, within these bounds.
const UNSETTLED_PROBES: std::ops::Range<Duration> = Duration::from_millis(250)..Duration::from_secs(8);
const SETTLED_PROBES: Duration = Duration::from_secs(180);
/// Traffic depends on these, since an endpoint that stops demanding certificates must lose it.
const ENFORCED_PROBES: Duration = Duration::from_secs(30);

/// Ready means seen. Also says whether nothing at all is amiss, so that probes can slow down.
pub(super) fn judge_workload(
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

pub(super) fn next_probe(seen: &Seen, enforced: bool, settled: bool) -> Timestamp {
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

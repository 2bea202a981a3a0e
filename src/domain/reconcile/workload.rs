//! What the probes say of the workload, and when to probe again.

use std::time::Duration;

use jiff::Timestamp;

use super::assessment::Assessment;
use super::observed::{ClientCheck, Issued, Observed};
use super::schedule::{DomainAction, Schedule};
use crate::domain::status::Phase;
use crate::model::Domain;
use crate::model::text::Shown;

/// While there is a problem, probes back off, within these bounds.
const UNSETTLED_PROBES: std::ops::Range<Duration> = Duration::from_millis(250)..Duration::from_secs(8);
const SETTLED_PROBES: Duration = Duration::from_secs(180);
/// Enforced hosts are probed more often, since an endpoint that stops demanding certificates must lose its traffic.
const ENFORCED_PROBES: Duration = Duration::from_secs(30);

/// A Domain is Ready only once a probe has found its certificate being served.
/// The flag says that no endpoint has any problem, so that probes can slow down.
pub(super) fn assess_workload(
    domain: &Domain,
    issued: &Issued,
    observed: &Observed,
    schedule: &mut Schedule,
    warnings: &mut Vec<String>,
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
            warnings.extend(first.map(|(_, why)| why.clone()));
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

pub(super) fn next_probe(observed: &Observed, enforced: bool, settled: bool) -> Timestamp {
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

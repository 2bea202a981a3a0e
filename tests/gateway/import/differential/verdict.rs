//! Which differences between the source's outcomes and snigate's are faults.

use super::client::{Observed, Outcome};
use super::probe::{Opening, Probe};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Import {
    Whole,
    /// Its report says that a server for plain HTTP stays in the old proxy.
    WithoutHttp,
    /// It may refuse whom the source serves, but never send anybody elsewhere.
    Partial,
}

/// A line for each fault.
pub fn faults(probes: &[Probe], source: &Observed, ours: &Observed, import: Import) -> Vec<String> {
    let mut faults = Vec::new();
    for ((probe, theirs), outcome) in probes.iter().zip(&source.outcomes).zip(&ours.outcomes) {
        let expected = without_second_hop(probe, theirs);
        let is_fine = match (&expected, outcome) {
            (_, Outcome::Refused | Outcome::Redirected) if import == Import::Partial => true,
            (_, Outcome::Refused)
                if import == Import::WithoutHttp && matches!(probe.opening, Opening::Http { .. }) =>
            {
                true
            }
            // Port 80 redirects what it doesn't pass on, and so no backend is reached there either.
            (Outcome::Refused, Outcome::Redirected) => true,
            (Outcome::Redirected, Outcome::Refused) => !redirect_leads_somewhere(probe, probes, source),
            _ => expected == *outcome,
        };
        if !is_fine {
            faults.push(format!("{probe:?}\n    source:  {expected:?}\n    snigate: {outcome:?}"));
        }
    }
    for (pool, members) in &ours.pools {
        let expected = source.pools.get(pool);
        if expected != Some(members) {
            faults
                .push(format!("the members of {pool}\n    source:  {expected:?}\n    snigate: {members:?}"));
        }
    }
    faults
}

/// A second server on loopback names the first as its client. The import has one hop, and so names the real client.
fn without_second_hop(probe: &Probe, outcome: &Outcome) -> Outcome {
    let mut outcome = outcome.clone();
    if let Outcome::Served { headers, .. } = &mut outcome {
        for header in headers {
            if let Some(version) = header.strip_suffix(" 127.0.0.1") {
                *header = format!("{version} {}", probe.client);
            }
        }
    }
    outcome
}

/// Whether the source serves this request's Host to this client over TLS. snigate redirects no others.
fn redirect_leads_somewhere(request: &Probe, probes: &[Probe], source: &Observed) -> bool {
    let Opening::Http { host: host @ Some(_), .. } = request.opening else { return false };
    let hello = Opening::Tls { name: host, offer: &[] };
    let mut served = probes.iter().zip(&source.outcomes).filter(|(_, outcome)| outcome.backend().is_some());
    // A redirect leads to one port, for which the first stands here.
    let first = probes.iter().find(|probe| probe.opening == hello).map(|probe| probe.listener);
    served.any(|(probe, _)| {
        (probe.client, Some(probe.listener)) == (request.client, first) && probe.opening == hello
    })
}

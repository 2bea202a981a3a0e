//! Settles the Domains of a configuration that has been read, before it is served or checked.

use super::Settings;
use super::mapping::{self, Claim};
use super::store::Claims;
use crate::manifest::diagnostic::Diagnostic;
use crate::model::Domain;
use crate::source::Loaded;

/// Adds the Domains' routes to a configuration, and a warning for each Domain that gets none.
pub fn settle(loaded: &mut Loaded, settings: &Settings, claims: Option<&Claims>) -> Vec<(Domain, Claim)> {
    if loaded.has_errors() {
        return Vec::new();
    }
    for domain in &mut loaded.model.domains {
        domain.on_record |= claims
            .and_then(|claims| claims.get(domain.host.as_str()))
            .is_some_and(|holder| *holder == domain.name.to_string());
    }
    let settled = mapping::apply(&mut loaded.model, settings);
    for (domain, claim) in &settled {
        let (phase, why) = match claim {
            Claim::Mapped { .. } => continue,
            Claim::Waiting { why, .. } => ("Pending", why),
            Claim::Refused { why, .. } => ("Failed", why),
        };
        let (cause, mend) = why.rsplit_once("; ").unwrap_or((why, "see its status"));
        let warning = Diagnostic::warning(format!("the Domain {} is {phase}: {cause}", domain.name), mend);
        loaded
            .diagnostics
            .push(Diagnostic { location: loaded.domain_locations.get(&domain.name).cloned(), ..warning });
    }
    settled
}

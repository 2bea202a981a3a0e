//! From what the sources hold to what is to be served. It reads no file, and changes nothing.

mod access;
mod claims;
mod files;
mod fingerprint;
mod link;
mod lookalikes;

use std::collections::HashMap;
use std::sync::Arc;

pub use self::files::{History, LoadSettings, still_open};
use self::link::RulePlaces;
use crate::domain::store::ClaimRecord;
use crate::manifest::diagnostic::{Diagnostic, Findings, Severity};
use crate::manifest::limits::MAX_FINDINGS;
use crate::model::{Claim, ClosedWay, Declared, Domain, Endpoints, Routing};
use crate::source::files::{Snapshot, Versions};

/// A configuration that can be served.
pub struct Resolved {
    /// What the next reload compares with, if this one comes to be served. It has the routing.
    pub history: History,
    pub endpoints: Arc<Endpoints>,
    /// In the order of their names.
    pub domains: Vec<(Domain, Claim)>,
    pub record: ClaimRecord,
    /// Warnings and notes.
    pub diagnostics: Vec<Diagnostic>,
    /// The errors of the files that were left out, or kept as they were, so that the others could load.
    pub skipped: Vec<Diagnostic>,
}

/// Why a configuration can't be served: at least one error, with all else that was found.
#[derive(Debug)]
pub struct LoadRefusal(pub Vec<Diagnostic>);

impl<E: Into<Diagnostic>> From<E> for LoadRefusal {
    fn from(error: E) -> Self {
        Self(vec![error.into()])
    }
}

impl LoadRefusal {
    pub(super) fn new(message: impl Into<String>, help: &str) -> Self {
        Diagnostic::error(message, help).into()
    }

    /// The errors, after the warnings if `--strict` has made errors of those.
    pub fn into_causes(mut self, strict: bool) -> Vec<Diagnostic> {
        self.0.retain(|found| found.is_error() || (strict && found.severity == Severity::Warning));
        self.0
    }
}

/// `cluster` adds what Kubernetes declares to what the files do.
pub fn resolve(
    files: Option<&Snapshot>,
    cluster: impl FnOnce(&mut Declared) -> Result<(), LoadRefusal>,
    record: &ClaimRecord,
    served: &History,
    settings: &LoadSettings,
) -> Result<Resolved, LoadRefusal> {
    let only_flags = settings.manifests.routes.as_ref().map(|flags| Snapshot::empty(flags.path.clone()));
    let files = files.or(only_flags.as_ref());
    let chosen =
        files.map(|snapshot| files::choose(snapshot, served, settings)).transpose().map_err(LoadRefusal)?;
    let files::Chosen { mut declared, versions, gaps, mut diagnostics, skipped, cache } =
        chosen.unwrap_or_default();
    let routes_in_files = declared.routes.len();
    cluster(&mut declared)?;
    let is_more_than_files = declared.routes.len() > routes_in_files || !declared.domains.is_empty();

    if let (Some(why), false, 0) = (&record.unreadable, gaps.is_empty(), served.load) {
        let message = format!(
            "a file is skipped, and the record of the hosts that must stay closed can't be read: {why}"
        );
        return Err(LoadRefusal::new(
            message,
            "fix that file, restore the record, or give another `--state-dir`",
        ));
    }
    let load = served.load + 1;
    let missing = claims::restore_domains(&mut declared.domains, record, &gaps, served);
    let endpoints = std::mem::take(&mut declared.endpoints);
    let (mut routing, domains) =
        claims::grant(declared, settings.platform_domain.as_ref(), record.is_whole());
    access::close_ways_to_enforced_hosts(&mut routing, &endpoints, &served.routing);
    if is_more_than_files {
        access::close_side_doors(&mut routing, &endpoints);
    }
    diagnostics.extend(warn_of_closed_ways(&routing, &versions));
    diagnostics.extend(lookalikes::tell_apart(&mut routing));
    routing.guarded = access::guarded_destinations(&routing, &endpoints);
    let unmapped = warn_of_unmapped(&domains, &versions);

    // A Domain that is in no file is in the cluster, or skipped, and one bad object blocks no others there.
    let mut in_files = diagnostics.iter().chain(unmapped.iter().filter(|found| found.location.is_some()));
    let fails_strict = settings.strict && in_files.any(|found| found.severity == Severity::Warning);
    diagnostics.extend(unmapped);
    if fails_strict {
        let message = "`--strict` refuses a configuration with warnings";
        diagnostics.push(Diagnostic::error(message, "fix them, or leave the flag out"));
        return Err(LoadRefusal([diagnostics, skipped].concat()));
    }
    let has_domains = !domains.is_empty();
    Ok(Resolved {
        record: record.succeeded_by(&domains, |name| missing.get(name).copied().unwrap_or(load)),
        history: History { load, routing: Arc::new(routing), versions, gaps, has_domains, cache },
        endpoints: Arc::new(endpoints),
        domains,
        diagnostics,
        skipped,
    })
}

/// A warning for each closed way that a file declares. A cluster's objects show theirs in their status.
fn warn_of_closed_ways(routing: &Routing, files: &Versions) -> Vec<Diagnostic> {
    let files = files.values().filter(|_| !routing.closed.is_empty()).map(|version| &*version.file);
    let places = RulePlaces::new(&files.collect::<Vec<_>>());
    let warning = |ClosedWay { route, ingress, rule, condition, why }: &ClosedWay| {
        let location = places.locate(routing, route, *ingress, *rule, condition)?;
        Some(Diagnostic::warning(&why.cause, &why.help).at(location))
    };
    let mut warnings: Vec<_> = routing.closed.iter().rev().filter_map(warning).take(MAX_FINDINGS).collect();
    warnings.dedup();
    warnings
}

fn warn_of_unmapped(domains: &[(Domain, Claim)], files: &Versions) -> Vec<Diagnostic> {
    let written = files.values().flat_map(|version| &version.file.domains);
    let places: HashMap<_, _> = written.map(|domain| (&domain.name, &domain.metadata.place)).collect();
    let mut warnings = Findings::up_to(MAX_FINDINGS);
    for (Domain { name, .. }, claim) in domains {
        let (phase, why) = match claim {
            Claim::Mapped { .. } => continue,
            Claim::Waiting { why, .. } => ("Pending", why),
            Claim::Refused { why, .. } => ("Failed", why),
        };
        warnings.push_with(Severity::Warning, || Diagnostic {
            location: places.get(name).map(|place| place.locate()),
            ..Diagnostic::warning(format!("the Domain {name} is {phase}: {}", why.cause), &why.help)
        });
    }
    warnings.finish(None)
}

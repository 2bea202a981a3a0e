//! The warnings that only all files together can give.

use std::collections::{BTreeMap, HashMap};

use super::diagnostic::{Diagnostic, Findings, Severity};
use super::file::ManifestFile;
use super::ignored::Seen;
use super::limits::MAX_FINDINGS;
use super::metadata::Metadata;
use crate::model::Kind;
use crate::model::text::{Shown, counted};

/// Runs at every reload, so it only merges what the files collected when they were read.
pub fn lint(files: &[&ManifestFile]) -> Vec<Diagnostic> {
    let mut findings = Findings::up_to(MAX_FINDINGS);
    if files.iter().all(|file| file.routes.is_empty() && file.domains.is_empty() && !file.has_errors()) {
        let help = "add a TlsRoute; until then every connection is refused";
        findings.push(Diagnostic::warning("the configuration has no routes", help));
    }
    // These come before the unknown fields, a flood of which must not hide a route that is public by mistake.
    warn_of_parent_labels(files, &mut findings);
    warn_of_unused_parents(files, &mut findings);
    let fields = files.iter().flat_map(|file| &file.ignored.fields);
    for (seen, (), count) in first_of_each(fields.map(|(key, seen)| (key, seen, ()))) {
        findings.push_with(Severity::Warning, || located(seen.first.clone(), seen, count));
    }
    findings.finish(None)
}

/// Warns of labels such as `ingress: office`, where `office` is an ingress.
fn warn_of_parent_labels(files: &[&ManifestFile], findings: &mut Findings) {
    let ingresses = files.iter().flat_map(|file| &file.ingresses);
    let ingresses: HashMap<_, _> =
        ingresses.map(|ingress| (ingress.metadata.name.value.as_str(), ingress)).collect();
    let labels = files.iter().flat_map(|file| &file.ignored.parent_labels);
    let labels = labels.flat_map(|(key, values)| values.iter().map(move |(value, seen)| (key, value, seen)));
    let labels = labels.filter_map(|(key, value, seen)| {
        // A full name has the scope's values before the last slash.
        let ingress = ingresses.get(value.as_str()).or_else(|| ingresses.get(value.rsplit_once('/')?.1))?;
        Some((key, seen, (key, *ingress)))
    });
    for (seen, (key, ingress), count) in first_of_each(labels) {
        findings.push_with(Severity::Warning, || {
            let name = Shown(&ingress.metadata.name.value);
            let message =
                format!("`{}` is only a label, and puts nothing on the ingress `{name}`", Shown(key));
            let owner = if seen.first == Kind::DeploymentConfig { "the route's " } else { "" };
            let help =
                format!("write `{}: {name}` directly under {owner}`metadata`", ingress.exposure.parent_key());
            located(Diagnostic::warning(message, help), seen, count)
        });
    }
}

/// A Domain and its owner may each name a parent, and only one counts: a TlsRoute's, or else the Domain's.
fn warn_of_unused_parents(files: &[&ManifestFile], findings: &mut Findings) {
    let mut domains = files
        .iter()
        .flat_map(|file| &file.domains)
        .filter(|domain| domain.metadata.parent.is_some())
        .peekable();
    if domains.peek().is_none() {
        return;
    }
    // A Route is the owner where a TlsRoute has the same name, so Routes go in last.
    let tls_routes = files.iter().flat_map(|file| &file.routes).map(|route| &route.metadata);
    let routes = files.iter().flat_map(|file| &file.workload_routes).map(|route| &route.metadata);
    let owners: HashMap<_, &Metadata> = tls_routes
        .chain(routes)
        .map(|owner| ((owner.id.scope().namespace(), owner.id.name()), owner))
        .collect();
    for domain in domains {
        let Some(&owner) = owners.get(&(domain.name.namespace(), domain.route.value.as_str())) else {
            continue;
        };
        let (unused, used) = match owner.id.kind() {
            Kind::TlsRoute => (&domain.metadata, owner),
            _ => (owner, &domain.metadata),
        };
        let Some((exposure, name)) = &unused.parent else { continue };
        if used.parent.as_ref().is_some_and(|(kind, other)| kind == exposure && other.value == name.value) {
            continue;
        }
        findings.push_with(Severity::Warning, || {
            let (key, kind) = (exposure.parent_key(), used.id.kind());
            let message = format!("`{key}` is ignored: the {kind} `{}` chooses the ingress", used.id);
            let help = format!("name the ingress on the {kind}, and remove it here");
            Diagnostic::warning(message, help).at(name.place.locate()).against(used.name.place.locate())
        });
    }
}

/// The first sighting of each key with what goes with it, and how often the key is written in all.
fn first_of_each<'a, T: 'a, U>(
    sightings: impl Iterator<Item = (&'a String, &'a Seen<T>, U)>,
) -> impl Iterator<Item = (&'a Seen<T>, U, usize)> {
    let mut firsts = BTreeMap::new();
    for (key, seen, extra) in sightings {
        firsts.entry(key).or_insert((seen, extra, 0)).2 += seen.count;
    }
    firsts.into_values()
}

fn located<T>(mut warning: Diagnostic, seen: &Seen<T>, count: usize) -> Diagnostic {
    if count > 1 {
        warning.message += &format!(" (also in {})", counted(count - 1, "other place"));
    }
    warning.at(seen.place.locate())
}

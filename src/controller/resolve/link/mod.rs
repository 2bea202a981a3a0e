//! Follows what manifests say of each other, and lowers them to the declared model. The result depends on the files
//! alone, so a start, a reload, an upgrade and `check` agree.
//!
//! A reload lowers only the files that an edit bears on. Whatever compares one file's routes with another's runs over
//! all of them at each load.

mod backends;
mod by_name;
mod cache;
mod clashes;
mod directory;
mod doors;
mod ingresses;
mod order;
mod owners;
mod routes;

use std::sync::Arc;

use self::backends::Backends;
pub use self::cache::LinkCache;
use self::clashes::Clashes;
use self::directory::{Directory, Report};
pub use self::doors::RulePlaces;
use self::ingresses::Ingresses;
use super::fingerprint::Fingerprint;
use crate::manifest::diagnostic::Diagnostic;
use crate::manifest::limits::{Excess, MAX_PATTERN_BYTES, MAX_PATTERNS};
use crate::manifest::tls_route::{RuleSpec, TlsRouteManifest};
use crate::manifest::{ManifestFile, Options};
use crate::model::{Declared, NamePattern, Route};

pub struct Linked {
    /// It is whole only if neither the files nor `diagnostics` hold an error.
    pub declared: Declared,
    pub diagnostics: Vec<Diagnostic>,
    /// For the next load. It may be used only if this load is taken.
    pub cache: LinkCache,
}

pub fn link<'a>(
    files: impl Iterator<Item = &'a Arc<ManifestFile>>,
    options: &'a Options,
    earlier: &LinkCache,
) -> Linked {
    let shared: Vec<_> = files.chain(&options.routes).collect();
    let files = &Vec::from_iter(shared.iter().map(|file| &***file));
    let mut whole = Report::new(files);
    let report = &mut whole;
    warn_if_idle(files, report);

    let deployments = files.iter().flat_map(|file| &file.deployments).map(|found| (&found.metadata, found));
    let mut backends = Backends::new(Directory::new("DeploymentConfig", deployments, report));
    let ingresses = Ingresses::new(files, options, report);
    Directory::new("HostMap", files.iter().flat_map(|file| &file.host_maps).map(|map| (&**map, ())), report);

    let changes = earlier.changes(&shared);
    let order = order::merge(files, changes.kept_positions(), changes.new_positions(files), report);
    let mut cache = LinkCache::default();
    let with_patterns = order.iter().filter(|at| files[at.file as usize].has_patterns);
    if has_room_for_patterns(with_patterns.map(|at| at.manifest(files)), report) {
        let lower =
            |(at, file)| changes.kept_or(at, || routes::lower(file, &ingresses, &mut backends, report));
        cache = LinkCache { files: shared.iter().copied().enumerate().map(lower).collect(), order };
    }
    let mut routes = in_order(&cache, report);
    let domains = owners::lower(files, &ingresses, &mut backends, report);
    routes.extend(ingresses.own_routes(&mut backends, report));
    let references = cache.files.iter().flat_map(|file| &file.references);
    let endpoints = backends.finish(references, &ingresses.settings, report);
    let mut declared = Declared { ingresses: ingresses.settings, routes, domains, endpoints };

    // With a rule or a guard missing, what is said of who can reach a name would mislead.
    if report.findings.errors() == 0 && !files.iter().any(|file| file.has_errors()) {
        doors::refuse_bypassed_guards(&mut declared, files, report);
    } else {
        cache = LinkCache::default();
    }
    Linked { declared, diagnostics: whole.findings.finish(None), cache }
}

fn warn_if_idle(files: &[&ManifestFile], report: &mut Report<'_>) {
    let has_own_rules =
        |file: &ManifestFile| file.ingresses.iter().any(|ingress| !ingress.spec.rules.is_empty());
    let is_idle =
        |file: &ManifestFile| file.routes.is_empty() && file.domains.is_empty() && !has_own_rules(file);
    if files.iter().all(|file| is_idle(file) && !file.has_errors()) {
        let help = "add a TlsRoute or a HostMap; until then every connection is refused";
        report.findings.push(Diagnostic::warning("the configuration has no routes", help));
    }
}

fn has_room_for_patterns<'a>(
    routes: impl Iterator<Item = &'a TlsRouteManifest>,
    report: &mut Report<'_>,
) -> bool {
    let mut count = 0;
    let mut bytes = 0;
    for (name, place) in routes.flat_map(|route| &route.rules).flat_map(RuleSpec::names) {
        let NamePattern::Regex(regex) = name else { continue };
        count += 1;
        bytes += regex.compiled_size();
        if count > MAX_PATTERNS || bytes > MAX_PATTERN_BYTES {
            let excess = if count > MAX_PATTERNS { Excess::Patterns } else { Excess::PatternBytes };
            report.findings.push(excess.diagnostic().at(place.locate()));
            return false;
        }
    }
    true
}

/// The routes of all files. It refuses those that clash.
fn in_order(LinkCache { files, order }: &LinkCache, report: &mut Report<'_>) -> Vec<Arc<Route>> {
    let names = Vec::from_iter(files.iter().flat_map(|file| file.names.iter().copied()));
    let repeated = Fingerprint::repeated(&names);
    let may_clash =
        Vec::from_iter(files.iter().map(|file| file.names.iter().any(|name| repeated.contains(name))));
    let mut clashes = Clashes::default();
    let mut routes = Vec::with_capacity(order.len());
    for at in order {
        let lowered = &files[at.file as usize];
        let Some(route) = &lowered.routes[at.route as usize] else { continue };
        if may_clash[at.file as usize] {
            clashes.add(&lowered.file.routes[at.route as usize], route.ingress, report);
        }
        routes.push(route.clone());
    }
    clashes.finish(report);
    routes
}

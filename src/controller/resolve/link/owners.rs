//! Finds each Domain's owner. What is wrong with an owner goes into the Domain's status, and refuses no
//! configuration unless it could put the host on another ingress than was meant.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::backends::Backends;
use super::directory::Report;
use super::ingresses::Ingresses;
use crate::manifest::ManifestFile;
use crate::manifest::diagnostic::{Diagnostic, Severity};
use crate::manifest::domain::{DomainManifest, RouteManifest};
use crate::manifest::metadata::{Metadata, Parent};
use crate::model::{self, DeclaredDomain, ObjectName, Owner, Reason, Shown};

pub fn lower(
    files: &[&ManifestFile],
    ingresses: &Ingresses<'_>,
    backends: &mut Backends<'_>,
    report: &mut Report<'_>,
) -> Vec<DeclaredDomain> {
    let routes = files.iter().flat_map(|&file| file.workload_routes.iter().map(move |route| (route, file)));
    let routes = unique("Route", routes, |(route, _)| (&route.name, &route.metadata), report);
    let domains = files.iter().flat_map(|file| &file.domains);
    let domains = unique("Domain", domains, |domain| (&domain.name, &domain.metadata), report);
    warn_of_unowning_routes(&routes, &domains, report);

    let mut named: HashMap<_, Vec<&Metadata>> =
        domains.values().map(|domain| (wanted(domain), Vec::new())).collect();
    for metadata in files
        .iter()
        .filter(|_| !domains.is_empty())
        .flat_map(|file| &file.routes)
        .map(|route| &route.metadata)
    {
        if let Some(candidates) = named.get_mut(&(metadata.id.scope().namespace(), metadata.id.name())) {
            candidates.push(metadata);
        }
    }
    let lower = |domain: &&DomainManifest| {
        let (namespace, name) = wanted(domain);
        let route = ObjectName::new(namespace, name).ok().and_then(|name| routes.get(&name));
        let owner = match (route, &named[&(namespace, name)][..]) {
            (Some(&(route, file)), _) => workload(domain, route, file, ingresses, backends, report),
            (None, &[route]) => {
                refuse_unused_parent(&domain.metadata, route, report);
                Owner::TlsRoute(route.id.clone())
            }
            (None, []) => Owner::Absent(Reason::new(
                format!("there is no Route or TlsRoute `{}` in `{namespace}`", Shown(name)),
                "add it, or remove the Domain",
            )),
            (None, _) => Owner::Unusable(Reason::new(
                format!("several TlsRoutes in `{namespace}` are named `{}`", Shown(name)),
                "rename one, or use `--scope`",
            )),
        };
        let DomainManifest { ref name, ref host, strategy, renew_before, mtls, .. } = **domain;
        let domain = model::Domain { name: name.clone(), host: host.clone(), strategy, renew_before, mtls };
        DeclaredDomain { domain, owner, created: None, on_record: false }
    };
    domains.values().map(lower).collect()
}

/// The namespace and the name of its owner.
fn wanted(domain: &DomainManifest) -> (&str, &str) {
    (domain.name.namespace(), &domain.route.value)
}

fn workload(
    domain: &DomainManifest,
    route: &RouteManifest,
    file: &ManifestFile,
    ingresses: &Ingresses<'_>,
    backends: &mut Backends<'_>,
    report: &mut Report<'_>,
) -> Owner {
    if let Some(objection) = route.contract.objection(route.name.name(), &domain.host) {
        return objection;
    }
    if domain.metadata.parent.is_some() {
        refuse_unused_parent(&route.metadata, &domain.metadata, report);
    }
    let child = if domain.metadata.parent.is_some() { &domain.metadata } else { &route.metadata };
    let mut failures = Report::without_searches();
    // A named parent that is missing is an error, or its host would be left to a wildcard on another ingress.
    let ingress = match child.parent {
        Some(_) => ingresses.parent_of(child, report),
        None => ingresses.parent_of(child, &mut failures),
    };
    let destination = backends.workload(route.metadata.id.scope(), &route.workload, &mut failures);
    let Some((ingress, destination)) = ingress.zip(destination) else {
        let (causes, helps): (Vec<_>, Vec<_>) =
            failures.findings.finish(None).into_iter().map(|failure| (failure.message, failure.help)).unzip();
        return Owner::Unusable(Reason::new(causes.join(", and "), helps.join(", and ")));
    };
    if child.parent.is_none() {
        ingresses.check_implied_parent(&route.metadata, file, ingress, report);
    }
    let id = route.metadata.id.clone();
    let tls_enabled = route.contract.tls_enabled;
    Owner::Route { id, ingresses: vec![(ingress, None)], destination, tls_enabled }
}

/// A Domain and its owner may each name a parent, and only one counts: a TlsRoute's, or else the Domain's.
fn refuse_unused_parent(unused: &Metadata, used: &Metadata, report: &mut Report<'_>) {
    let Some(Parent { exposure, name }) = unused.parent.as_deref() else { return };
    if used.parent.as_ref().is_some_and(|other| other.exposure == *exposure && other.name.value == name.value)
    {
        return;
    }
    report.findings.push_with(Severity::Error, || {
        let kind = used.id.kind();
        let key = exposure.parent_key();
        let message = format!("`{key}` has no effect: the {kind} `{}` chooses the ingress", used.id);
        let help = format!("name the ingress on the {kind}, and remove it here");
        Diagnostic::error(message, help).at(name.place.locate()).against(used.place.locate())
    });
}

fn warn_of_unowning_routes(
    routes: &BTreeMap<&ObjectName, (&RouteManifest, &ManifestFile)>,
    domains: &BTreeMap<&ObjectName, &DomainManifest>,
    report: &mut Report<'_>,
) {
    let owners: HashSet<_> = domains.values().map(|domain| wanted(domain)).collect();
    for (full_name, (route, _)) in routes {
        let name = full_name.name();
        if !owners.contains(&(full_name.namespace(), name)) && !report.may_be_unread(name) {
            let message = format!("the Route {full_name} serves nothing, because no Domain names it");
            let help = format!("add a Domain with `routeRef: {{name: {name}}}`, or write a TlsRoute instead");
            report.warn(&route.metadata.place, message, help);
        }
    }
}

/// Refuses duplicates of a kind whose objects are known by namespace and name alone, whatever else their scope says.
fn unique<'a, T: Copy>(
    kind: &str,
    manifests: impl Iterator<Item = T>,
    identify: impl Fn(T) -> (&'a ObjectName, &'a Metadata),
    report: &mut Report<'_>,
) -> BTreeMap<&'a ObjectName, T> {
    let mut found = BTreeMap::new();
    for manifest in manifests {
        let (name, metadata) = identify(manifest);
        if let Some(first) = found.insert(name, manifest) {
            let help = "rename or remove one of them";
            let error = Diagnostic::error(format!("duplicate {kind} `{name}`"), help);
            let first = &identify(first).1.place;
            report.findings.push(error.at(metadata.place.locate()).against(first.locate()));
        }
    }
    found
}

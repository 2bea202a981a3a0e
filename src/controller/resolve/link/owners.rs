//! Finds each Domain's owner. What is wrong here depends on other objects, so it goes into the
//! Domain's status and refuses no configuration.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::backends::Backends;
use super::ingresses::Ingresses;
use super::report::Report;
use crate::manifest::ManifestFile;
use crate::manifest::diagnostic::{Diagnostic, Severity};
use crate::manifest::domain::{Domain, Route};
use crate::manifest::metadata::Metadata;
use crate::model::hostname::NamePattern;
use crate::model::text::Shown;
use crate::model::{self, DeclaredDomain, ObjectId, ObjectName, Owner, Reason};

pub fn lower(
    files: &[&ManifestFile],
    tls_routes: &[model::Route],
    ingresses: &Ingresses<'_>,
    backends: &mut Backends<'_>,
    report: &mut Report<'_>,
) -> Vec<DeclaredDomain> {
    let routes = files.iter().flat_map(|file| &file.workload_routes);
    let routes = unique("Route", routes, |route| (&route.name, &route.metadata), report);
    let domains = files.iter().flat_map(|file| &file.domains);
    let domains = unique("Domain", domains, |domain| (&domain.name, &domain.metadata), report);
    warn_of_unowning_routes(&routes, &domains, report);

    let mut named: HashMap<_, Vec<&ObjectId>> =
        domains.values().map(|domain| (wanted(domain), Vec::new())).collect();
    for model::Route { id, .. } in tls_routes {
        if let Some(candidates) = named.get_mut(&(id.scope().namespace(), id.name())) {
            candidates.push(id);
        }
    }
    let lower = |domain: &&Domain| {
        let (namespace, name) = wanted(domain);
        let route = ObjectName::new(namespace, name).ok().and_then(|name| routes.get(&name));
        let owner = match (route, &named[&(namespace, name)][..]) {
            (Some(route), _) => workload(domain, route, ingresses, backends, report),
            (None, &[id]) => Owner::TlsRoute(id.clone()),
            (None, []) => Owner::Absent(Reason::new(
                format!("there is no Route or TlsRoute `{}` in `{namespace}`", Shown(name)),
                "add it, or remove the Domain",
            )),
            (None, _) => Owner::Unusable(Reason::new(
                format!("several TlsRoutes in `{namespace}` are named `{}`", Shown(name)),
                "rename one, or use `--scope`",
            )),
        };
        let Domain { ref name, ref host, strategy, renew_before, mtls, .. } = **domain;
        let domain = model::Domain { name: name.clone(), host: host.clone(), strategy, renew_before, mtls };
        DeclaredDomain { domain, owner, created: None, on_record: false }
    };
    domains.values().map(lower).collect()
}

/// The namespace and the name of its owner.
fn wanted(domain: &Domain) -> (&str, &str) {
    (domain.name.namespace(), &domain.route.value)
}

fn workload(
    domain: &Domain,
    route: &Route,
    ingresses: &Ingresses<'_>,
    backends: &mut Backends<'_>,
    report: &mut Report<'_>,
) -> Owner {
    if let Some(objection) = route.contract.objection(route.name.name(), &domain.host) {
        return objection;
    }
    let failures = &mut Report::without_searches();
    let child = if domain.metadata.parent.is_some() { &domain.metadata } else { &route.metadata };
    let ingress = ingresses.parent_of(child, failures);
    let destination = backends.workload(route.metadata.id.scope(), &route.workload, failures);
    let Some((ingress, destination)) = ingress.zip(destination) else {
        let (causes, helps): (Vec<_>, Vec<_>) =
            failures.finish().into_iter().map(|failure| (failure.message, failure.help)).unzip();
        return Owner::Unusable(Reason::new(causes.join(", and "), helps.join(", and ")));
    };
    if child.parent.is_none() {
        let names = [NamePattern::Exact(domain.host.clone())];
        ingresses.check_implied_parent(&route.metadata, names.iter(), ingress, report);
    }
    let (id, tls_enabled) = (route.metadata.id.clone(), route.contract.tls_enabled);
    Owner::Route { id, ingresses: vec![ingress], sections: Vec::new(), destination, tls_enabled }
}

fn warn_of_unowning_routes(
    routes: &BTreeMap<&ObjectName, &Route>,
    domains: &BTreeMap<&ObjectName, &Domain>,
    report: &mut Report<'_>,
) {
    let owners: HashSet<_> = domains.values().map(|domain| wanted(domain)).collect();
    for (name, route) in routes {
        if owners.contains(&(name.namespace(), name.name())) || report.may_be_unread(name.name()) {
            continue;
        }
        report.push_with(Severity::Warning, || {
            let message = format!("the Route {name} serves nothing, because no Domain names it");
            let help = format!(
                "add a Domain with `routeRef: {{name: {}}}`, or write a TlsRoute instead",
                name.name()
            );
            Diagnostic::warning(message, help).at(route.metadata.name.place.locate())
        });
    }
}

/// These are known by namespace and name alone, whatever else their scope says.
fn unique<'a, T>(
    kind: &str,
    manifests: impl Iterator<Item = &'a T>,
    identify: impl Fn(&'a T) -> (&'a ObjectName, &'a Metadata),
    report: &mut Report<'_>,
) -> BTreeMap<&'a ObjectName, &'a T> {
    let mut found = BTreeMap::new();
    for manifest in manifests {
        let (name, metadata) = identify(manifest);
        if let Some(first) = found.insert(name, manifest) {
            let error =
                Diagnostic::error(format!("duplicate {kind} `{name}`"), "rename or remove one of them");
            report
                .push(error.at(metadata.name.place.locate()).against(identify(first).1.name.place.locate()));
        }
    }
    found
}

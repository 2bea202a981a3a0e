//! Finds each Domain's owner. What is wrong here depends on other objects, so it goes into the
//! Domain's status and never refuses a configuration.

use std::collections::{BTreeMap, HashMap};

use super::Report;
use super::directory::Directory;
use super::ingresses::Ingresses;
use crate::manifest::ManifestFile;
use crate::manifest::deployment::DeploymentConfig;
use crate::manifest::diagnostic::Diagnostic;
use crate::manifest::domain::{Domain, Route};
use crate::manifest::metadata::Metadata;
use crate::model::text::Shown;
use crate::model::{self, Destination, ObjectName, Owner};

pub fn lower(
    files: &[&ManifestFile],
    tls_routes: &[model::Route],
    ingresses: &Ingresses<'_>,
    deployments: &Directory<'_, &DeploymentConfig>,
    report: &mut Report<'_>,
) -> Vec<model::Domain> {
    let routes = unique(
        "Route",
        files.iter().flat_map(|file| &file.workload_routes),
        |route| (&route.name, &route.metadata),
        report,
    );
    let domains = unique(
        "Domain",
        files.iter().flat_map(|file| &file.domains),
        |domain| (&domain.name, &domain.metadata),
        report,
    );
    let mut by_name: HashMap<(&str, &str), Vec<usize>> = HashMap::new();
    for (at, route) in tls_routes.iter().enumerate().filter(|_| !domains.is_empty()) {
        by_name.entry((route.id.scope().namespace(), route.id.name())).or_default().push(at);
    }
    let lower = |domain: &Domain| {
        let (namespace, wanted) = (domain.name.namespace(), domain.route.value.as_str());
        let route = ObjectName::new(namespace, wanted).ok().and_then(|name| routes.get(&name));
        let owner = match (route, by_name.get(&(namespace, wanted)).map(Vec::as_slice)) {
            (Some(route), _) => workload(domain, route, ingresses, deployments),
            (None, Some(&[at])) => Owner::TlsRoute(at),
            (None, Some(_)) => Owner::Unusable(format!(
                "several TlsRoutes in `{namespace}` are named `{}`; rename one, or use `--scope`",
                Shown(wanted)
            )),
            (None, None) => Owner::Absent(format!(
                "there is no Route or TlsRoute `{}` in `{namespace}`; add it, or remove the Domain",
                Shown(wanted)
            )),
        };
        let Domain { strategy, renew_before, mtls, .. } = *domain;
        model::Domain {
            name: domain.name.clone(),
            host: domain.host.clone(),
            strategy,
            renew_before,
            mtls,
            owner,
            created: None,
            on_record: false,
        }
    };
    domains.into_values().map(lower).collect()
}

fn workload(
    domain: &Domain,
    route: &Route,
    ingresses: &Ingresses<'_>,
    deployments: &Directory<'_, &DeploymentConfig>,
) -> Owner {
    if let Some(objection) = route.contract.objection(route.name.name(), &domain.host) {
        return objection;
    }
    let mut failures = Report::new();
    let names_parent = if domain.metadata.parent.is_some() { &domain.metadata } else { &route.metadata };
    let ingress = ingresses.parent_of(names_parent, &mut failures);
    match ingress.zip(deployments.resolve(route.metadata.id.scope(), &route.workload, &mut failures)) {
        Some((ingress, deployment)) => Owner::Route {
            id: route.metadata.id.clone(),
            ingresses: vec![ingress],
            destination: Destination { backend: deployment.backend.clone(), port: None, weight: 100 },
            tls_enabled: route.contract.tls_enabled,
        },
        None => Owner::Unusable(
            failures
                .findings
                .finish(None)
                .iter()
                .map(|failure| format!("{}; {}", failure.message, failure.help))
                .collect::<Vec<_>>()
                .join(". "),
        ),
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

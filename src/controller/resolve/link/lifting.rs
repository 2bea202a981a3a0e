//! A mistake in a field that the first release ignored is only a warning, unless it would lift a limit or a drain.

use foldhash::HashMap;

use super::report::Report;
use crate::manifest::ManifestFile;
use crate::manifest::diagnostic::Diagnostic;
use crate::manifest::yaml::Place;
use crate::model::{ObjectId, Routing};

/// The label of an id may have been spelt out since it was read.
fn key(id: &ObjectId) -> impl std::hash::Hash + Eq {
    (id.scope().values(), id.name())
}

pub fn refuse_accidents(files: &[&ManifestFile], served: &Routing, report: &mut Report<'_>) {
    let mut refuse = |field: &str, id: &ObjectId, place: &Place| {
        let message = format!("this mistake would lift the `{field}` that is in force on `{id}`");
        report.push(
            Diagnostic::error(message, "correct it, or remove it to lift that on purpose").at(place.locate()),
        );
    };
    for ingress in files.iter().flat_map(|file| &file.ingresses) {
        let id = &ingress.metadata.id;
        if let Some(place) = &ingress.rate_mistake
            && served
                .ingresses
                .iter()
                .any(|old| key(&old.id) == key(id) && old.guards.max_rate_per_client.is_some())
        {
            refuse("maxRatePerClient", id, place);
        }
    }
    let mut drains: Option<HashMap<_, _>> = None;
    for deployment in files.iter().flat_map(|file| &file.deployments) {
        let Some(place) = &deployment.drain_mistake else { continue };
        let drains = drains.get_or_insert_with(|| {
            let backends = served.destinations().map(|destination| &destination.backend);
            backends
                .filter(|backend| !backend.drain.is_empty())
                .map(|backend| (key(&backend.id), &backend.drain))
                .collect()
        });
        let mut in_force = drains.get(&key(&deployment.metadata.id)).into_iter().copied().flatten();
        let is_listed = |host| deployment.endpoints.iter().any(|endpoint| endpoint.may_be(host));
        if in_force.any(|entry| is_listed(&entry.host) && !deployment.backend.drain.contains(entry)) {
            refuse("drain", &deployment.metadata.id, place);
        }
    }
}

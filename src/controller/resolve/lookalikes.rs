//! Different objects can have the same full name. They get longer labels, so that they share no series and no row.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::fingerprint::Fingerprint;
use crate::manifest::diagnostic::{Diagnostic, Severity};
use crate::model::{ActionTarget, Backend, ObjectId, Route, Routing, Shown};

const NOTES_SHOWN: usize = 10;

pub fn tell_apart(routing: &mut Routing) -> Vec<Diagnostic> {
    let mut notes = Vec::new();
    // Somebody's full name may read like a label that has just been spelt out.
    loop {
        let mut longer = longer_labels(routing.ingresses.iter().map(|ingress| (&ingress.id, &ingress.label)));
        longer.extend(longer_labels(routing.routes.iter().map(|route| (&route.id, &route.label))));
        let mut seen = HashSet::default();
        let backends = routing.destinations().map(|to| &to.backend).filter(|it| seen.insert(Arc::as_ptr(it)));
        longer.extend(longer_labels(backends.map(|backend| (&backend.id, &backend.label))));
        if longer.is_empty() {
            return notes;
        }
        for (id, label) in longer.iter().take(NOTES_SHOWN) {
            let message =
                format!("several objects are called `{id}`, so logs and metrics call one `{}`", Shown(label));
            notes.push(Diagnostic::new(Severity::Note, message, "rename one of them for a shorter label"));
        }
        relabel(routing, &longer);
    }
}

/// For the objects that share their label with another.
fn longer_labels<'a>(
    objects: impl Iterator<Item = (&'a ObjectId, &'a Arc<str>)>,
) -> BTreeMap<ObjectId, Arc<str>> {
    let objects = Vec::from_iter(objects);
    let fingerprints = Vec::from_iter(objects.iter().map(|(_, label)| Fingerprint::of(label)));
    let repeated = Fingerprint::repeated(&fingerprints);
    let mut by_label = HashMap::default();
    let mut longer = BTreeMap::new();
    for ((id, label), _) in objects.into_iter().zip(&fingerprints).filter(|(_, it)| repeated.contains(*it)) {
        let first = *by_label.entry(label).or_insert(id);
        if first != id {
            longer.extend([first, id].map(|id| (id.clone(), id.spelt_out(label))));
        }
    }
    longer
}

fn relabel(routing: &mut Routing, longer: &BTreeMap<ObjectId, Arc<str>>) {
    for ingress in &mut routing.ingresses {
        ingress.label = longer.get(&ingress.id).unwrap_or(&ingress.label).clone();
    }
    let is_affected = |route: &Route| {
        let mut destinations = route.rules.iter().flat_map(|rule| rule.action.destinations());
        longer.contains_key(&route.id) || destinations.any(|to| longer.contains_key(&to.backend.id))
    };
    for route in routing.routes.iter_mut().filter(|route| is_affected(route)).map(Arc::make_mut) {
        route.label = longer.get(&route.id).unwrap_or(&route.label).clone();
        for rule in &mut route.rules {
            let ActionTarget::Destinations(destinations) = &mut rule.action.target else { continue };
            for to in destinations {
                if let Some(label) = longer.get(&to.backend.id) {
                    to.backend = Arc::new(Backend { label: label.clone(), ..Backend::clone(&to.backend) });
                }
            }
        }
    }
}

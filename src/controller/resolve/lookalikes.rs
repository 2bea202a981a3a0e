//! Different objects can have the same full name. They get longer labels, so that they share no series and no row.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};

use crate::manifest::diagnostic::{Diagnostic, Severity};
use crate::model::{ActionTarget, Backend, ObjectId, Routing, Shown};

const NOTES_SHOWN: usize = 10;

pub fn tell_apart(routing: &mut Routing) -> Vec<Diagnostic> {
    let mut notes = Vec::new();
    // Somebody's full name may read like a label that has just been spelt out.
    loop {
        let mut longer = longer_labels(routing.ingresses.iter().map(|ingress| (&ingress.id, &ingress.label)));
        longer.extend(longer_labels(routing.routes.iter().map(|route| (&route.id, &route.label))));
        longer.extend(longer_labels(routing.destinations().map(|to| (&to.backend.id, &to.backend.label))));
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
    let mut by_label = HashMap::with_capacity(objects.size_hint().0);
    let mut longer = BTreeMap::new();
    for (id, label) in objects {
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
    for route in &mut routing.routes {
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

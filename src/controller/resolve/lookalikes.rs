//! Different objects can have the same full name. They get longer labels, so that they share no series and no row.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};

use crate::manifest::diagnostic::{Diagnostic, Severity};
use crate::model::{Access, Backend, ByLabel, Endpoints, ObjectId, Routing};

const NOTES_SHOWN: usize = 10;

pub fn tell_apart(routing: &mut Routing, endpoints: &mut Endpoints) -> Vec<Diagnostic> {
    let mut notes = Vec::new();
    // Somebody's full name may read like a label that has just been spelt out.
    loop {
        let mut alike = find_alike(routing.ingresses.iter().map(|ingress| &ingress.id));
        alike.extend(find_alike(routing.routes.iter().map(|route| &route.id)));
        alike.extend(find_alike(routing.destinations().map(|destination| &destination.backend.id)));
        if alike.is_empty() {
            return notes;
        }
        for id in alike.iter().take(NOTES_SHOWN) {
            let message = format!(
                "several objects are called `{id}`, so logs and metrics call one `{}`",
                id.spelt_out()
            );
            notes.push(Diagnostic::new(Severity::Note, message, "rename one of them for a shorter label"));
        }
        for id in &alike {
            endpoints.insert(id.spelt_out(), endpoints.of(id));
        }
        spell_out(routing, &alike);
    }
}

fn find_alike<'a>(ids: impl Iterator<Item = &'a ObjectId>) -> BTreeSet<ObjectId> {
    let mut by_label = HashMap::with_capacity(ids.size_hint().0);
    let mut alike = BTreeSet::new();
    for id in ids {
        let first = *by_label.entry(ByLabel(id)).or_insert(id);
        if first != id {
            alike.extend([first.clone(), id.clone()]);
        }
    }
    alike
}

fn spell_out(routing: &mut Routing, alike: &BTreeSet<ObjectId>) {
    let spell = |id: &mut ObjectId| {
        if alike.contains(id) {
            *id = id.spelt_out();
        }
    };
    for ingress in &mut routing.ingresses {
        spell(&mut ingress.id);
    }
    for route in &mut routing.routes {
        spell(&mut route.id);
        for destination in
            route.rules.iter_mut().flat_map(|rule| rule.destinations.iter_mut().chain(&mut rule.http))
        {
            if alike.contains(&destination.backend.id) {
                let id = destination.backend.id.spelt_out();
                destination.backend = Arc::new(Backend { id, ..Backend::clone(&destination.backend) });
            }
        }
    }
    for policy in &mut routing.hosts {
        match &mut policy.access {
            Access::Open { owner } | Access::Enforced { owner } => spell(owner),
            Access::ClosedOn(routes) => routes.iter_mut().for_each(spell),
            Access::Closed => {}
        }
    }
}

//! The manifests of one kind, by scope and name.

use std::collections::hash_map::Entry;

use foldhash::{HashMap, HashMapExt};

use super::report::Report;
use crate::manifest::diagnostic::Diagnostic;
use crate::manifest::field::Placed;
use crate::manifest::metadata::Metadata;
use crate::model::text::{Shown, near_miss};
use crate::model::{Scope, ScopeRef};

pub struct Directory<'a, T> {
    kind: &'static str,
    entries: Vec<(&'a Metadata, T)>,
    by_name: HashMap<(ScopeRef<'a>, &'a str), usize>,
}

impl<'a, T: Copy> Directory<'a, T> {
    pub fn new(
        kind: &'static str,
        manifests: impl Iterator<Item = (&'a Metadata, T)>,
        report: &mut Report<'_>,
    ) -> Self {
        let manifests: Vec<_> = manifests.collect();
        let count = manifests.len();
        let mut directory =
            Self { kind, entries: Vec::with_capacity(count), by_name: HashMap::with_capacity(count) };
        for (metadata, value) in manifests {
            match directory.by_name.entry((metadata.id.scope().values(), &metadata.name.value)) {
                Entry::Vacant(slot) => {
                    slot.insert(directory.entries.len());
                    directory.entries.push((metadata, value));
                }
                Entry::Occupied(first) => {
                    report.push(duplicate(kind, metadata, directory.entries[*first.get()].0))
                }
            }
        }
        directory
    }

    /// Those of this name in the narrowest scope that encloses `from`. Several are a tie.
    pub fn narrowest(&self, from: &Scope, name: &str) -> Vec<(&'a Metadata, T)> {
        let mut tiers = (0..=from.key_count()).rev().map(|keys| {
            let found = from.enclosing(keys).filter_map(|scope| self.by_name.get(&(scope, name)).copied());
            found.map(|at| self.entries[at]).collect::<Vec<_>>()
        });
        tiers.find(|tier| !tier.is_empty()).unwrap_or_default()
    }

    pub fn resolve(&self, from: &Scope, reference: &Placed<String>, report: &mut Report<'_>) -> Option<T> {
        let (kind, name) = (self.kind, reference.value.as_str());
        let error = match self.narrowest(from, name)[..] {
            [(_, value)] => return Some(value),
            [] if report.may_be_unread(name) => return None,
            [] => {
                let help = report.may_search().then(|| self.nearest(name)).flatten();
                let help = help.unwrap_or_else(|| {
                    format!("declare a {kind} with this name, in this scope or one that encloses it")
                });
                Diagnostic {
                    missing: Some(name.to_owned()),
                    ..Diagnostic::error(format!("there is no {kind} named `{}`", Shown(name)), help)
                }
            }
            [(first, _), (second, _), ..] => Diagnostic::error(
                format!("`{}` is ambiguous: {kind} `{}` or `{}`", Shown(name), &first.id, &second.id),
                "rename one of them, or declare one in this manifest's own scope",
            )
            .against(first.name.place.locate()),
        };
        report.push(error.at(reference.place.locate()));
        None
    }

    fn nearest(&self, name: &str) -> Option<String> {
        let all = || self.entries.iter().map(|(metadata, _)| *metadata);
        if let Some(elsewhere) = all().find(|metadata| metadata.name.value == name) {
            return Some(format!("`{}` is in a scope that doesn't enclose this manifest's", &elsewhere.id));
        }
        let meant = near_miss(name, all().map(|metadata| metadata.name.value.as_str()))?;
        Some(format!("did you mean `{}`?", Shown(meant)))
    }
}

pub fn duplicate(kind: &str, second: &Metadata, first: &Metadata) -> Diagnostic {
    let help = "rename or remove one of them, or give them different scopes";
    let error = Diagnostic::error(format!("duplicate {kind} `{}`", second.id), help);
    error.at(second.name.place.locate()).against(first.name.place.locate())
}

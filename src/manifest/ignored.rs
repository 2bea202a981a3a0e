//! The keys of one file that snigate reads past, and what their author may have meant.
//!
//! Each key gets one warning for all files together, so a file only collects them, for `lint`.

use std::collections::BTreeMap;

use super::field::{Field, Map};
use super::kinds::{KINDS, KindInfo};
use super::limits::MAX_FINDINGS;
use super::metadata::{self, Metadata, PARENT};
use super::table::{Key, Table, Unknown};
use super::yaml::{Place, Value};
use crate::manifest::diagnostic::Diagnostic;
use crate::model::Kind;
use crate::model::text::{Shown, fold, near_miss};

/// A key with one of these in it may be meant to name a parent, as `ingressClassName` and `parentRefs` are.
const PARENT_WORDS: [&str; 5] = ["ingress", "parent", "gateway", "listener", "entrypoint"];

const PARENT_HELP: &str =
    "a route names its ingress in its own `metadata`, with `public-ingress: NAME` or `private-ingress: NAME`";

#[derive(Default)]
pub struct Ignored {
    /// Fields that have no effect where they stand, by key.
    pub fields: BTreeMap<String, Seen<Diagnostic>>,
    /// Labels that look like a parent, by key and then by value. They matter only if the value names an ingress.
    pub parent_labels: BTreeMap<String, BTreeMap<String, Seen<Kind>>>,
}

/// A key that a file has `count` times, and what was found at the first.
pub struct Seen<T> {
    pub first: T,
    pub place: Place,
    pub count: usize,
}

impl Ignored {
    pub fn collect(&mut self, manifest: Map<'_>, kind: &KindInfo, metadata: &Metadata) {
        self.collect_fields(manifest, kind.table, kind);
        let Some(map) = manifest.map_at("metadata") else { return };
        if !kind.has_parent() {
            self.collect_misplaced_labels(map, kind);
        }
        // On an ingress, a label such as `ingress: office` only says what the manifest is.
        if !matches!(kind.kind, Kind::PublicIngress | Kind::PrivateIngress) {
            // A near miss of a parent is an error already.
            for label in metadata::labels(map).filter(|label| PARENT.near_miss(label.key).is_none()) {
                self.collect_parent_labels(label, None, metadata);
            }
        }
    }

    fn collect_fields(&mut self, map: Map<'_>, table: &Table, kind: &KindInfo) {
        let children =
            || table.entries.iter().filter_map(|entry| Some((entry.key.name, entry.shape.table()?)));
        if let Unknown::Ignored { expected } = table.unknown {
            // A near miss is an error already, and so is a field of `spec` that stands beside it.
            let is_error = |key| {
                table.near_miss(key).is_some()
                    || children()
                        .any(|(name, spec)| name == "spec" && near_miss(key, spec.strict_keys()).is_some())
            };
            for field in table.unknown_fields(map) {
                if !expected.contains(&field.key) && !is_error(field.key) {
                    self.add_field(field, || {
                        let message = format!(
                            "`{}` is ignored: a {} has no such field here",
                            Shown(field.key),
                            kind.name
                        );
                        let meant = near_miss(field.key, table.keys())
                            .map(|meant| format!("did you mean `{meant}`?"));
                        Diagnostic::warning(message, meant.unwrap_or_else(|| advice(field.key, kind)))
                    });
                }
            }
        }
        for (key, child) in children() {
            if let Some(map) = map.map_at(key) {
                self.collect_fields(map, child, kind);
            }
        }
    }

    /// Finds a parent, or a field of `spec`, in the `metadata` of a DeploymentConfig or an ingress.
    fn collect_misplaced_labels(&mut self, metadata: Map<'_>, kind: &KindInfo) {
        let spec = kind.table.entries.iter().filter_map(|entry| entry.shape.table()).flat_map(Table::keys);
        for label in metadata.fields() {
            let key = label.key;
            if PARENT.keys().any(|parent| parent == key) {
                self.add_field(label, || {
                    Diagnostic::warning(
                        format!("`{key}` is ignored: a {} has no parent", kind.name),
                        PARENT_HELP,
                    )
                });
            } else if !label.is_collection() && spec.clone().any(|ours| ours == key) {
                self.add_field(label, || {
                    let help = format!("`{key}` belongs under `spec`; check the indentation");
                    Diagnostic::warning(format!("`{key}` is only a label here, and sets nothing"), help)
                });
            }
        }
    }

    /// `under` is the nearest key above `field` that looks like a parent, as in `parentRefs: [{name: office}]`.
    fn collect_parent_labels<'a>(&mut self, field: Field<'a>, under: Option<Field<'a>>, metadata: &Metadata) {
        let label = if looks_like_parent(field.key) { Some(field) } else { under };
        for item in field.items() {
            let value = match (item.value(), label) {
                (Value::Map(_), _) => {
                    for child in item.map().into_iter().flat_map(Map::fields) {
                        self.collect_parent_labels(child, label, metadata);
                    }
                    None
                }
                (Value::Text(_) | Value::Integer(_), Some(label)) => item.text().map(|value| (label, value)),
                _ => None,
            };
            // A label that repeats the real parent loses nothing.
            if let Some((label, value)) = value
                && metadata.parent.as_ref().is_none_or(|(_, parent)| parent.value != value)
            {
                let values = self.parent_labels.entry(Shown(label.key).to_string()).or_default();
                let seen = values.entry(value.into_owned());
                seen.or_insert_with(|| Seen {
                    first: metadata.id.kind(),
                    place: label.key_place(),
                    count: 0,
                })
                .count += 1;
            }
        }
    }

    fn add_field(&mut self, field: Field<'_>, warning: impl FnOnce() -> Diagnostic) {
        if let Some(seen) = self.fields.get_mut(field.key) {
            seen.count += 1;
        } else if self.fields.len() < MAX_FINDINGS {
            self.fields
                .insert(field.key.to_owned(), Seen { first: warning(), place: field.key_place(), count: 1 });
        } else {
            // The file's own findings are bounded, and count what they leave out.
            field.warn_of_key(warning);
        }
    }
}

fn looks_like_parent(key: &str) -> bool {
    let key = fold(key);
    PARENT_WORDS.iter().any(|word| key.contains(word))
}

/// What to write in place of an unknown key. It names only fields that a table has.
fn advice(key: &str, kind: &KindInfo) -> String {
    let word = fold(key);
    let is_same = |other: &str| other.eq_ignore_ascii_case(&word);
    let is_meant = |key: &Key| is_same(key.name) || key.synonyms.iter().copied().any(is_same);
    let verb = |meant| if is_same(meant) { format!("`{meant}` belongs") } else { format!("write `{meant}`") };

    // A synonym comes first: `timeout` on an ingress is its own field before it is a health check's.
    let own = kind.table.find(&|key| key.synonyms.iter().copied().any(is_same));
    if let Some(home) = own.or_else(|| kind.table.find(&is_meant)) {
        return format!("{} {home}", verb(home.key));
    }
    let homes: Vec<_> =
        KINDS.iter().filter_map(|other| Some((other.table.find(&is_meant)?, other.noun))).collect();
    if let Some((first, _)) = homes.first() {
        let same_field = homes.iter().filter(|(home, _)| home.key == first.key);
        let mut places: Vec<_> = same_field.map(|(home, noun)| format!("{home} in {noun}")).collect();
        places.dedup();
        return format!("{} {}", verb(first.key), places.join(", or "));
    }
    if looks_like_parent(key) {
        return PARENT_HELP.to_owned();
    }
    "remove it; `snigate schema` lists the fields that are read".to_owned()
}

//! What identifies a manifest: its name, its scope, and the ingress that it names as parent.

use std::str::FromStr;

use super::field::{Field, Map, Placed, suggestion};
use super::ingress::Exposure;
use super::yaml::Value;
use crate::manifest::diagnostic::Diagnostic;
use crate::model::text::{Shown, near_miss};
use crate::model::{Kind, ObjectId, Scope};

const SCOPE_KEYS: [&str; 5] = Scope::KEYS;
const PARENT_KEYS: [(&str, Exposure); 2] =
    [("public-ingress", Exposure::Public), ("private-ingress", Exposure::Private)];

/// Several filters on one key admit any of their values.
pub fn passes(scope: &Scope, filters: &[ScopeFilter]) -> bool {
    filters.iter().all(|ScopeFilter { key, .. }| {
        let admits = |value| filters.iter().any(|filter| filter.key == *key && filter.value == value);
        scope.values()[*key].is_none_or(admits)
    })
}

/// `--scope KEY=VALUE`.
#[derive(Clone, Debug)]
pub struct ScopeFilter {
    /// Its place in [`Scope::KEYS`].
    key: usize,
    value: String,
}

impl FromStr for ScopeFilter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (key, value) = text.split_once('=').ok_or("write KEY=VALUE, as in `environment=prod`")?;
        match SCOPE_KEYS.iter().position(|known| *known == key) {
            Some(key) => Ok(Self { key, value: value.to_owned() }),
            None => Err(format!(
                "`{}` is not a scope key; {}",
                Shown(key),
                suggestion(key, SCOPE_KEYS.into_iter())
            )),
        }
    }
}

/// Labels are free, but one of our keys a level too deep would be lost, and a private route made public.
fn refuse_nested(metadata: Map<'_>) {
    for label in metadata.fields().filter(|label| matches!(label.value(), Value::Map(_))) {
        if label.key == "spec" {
            label.unknown("`spec` belongs beside `metadata`; check the indentation".to_owned());
        }
        for field in label.map().into_iter().flat_map(Map::fields) {
            if let Some(meant) = near_miss(field.key, PARENT_KEYS.map(|(key, _)| key)) {
                field.unknown(format!("`{meant}` belongs directly under `metadata`, beside `name`"));
            }
        }
    }
}

pub struct Metadata {
    pub name: Placed<String>,
    pub id: ObjectId,
    pub parent: Option<(Exposure, Placed<String>)>,
}

impl Metadata {
    pub fn read(field: Field<'_>, kind: Kind) -> Option<Self> {
        let map = field.map()?;
        refuse_nested(map);
        let parent_keys = PARENT_KEYS.map(|(key, _)| key);
        let is_ours = |key| key == "name" || SCOPE_KEYS.contains(&key) || parent_keys.contains(&key);
        for field in map.fields().filter(|field| !is_ours(field.key)) {
            if let Some(meant) = near_miss(field.key.split(':').next().unwrap_or_default(), parent_keys) {
                field.unknown(format!("did you mean `{meant}`?"));
            } else if let Some(meant) = near_miss(field.key, SCOPE_KEYS) {
                let message = format!("`{}` is only a label, and doesn't set the scope", Shown(field.key));
                field.report_key(Diagnostic::warning(message, format!("did you mean `{meant}`?")));
            }
        }
        let values = SCOPE_KEYS.map(|key| map.get(key).and_then(Field::text));
        let scope = Scope::new(values.each_ref().map(Option::as_deref));

        let mut parents =
            PARENT_KEYS.iter().filter_map(|(key, exposure)| Some((*exposure, map.written(key)?)));
        let parent =
            parents.next().and_then(|(exposure, field)| Some((exposure, field.placed(field.name()?))));
        if let Some((_, second)) = parents.next() {
            second.error(
                "a route is served on one ingress only",
                "keep either `public-ingress` or `private-ingress`",
            );
        }

        let Some(name) = map.written("name") else {
            match map.fields().find(|field| near_miss(field.key, ["name"]).is_some()) {
                Some(slip) => slip.unknown("did you mean `name`?".to_owned()),
                None => {
                    field.error("`name` is missing from `metadata`", "add it, as in `metadata: {name: shop}`")
                }
            }
            return None;
        };
        let name = name.placed(name.name()?);
        Some(Self { id: ObjectId::new(kind, scope, &name.value), name, parent })
    }
}

//! What identifies a manifest: its name, its scope, and the ingress that it names as parent.

use std::str::FromStr;

use super::field::{Field, Map, Placed, suggestion};
use super::ingress::Exposure;
use super::yaml::Value;
use crate::diagnostic::Diagnostic;
use crate::model::Identity;
use crate::text::{Shown, bounded_name, near_miss};

/// In the order in which they make up a full name.
const SCOPE_KEYS: [&str; 5] = ["organization", "organizational-unit", "environment", "project", "namespace"];
const PARENT_KEYS: [(&str, Exposure); 2] =
    [("public-ingress", Exposure::Public), ("private-ingress", Exposure::Private)];

pub const DEFAULT_NAMESPACE: &str = "default";

/// The scope keys that are set, each by its place in [`SCOPE_KEYS`], ascending.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Scope(Vec<(u8, String)>);

impl Scope {
    /// The scopes that enclose this one and set `keys` of its keys.
    pub fn enclosing(&self, keys: usize) -> impl Iterator<Item = Self> {
        (0..1u32 << self.0.len()).filter(move |subset| subset.count_ones() as usize == keys).map(|subset| {
            let kept = self.0.iter().enumerate().filter(|(at, _)| subset >> at & 1 == 1);
            Self(kept.map(|(_, pair)| pair.clone()).collect())
        })
    }

    pub fn namespace(&self) -> &str {
        self.get(SCOPE_KEYS.len() as u8 - 1).unwrap_or(DEFAULT_NAMESPACE)
    }

    pub fn key_count(&self) -> usize {
        self.0.len()
    }

    pub fn identify(&self, name: &str) -> Identity {
        let parts: Vec<&str> = self.0.iter().map(|(_, value)| value.as_str()).chain([name]).collect();
        let variant = self.0.iter().map(|(key, _)| 1 << key).sum();
        Identity { name: bounded_name(parts.join("/")).into(), variant }
    }

    fn get(&self, key: u8) -> Option<&str> {
        self.0.iter().find(|(set, _)| *set == key).map(|(_, value)| value.as_str())
    }

    /// Several filters on one key admit any of their values.
    pub fn passes(&self, filters: &[ScopeFilter]) -> bool {
        filters.iter().all(|ScopeFilter { key, .. }| {
            self.get(*key)
                .is_none_or(|value| filters.iter().any(|filter| filter.key == *key && filter.value == value))
        })
    }
}

/// `--scope KEY=VALUE`.
#[derive(Clone, Debug)]
pub struct ScopeFilter {
    key: u8,
    value: String,
}

impl FromStr for ScopeFilter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (key, value) = text.split_once('=').ok_or("write KEY=VALUE, as in `environment=prod`")?;
        match SCOPE_KEYS.iter().position(|known| *known == key) {
            Some(key) => Ok(Self { key: key as u8, value: value.to_owned() }),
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
    pub scope: Scope,
    pub id: Identity,
    pub parent: Option<(Exposure, Placed<String>)>,
}

impl Metadata {
    pub fn read(field: Field<'_>) -> Option<Self> {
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
        let values =
            (0..).zip(SCOPE_KEYS).filter_map(|(at, key)| Some((at, map.get(key)?.text()?.into_owned())));
        let scope = Scope(values.filter(|(_, value)| !value.is_empty()).collect());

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
        Some(Self { id: scope.identify(&name.value), name, scope, parent })
    }
}

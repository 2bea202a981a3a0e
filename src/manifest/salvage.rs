//! The names in a manifest that has errors. They stay closed while `--on-error skip` leaves its file out.

use super::field::{Field, Map};
use super::tls_route::MATCH;
use super::yaml::Value;
use crate::model::hostname::NamePattern;

/// Those of a TlsRoute, a Route or a Domain. `None` unless all of them can be read. Nothing is reported.
pub fn names_in(manifest: Map<'_>) -> Option<Vec<NamePattern>> {
    let spec = manifest.map_at("spec")?;
    if let Some(contract) = spec.map_at("contract") {
        return patterns(contract, "host");
    }
    let mut names = Vec::new();
    for rule in items(spec, "rules")? {
        for condition in items(rule.as_map()?, "matches")? {
            let condition = condition.as_map()?;
            match condition.written("sniHost") {
                Some(_) => names.extend(patterns(condition, "sniHost")?),
                // The unknown key may be a misspelt `sniHost`.
                None if MATCH.unknown_fields(condition).next().is_some() => return None,
                None => names.extend(condition.written("noSni").map(|_| NamePattern::NoSni)),
            }
        }
    }
    Some(names)
}

fn items<'a>(map: Map<'a>, key: &str) -> Option<impl Iterator<Item = Field<'a>>> {
    map.written(key).filter(|list| list.items().next().is_some()).map(Field::items)
}

fn patterns(map: Map<'_>, key: &str) -> Option<Vec<NamePattern>> {
    let pattern = |item: Field<'_>| match item.value() {
        Value::Text(text) => NamePattern::parse(text.trim()).ok(),
        _ => None,
    };
    items(map, key)?.map(pattern).collect()
}

//! The JSON Schema of a manifest, for editors.

use serde_json::{Map, Value, json};

use super::kinds::{KINDS, KindInfo};
use super::table::{Dialect, Table};

pub fn json_schema() -> Value {
    let mut definitions = Map::new();
    for kind in &KINDS {
        define_children(kind.table, &mut definitions);
    }
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "snigate manifest",
        "type": "object",
        "required": ["kind"],
        "properties": {"kind": {"type": "string", "examples": KINDS.each_ref().map(|kind| kind.name)}},
        "allOf": KINDS.each_ref().map(condition),
        "definitions": definitions,
    })
}

/// Applies a kind's fields to the manifests of that kind, so that those of other kinds pass.
fn condition(kind: &KindInfo) -> Value {
    let mut manifest = kind.table.schema(Dialect::File);
    manifest["properties"]["apiVersion"] = json!({"const": kind.api_version});
    json!({"if": {"properties": {"kind": {"const": kind.name}}, "required": ["kind"]}, "then": manifest})
}

fn define_children(table: &Table, definitions: &mut Map<String, Value>) {
    for child in table.all_entries().filter_map(|entry| entry.shape.table()) {
        let schema = child.schema(Dialect::File);
        let earlier = definitions.insert(child.name.to_owned(), schema.clone());
        debug_assert!(earlier.is_none_or(|earlier| earlier == schema), "two tables are named {}", child.name);
        define_children(child, definitions);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys(table: &Table) -> Vec<&'static str> {
        let below = table.all_entries().filter_map(|entry| entry.shape.table()).flat_map(keys);
        table.keys().chain(below).collect()
    }

    #[test]
    fn every_reference_has_its_definition() {
        let schema = json_schema();
        let text = schema.to_string();
        let names: Vec<_> =
            text.split("#/definitions/").skip(1).filter_map(|rest| rest.split('"').next()).collect();
        assert!(names.contains(&"healthCheck"));
        for name in names {
            assert!(schema["definitions"][name].is_object(), "{name}");
        }
    }

    #[test]
    fn the_fuzzers_seed_has_every_field() {
        let seed = include_str!("../../fuzz/every-field.yaml");
        for key in KINDS.iter().flat_map(|kind| keys(kind.table)) {
            assert!(seed.contains(&format!("{key}:")), "add `{key}` to fuzz/every-field.yaml");
        }
    }
}

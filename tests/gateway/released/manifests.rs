//! Manifests written for the release load, and each of their fields is still read.

use serde_json::{Value, json};

use super::data;
use crate::harness::*;

#[track_caller]
fn assert_same_answers(file: &str, content: impl AsRef<[u8]>) {
    let folder = Folder::empty();
    folder.write(&format!("config/nested/{file}"), content);
    folder.write("config/.hidden.yaml", "{");
    folder.check().exits(0);
    for case in data::value("explain.yaml", &[]).as_array().unwrap() {
        let args = format!("explain --json {}", case["args"].as_str().unwrap());
        let output = folder.snigate(&args.split_whitespace().collect::<Vec<_>>());
        output.exits(case["exit"].as_i64().unwrap() as i32);
        data::assert_holds(&format!("{file}: {args}: "), &case["answer"], &output.json());
    }
}

fn manifests() -> Vec<Value> {
    data::documents(&data::text("manifests.yaml", &[]))
}

#[test]
fn every_encoding_gives_the_same_answers() {
    let text = data::text("manifests.yaml", &[]);
    let marked = format!("\u{feff}{text}");
    let utf16 =
        |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    assert_same_answers("plain.yaml", &text);
    assert_same_answers("bom.yml", &marked);
    assert_same_answers("crlf.yaml", text.replace('\n', "\r\n"));
    assert_same_answers("cr.yaml", text.replace('\n', "\r"));
    assert_same_answers("le.yaml", utf16(&text, u16::to_le_bytes));
    assert_same_answers("be.yaml", utf16(&text, u16::to_be_bytes));
    assert_same_answers("le-bom-crlf.yaml", utf16(&marked.replace('\n', "\r\n"), u16::to_le_bytes));
    assert_same_answers("be-bom.yaml", utf16(&marked, u16::to_be_bytes));
}

#[test]
fn every_spelling_gives_the_same_answers() {
    assert_same_answers("spellings.yaml", data::text("spellings.yaml", &[]));
    assert_same_answers("array.json", json!(manifests()).to_string());
    assert_same_answers("list.json", format!("{:#}", json!({"kind": "List", "items": manifests()})));
}

#[test]
fn a_file_that_safe_defaults_refuse_is_told_each_upgrade_step() {
    for file in ["manifests.yaml", "spellings.yaml"] {
        let mut text = data::as_released(file);
        for [advice, old, new] in data::upgrade_steps(file) {
            Folder::with(&text).check().exits(1).says(&advice);
            text = text.replace(&old, &new);
        }
        Folder::with(text).check().exits(0);
    }
}

/// One field of one kind in `fields.txt`.
struct Field {
    kind: String,
    path: Vec<String>,
    wrong: Option<Value>,
    possible: Vec<String>,
}

impl Field {
    fn all() -> Vec<Self> {
        let mut fields = Vec::new();
        for row in data::rows("fields.txt", &[]) {
            fields.extend(row[0].split(',').map(|kind| Self {
                kind: kind.to_owned(),
                path: row[1].split('.').map(str::to_owned).collect(),
                wrong: (row[2] != "-").then(|| serde_json::from_str(&row[2]).unwrap_or(json!(row[2]))),
                possible: row[3..].to_vec(),
            }));
        }
        fields
    }

    /// Checks the manifests with this field set to `value` in the first that has it.
    fn check_with(&self, value: Value) -> Output {
        let mut manifests = manifests();
        let pointer = format!("/{}", self.path.join("/"));
        let mut of_kind = manifests.iter_mut().filter(|manifest| manifest["kind"] == self.kind);
        *of_kind.find_map(|manifest| manifest.pointer_mut(&pointer)).expect(&pointer) = value;
        let folder = Folder::empty();
        folder.write("config/main.json", format!("{:#}", json!(manifests)));
        folder.check()
    }
}

#[test]
fn a_wrong_value_is_an_error_that_names_its_field() {
    let mut tolerated = Vec::new();
    for field in Field::all() {
        let Some(wrong) = field.wrong.clone() else { continue };
        let output = field.check_with(wrong);
        let name = field.path.last().unwrap();
        // Warnings don't count, since a field that is merely tolerated gets one.
        let mut errors = output.stderr.split("\n\n").filter(|block| block.trim_start().starts_with("error"));
        if output.code != Some(1) || !errors.any(|error| error.contains(name)) {
            tolerated.push(format!("{} {}\n{output}", field.kind, field.path.join(".")));
        }
    }
    assert!(tolerated.is_empty(), "{}", tolerated.join("\n"));
}

#[test]
fn every_possible_value_loads() {
    for field in Field::all() {
        for value in &field.possible {
            // A `tcp` check has no use for the `serverName` beside it.
            if value == "tcp" {
                let deployment = Manifest::deployment("a", ["192.0.2.1"]);
                let checked = deployment.spec("healthCheck", json!({"protocol": value}));
                Folder::with(checked.to_string()).check().exits(0);
            } else {
                field.check_with(json!(value)).exits(0);
            }
        }
    }
}

/// `node` and all that it refers to or combines, leaving out what is for other kinds.
fn alternatives<'a>(root: &'a Value, node: &'a Value, kind: &str) -> Vec<&'a Value> {
    let is_for_others = |node: &Value| {
        let kinds = words(&node["properties"]["kind"]);
        !kinds.is_empty() && !kinds.contains(&kind)
    };
    if is_for_others(node) || is_for_others(&node["if"]) {
        return Vec::new();
    }
    let target = node["$ref"].as_str().and_then(|reference| root.pointer(&reference[1..]));
    let combined = ["allOf", "anyOf", "oneOf"].into_iter().filter_map(|key| node[key].as_array()).flatten();
    let parts = combined.chain(target).chain(node.get("then"));
    parts.flat_map(|part| alternatives(root, part, kind)).chain([node]).collect()
}

fn words(node: &Value) -> Vec<&str> {
    node["enum"].as_array().into_iter().flatten().chain(node.get("const")).filter_map(Value::as_str).collect()
}

#[test]
fn every_field_is_in_the_schema() {
    let schema = run(snigate().arg("schema")).exits(0).json();
    for Field { kind, path, possible, .. } in Field::all() {
        let mut nodes = alternatives(&schema, &schema, &kind);
        for step in &path {
            let is_index = step.parse::<usize>().is_ok();
            let children = nodes
                .iter()
                .filter_map(|node| if is_index { node.get("items") } else { node["properties"].get(step) });
            nodes = children.flat_map(|child| alternatives(&schema, child, &kind)).collect();
        }
        assert!(!nodes.is_empty(), "{kind} has no {path:?}");
        for value in possible {
            assert!(
                nodes.iter().any(|node| words(node).contains(&&*value)),
                "{kind} {path:?} has no {value}"
            );
        }
    }
}

//! The tree of one document, with duplicate keys reported and `<<` applied.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use serde::de::{self, DeserializeSeed, VariantAccess, Visitor};

use super::outline::{self, AliasBudget, Excess};
use super::{Document, MAX_DEPTH, Place, syntax};
use crate::diagnostic::Diagnostic;
use crate::text::Shown;

/// Up to here, comparing each key with those before it is cheaper than hashing.
const SMALL_MAP: usize = 16;

pub struct Node {
    /// Its number in document order.
    pub id: u32,
    pub value: Value,
}

pub enum Value {
    Null,
    Bool(bool),
    Integer(i128),
    Float(f64),
    Text(String),
    List(Vec<Node>),
    Map(Vec<Entry>),
    /// Such as `!include`, which means nothing here.
    Tagged,
}

pub struct Entry {
    pub key: String,
    pub key_id: u32,
    pub value: Node,
}

pub enum Unread {
    Syntax,
    /// The rest of the file is not worth reading either.
    OverLimit,
}

#[derive(Default)]
pub struct TreeReader {
    aliases: AliasBudget,
}

impl TreeReader {
    pub fn read(
        &mut self,
        document: &Arc<Document>,
        diagnostics: &mut Vec<Diagnostic>,
    ) -> Result<Node, Unread> {
        let over_limit =
            |excess: Excess| Diagnostic::error(excess.to_string(), "write the manifest out more plainly");
        let text = document.text();
        if !document.is_json
            && let Err((excess, span)) = outline::check_limits(text, &mut self.aliases)
        {
            diagnostics.push(over_limit(excess).at(document.locate(span)));
            return Err(Unread::OverLimit);
        }
        let mut builder = Builder { document, diagnostics, next_id: 0, depth: 0 };
        let tree = if document.is_json {
            builder.deserialize(&mut serde_json::Deserializer::from_str(text)).map_err(|error| {
                Diagnostic::error(format!("invalid JSON: {error}"), "correct the value")
                    .at(builder.locate(builder.next_id))
            })
        } else {
            builder
                .deserialize(serde_yaml::Deserializer::from_str(text))
                .map_err(|error| syntax::explain(document, &error))
        };
        let (diagnostic, unread) = match tree {
            Ok(node) => return Ok(node),
            Err(_) if builder.depth > MAX_DEPTH => {
                (over_limit(Excess::Depth).at(builder.locate(builder.next_id - 1)), Unread::OverLimit)
            }
            Err(diagnostic) => (diagnostic, Unread::Syntax),
        };
        diagnostics.push(diagnostic);
        Err(unread)
    }
}

struct Builder<'a> {
    document: &'a Arc<Document>,
    diagnostics: &'a mut Vec<Diagnostic>,
    next_id: u32,
    depth: usize,
}

impl Builder<'_> {
    fn id(&mut self) -> u32 {
        self.next_id += 1;
        self.next_id - 1
    }

    fn leaf<E>(&mut self, value: Value) -> Result<Node, E> {
        Ok(Node { id: self.id(), value })
    }

    fn descend<E: de::Error>(&mut self) -> Result<u32, E> {
        let id = self.id();
        self.depth += 1;
        if self.depth > MAX_DEPTH { Err(E::custom("too deep")) } else { Ok(id) }
    }

    fn locate(&self, node: u32) -> crate::diagnostic::Location {
        Place { document: self.document.clone(), node }.locate()
    }

    fn key_text(&mut self, key: Node) -> String {
        match key.value {
            Value::Text(text) => text,
            Value::Integer(number) => number.to_string(),
            Value::Float(number) => number.to_string(),
            Value::Bool(truth) => truth.to_string(),
            Value::Null => "null".to_owned(),
            Value::List(_) | Value::Map(_) | Value::Tagged => {
                let help = "quote it; if this is a template's `{{ }}`, render the template first";
                self.diagnostics
                    .push(Diagnostic::error("a key must be plain text", help).at(self.locate(key.id)));
                format!("?{}", key.id)
            }
        }
    }

    fn report_duplicates(&mut self, entries: &[Entry]) {
        let repeats =
            |(at, entry): (usize, &Entry)| entries[..at].iter().any(|earlier| earlier.key == entry.key);
        if entries.len() <= SMALL_MAP && !entries.iter().enumerate().any(repeats) {
            return;
        }
        let mut seen = HashMap::new();
        for entry in entries {
            let first = *seen.entry(&entry.key).or_insert(entry.key_id);
            if first != entry.key_id {
                let help = match entry.key.as_str() {
                    "apiVersion" | "kind" | "metadata" | "spec" => {
                        "put a line of `---` between two manifests"
                    }
                    _ => "keep one of them, or merge their values",
                };
                let error = Diagnostic::error(format!("duplicate key `{}`", Shown(&entry.key)), help);
                self.diagnostics.push(error.at(self.locate(entry.key_id)).against(self.locate(first)));
            }
        }
    }

    /// A map's own keys win over merged ones, and earlier merged ones over later.
    fn apply_merge(&mut self, entries: &mut Vec<Entry>) {
        let Some(at) = entries.iter().position(|entry| entry.key == "<<") else { return };
        let merge = entries.remove(at).value;
        let sources = match merge.value {
            Value::List(sources) => sources,
            _ => vec![merge],
        };
        let mut keys: HashSet<String> = entries.iter().map(|entry| entry.key.clone()).collect();
        for source in sources {
            match source.value {
                Value::Map(merged) => {
                    entries.extend(merged.into_iter().filter(|entry| keys.insert(entry.key.clone())))
                }
                _ => {
                    let error = Diagnostic::error(
                        "`<<` merges only maps",
                        "give it the alias of a map, as in `<<: *defaults`",
                    );
                    self.diagnostics.push(error.at(self.locate(source.id)));
                }
            }
        }
    }
}

impl<'de> DeserializeSeed<'de> for &mut Builder<'_> {
    type Value = Node;

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<Node, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Builder<'_> {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        self.leaf(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Node, E> {
        self.leaf(Value::Null)
    }

    fn visit_bool<E>(self, truth: bool) -> Result<Node, E> {
        self.leaf(Value::Bool(truth))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Node, E> {
        self.leaf(Value::Integer(number.into()))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Node, E> {
        self.leaf(Value::Integer(number.into()))
    }

    fn visit_i128<E>(self, number: i128) -> Result<Node, E> {
        self.leaf(Value::Integer(number))
    }

    fn visit_u128<E>(self, number: u128) -> Result<Node, E> {
        self.leaf(Value::Text(number.to_string()))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Node, E> {
        self.leaf(Value::Float(number))
    }

    fn visit_str<E>(self, text: &str) -> Result<Node, E> {
        self.leaf(Value::Text(text.to_owned()))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut access: A) -> Result<Node, A::Error> {
        let id = self.descend()?;
        let mut items = Vec::new();
        while let Some(item) = access.next_element_seed(&mut *self)? {
            items.push(item);
        }
        self.depth -= 1;
        Ok(Node { id, value: Value::List(items) })
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut access: A) -> Result<Node, A::Error> {
        let id = self.descend()?;
        let mut entries = Vec::new();
        while let Some(key) = access.next_key_seed(&mut *self)? {
            let value = access.next_value_seed(&mut *self)?;
            entries.push(Entry { key_id: key.id, key: self.key_text(key), value });
        }
        self.depth -= 1;
        self.report_duplicates(&entries);
        self.apply_merge(&mut entries);
        Ok(Node { id, value: Value::Map(entries) })
    }

    fn visit_enum<A: de::EnumAccess<'de>>(self, access: A) -> Result<Node, A::Error> {
        let (de::IgnoredAny, content) = access.variant()?;
        let id = content.newtype_variant_seed(self)?.id;
        Ok(Node { id, value: Value::Tagged })
    }
}

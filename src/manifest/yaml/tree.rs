//! The tree of one document, with duplicate keys reported and `<<` applied.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use serde::de::{self, DeserializeSeed, VariantAccess, Visitor};

use super::document::{Document, OTHER_BREAKS, Place};
use super::outline::{self, Budget};
use super::syntax;
use crate::manifest::diagnostic::{Diagnostic, Findings, Location, Severity};
use crate::manifest::limits::{Excess, MAX_DEPTH, MAX_MANIFESTS, MAX_NODES, holds_manifests};
use crate::model::text::Shown;

/// Up to here, comparing each key with those before it is cheaper than hashing.
const SMALL_MAP: usize = 16;

pub struct Node {
    /// Its number in document order.
    pub id: u32,
    pub value: Value,
}

#[cfg(feature = "kubernetes")]
impl Node {
    /// For a [detached](Document::detached) document, whose nodes need no numbers.
    pub fn from_json(json: &serde_json::Value) -> Self {
        use serde_json::Value as Json;
        let entry = |(key, value): (&String, &Json)| Entry {
            key: key.clone(),
            key_id: 0,
            value: Self::from_json(value),
        };
        let value = match json {
            Json::Null => Value::Null,
            Json::Bool(truth) => Value::Bool(*truth),
            Json::Number(number) => {
                number.as_i128().map_or(Value::Float(number.as_f64().unwrap_or(f64::NAN)), Value::Integer)
            }
            Json::String(text) => Value::Text(text.clone()),
            Json::Array(items) => Value::List(items.iter().map(Self::from_json).collect()),
            Json::Object(fields) => Value::Map(fields.iter().map(entry).collect()),
        };
        Self { id: 0, value }
    }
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
    budget: Budget,
}

impl TreeReader {
    pub fn read(&mut self, document: &Arc<Document>, findings: &mut Findings) -> Result<Node, Unread> {
        let text = document.text();
        if let Some(offset) = tag_directive(text) {
            let error = Diagnostic::error("`%TAG` is not supported", "remove it; tags mean nothing here");
            findings.push(error.at(document.locate_offset(offset)));
            return Err(Unread::Syntax);
        }
        // serde_yaml holds all of a document's events before the first is visited. JSON is streamed.
        if !document.is_json
            && let Err((excess, span)) = outline::check_limits(text, &mut self.budget)
        {
            findings.push(excess.diagnostic().at(document.locate(span)));
            return Err(Unread::OverLimit);
        }

        let room = MAX_NODES.saturating_sub(self.budget.nodes);
        let mut builder = Builder {
            document,
            findings,
            next_id: 0,
            room,
            depth: 0,
            follows_items_key: false,
            excess: None,
        };
        let tree = if document.is_json {
            builder.deserialize(&mut serde_json::Deserializer::from_str(text)).map_err(Fault::Json)
        } else {
            builder.deserialize(serde_yaml::Deserializer::from_str(text)).map_err(Fault::Yaml)
        };
        self.budget.nodes += builder.next_id as usize;
        let (diagnostic, unread) = match (tree, builder.excess) {
            (Ok(node), _) => return Ok(node),
            (_, Some(Excess::Depth)) => {
                (Excess::Depth.diagnostic().at(locate(document, builder.next_id - 1)), Unread::OverLimit)
            }
            (_, Some(excess)) => (excess.diagnostic().at(document.locate_offset(0)), Unread::OverLimit),
            (Err(Fault::Yaml(error)), None) => (syntax::explain(document, &error), Unread::Syntax),
            (Err(Fault::Json(error)), None) => {
                let error = Diagnostic::error(format!("invalid JSON: {error}"), "correct the value");
                (error.at(locate(document, builder.next_id)), Unread::Syntax)
            }
        };
        findings.push(diagnostic);
        Err(unread)
    }
}

/// Finds a `%TAG`, whose prefix the parser would copy, however long, into every node that uses it.
fn tag_directive(text: &str) -> Option<usize> {
    let starts_line =
        |at: &usize| *at == 0 || text[..*at].ends_with(|c| c == '\n' || OTHER_BREAKS.contains(&c));
    text.match_indices('%').map(|(at, _)| at).filter(starts_line).find(|&at| text[at..].starts_with("%TAG"))
}

enum Fault {
    Json(serde_json::Error),
    Yaml(serde_yaml::Error),
}

struct Builder<'a> {
    document: &'a Arc<Document>,
    findings: &'a mut Findings,
    next_id: u32,
    /// How many nodes this document may have.
    room: usize,
    depth: usize,
    follows_items_key: bool,
    /// The limit that stopped the reading.
    excess: Option<Excess>,
}

impl Builder<'_> {
    fn refuse_if<E: de::Error>(&mut self, is_over: bool, excess: Excess) -> Result<(), E> {
        if !is_over {
            return Ok(());
        }
        self.excess = Some(excess);
        Err(E::custom("over a limit"))
    }

    fn id<E: de::Error>(&mut self) -> Result<u32, E> {
        self.next_id += 1;
        self.refuse_if(self.next_id as usize > self.room, Excess::Nodes).map(|()| self.next_id - 1)
    }

    fn leaf<E: de::Error>(&mut self, value: Value) -> Result<Node, E> {
        Ok(Node { id: self.id()?, value })
    }

    fn descend<E: de::Error>(&mut self) -> Result<u32, E> {
        let id = self.id()?;
        self.depth += 1;
        self.refuse_if(self.depth > MAX_DEPTH, Excess::Depth).map(|()| id)
    }

    fn report(&mut self, node: u32, message: &str, help: &str) {
        let locate = || Diagnostic::error(message, help).at(locate(self.document, node));
        self.findings.push_with(Severity::Error, locate);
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
                self.report(key.id, "a key must be plain text", help);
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
                self.findings.push_with(Severity::Error, || {
                    let error = Diagnostic::error(format!("duplicate key `{}`", Shown(&entry.key)), help);
                    error.at(locate(self.document, entry.key_id)).against(locate(self.document, first))
                });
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
                    let help = "give it the alias of a map, as in `<<: *defaults`";
                    self.report(source.id, "`<<` merges only maps", help);
                }
            }
        }
    }
}

fn locate(document: &Arc<Document>, node: u32) -> Location {
    Place { document: document.clone(), node }.locate()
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

    fn visit_unit<E: de::Error>(self) -> Result<Node, E> {
        self.leaf(Value::Null)
    }

    fn visit_none<E: de::Error>(self) -> Result<Node, E> {
        self.leaf(Value::Null)
    }

    fn visit_bool<E: de::Error>(self, truth: bool) -> Result<Node, E> {
        self.leaf(Value::Bool(truth))
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Node, E> {
        self.leaf(Value::Integer(number.into()))
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Node, E> {
        self.leaf(Value::Integer(number.into()))
    }

    fn visit_i128<E: de::Error>(self, number: i128) -> Result<Node, E> {
        self.leaf(Value::Integer(number))
    }

    fn visit_u128<E: de::Error>(self, number: u128) -> Result<Node, E> {
        self.leaf(Value::Text(number.to_string()))
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Node, E> {
        self.leaf(Value::Float(number))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Node, E> {
        self.leaf(Value::Text(text.to_owned()))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut access: A) -> Result<Node, A::Error> {
        let id = self.descend()?;
        let mut items = Vec::new();
        let is_of_manifests = holds_manifests(self.depth, self.follows_items_key);
        while let Some(item) = access.next_element_seed(&mut *self)? {
            items.push(item);
            self.refuse_if(is_of_manifests && items.len() > MAX_MANIFESTS, Excess::Manifests)?;
        }
        self.depth -= 1;
        Ok(Node { id, value: Value::List(items) })
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut access: A) -> Result<Node, A::Error> {
        let id = self.descend()?;
        let mut entries = Vec::new();
        while let Some(key) = access.next_key_seed(&mut *self)? {
            self.follows_items_key = matches!(&key.value, Value::Text(key) if key == "items");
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

//! Parses one document into a tree, with duplicate keys reported and `<<` applied, or says how to fix its syntax.

use std::collections::{HashMap, HashSet};
use std::fmt;

use serde::de::{self, DeserializeSeed, VariantAccess, Visitor};

use super::document::{Document, OTHER_BREAKS};
use super::outline::{self, NodeBudget};
use crate::manifest::diagnostic::{Diagnostic, Findings, Severity};
use crate::manifest::limits::{Excess, MAX_DEPTH, MAX_MANIFESTS, MAX_NODES, holds_manifests};
use crate::model::Shown;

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
        let entry =
            |(key, json): (&String, _)| Pair { key: key.clone(), key_id: 0, value: Self::from_json(json) };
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
    Map(Vec<Pair>),
    /// A value with a tag such as `!include`, which means nothing here.
    Tagged,
}

pub struct Pair {
    pub key: String,
    pub key_id: u32,
    pub value: Node,
}

/// Faults that leave a tree, such as a duplicate key, go to `findings`.
pub fn read_tree(
    document: &Document,
    budget: &mut NodeBudget,
    findings: &mut Findings,
) -> Result<Node, Box<Diagnostic>> {
    let text = document.text();
    if let Some(offset) = tag_directive(text) {
        let error = Diagnostic::error("`%TAG` is not supported", "remove it; tags mean nothing here");
        return Err(error.at(document.locate_offset(offset)).into());
    }
    // serde_yaml holds all of a document's events before the first is visited. JSON is streamed.
    if !document.is_json()
        && let Err((excess, span)) = outline::check_limits(text, budget)
    {
        budget.excess = Some(excess);
        return Err(excess.diagnostic().at(document.locate(span)).into());
    }

    let mut builder = Builder { document, budget, findings, next_id: 0, depth: 0, follows_items_key: false };
    if !document.is_json() {
        let tree = builder.deserialize(serde_yaml::Deserializer::from_str(text));
        return tree.map_err(|error| builder.refusal().unwrap_or_else(|| explain(document, &error)).into());
    }
    builder.deserialize(&mut serde_json::Deserializer::from_str(text)).map_err(|error| {
        let error = Diagnostic::error(format!("invalid JSON: {error}"), "correct the value");
        builder.refusal().unwrap_or_else(|| error.at(document.locate_node(builder.next_id))).into()
    })
}

/// Finds a `%TAG`, whose prefix the parser would copy, however long, into every node that uses it.
fn tag_directive(text: &str) -> Option<usize> {
    let starts_line =
        |at: &usize| *at == 0 || text[..*at].ends_with(|c| c == '\n' || OTHER_BREAKS.contains(&c));
    text.match_indices('%').map(|(at, _)| at).filter(starts_line).find(|&at| text[at..].starts_with("%TAG"))
}

struct Builder<'a> {
    document: &'a Document,
    budget: &'a mut NodeBudget,
    findings: &'a mut Findings,
    next_id: u32,
    depth: usize,
    follows_items_key: bool,
}

impl Builder<'_> {
    fn refuse_if<E: de::Error>(&mut self, is_over: bool, excess: Excess) -> Result<(), E> {
        if is_over {
            self.budget.excess = Some(excess);
            return Err(E::custom("over a limit"));
        }
        Ok(())
    }

    /// The error for the limit that stopped the reading, if one did.
    fn refusal(&self) -> Option<Diagnostic> {
        Some(match self.budget.excess? {
            Excess::Depth => Excess::Depth.diagnostic().at(self.document.locate_node(self.next_id - 1)),
            excess => excess.diagnostic().at(self.document.locate_offset(0)),
        })
    }

    fn id<E: de::Error>(&mut self) -> Result<u32, E> {
        self.next_id += 1;
        self.budget.nodes += 1;
        self.refuse_if(self.budget.nodes > MAX_NODES, Excess::Nodes).map(|()| self.next_id - 1)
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
        let locate = || Diagnostic::error(message, help).at(self.document.locate_node(node));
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

    fn report_duplicates(&mut self, entries: &[Pair]) {
        let repeats =
            |(at, entry): (usize, &Pair)| entries[..at].iter().any(|earlier| earlier.key == entry.key);
        if entries.len() <= SMALL_MAP && !entries.iter().enumerate().any(repeats) {
            return;
        }
        let mut seen = HashMap::new();
        for entry in entries {
            let first = *seen.entry(&entry.key).or_insert(entry.key_id);
            if first == entry.key_id {
                continue;
            }
            let help = match entry.key.as_str() {
                "apiVersion" | "kind" | "metadata" | "spec" => "put a line of `---` between two manifests",
                _ => "keep one of them, or merge their values",
            };
            self.findings.push_with(Severity::Error, || {
                let error = Diagnostic::error(format!("duplicate key `{}`", Shown(&entry.key)), help);
                error.at(self.document.locate_node(entry.key_id)).against(self.document.locate_node(first))
            });
        }
    }

    /// A map's own keys win over merged ones, and earlier merged ones over later.
    fn apply_merge(&mut self, entries: &mut Vec<Pair>) {
        let Some(at) = entries.iter().position(|entry| entry.key == "<<") else { return };
        let merge = entries.remove(at).value;
        let sources = match merge.value {
            Value::List(sources) => sources,
            _ => vec![merge],
        };
        let mut keys: HashSet<String> = entries.iter().map(|entry| entry.key.clone()).collect();
        for source in sources {
            if let Value::Map(merged) = source.value {
                entries.extend(merged.into_iter().filter(|entry| keys.insert(entry.key.clone())));
            } else {
                let help = "give it the alias of a map, as in `<<: *defaults`";
                self.report(source.id, "`<<` merges only maps", help);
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
            entries.push(Pair { key_id: key.id, key: self.key_text(key), value });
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

/// Puts the parser's syntax error into words that name the fix.
fn explain(document: &Document, error: &serde_yaml::Error) -> Diagnostic {
    let offset = document.text().floor_char_boundary(error.location().map_or(0, |location| location.index()));
    let location = document.locate_offset(offset);
    let above = document.text()[..offset].rsplit('\n').nth(1).unwrap_or_default();
    // The advice may repeat a word of the line, and the parser's message a value.
    let line = location.quote().unwrap_or_default();
    if !document.is_ours() && error.to_string().contains(['"', '`']) {
        return Diagnostic::error("invalid YAML", "if this is no manifest, move the file out of the folder")
            .at(location);
    }
    // The parser's own positions count from the start of the document, not of the file.
    let text = error.to_string();
    let problem =
        text.split(" at line ").next().and_then(|text| text.split(" at position ").next()).unwrap_or(&text);
    if problem.contains("repetition limit") {
        let help = "use fewer aliases of aliases";
        return Diagnostic::error("aliases repeat more than the parser's limit", help).at(location);
    }
    let context = text.split_once(", while ").and_then(|(_, context)| context.split(" at line ").next());
    let context =
        context.filter(|context| !problem.contains(context)).map(|context| format!(" while {context}"));
    let message = format!("invalid YAML: {}{}", Shown(problem), context.unwrap_or_default());
    Diagnostic::error(message, help(&line, &format!("{above}{line}"), &text)).at(location)
}

/// `around` is the line with the one above it, where the cause often lies.
fn help(line: &str, around: &str, problem: &str) -> String {
    let words = line.split([' ', ',', '{', '}']).filter(|word| !word.contains(['"', '\'']));
    for word in words {
        let bare = word.trim_start_matches('[').trim_end_matches(']');
        if bare == "*" || bare.starts_with("*.") || bare == "*:" {
            let bare = bare.trim_end_matches(':');
            return format!("quote it, as in \"{}\": YAML reads a bare `*` as an alias", Shown(bare));
        }
        if bare.contains("]:") && word.starts_with('[') {
            return format!("quote it, as in \"[{}\": YAML reads a bare `[` as a list", Shown(bare));
        }
        if bare.len() > 1 && bare.starts_with(':') {
            return format!("quote it, as in \"{}\"", Shown(bare));
        }
    }
    let help = if line.starts_with("```") {
        "remove the Markdown fence around the manifests"
    } else if around.contains('\u{a0}') {
        "there is a no-break space on this line or the one above; replace it with a plain space"
    } else if line.contains('\t') {
        "indent with spaces: YAML doesn't allow tabs there"
    } else if problem.contains("unknown anchor") {
        "define the anchor earlier in the same document, or quote it if it is text"
    } else if problem.contains("control characters") {
        "remove the character, and save the file as UTF-8 text"
    } else if problem.contains("quoted scalar") {
        "close the quote that opens on this line or one above; in double quotes a backslash starts an escape"
    } else if problem.contains("flow") {
        "check the commas and the closing `]` or `}` on this line and those above"
    } else if problem.contains("mapping values") {
        "check this line's indentation and the colon on the line above; if a value holds `: `, quote it"
    } else {
        "check the indentation and the colons on this line and the one above"
    };
    help.to_owned()
}

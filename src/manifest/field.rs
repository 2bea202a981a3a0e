//! Access to a document's values. A wrong value is reported and gives `None`, so that
//! reading goes on and one run finds every error.

use std::borrow::Cow;
use std::cell::RefCell;
use std::fmt::Display;

use super::diagnostic::{Diagnostic, Findings, Severity};
use super::yaml::{Document, Node, Pair, Place, Value};
use crate::model::{Shown, near_miss};

#[derive(Clone, Copy)]
pub struct Field<'a> {
    document: &'a Document,
    findings: &'a RefCell<Findings>,
    /// The key that this value, or the list that it is in, stands under.
    pub key: &'a str,
    /// The node of that key, or of the list item: what to point at when the value has no text.
    label: u32,
    node: &'a Node,
}

/// A field that is a map.
#[derive(Clone, Copy)]
pub struct Map<'a> {
    pub field: Field<'a>,
    entries: &'a [Pair],
}

/// A value with the place where it was written.
#[derive(Clone)]
pub struct Placed<T> {
    pub value: T,
    pub place: Place,
}

impl Place {
    pub fn hold<T>(&self, value: T) -> Placed<T> {
        Placed { value, place: self.clone() }
    }
}

impl<'a> Field<'a> {
    pub fn root(document: &'a Document, node: &'a Node, findings: &'a RefCell<Findings>) -> Self {
        Self { document, findings, key: "manifest", label: node.id, node }
    }

    pub fn value(self) -> &'a Value {
        &self.node.value
    }

    pub fn is_null(self) -> bool {
        matches!(self.value(), Value::Null)
    }

    pub fn is_collection(self) -> bool {
        matches!(self.value(), Value::List(_) | Value::Map(_))
    }

    pub fn place(self) -> Place {
        self.document.place(self.shown_node())
    }

    fn shown_node(self) -> u32 {
        if self.is_null() || self.is_collection() { self.label } else { self.node.id }
    }

    /// The field without its value, so that what is reported points at its key.
    pub fn at_key(self) -> Self {
        Self { node: &Node { id: 0, value: Value::Null }, ..self }
    }

    pub fn placed<T>(self, value: T) -> Placed<T> {
        Placed { value, place: self.place() }
    }

    pub fn read_placed<T>(self, read: impl FnOnce(Self) -> Option<T>) -> Option<Placed<T>> {
        read(self).map(|value| self.placed(value))
    }

    pub fn report(self, severity: Severity, message: impl Into<String>, help: impl Into<String>) {
        let make =
            || Diagnostic::new(severity, message, help).at(self.document.locate_node(self.shown_node()));
        self.findings.borrow_mut().push_with(severity, make);
    }

    pub fn warn(self, message: &str, help: &str) {
        self.report(Severity::Warning, message, help);
    }

    pub fn error(self, message: impl Into<String>, help: impl Into<String>) {
        self.report(Severity::Error, message, help);
    }

    /// Reports an error that leaves nothing to read.
    pub fn refuse<T>(self, message: impl Into<String>, help: impl Into<String>) -> Option<T> {
        self.error(message, help);
        None
    }

    /// Reports the key as unknown. `help` is asked only if there is room to keep the error.
    pub fn unknown(self, help: impl FnOnce() -> String) {
        self.findings.borrow_mut().push_with(Severity::Error, || {
            let help = match self.key {
                key if key.contains('\u{a0}') => "it holds a no-break space; indent with plain spaces",
                key if key.starts_with(':') => "remove the colon before the key",
                key if key.contains(':') => "add a space after the colon",
                _ => &help(),
            };
            Diagnostic::error(format!("unknown field `{}`", Shown(self.key)), help)
                .at(self.document.locate_node(self.label))
        });
    }

    /// Whether any error has been reported in this file so far.
    pub fn follows_error(self) -> bool {
        self.findings.borrow().errors() > 0
    }

    /// The value if it is written as text. Nothing is reported.
    pub fn as_str(self) -> Option<&'a str> {
        if let Value::Text(text) = self.value() { Some(text) } else { None }
    }

    pub fn text(self) -> Option<Cow<'a, str>> {
        match self.value() {
            Value::Text(text) => Some(text.into()),
            Value::Integer(number) => Some(number.to_string().into()),
            Value::Bool(truth) => Some(truth.to_string().into()),
            // `1.10` has become 1.1 by now, so the text that was meant is lost.
            Value::Float(_) => self.mismatch("text", "quote it"),
            Value::Map(_) => self.mismatch("text", "write one value; if it holds `: ` or braces, quote it"),
            Value::List(_) => self.mismatch("text", "write one value; if it holds brackets, quote it"),
            _ => self.mismatch("text", "give it a value"),
        }
    }

    pub fn name(self) -> Option<String> {
        let name = self.text()?;
        if name.trim().is_empty() {
            return self.refuse(format!("`{}` is empty", Shown(self.key)), "give it a value");
        }
        Some(name.into_owned())
    }

    /// Parses the text. The parser's error becomes the help.
    pub fn parse<T, E: Display>(self, what: &str, parse: impl FnOnce(&str) -> Result<T, E>) -> Option<T> {
        parse(self.text()?.trim()).map_or_else(|error| self.invalid(what, error.to_string()), Some)
    }

    /// Reports that the text is not `what` it should be.
    pub fn invalid<T>(self, what: &str, help: impl Into<String>) -> Option<T> {
        self.refuse(format!("`{}` in `{}` is not {what}", Shown(&self.text()?), Shown(self.key)), help)
    }

    /// One value stands for a list of one.
    pub fn items(self) -> impl Iterator<Item = Field<'a>> {
        let (nodes, listed) = match self.value() {
            Value::List(nodes) => (&nodes[..], true),
            Value::Null => (&[][..], false),
            _ => (std::slice::from_ref(self.node), false),
        };
        nodes.iter().map(move |node| Field { node, label: if listed { node.id } else { self.label }, ..self })
    }

    /// No value stands for an empty map.
    pub fn map(self) -> Option<Map<'a>> {
        match self.value() {
            Value::Map(entries) => Some(Map { field: self, entries }),
            Value::Null => Some(Map { field: self, entries: &[] }),
            _ => self.mismatch("a map", "write it as `field: value` lines, with a space after each colon"),
        }
    }

    /// The value if it is a map. Nothing is reported.
    pub fn as_map(self) -> Option<Map<'a>> {
        if let Value::Map(entries) = self.value() { Some(Map { field: self, entries }) } else { None }
    }

    /// The fields of the value, if it is a map. Nothing is reported.
    pub fn children(self) -> impl Iterator<Item = Field<'a>> {
        self.as_map().into_iter().flat_map(Map::fields)
    }

    /// The fields at every depth of the value, except those with `x-` and what they hold. Nothing is reported.
    pub fn descendants(self) -> Vec<Field<'a>> {
        let children = self.items().flat_map(Field::children).filter(|child| !child.key.starts_with("x-"));
        children.flat_map(|child| [child].into_iter().chain(child.descendants())).collect()
    }

    /// Reports that the value has the wrong type.
    pub fn mismatch<T>(self, expected: &str, help: &str) -> Option<T> {
        let (found, help) = match self.value() {
            Value::Null => ("nothing", help),
            Value::Bool(_) => ("a boolean", help),
            Value::Integer(_) | Value::Float(_) => ("a number", help),
            Value::Text(_) => ("text", help),
            Value::List(_) => ("a list", help),
            Value::Map(_) => ("a map", help),
            Value::Tagged => ("a YAML tag", "remove the tag; if the `!` is part of the text, quote it"),
        };
        self.refuse(format!("expected {expected} for `{}`, found {found}", Shown(self.key)), help)
    }
}

impl<'a> Map<'a> {
    pub fn fields(self) -> impl Iterator<Item = Field<'a>> {
        self.entries.iter().map(move |entry| Field {
            key: &entry.key,
            label: entry.key_id,
            node: &entry.value,
            ..self.field
        })
    }

    /// The field if its key is there, even with no value.
    pub fn written(self, key: &str) -> Option<Field<'a>> {
        self.fields().find(|field| field.key == key)
    }

    pub fn get(self, key: &str) -> Option<Field<'a>> {
        self.written(key).filter(|field| !field.is_null())
    }

    /// Reports a missing field, unless a misspelling of its key is there, which has its own error.
    pub fn require(self, key: &str, help: &str) -> Option<Field<'a>> {
        let field = self.written(key);
        let is_slip =
            |field: Field<'_>| !field.key.starts_with("x-") && near_miss(field.key, [key]).is_some();
        if field.is_none() && !self.fields().any(is_slip) {
            self.field.error(format!("`{key}` is missing from `{}`", Shown(self.field.key)), help);
        }
        field
    }

    /// The map under `key`, if that is what stands there. Nothing is reported.
    pub fn map_at(self, key: &str) -> Option<Map<'a>> {
        self.written(key)?.as_map()
    }

    /// A map without fields, to read in place of one that is left out.
    pub fn emptied(self) -> Self {
        Self { entries: &[], ..self }
    }
}

/// The help for a word that is none of `known`.
pub fn suggestion<'a>(word: &str, known: impl Iterator<Item = &'a str> + Clone) -> String {
    if let Some(meant) = near_miss(word, known.clone()) {
        return format!("did you mean `{}`?", Shown(meant));
    }
    let known: Vec<_> = known.map(|name| format!("`{name}`")).collect();
    format!("expected one of {}", Shown(&known.join(", ")))
}

//! Typed access to a document's values. A wrong value is reported and gives `None`, so that
//! reading goes on and one run finds every error.

use std::borrow::Cow;
use std::cell::RefCell;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use super::yaml::{Document, Entry, Node, Place, Value};
use crate::manifest::diagnostic::{Diagnostic, Findings};
use crate::model::duration;
use crate::model::text::{Shown, near_miss};

#[derive(Clone, Copy)]
pub struct Field<'a> {
    document: &'a Arc<Document>,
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
    entries: &'a [Entry],
}

/// A value with the place where it was written.
#[derive(Clone)]
pub struct Placed<T> {
    pub value: T,
    pub place: Place,
}

impl<'a> Field<'a> {
    pub fn root(document: &'a Arc<Document>, node: &'a Node, findings: &'a RefCell<Findings>) -> Self {
        Self { document, findings, key: "manifest", label: node.id, node }
    }

    pub fn value(self) -> &'a Value {
        &self.node.value
    }

    pub fn is_null(self) -> bool {
        matches!(self.value(), Value::Null)
    }

    pub fn place(self) -> Place {
        let node = if matches!(self.value(), Value::Null | Value::List(_) | Value::Map(_)) {
            self.label
        } else {
            self.node.id
        };
        Place { document: self.document.clone(), node }
    }

    pub fn placed<T>(self, value: T) -> Placed<T> {
        Placed { value, place: self.place() }
    }

    pub fn report(self, diagnostic: Diagnostic) {
        self.findings.borrow_mut().push_with(diagnostic.severity, || diagnostic.at(self.place().locate()));
    }

    pub fn report_key(self, diagnostic: Diagnostic) {
        let key = Place { document: self.document.clone(), node: self.label };
        self.findings.borrow_mut().push_with(diagnostic.severity, || diagnostic.at(key.locate()));
    }

    pub fn error(self, message: impl Into<String>, help: impl Into<String>) {
        self.report(Diagnostic::error(message, help));
    }

    pub fn unknown(self, help: String) {
        let help = match self.key {
            key if key.contains('\u{a0}') => "it holds a no-break space; indent with plain spaces".to_owned(),
            key if key.starts_with(':') => "remove the colon before the key".to_owned(),
            key if key.contains(':') => "add a space after the colon".to_owned(),
            _ => help,
        };
        self.report_key(Diagnostic::error(format!("unknown field `{}`", Shown(self.key)), help));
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
            self.error(format!("`{}` is empty", Shown(self.key)), "give it a value");
            return None;
        }
        Some(name.into_owned())
    }

    /// Parses the text; the parser's error is the mend.
    pub fn parse<T, E: Display>(self, what: &str, parse: impl FnOnce(&str) -> Result<T, E>) -> Option<T> {
        let text = self.text()?;
        let report = |error: E| {
            self.error(
                format!("`{}` in `{}` is not {what}", Shown(&text), Shown(self.key)),
                error.to_string(),
            )
        };
        parse(text.trim()).map_err(report).ok()
    }

    pub fn integer(self, range: std::ops::RangeInclusive<u32>) -> Option<u32> {
        let help = || format!("write a whole number from {} to {}", range.start(), range.end());
        let number = match self.value() {
            Value::Integer(number) => *number,
            Value::Float(number) if number.fract() == 0.0 => *number as i128,
            Value::Text(_) => self.parse("a whole number", |text| text.parse().map_err(|_| help()))?,
            _ => return self.mismatch("a whole number", &help()),
        };
        let within = u32::try_from(number).ok().filter(|number| range.contains(number));
        if within.is_none() {
            self.error(format!("`{}` is out of range: {number}", Shown(self.key)), help());
        }
        within
    }

    pub fn boolean(self) -> Option<bool> {
        // YAML 1.1, which many tools still write, has more words for these.
        self.parse("true or false", |text| match text.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" => Ok(true),
            "false" | "no" | "off" => Ok(false),
            _ => Err("write `true` or `false`"),
        })
    }

    /// Empty text means the default, and gives `None` without an error.
    pub fn duration(self) -> Option<Duration> {
        match self.value() {
            Value::Text(text) if text.is_empty() => None,
            Value::Float(number) => self.mismatch("a duration", &format!("add a unit, as in `{number}s`")),
            _ => self.parse("a duration", duration::parse),
        }
    }

    pub fn positive_duration(self) -> Option<Duration> {
        let duration = self.duration()?;
        if duration.is_zero() {
            self.error(
                format!("`{}` must be more than zero", self.key),
                "write a time such as `5s`, or remove it for the default",
            );
            return None;
        }
        Some(duration)
    }

    pub fn one_of<T: Copy>(self, options: &[(&str, T)]) -> Option<T> {
        let names = || options.iter().map(|(name, _)| *name);
        self.parse("a known value", |text| match options.iter().find(|(name, _)| *name == text) {
            Some((_, value)) => Ok(*value),
            None => Err(suggestion(text, names())),
        })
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

    pub fn non_empty_items(self, help: &str) -> impl Iterator<Item = Field<'a>> + use<'a> {
        if self.items().next().is_none() {
            self.error(format!("`{}` is empty", self.key), help);
        }
        self.items()
    }

    /// No value stands for an empty map.
    pub fn map(self) -> Option<Map<'a>> {
        match self.value() {
            Value::Map(entries) => Some(Map { field: self, entries }),
            Value::Null => Some(Map { field: self, entries: &[] }),
            _ => self.mismatch("a map", "write it as `field: value` lines, with a space after each colon"),
        }
    }

    fn mismatch<T>(self, expected: &str, help: &str) -> Option<T> {
        let (found, help) = match self.value() {
            Value::Null => ("nothing", help),
            Value::Bool(_) => ("a boolean", help),
            Value::Integer(_) | Value::Float(_) => ("a number", help),
            Value::Text(_) => ("text", help),
            Value::List(_) => ("a list", help),
            Value::Map(_) => ("a map", help),
            Value::Tagged => ("a YAML tag", "remove the tag; if the `!` is part of the text, quote it"),
        };
        self.error(format!("expected {expected} for `{}`, found {found}", Shown(self.key)), help);
        None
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

    /// Stays silent where a misspelling of the key has been reported already.
    pub fn require(self, key: &str, help: &str) -> Option<Field<'a>> {
        let field = self.written(key);
        if field.is_none() && !self.fields().any(|field| near_miss(field.key, [key]).is_some()) {
            self.field.error(format!("`{key}` is missing from `{}`", Shown(self.field.key)), help);
        }
        field
    }

    /// Refuses every other field. `elsewhere` says where fields of other levels belong.
    pub fn only(self, known: &[&str], elsewhere: &[(&str, &str)]) -> bool {
        let mut clean = true;
        for field in self.fields().filter(|field| !known.contains(&field.key)) {
            let help = match elsewhere.iter().find(|(key, _)| *key == field.key) {
                Some((key, home)) => format!("`{key}` belongs {home}; check the indentation"),
                None => suggestion(field.key, known.iter().copied()),
            };
            field.unknown(help);
            clean = false;
        }
        clean
    }

    /// Ignores other fields, unless one looks like a slip for a known one.
    pub fn refuse_near_misses(self, known: &[&str]) {
        for field in self.fields().filter(|field| !known.contains(&field.key)) {
            // `{allow:10.0.0.1}` is all one key.
            let before_colon = field.key.split(':').next().unwrap_or_default();
            let meant =
                [field.key, before_colon].into_iter().find_map(|key| near_miss(key, known.iter().copied()));
            if let Some(meant) = meant {
                field.unknown(format!("did you mean `{meant}`?"));
            }
        }
    }
}

pub fn suggestion<'a>(word: &str, known: impl Iterator<Item = &'a str> + Clone) -> String {
    match near_miss(word, known.clone()) {
        Some(meant) => format!("did you mean `{}`?", Shown(meant)),
        None => format!(
            "expected one of {}",
            Shown(&known.map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", "))
        ),
    }
}

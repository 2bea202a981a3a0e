//! A `map`, with its keys in the order in which nginx tries them.

use std::cmp::Reverse;

use super::stream::{block_invalid, is_known};
use super::syntax::Directive;
use crate::import::logic::{Key, Shape, Table};
use crate::import::report::{Place, Report};

pub struct Map<'a> {
    pub table: Table,
    /// One for each key of the table.
    pub values: Vec<&'a str>,
    pub default: Option<&'a Directive>,
}

impl<'a> Map<'a> {
    pub fn read(map: &'a Directive, report: &Report) -> Self {
        let mut has_hostnames = false;
        let mut default = None;
        let mut entries = Vec::new();
        for entry in &map.block {
            let (key, value) = match (entry.name(), entry.arguments()) {
                _ if entry.missing.is_some() && !is_known(entry, report) => (None, ""),
                ("hostnames", []) => {
                    has_hostnames = true;
                    report.carry(entry.place);
                    continue;
                }
                ("volatile", []) => continue,
                ("default", [_]) => {
                    default = Some(entry);
                    report.carry(entry.place);
                    continue;
                }
                (key, [value]) => (Some(key), &**value),
                _ => (block_invalid(entry, report), ""),
            };
            report.carry(entry.place);
            let keys = key.map_or(vec![Key::Missing], |key| keys_of(key, has_hostnames, entry.place, report));
            entries.extend(keys.into_iter().map(|key| (with_groups(key, value), entry.place, value)));
        }
        let (table, values) = ranked(entries);
        Self { table, values, default }
    }
}

/// What a key of a map, or a `server_name`, stands for.
pub fn keys_of(key: &str, has_wildcards: bool, place: Place, report: &Report) -> Vec<Key> {
    if let Some(pattern) = key.strip_prefix('~') {
        return vec![Key::pattern(
            pattern.strip_prefix('*').unwrap_or(pattern),
            pattern.starts_with('*'),
            place,
            report,
        )];
    }
    let key = key.strip_prefix('\\').unwrap_or(key);
    let below = |dotted| Key::Shape(Shape::new(true, dotted, false));
    match key {
        _ if !has_wildcards => vec![Key::exact(key)],
        _ if key.starts_with("*.") => vec![below(&key[1..])],
        _ if key.starts_with('.') && key.len() > 1 => vec![Key::exact(&key[1..]), below(key)],
        _ if key.ends_with(".*") => vec![Key::Shape(Shape::new(false, &key[..key.len() - 1], true))],
        _ => vec![Key::exact(key)],
    }
}

/// Exact keys come first, then the longest `*.` wildcard, the longest `.*` one, and the patterns in their order.
pub fn ranked<T>(mut entries: Vec<(Key, Place, T)>) -> (Table, Vec<T>) {
    entries.sort_by_key(|(key, ..)| match key {
        Key::Shape(shape) if shape.is_exact() => (0, Reverse(0)),
        Key::Shape(shape) => (2 + u8::from(shape.is_open_after), Reverse(shape.text.matches('.').count())),
        // What can't be read may hold exact names, which would be exceptions to any wildcard.
        Key::Missing => (1, Reverse(0)),
        _ => (4, Reverse(0)),
    });
    let (keys, values) = entries.into_iter().map(|(key, place, value)| ((key, place), value)).unzip();
    let mut table = Table::new(keys, true);
    table.skips_patterns_if_empty = true;
    (table, values)
}

/// Marks a pattern of which the value uses a group.
fn with_groups(key: Key, value: &str) -> Key {
    let names = value.split('$').skip(1).map(|rest| variable_at(rest).0);
    match key {
        Key::Pattern(pattern) if names.clone().any(|name| pattern.group(name).is_some()) => {
            Key::Groups(pattern)
        }
        other => other,
    }
}

/// The name of the variable at the start of what follows a `$`, and the text after it.
pub fn variable_at(text: &str) -> (&str, &str) {
    match text.strip_prefix('{').and_then(|rest| rest.split_once('}')) {
        Some(braced) => braced,
        None if text.starts_with(|c: char| c.is_ascii_digit()) => text.split_at(1),
        None => {
            text.split_at(text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len()))
        }
    }
}

//! Writes YAML with comments, and remembers which lines of the source each part came from.

use std::fmt::{Display, Write};

use crate::import::report::{Place, Report};
use crate::model::Shown;

/// Fields in order, each with its value as it is written.
pub type Fields = Vec<(&'static str, String)>;

pub struct Yaml<'a> {
    report: &'a Report,
    text: String,
    lines: usize,
    /// From each of these lines on, counted from 1, the text stands for those places.
    origins: Vec<(usize, Vec<Place>)>,
}

impl<'a> Yaml<'a> {
    pub fn new(report: &'a Report) -> Self {
        Self { report, text: String::new(), lines: 0, origins: Vec::new() }
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn origins_of(&self, line: usize) -> &[Place] {
        let after = self.origins.partition_point(|(first, _)| *first <= line);
        after.checked_sub(1).map_or(&[], |at| &self.origins[at].1)
    }

    /// The lines that follow stand for these places.
    pub fn from(&mut self, places: Vec<Place>) {
        self.origins.push((self.lines + 1, places));
    }

    pub fn document(&mut self, api_version: &str, kind: &str, metadata: Fields, place: Place) {
        self.from(vec![place]);
        if self.lines > 0 {
            self.line(0, "---");
        }
        self.line(0, self.comment(place, None));
        self.line(0, format_args!("apiVersion: {api_version}"));
        self.line(0, format_args!("kind: {kind}"));
        self.line(0, format_args!("metadata: {}", map(&metadata)));
        self.line(0, "spec:");
    }

    pub fn fields(&mut self, indent: usize, fields: &Fields) {
        fields.iter().for_each(|(key, value)| self.line(indent, format_args!("{key}: {value}")));
    }

    pub fn line(&mut self, indent: usize, text: impl Display) {
        let _ = writeln!(self.text, "{:indent$}{text}", "");
        self.lines += 1;
    }

    /// `FILE:LINE`, and the name of the source's backend.
    pub fn comment(&self, place: Place, backend: Option<&str>) -> String {
        let backend = backend.map(|name| format!(", {}", Shown(name))).unwrap_or_default();
        // YAML has no place for these two, even in a comment.
        format!("# {}{backend}", self.report.locate_briefly(place)).replace(['\u{fffe}', '\u{ffff}'], "?")
    }
}

/// A text, in quotes unless every YAML parser would take it for that text anyway.
pub fn scalar(text: impl Display) -> String {
    let text = text.to_string();
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_./:".contains(&byte);
    let is_word =
        ["null", "true", "false", "yes", "no", "on", "off", "y", "n"].contains(&&*text.to_ascii_lowercase());
    let starts_well = match text.bytes().next() {
        Some(b'0'..=b'9') => text.matches('.').count() >= 3 || text.ends_with(['s', 'm', 'h']),
        Some(first) => first.is_ascii_alphabetic() || first == b'/',
        None => false,
    };
    if starts_well && !is_word && !text.ends_with(':') && text.bytes().all(is_plain) {
        return text;
    }
    if text.contains('\\') && text.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
        return format!("'{}'", text.replace('\'', "''"));
    }
    let escaped = text.chars().map(|c| match c {
        '"' | '\\' => format!("\\{c}"),
        ' '..='~' => c.to_string(),
        _ => format!("\\U{:08x}", u32::from(c)),
    });
    format!("\"{}\"", String::from_iter(escaped))
}

/// The items have to be written already.
pub fn list(items: impl IntoIterator<Item = String>) -> String {
    format!("[{}]", Vec::from_iter(items).join(", "))
}

pub fn scalars(items: impl IntoIterator<Item = impl Display>) -> String {
    list(items.into_iter().map(scalar))
}

pub fn map(fields: &Fields) -> String {
    format!("{{{}}}", Vec::from_iter(fields.iter().map(|(key, value)| format!("{key}: {value}"))).join(", "))
}

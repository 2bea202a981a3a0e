//! What a command prints: its result, its errors, and a gateway's JSON as tables.

use std::fmt::Display;
use std::io::{self, Write};

use serde_json::Value;

use crate::manifest::diagnostic::Diagnostic;
use crate::model::Shown;

/// A screenful of rows; `--json` has every row.
pub const SHOWN_ROWS: usize = 30;

pub type CommandResult<T = ()> = Result<T, CommandError>;

/// Why a command exits with status 1. Empty where the command has printed the cause itself.
#[derive(Default)]
pub struct CommandError(pub Vec<Diagnostic>);

impl<E: Into<Diagnostic>> From<E> for CommandError {
    fn from(error: E) -> Self {
        Self(vec![error.into()])
    }
}

impl CommandError {
    pub fn new(message: impl Into<String>, help: impl Into<String>) -> Self {
        Self(vec![Diagnostic::error(message, help)])
    }
}

pub trait OrCant<T> {
    /// Makes an error of the system say what the command was `doing`.
    fn or_cant(self, doing: &str) -> CommandResult<T>;
}

impl<T, E: Display> OrCant<T> for Result<T, E> {
    fn or_cant(self, doing: &str) -> CommandResult<T> {
        let help = "check the permissions and limits that snigate runs under";
        self.map_err(|error| CommandError::new(format!("can't {doing}: {error}"), help))
    }
}

/// Writes a result. Unlike `println!`, it doesn't panic when the reader has gone.
pub fn print(result: impl Display) {
    let _ = write!(io::stdout().lock(), "{result}");
}

pub fn report(diagnostics: &[Diagnostic]) {
    let mut stderr = io::BufWriter::new(io::stderr().lock());
    let _ = diagnostics.iter().try_for_each(|diagnostic| writeln!(stderr, "{diagnostic}"));
}

/// Each column is a heading and a JSON pointer into a row. Nothing is shown for no rows.
pub fn table(columns: &[(&str, &str)], rows: &[Value], total: Option<u64>) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let headings = columns.iter().map(|(heading, _)| (*heading).to_owned()).collect();
    let show = |row: &Value, pointer| match pointer {
        "/time" => time(&row["time"]),
        _ => cell(row.pointer(pointer).unwrap_or_default()),
    };
    let cells = |row| columns.iter().map(|(_, pointer)| show(row, *pointer)).collect();
    let lines: Vec<Vec<String>> = [headings].into_iter().chain(rows.iter().map(cells)).collect();
    let mut text = aligned(&lines);
    if let Some(more @ 1..) = total.map(|total| total.saturating_sub(rows.len() as u64)) {
        text += &format!("and {more} more; --json shows them all\n");
    }
    text
}

/// The cells in columns, after an empty line.
pub fn aligned(lines: &[Vec<String>]) -> String {
    let widths: Vec<usize> = (0..lines.first().map_or(0, Vec::len))
        .map(|at| lines.iter().map(|line| line[at].chars().count()).max().unwrap_or(0))
        .collect();
    let mut text = "\n".to_owned();
    for line in lines {
        let padded: String =
            line.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        text += &format!("{}\n", padded.trim_end());
    }
    text
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn time(value: &Value) -> String {
    let seconds = value.as_str().and_then(|time| time.get(..19));
    seconds.map_or("never".to_owned(), |seconds| format!("{}Z", Shown(seconds)))
}

pub fn cell(value: &Value) -> String {
    let text = match value {
        Value::Null => String::new(),
        Value::String(text) => Shown(text).to_string(),
        Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(", "),
        Value::Object(counts) => {
            counts.iter().map(|(key, count)| format!("{count} {}", Shown(key))).collect::<Vec<_>>().join(", ")
        }
        other => other.to_string(),
    };
    if text.is_empty() { "-".to_owned() } else { text }
}

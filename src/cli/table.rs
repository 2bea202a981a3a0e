//! Shows a gateway's JSON to people.

use serde_json::Value;

use crate::model::text::Shown;

/// A screenful of rows; `--json` has every row.
pub const SHOWN_ROWS: usize = 30;

/// Each column is a heading and a JSON pointer into a row. Nothing is shown for no rows.
pub fn table(columns: &[(&str, &str)], rows: &[Value], total: Option<u64>) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let headings = columns.iter().map(|(heading, _)| (*heading).to_owned()).collect();
    let cells = |row: &Value| {
        columns.iter().map(|(_, pointer)| cell(row.pointer(pointer).unwrap_or_default())).collect()
    };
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
    value
        .as_str()
        .and_then(|time| time.get(..19))
        .map_or("never".to_owned(), |seconds| format!("{}Z", Shown(seconds)))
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

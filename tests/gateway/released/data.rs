//! Reads `tests/released/`, and compares with it so that an addition is never a difference.

use std::collections::BTreeMap;
use std::fs;

use serde_json::Value;

use crate::harness::*;

/// What stands for each `$name` in a file.
pub type Variables<'a> = &'a [(&'a str, String)];

/// A file after its upgrade steps.
pub fn text(file: &str, variables: Variables) -> String {
    let text =
        upgrade_steps(file).iter().fold(as_released(file), |text, [_, old, new]| text.replace(old, new));
    variables.iter().fold(text, |text, (name, value)| text.replace(&format!("${name}"), value))
}

pub fn as_released(file: &str) -> String {
    fs::read_to_string(format!("{}/tests/released/{file}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

pub fn upgrade_steps(file: &str) -> Vec<[String; 3]> {
    let mut steps: BTreeMap<String, _> = serde_yaml::from_str(&as_released("upgrade-steps.yaml")).unwrap();
    steps.remove(file).unwrap_or_default()
}

pub fn value(file: &str, variables: Variables) -> Value {
    serde_yaml::from_str(&text(file, variables)).expect(file)
}

pub fn documents(yaml: &str) -> Vec<Value> {
    let documents = serde_yaml::Deserializer::from_str(yaml);
    documents.map(|document| serde::Deserialize::deserialize(document).unwrap()).collect()
}

/// The words of each line that isn't a comment.
pub fn rows(file: &str, variables: Variables) -> Vec<Vec<String>> {
    let text = text(file, variables);
    let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    let rows: Vec<_> = lines.map(|line| line.split_whitespace().map(str::to_owned).collect()).collect();
    assert!(!rows.is_empty(), "{file} is empty");
    rows
}

/// What is true of each item, such as a flag, of each owner, such as a command.
pub type Facts = BTreeMap<(String, String), Vec<String>>;

/// Checks a file whose rows are `OWNER,OWNER ITEM FACT...`.
#[track_caller]
pub fn assert_facts(file: &str, actual: &Facts) {
    let mut lost = Vec::new();
    for row in rows(file, &[]) {
        for owner in row[0].split(',') {
            let found = actual.get(&(owner.to_owned(), row[1].clone()));
            if !found.is_some_and(|found| row[2..].iter().all(|fact| found.contains(fact))) {
                lost.push(format!("{owner} {} was {:?}, and is {found:?}", row[1], &row[2..]));
            }
        }
    }
    assert!(lost.is_empty(), "{file}:\n{}", lost.join("\n"));
}

/// Where `actual` falls short of `expected`, by the rules in the folder's README.
pub fn differences(path: &str, expected: &Value, actual: &Value) -> Vec<String> {
    let holds = match (expected, actual) {
        (Value::Object(expected), Value::Object(actual)) => {
            let of_key = |(key, expected)| match actual.get(key) {
                Some(actual) => differences(&format!("{path}.{key}"), expected, actual),
                None => vec![format!("{path}.{key} is gone")],
            };
            return expected.iter().flat_map(of_key).collect();
        }
        (Value::Array(expected), Value::Array(actual)) if expected.last() == Some(&"...".into()) => {
            let of_closest = |expected| {
                let each = actual.iter().map(|actual| differences(&format!("{path}[]"), expected, actual));
                let closest = each.min_by_key(Vec::len).unwrap_or_else(|| vec!["the list is empty".into()]);
                (!closest.is_empty()).then(|| format!("{path} lacks {expected}: {}", closest.join("; ")))
            };
            return expected[..expected.len() - 1].iter().filter_map(of_closest).collect();
        }
        (Value::Array(expected), Value::Array(actual)) if expected.len() == actual.len() => {
            let pairs = expected.iter().zip(actual).enumerate();
            return pairs
                .flat_map(|(at, pair)| differences(&format!("{path}[{at}]"), pair.0, pair.1))
                .collect();
        }
        (Value::String(kind), _) if kind.starts_with('<') => {
            is_of_kind(kind.trim_matches(['<', '>']), actual)
        }
        _ => expected == actual,
    };
    Vec::from_iter((!holds).then(|| format!("{path} was {expected}, and is {actual}")))
}

fn is_of_kind(kind: &str, value: &Value) -> bool {
    match kind {
        "string" => value.is_string(),
        "integer" => value.is_u64(),
        "time" => {
            value.as_str().is_some_and(|time| time.ends_with('Z') && time.parse::<jiff::Timestamp>().is_ok())
        }
        range => {
            let (least, most) = range.split_once(" to ").expect("a known kind");
            value
                .as_u64()
                .is_some_and(|value| (least.parse().unwrap()..=most.parse().unwrap()).contains(&value))
        }
    }
}

#[track_caller]
pub fn assert_holds(what: &str, expected: &Value, actual: &Value) {
    let differences = differences(what, expected, actual);
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[track_caller]
pub fn wait_until_holds(what: &str, expected: &Value, mut actual: impl FnMut() -> Value) {
    wait_for("no differences", Vec::new(), || differences(what, expected, &actual()));
}

/// The whole lines of a log, as a list.
pub fn json_lines(log: &str) -> Value {
    let whole = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    whole.map(|line| serde_json::from_str::<Value>(line).expect(line)).collect()
}

/// Waits for the lines of one section of `log.yaml`.
#[track_caller]
pub fn wait_for_log(process: &Process, section: &str, variables: Variables) {
    let expected = value("log.yaml", variables);
    wait_until_holds("log", &expected[section], || json_lines(&process.stderr()));
    for line in json_lines(&process.stderr()).as_array().unwrap() {
        assert_holds("log", &expected["all"], line);
    }
}

/// Waits until every row of a file of metrics holds.
#[track_caller]
pub fn wait_for_metrics(gateway: &Gateway, file: &str, variables: Variables) {
    let rows = rows(file, variables);
    wait_for("no row to fail", Vec::new(), || {
        let scrape = http(gateway.admin, "GET", "/metrics").unwrap().body;
        rows.iter().filter_map(|row| metric_difference(row, &scrape)).collect()
    });
}

fn metric_difference(row: &[String], scrape: &str) -> Option<String> {
    let written = row.join(" ");
    if row[0] == "TYPE" {
        return (!scrape.contains(&format!("# {written}\n"))).then_some(written);
    }
    let (expected, labels) = row[1..].split_last().unwrap();
    let value_if_selected = |line: &str| {
        let (series, value) = line.rsplit_once(' ')?;
        let series = series.replace('"', "");
        let parts: Vec<_> = series.split(['{', ',', '}']).collect();
        let is_selected = parts[0] == row[0] && labels.iter().all(|label| parts.contains(&label.as_str()));
        is_selected.then(|| value.parse::<f64>().unwrap())
    };
    let sum = scrape.lines().filter_map(value_if_selected).reduce(|sum, value| sum + value);
    let holds = sum.is_some_and(|sum| match expected.strip_suffix('+') {
        Some(least) => sum >= least.parse().unwrap(),
        None => sum == expected.parse::<f64>().unwrap(),
    });
    (!holds).then(|| format!("{written}, but it is {sum:?}"))
}

#[test]
fn a_loss_or_a_change_is_a_difference_and_an_addition_is_none() {
    use serde_json::json;

    let expected = json!({"a": null, "b": "<integer>", "c": [1, "..."], "d": [1]});
    let count = |actual| differences("", &expected, &actual).len();
    assert_eq!(count(json!({"a": null, "b": 1, "c": [2, 1], "d": [1], "new": 1})), 0);
    assert_eq!(count(json!({"b": "1", "c": [2], "d": [1, 1]})), 4);
}

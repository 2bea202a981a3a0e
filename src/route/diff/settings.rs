//! Compares ingresses, rules, backends and Domains field by field, in their JSON form.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::landing::Landing;
use crate::model::text::Shown;
use crate::route::outline::{Destination, Guards};
use crate::route::shares::percent;

/// Of a list, in a table's cell.
const ITEMS_SHOWN: usize = 10;
/// What a table shows of an object that comes or goes.
const HEADLINES: [&str; 6] = ["listen", "allow", "endpoints", "host", "protocol", "obstacle"];

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SettingChange {
    #[serde(flatten)]
    subject: Subject,
    /// `None` where the whole object comes or goes.
    field: Option<String>,
    #[serde(flatten)]
    values: Values,
}

#[derive(Clone, Serialize)]
struct Subject {
    kind: &'static str,
    /// For a rule, that of its route.
    name: Arc<str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rule: Option<usize>,
    /// The rule that had the traffic before, if that is another.
    #[serde(skip_serializing_if = "Option::is_none")]
    from: Option<String>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Values {
    Whole { before: Value, after: Value },
    Items { removed: Vec<Value>, added: Vec<Value> },
}

pub fn of_objects<T: PartialEq + Serialize>(
    kind: &'static str,
    before: &[T],
    after: &[T],
    name: fn(&T) -> &Arc<str>,
) -> Vec<SettingChange> {
    let mut pairs = HashMap::<_, [Option<&T>; 2]>::default();
    for (side, objects) in [before, after].into_iter().enumerate() {
        for object in objects {
            pairs.entry(name(object)).or_default()[side] = Some(object);
        }
    }
    let changed: BTreeMap<_, _> = pairs.into_iter().filter(|(_, [before, after])| before != after).collect();
    let mut changes = Vec::new();
    for (name, [before, after]) in changed {
        let subject = Subject { kind, name: name.clone(), rule: None, from: None };
        compare(&subject, None, &json!(before), &json!(after), &mut changes);
    }
    changes
}

/// What is different for the traffic that went to one rule and now goes to the other.
pub fn of_rules(before: &Landing<'_>, after: &Landing<'_>) -> Vec<SettingChange> {
    let has_moved = before.place() != after.place();
    let subject = Subject {
        kind: "rule",
        name: after.route.name.clone(),
        rule: Some(after.rule.number),
        from: has_moved.then(|| format!("{}#{}", before.route.name, before.rule.number)),
    };
    let fields = |Landing { ingress, rule, .. }: &Landing<'_>| {
        let mut fields = json!(rule.guards.as_deref().unwrap_or(&Guards::default()));
        fields["idleTimeout"] = json!(rule.idle_timeout);
        fields["listener"] = json!(rule.listener_guards);
        fields["httpPort"] = json!(rule.http_port);
        if before.ingress.name != after.ingress.name {
            fields["ingress"] = json!(ingress.guards);
        }
        // The change of a name that moves has the destinations already.
        if !has_moved {
            fields["destinations"] = by_label(&rule.destinations).into();
        }
        fields
    };
    let mut changes = Vec::new();
    compare(&subject, None, &fields(before), &fields(after), &mut changes);
    changes
}

fn by_label(destinations: &[Destination]) -> Map<String, Value> {
    let (mut labelled, mut seen) = (Map::new(), HashMap::<_, usize>::default());
    for destination in destinations {
        let label = destination.label();
        let label = match *seen.entry(label.clone()).and_modify(|times| *times += 1).or_insert(1) {
            1 => label,
            times => format!("{label} ({times})"),
        };
        labelled.insert(label, json!(destination));
    }
    labelled
}

fn compare(
    subject: &Subject,
    field: Option<&str>,
    before: &Value,
    after: &Value,
    changes: &mut Vec<SettingChange>,
) {
    let values = match (before, after) {
        _ if before == after => return,
        // A destination's weight, share and role make sense only together.
        (Value::Object(old), Value::Object(new))
            if !new.contains_key("deploymentConfig") || field == Some("destinations") =>
        {
            for key in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
                let inner = field.map_or_else(|| key.clone(), |outer| format!("{outer}.{key}"));
                compare(subject, Some(&inner), &before[key], &after[key], changes);
            }
            return;
        }
        (Value::Array(old), Value::Array(new)) => match (not_among(old, new), not_among(new, old)) {
            (removed, added) if removed.is_empty() && added.is_empty() => return,
            (removed, added) => Values::Items { removed, added },
        },
        _ => Values::Whole { before: before.clone(), after: after.clone() },
    };
    changes.push(SettingChange { subject: subject.clone(), field: field.map(str::to_owned), values });
}

fn not_among(items: &[Value], others: &[Value]) -> Vec<Value> {
    let others: HashSet<_> = others.iter().collect();
    items.iter().filter(|item| !others.contains(item)).cloned().collect()
}

impl SettingChange {
    pub fn row(&self) -> [String; 4] {
        let Subject { kind, name, rule, from } = &self.subject;
        let mut what = format!("{kind} {name}");
        what.extend(rule.map(|rule| format!("#{rule}")));
        what.extend(from.iter().map(|from| format!(" (from {from})")));
        what.extend(self.field.iter().map(|field| format!(": {field}")));
        let signed = |sign, items: &[Value]| {
            if items.is_empty() { String::new() } else { format!("{sign} {}", list(items)) }
        };
        let (change, before, after) = match (&self.values, &self.field) {
            (Values::Items { removed, added }, _) => ("changes", signed('-', removed), signed('+', added)),
            (Values::Whole { before, after }, Some(_)) => ("changes", cell(before), cell(after)),
            (Values::Whole { before: Value::Null, after }, None) => ("appears", String::new(), cell(after)),
            (Values::Whole { before, .. }, None) => ("vanishes", cell(before), String::new()),
        };
        [change.to_owned(), Shown(&what).to_string(), before, after]
    }
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => "unset".to_owned(),
        Value::String(text) => Shown(text).to_string(),
        Value::Array(items) if items.is_empty() => "none".to_owned(),
        Value::Array(items) => list(items),
        Value::Object(fields) => match value["share"].as_f64() {
            Some(share) => {
                let roles = ["drain", "standby"].into_iter().filter(|role| value[role] == true);
                roles.fold(format!("{} (weight {})", percent(share), value["weight"]), |text, role| {
                    text + ", " + role
                })
            }
            None => {
                let known = HEADLINES.into_iter().filter_map(|key| fields.get_key_value(key));
                let set = known.filter(|(_, value)| !value.is_null());
                set.map(|(key, value)| format!("{key} {}", cell(value))).collect::<Vec<_>>().join("; ")
            }
        },
        other => other.to_string(),
    }
}

fn list(items: &[Value]) -> String {
    let more = (items.len() > ITEMS_SHOWN).then(|| format!("and {} more", items.len() - ITEMS_SHOWN));
    items.iter().take(ITEMS_SHOWN).map(cell).chain(more).collect::<Vec<_>>().join(", ")
}

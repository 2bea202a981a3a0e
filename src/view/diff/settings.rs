//! Compares ingresses, rules, backends and Domains field by field, in their JSON form.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::names::{Landing, RulePair};
use crate::model::Shown;
use crate::view::objects::DestinationView;
use crate::view::values::{abridged, percent};

/// How many items of a list a table's cell has.
const ITEMS_SHOWN: usize = 10;
/// Fewer of a rule's hosts are shown, since each of its rows repeats them.
const HOSTS_SHOWN: usize = 5;
/// What a table shows of an object that comes or goes.
const HEADLINES: [&str; 13] = [
    "listen",
    "paths",
    "reach",
    "allow",
    "endpoints",
    "host",
    "route",
    "hosts",
    "protocol",
    "obstacle",
    "why",
    "destinations",
    "proxyProtocol",
];

#[derive(Serialize)]
pub struct SettingChange<'a> {
    #[serde(flatten)]
    pub subject: ChangeSubject<'a>,
    /// `None` where the whole object comes or goes.
    pub field: Option<String>,
    #[serde(flatten)]
    values: Values,
    /// Whom it lets in that was kept out.
    pub widening: Option<String>,
}

#[derive(Clone, Serialize)]
#[serde(tag = "kind", content = "name", rename_all = "camelCase")]
pub enum ChangeSubject<'a> {
    Ingress(&'a str),
    Backend(&'a str),
    Domain(&'a str),
    #[serde(untagged)]
    Rule(Rc<RulePair<'a>>),
}

#[derive(Serialize)]
#[serde(untagged)]
enum Values {
    Whole { before: Value, after: Value },
    Items { removed: Vec<Value>, added: Vec<Value> },
}

/// Compares each object with the one of the same name on the other side.
pub fn of_objects<'a, T: PartialEq + Serialize>(
    sides: [&'a Vec<T>; 2],
    name: fn(&T) -> &str,
    subject: fn(&'a str) -> ChangeSubject<'a>,
) -> Vec<SettingChange<'a>> {
    let mut pairs = HashMap::<_, [Option<&T>; 2]>::default();
    for (side, objects) in sides.into_iter().enumerate() {
        for object in objects {
            pairs.entry(name(object)).or_default()[side] = Some(object);
        }
    }
    let changed: BTreeMap<_, _> = pairs.into_iter().filter(|(_, [before, after])| before != after).collect();
    let changes =
        |(name, [before, after]): (_, [_; 2])| compare(&subject(name), None, &json!(before), &json!(after));
    changed.into_iter().flat_map(changes).collect()
}

/// What is different for the traffic that went to one rule and now goes to the other.
pub fn of_rules(pair: RulePair<'_>) -> Vec<SettingChange<'_>> {
    let [before, after] = pair.landings;
    let has_moved = pair.from.is_some();
    let fields = |Landing { ingress, rule, .. }: Landing<'_>| {
        let mut fields = json!(rule.action);
        if before.ingress.name != after.ingress.name {
            fields["ingress"] = json!(ingress.guards);
        }
        // The change of a name that moves has the destinations already.
        fields["destinations"] = json!((!has_moved).then(|| by_label(&rule.action.destinations)));
        if let Some(http) = &rule.action.http {
            fields["http"]["destinations"] = json!(by_label(&http.destinations));
        }
        fields
    };
    compare(&ChangeSubject::Rule(pair.into()), None, &fields(before), &fields(after))
}

fn by_label(destinations: &[DestinationView]) -> Map<String, Value> {
    let mut labelled = Map::new();
    let mut seen = HashMap::<_, usize>::default();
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

fn compare<'a>(
    of: &ChangeSubject<'a>,
    field: Option<&str>,
    before: &Value,
    after: &Value,
) -> Vec<SettingChange<'a>> {
    let values = match (before, after) {
        _ if before == after => return Vec::new(),
        // A destination's weight, share and role make sense only together.
        (Value::Object(old), Value::Object(new))
            if !new.contains_key("deploymentConfig")
                || field.is_some_and(|field| field.ends_with("destinations")) =>
        {
            let of_key = |key: &String| {
                let inner = field.map_or_else(|| key.clone(), |outer| format!("{outer}.{key}"));
                compare(of, Some(&inner), &before[key], &after[key])
            };
            let keys: BTreeSet<_> = old.keys().chain(new.keys()).collect();
            return keys.into_iter().flat_map(of_key).collect();
        }
        (Value::Array(old), Value::Array(new)) => match (not_among(old, new), not_among(new, old)) {
            (removed, added) if removed.is_empty() && added.is_empty() => return Vec::new(),
            (removed, added) => Values::Items { removed, added },
        },
        _ => Values::Whole { before: before.clone(), after: after.clone() },
    };
    vec![SettingChange { subject: of.clone(), field: field.map(str::to_owned), values, widening: None }]
}

fn not_among(items: &[Value], others: &[Value]) -> Vec<Value> {
    let others: HashSet<_> = others.iter().collect();
    items.iter().filter(|item| !others.contains(item)).cloned().collect()
}

impl SettingChange<'_> {
    pub fn row(&self) -> [String; 4] {
        let field = self.field.as_ref().map(|field| format!(": {field}")).unwrap_or_default();
        let what = match &self.subject {
            ChangeSubject::Ingress(name) => format!("ingress {name}{field}"),
            ChangeSubject::Backend(name) => format!("backend {name}{field}"),
            ChangeSubject::Domain(name) => format!("domain {name}{field}"),
            ChangeSubject::Rule(pair) => {
                let RulePair { name, rule, hosts, from, .. } = &**pair;
                let from = from.as_ref().map(|from| format!(" (from {from})")).unwrap_or_default();
                let hosts = abridged(hosts.iter().cloned(), HOSTS_SHOWN).join(", ");
                format!("rule {name}#{rule}{from}{field} for {hosts}")
            }
        };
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
        Value::Object(_) if let Some(share) = value["share"].as_f64() => {
            let roles = ["drain", "standby"].into_iter().filter(|role| value[role] == true);
            let weighted = format!("{} (weight {})", percent(share), value["weight"]);
            roles.fold(weighted, |text, role| text + ", " + role)
        }
        Value::Object(fields) if fields.values().all(|item| item["share"].is_number()) => {
            let labels: Vec<_> = fields.keys().map(|label| json!(label)).collect();
            cell(&labels.into())
        }
        Value::Object(_) => {
            let set = HEADLINES.into_iter().filter(|key| !value[key].is_null());
            set.map(|key| format!("{key} {}", cell(&value[key]))).collect::<Vec<_>>().join("; ")
        }
        other => other.to_string(),
    }
}

fn list(items: &[Value]) -> String {
    abridged(items.iter().map(cell), ITEMS_SHOWN).join(", ")
}

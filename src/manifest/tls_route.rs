//! The `TlsRoute` manifest. Every unknown field is an error, since a dropped condition widens a match.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use super::field::{Field, Map, Placed};
use super::metadata::Metadata;
use super::yaml::Place;
use crate::manifest::diagnostic::Diagnostic;
use crate::model::hostname::NamePattern;

pub const SPEC_FIELDS: &[&str] = &["description", "rules", "target"];
pub const MATCH_FIELDS: &[&str] = &["sniHost", "noSni", "alpn"];
pub const DESTINATION_FIELDS: &[&str] = &["deploymentConfig", "port", "weight"];

const DEFAULT_WEIGHT: u32 = 100;

/// Where each field lives, for one that is indented wrongly.
const HOMES: &[(&str, &str)] = &[
    ("name", "under `metadata`"),
    ("public-ingress", "under `metadata`"),
    ("private-ingress", "under `metadata`"),
    ("description", "under `spec`"),
    ("rules", "under `spec`"),
    ("matches", "in an item of `rules`"),
    ("action", "in an item of `rules`, beside `matches`"),
    ("sniHost", "in an item of `matches`"),
    ("noSni", "in an item of `matches`"),
    ("alpn", "in an item of `matches`"),
    ("destinations", "under `action`"),
    ("idleTimeout", "under `action`"),
    ("deploymentConfig", "in an item of `destinations`"),
    ("port", "in an item of `destinations`"),
    ("weight", "in an item of `destinations`"),
];

pub struct TlsRoute {
    pub metadata: Metadata,
    pub rules: Vec<Rule>,
}

pub struct Rule {
    pub place: Place,
    pub matches: Vec<Match>,
    pub destinations: Vec<Destination>,
    pub idle_timeout: Option<Duration>,
}

pub struct Match {
    pub names: Vec<Placed<NamePattern>>,
    pub alpn: Vec<Placed<Arc<str>>>,
}

pub struct Destination {
    pub deployment: Placed<String>,
    pub port: Option<Placed<u16>>,
    pub weight: u32,
}

/// The rules that can be read.
pub fn read_rules(manifest: Map<'_>) -> Option<Vec<Rule>> {
    manifest.only(&["apiVersion", "kind", "metadata", "spec", "target"], HOMES);
    let spec = manifest.require("spec", "add `spec` with a list of `rules`")?.map()?;
    spec.only(SPEC_FIELDS, HOMES);
    let help = "a route needs at least one rule, with `matches` and an `action`";
    Some(spec.require("rules", help)?.non_empty_items(help).filter_map(read_rule).collect())
}

fn read_rule(field: Field<'_>) -> Option<Rule> {
    let rule = field.map()?;
    rule.only(&["matches", "action"], HOMES);
    let help = "add a match; to take every connection, write `matches: [{sniHost: [\"*\"]}]`";
    let matches = rule.require("matches", help).into_iter().flat_map(|field| field.non_empty_items(help));
    let matches = matches.filter_map(read_match).collect();

    let help = "add a destination, as in `action: {destinations: [{deploymentConfig: shop}]}`";
    let action = rule.require("action", help).and_then(Field::map);
    action.map(|action| action.only(&["destinations", "idleTimeout"], HOMES));
    let destinations = action.and_then(|action| action.require("destinations", help));
    let destinations = destinations.into_iter().flat_map(|field| field.non_empty_items(help));
    Some(Rule {
        place: field.place(),
        matches,
        destinations: destinations.filter_map(read_destination).collect(),
        idle_timeout: action.and_then(|action| action.get("idleTimeout")?.duration()),
    })
}

/// A match with any fault gives `None`: what is left of it would be wider, and clash with others.
fn read_match(field: Field<'_>) -> Option<Match> {
    let map = field.map()?;
    let all_known = map.only(MATCH_FIELDS, HOMES);
    let hosts = condition(map, "sniHost", |item| item.parse("a host name", NamePattern::parse));
    let alpn = condition(map, "alpn", |item| item.name().map(Arc::from));
    let no_sni = match map.written("noSni") {
        Some(flag) => flag.boolean()?.then_some(flag),
        None => None,
    };
    let (hosts, mut alpn) = hosts.zip(alpn).filter(|_| all_known)?;
    let mut seen = HashSet::new();
    alpn.retain(|id| seen.insert(Arc::clone(&id.value)));
    let names = match no_sni {
        Some(flag) if !hosts.is_empty() => {
            flag.error("`noSni` and `sniHost` can never both hold", "give each a match of its own");
            return None;
        }
        Some(flag) => vec![flag.placed(NamePattern::NoSni)],
        None if !hosts.is_empty() => hosts,
        None if !alpn.is_empty() => vec![field.placed(NamePattern::Any)],
        None => {
            field.error(
                "this match has no condition",
                "add `sniHost`, `alpn` or `noSni`; to take everything, write `sniHost: [\"*\"]`",
            );
            return None;
        }
    };
    Some(Match { names, alpn })
}

/// Empty where the condition isn't written; `None` where it is wrong.
fn condition<T>(map: Map<'_>, key: &str, read: impl Fn(Field<'_>) -> Option<T>) -> Option<Vec<Placed<T>>> {
    let Some(field) = map.written(key) else {
        return Some(Vec::new());
    };
    let items = field.non_empty_items("list at least one value, or remove the condition");
    let values: Vec<_> = items.filter_map(|item| Some(item.placed(read(item)?))).collect();
    (!values.is_empty() && values.len() == field.items().count()).then_some(values)
}

fn read_destination(field: Field<'_>) -> Option<Destination> {
    let map = field.map()?;
    map.only(DESTINATION_FIELDS, HOMES);
    let port = map.get("port").and_then(|field| Some(field.placed(field.integer(0..=65535)? as u16)));
    let weight = map.get("weight").and_then(|field| {
        let weight = field.integer(0..=100)?;
        if weight == 0 {
            field.report(Diagnostic::warning(
                "a weight of 0 means 100, not \"no traffic\"",
                "to send it nothing, remove the destination; otherwise write 100",
            ));
        }
        (weight > 0).then_some(weight)
    });
    let deployment =
        map.require("deploymentConfig", "name the DeploymentConfig that takes the connections")?;
    Some(Destination {
        deployment: deployment.placed(deployment.name()?),
        port: port.filter(|port| port.value != 0),
        weight: weight.unwrap_or(DEFAULT_WEIGHT),
    })
}

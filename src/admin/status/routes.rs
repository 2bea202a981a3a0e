//! The routes of `/status`.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;
use serde_json::{Map, Value};

use super::search::{Search, Window};
use crate::model::{Endpoints, Route};
use crate::route::{Action, Table};
use crate::telemetry::{Outcome, RouteStats};
use crate::upstream::WeightedBackend;
use crate::view::{ActionView, BackendFlags, DestinationView, set_fields, written};

/// A rule may list thousands of names.
const SHOWN_NAMES: usize = 20;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RouteRow<'a> {
    name: &'a str,
    ingress: &'a str,
    description: Option<&'a str>,
    active_connections: u64,
    outcomes: BTreeMap<&'static str, u64>,
    bytes_in: u64,
    bytes_out: u64,
    rules: Vec<RuleRow>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct RuleRow {
    /// How many matches there are, before any are left out.
    match_count: usize,
    matches: Vec<String>,
    refuse: bool,
    guards: Map<String, Value>,
    http_port: Option<u16>,
    destinations: Vec<DestinationRow>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct DestinationRow {
    deployment_config: Arc<str>,
    weight: u32,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    drain: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    standby: bool,
    #[serde(flatten)]
    flags: Map<String, Value>,
    /// Taken since the rule's destinations or weights last changed.
    connections: u64,
}

pub struct FoundRoute<'a> {
    pub route: &'a Route,
    actions: &'a [Arc<Action>],
    stats: &'a RouteStats,
}

/// How many `search` finds, and a page of them: exact matches first, and then the busiest.
pub fn find<'a>(table: &'a Table, search: &Search, window: Window) -> (usize, Vec<FoundRoute<'a>>) {
    let all = table.routing.routes.iter().zip(&table.actions.by_route);
    let mut found: Vec<_> = all
        .filter(|(route, _)| search.is_in(&route.label) || route.names().any(|name| search.finds_name(name)))
        .filter_map(|(route, actions)| Some(FoundRoute { route, actions, stats: &actions.first()?.route }))
        .collect();
    let count = window.apply(&mut found, |FoundRoute { route, stats, .. }| {
        let serving = route.names().filter(|name| search.is_served_by(name));
        let closeness = serving.map(|name| name.with_wider().count()).max();
        Reverse((search.is(&route.label), closeness, traffic(stats)))
    });
    (count, found)
}

impl<'a> FoundRoute<'a> {
    /// Unless it `is_whole`, each rule has only a few of its names, and first those that `search` finds.
    pub fn describe(&self, endpoints: &Endpoints, search: &Search, is_whole: bool) -> RouteRow<'a> {
        let Self { route, actions, stats } = *self;
        let rule = |at: usize| {
            let matches = route.rules[at].hello_matches().iter();
            let mut names: Vec<_> =
                matches.flat_map(|each| each.names.iter().map(move |name| (each, name))).collect();
            let count = names.len();
            if !is_whole && count > SHOWN_NAMES {
                names.sort_by_cached_key(|(_, name)| (!search.is_served_by(name), !search.finds_name(name)));
                names.truncate(SHOWN_NAMES);
            }
            let names = names.iter().map(|(each, name)| each.describe(name));
            let view = ActionView::of_rule(route, at, endpoints);
            RuleRow {
                match_count: count.max(1),
                matches: names.chain((count == 0).then(|| "what is not TLS".to_owned())).collect(),
                refuse: view.refuse,
                guards: set_fields(&view.guards),
                http_port: view.http_port,
                destinations: view
                    .destinations
                    .into_iter()
                    .zip(&actions[at].backends)
                    .map(destination)
                    .collect(),
            }
        };
        let bytes =
            |direction: usize| stats.counts().map_or(0, |counts| counts.bytes[direction].load(Relaxed));
        RouteRow {
            name: &stats.route,
            ingress: &stats.ingress,
            description: route.description.as_deref(),
            active_connections: stats.counts().map_or(0, |counts| counts.active.load(Relaxed)),
            outcomes: outcomes(stats),
            bytes_in: bytes(0),
            bytes_out: bytes(1),
            rules: written(&route.rules).map(rule).collect(),
        }
    }
}

fn destination((view, compiled): (DestinationView, &WeightedBackend)) -> DestinationRow {
    let DestinationView { deployment_config, weight, drain, standby, .. } = view;
    let flags = set_fields(&BackendFlags::new(&compiled.pool.spec.backend));
    DestinationRow {
        deployment_config,
        weight,
        drain,
        standby,
        flags,
        connections: compiled.taken.load(Relaxed),
    }
}

fn traffic(stats: &RouteStats) -> Option<u64> {
    let counts = stats.counts()?;
    Some(counts.outcomes.iter().chain([&counts.active]).map(|count| count.load(Relaxed)).sum())
}

pub fn outcomes(stats: &RouteStats) -> BTreeMap<&'static str, u64> {
    let counts =
        stats.counts().into_iter().flat_map(|counts| &counts.outcomes).map(|count| count.load(Relaxed));
    Outcome::ALL.into_iter().map(Outcome::as_str).zip(counts).filter(|(_, count)| *count > 0).collect()
}

//! The routes of `/status`.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;

use super::search::{Search, Window};
use crate::model::{self, Guards, Role};
use crate::route::{Action, Table};
use crate::telemetry::{Outcome, RouteStats};

/// A rule may list thousands of names.
const SHOWN_NAMES: usize = 20;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Route {
    name: Arc<str>,
    ingress: Arc<str>,
    description: Option<Arc<str>>,
    active_connections: u64,
    outcomes: BTreeMap<&'static str, u64>,
    bytes_in: u64,
    bytes_out: u64,
    rules: Vec<Rule>,
    /// The search is a host that one of its rules takes.
    #[serde(skip)]
    pub serves_search: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Rule {
    /// How many there are, before any are left out.
    match_count: usize,
    matches: Vec<String>,
    guards: Guards,
    http_port: Option<u16>,
    destinations: Vec<Destination>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Destination {
    deployment_config: Arc<str>,
    weight: u32,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    drain: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    standby: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    transparent: bool,
    /// Taken since the rule's destinations or weights last changed.
    connections: u64,
}

impl Route {
    pub fn backends(&self) -> impl Iterator<Item = &str> {
        self.rules.iter().flat_map(|rule| &rule.destinations).map(|to| &*to.deployment_config)
    }
}

/// How many `search` finds, and a page of them: exact matches first, and then the busiest. The route that is called
/// `whole` has all of its names.
pub fn find(table: &Table, search: &Search, window: Window, whole: Option<&str>) -> (usize, Vec<Route>) {
    let all = table.routing.routes.iter().zip(&table.actions.by_route);
    let mut found: Vec<_> = all
        .filter(|(route, _)| {
            search.is_in(route.id.label()) || route.names().any(|name| search.finds_name(name))
        })
        .filter_map(|(route, actions)| Some((route, &actions[..], &*actions.first()?.route)))
        .collect();
    let count = found.len();
    window.apply(&mut found, |(route, _, stats)| {
        let serving = route.names().filter(|name| search.is_served_by(name));
        let closeness = serving.map(|name| name.with_wider().count()).max();
        Reverse((search.is(route.id.label()), closeness, traffic(stats)))
    });
    let describe = |(route, actions, stats): (&model::Route, &[Arc<Action>], &RouteStats)| {
        let bytes =
            |direction: usize| stats.counts().map_or(0, |counts| counts.bytes[direction].load(Relaxed));
        let names =
            if window.limit.is_none() || whole == Some(&stats.route) { usize::MAX } else { SHOWN_NAMES };
        Route {
            name: stats.route.clone(),
            ingress: stats.ingress.clone(),
            description: route.description.clone(),
            active_connections: stats.counts().map_or(0, |counts| counts.active.load(Relaxed)),
            outcomes: outcomes(stats),
            bytes_in: bytes(0),
            bytes_out: bytes(1),
            rules: route
                .rules
                .iter()
                .zip(actions)
                .enumerate()
                .filter(|(_, (_, action))| !action.is_http)
                .map(|(at, (written, action))| Rule {
                    http_port: route
                        .http_rule(at)
                        .and_then(|at| route.rules[at].action.destinations().first()?.http_port),
                    ..rule(written, action, search, names)
                })
                .collect(),
            serves_search: route.names().any(|name| search.is_served_by(name)),
        }
    };
    (count, found.into_iter().map(describe).collect())
}

fn traffic(stats: &RouteStats) -> Option<u64> {
    let counts = stats.counts()?;
    Some(counts.outcomes.iter().chain([&counts.active]).map(|count| count.load(Relaxed)).sum())
}

/// Where names are left out, those that `search` finds stay.
fn rule(rule: &model::Rule, action: &Action, search: &Search, shown_names: usize) -> Rule {
    let mut names: Vec<_> = rule
        .hello_matches()
        .iter()
        .flat_map(|condition| condition.names.iter().map(move |name| (condition, name)))
        .collect();
    if names.len() > shown_names {
        names.sort_by_cached_key(|(_, name)| (!search.is_served_by(name), !search.finds_name(name)));
    }
    let destinations = action.backends.iter().map(|weighted| Destination {
        deployment_config: weighted.pool.spec.backend.id.label().clone(),
        weight: weighted.weight,
        drain: weighted.role == Role::Drained,
        standby: weighted.role == Role::Standby,
        transparent: weighted.pool.spec.backend.transparent,
        connections: weighted.taken.load(Relaxed),
    });
    let non_tls = rule.hello_matches().is_empty().then(|| "what is not TLS".to_owned());
    Rule {
        match_count: names.len().max(1),
        matches: names
            .iter()
            .take(shown_names)
            .map(|(condition, name)| condition.describe(name))
            .chain(non_tls)
            .collect(),
        guards: rule.action.effective_guards().as_deref().cloned().unwrap_or_default(),
        http_port: None,
        destinations: destinations.collect(),
    }
}

pub fn outcomes(stats: &RouteStats) -> BTreeMap<&'static str, u64> {
    let counts =
        stats.counts().into_iter().flat_map(|counts| &counts.outcomes).map(|count| count.load(Relaxed));
    Outcome::ALL.into_iter().map(Outcome::as_str).zip(counts).filter(|(_, count)| *count > 0).collect()
}

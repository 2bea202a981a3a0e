//! The routes in `/status`: which of them a search finds, and the row of each.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Map, Value};

use super::endpoints::SearchedEndpoints;
use crate::admin::search::{Fit, Search, unicode_name};
use crate::model::{Condition, Endpoints, NamePattern, Route, Rule};
use crate::route::{CompiledAction, Table};
use crate::telemetry::{Outcome, RouteStats};
use crate::upstream::{Allowlist, WeightedBackend};
use crate::view::{
    ActionView, BackendFlags, DestinationView, HttpView, LookupView, Outlook, listed_names, set_fields, view,
    written,
};

/// A rule may list thousands of names.
const SHOWN_NAMES: usize = 20;

pub struct FoundRoute<'a> {
    pub route: &'a Route,
    /// The search finds its name, its description or a host of its own, and not just a backend.
    pub is_found_itself: bool,
    /// The places of the rules in which a search with text finds a host or a backend.
    found_rules: Vec<usize>,
    actions: &'a [Arc<CompiledAction>],
    stats: &'a RouteStats,
}

pub fn find<'a>(
    table: &'a Table,
    search: &Search,
    endpoints: &SearchedEndpoints,
) -> Vec<(Fit, FoundRoute<'a>)> {
    let all = table.routing.routes.iter().zip(&table.actions.by_route);
    let found = all.filter_map(|(route, actions)| {
        let description = route.description.as_deref().and_then(|text| search.prose(text));
        let mut own = search.name(&route.label).max(description);
        let mut indirect = endpoints.is_former_route(route).then_some(Fit::Part);
        let mut found_rules = Vec::new();
        for at in written(&route.rules).filter(|_| !search.is_empty()) {
            let rule = &route.rules[at];
            let by_host = listed_names(rule).filter_map(|(_, name)| search.pattern(name)).max();
            let by_backend = [Some(at), route.http_rule(at)]
                .into_iter()
                .flatten()
                .flat_map(|at| route.rules[at].action.destinations());
            let by_backend = by_backend.filter_map(|to| endpoints.fit_of(to)).max();
            found_rules.extend(by_host.or(by_backend).map(|_| at));
            own = own.max(by_host);
            indirect = indirect.max(by_backend);
        }
        let stats = &actions.first()?.route;
        Some((
            own.max(indirect)?,
            FoundRoute { route, is_found_itself: own.is_some(), found_rules, actions, stats },
        ))
    });
    found.collect()
}

impl FoundRoute<'_> {
    /// Sorts the busiest first.
    pub fn rank(&self) -> impl Ord + use<> {
        let counts =
            self.stats.counts().into_iter().flat_map(|counts| counts.outcomes.iter().chain([&counts.active]));
        Reverse(counts.map(|count| count.load(Relaxed)).sum::<u64>())
    }

    /// Unless it `is_whole`, each rule has only a few of its names, and first those that `search` finds.
    pub fn row(&self, table: &Table, endpoints: &Endpoints, search: &Search, is_whole: bool) -> RouteRow {
        let Self { route, actions, .. } = *self;
        let rule = |at: usize| {
            let mut names: Vec<_> = listed_names(&route.rules[at]).collect();
            let count = names.len();
            if !is_whole && count > SHOWN_NAMES {
                names.sort_by_cached_key(|(_, name)| Reverse(search.pattern(name)));
                names.truncate(SHOWN_NAMES);
            }
            let described = match &route.rules[at].condition {
                Condition::OtherProtocol(entry) => vec![entry.to_string()],
                Condition::Always => vec!["every connection".to_owned()],
                _ => names.iter().map(|(each, name)| each.describe(name)).collect(),
            };
            let names = Names {
                count,
                described,
                in_unicode: names.iter().filter_map(|(_, name)| unicode_name(&name.to_string())).collect(),
            };
            let view = ActionView::of_rule(route, at, endpoints);
            let backends = actions[at].target.backends();
            let outlook = Outlook::new(backends, allowlist(table, route, &route.rules[at]).as_deref());
            let destinations = view.destinations.iter().zip(backends).zip(&outlook.shares);
            let destinations = destinations.map(|((view, compiled), share_now)| {
                DestinationRow::new(view, compiled, *share_now, outlook.denies_host())
            });
            RuleRow::new(names, &view, destinations.collect(), self.found_rules.binary_search(&at).is_ok())
        };
        RouteRow::new(route, self.stats, written(&route.rules).map(rule).collect())
    }
}

/// mTLS is enforced for a host, so it bears on a whole rule only if the rule has no other name.
fn allowlist(table: &Table, route: &Route, rule: &Rule) -> Option<Arc<Allowlist>> {
    let mut names = listed_names(rule).map(|(_, name)| name);
    match names.next()? {
        first @ NamePattern::Exact(host) if names.all(|name| name == first) => table.allowlist(host, route),
        _ => None,
    }
}

pub fn outcomes(stats: &RouteStats) -> BTreeMap<String, u64> {
    let counts = stats.counts().into_iter().flat_map(|counts| &counts.outcomes);
    let all = Outcome::ALL.into_iter().zip(counts.map(|count| count.load(Relaxed)));
    all.filter(|(_, count)| *count > 0).map(|(outcome, count)| (outcome.as_str().to_owned(), count)).collect()
}

/// The names of a rule that are shown.
pub struct Names {
    /// How many there are, before any are left out.
    count: usize,
    described: Vec<String>,
    in_unicode: Vec<String>,
}

view! {
    RouteRow(route => &Route, stats => &RouteStats, rules => Vec<RuleRow>) {
        name: Arc<str> = stats.route.clone(),
        ingress: Arc<str> = stats.ingress.clone(),
        description: Option<String> = route.description.as_deref().map(str::to_owned),
        active_connections: u64 = stats.counts().map_or(0, |counts| counts.active.load(Relaxed)),
        outcomes: BTreeMap<String, u64> = outcomes(stats),
        bytes_in: u64 = stats.counts().map_or(0, |counts| counts.bytes[0].load(Relaxed)),
        bytes_out: u64 = stats.counts().map_or(0, |counts| counts.bytes[1].load(Relaxed)),
        rules: Vec<RuleRow> = rules,
    }
}

view! {
    RuleRow(names => Names, view => &ActionView, destinations => Vec<DestinationRow>, is_found => bool) {
        match_count: usize = names.count.max(1),
        matches: Vec<String> = names.described,
        /// The international names among `matches`, as people spell them.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        unicode_names: Vec<String> = names.in_unicode,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        found: bool = is_found,
        refuse: bool = view.refuse,
        guards: Map<String, Value> = set_fields(&view.guards),
        http_port: Option<u16> = view.http_port,
        #[serde(skip_serializing_if = "Option::is_none")]
        http: Option<Box<HttpView>> = view.http.clone(),
        destinations: Vec<DestinationRow> = destinations,
    }
}

view! {
    DestinationRow(view => &DestinationView, compiled => &WeightedBackend, share_now => f64, is_denied => bool) {
        deployment_config: Arc<str> = view.deployment_config.clone(),
        weight: u32 = view.weight,
        share: f64 = if is_denied { 0.0 } else { view.share },
        share_now: f64 = share_now,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        drain: bool = view.drain,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        standby: bool = view.standby,
        #[serde(flatten)]
        flags: Map<String, Value> = set_fields(&BackendFlags::new(&compiled.pool.spec.backend)),
        #[serde(flatten)]
        lookups: Map<String, Value> = set_fields(&LookupView::new(&compiled.pool.spec.backend)),
        /// Taken since the rule's destinations or weights last changed.
        connections: u64 = compiled.taken.load(Relaxed),
    }
}

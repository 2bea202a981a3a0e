//! `/status`: the gateway's state as JSON, for the page, `snigate status` and scripts. It is the view of each object
//! that is shown, with that object's counters.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::query::{Query, QueryResult, json};
use crate::controller::{ConfigStatus, Gateway};
use crate::domain::{DomainReport, Phase};
use crate::model::{Endpoints, Hostname, NamePattern, Route};
use crate::route::{CompiledAction, Table};
use crate::telemetry::{Outcome, Record, RouteStats};
use crate::upstream::{EndpointState, WeightedBackend};
use crate::view::{
    ActionView, BackendFlags, DestinationView, EndpointView, IngressView, LazyList, listed_names, set_fields,
    view, written,
};

/// A rule may list thousands of names.
const SHOWN_NAMES: usize = 20;

/// The lists that can be long are kept out of the `Value`, in which they would take many times the memory.
#[derive(Serialize)]
struct StatusAnswer<Routes> {
    #[serde(flatten)]
    head: Value,
    routes: Routes,
    endpoints: Vec<EndpointView>,
    domains: Vec<DomainReport>,
}

pub fn answer(gateway: &Gateway, query: &Query) -> QueryResult {
    gateway.dataplane.count_offloaded();
    let table = gateway.dataplane.table();
    let search = Search::new(query.text("q").unwrap_or_default());
    let wants_related = query.switch("related")?;

    let mut routes = find_routes(&table, &search);
    // Exact matches come first, and then the busiest.
    let routes_found = page(query, "routeOffset", &mut routes, |FoundRoute { route, stats, .. }| {
        let serving = route.names().filter(|name| search.is_served_by(name));
        let closeness = serving.map(|name| name.with_wider().count()).max();
        Reverse((search.is(&route.label), closeness, traffic(stats)))
    })?;
    let related: HashSet<&str> = routes
        .iter()
        .filter(|found| wants_related || found.route.names().any(|name| search.is_served_by(name)))
        .flat_map(|found| &found.route.rules)
        .flat_map(|rule| rule.action.destinations())
        .map(|to| &*to.backend.label)
        .collect();

    let mut endpoints = all_endpoints(gateway);
    let endpoint_count = endpoints.len();
    endpoints.retain(|EndpointView { deployment_config: backend, address, .. }| {
        search.is_in(backend) || search.is_in(address) || related.contains(&**backend)
    });
    let endpoints_found = page(query, "endpointOffset", &mut endpoints, |endpoint| {
        let is_exact = search.is(&endpoint.deployment_config) || search.is(&endpoint.address);
        (!is_exact, endpoint.is(EndpointState::Healthy), Reverse(endpoint.active_connections))
    })?;

    let mut domains = gateway.domains.reports();
    let domain_count = domains.len();
    domains.retain(|domain| search.is_in(domain.host.as_str()) || search.is_in(&domain.metadata.to_string()));
    let domains_found =
        page(query, "domainOffset", &mut domains, |DomainReport { host, status, .. }| {
            (!search.is(host.as_str()), status.phase != Phase::Failed, status.domain_ready, status.expires_at)
        })?;

    let mut refused = gateway.dataplane.refused();
    refused.retain(|record| !wants_related || search.finds_connection(record));
    let (active_connections, connection_limit) = gateway.dataplane.occupancy();
    let head = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "pid": std::process::id(),
        "ready": gateway.is_ready(),
        "time": Timestamp::now(),
        "startedAt": gateway.started_at,
        "upgradeError": gateway.upgrade_error(),
        "activeConnections": active_connections,
        "connectionLimit": connection_limit,
        "config": config(&gateway.config.get()),
        "cluster": gateway.cluster.get().map(|cluster| cluster.view()),
        "ingresses": ingresses(&table),
        "routeCount": table.routing.routes.len(),
        "routesFound": routes_found,
        "endpointCount": endpoint_count,
        "endpointsFound": endpoints_found,
        "domainCount": domain_count,
        "domainsFound": domains_found,
        "refused": refused,
    });
    let declared = gateway.upstreams.endpoints();
    let is_whole = |label: &str| query.text("limit").is_none() || query.text("whole") == Some(label);
    let rows = || routes.iter().map(|found| found.describe(&declared, &search, is_whole(&found.route.label)));
    json(&StatusAnswer { head, routes: LazyList(rows), endpoints, domains })
}

fn config(status: &ConfigStatus) -> Value {
    let warnings = status.warnings.iter().take(ConfigStatus::SHOWN);
    json!({
        "generation": status.generation,
        "loadedAt": status.loaded_at,
        "error": status.error_text(),
        "failedAt": status.failed_at,
        "warningCount": status.warnings.len(),
        "warnings": warnings.map(|warning| warning.one_line()).collect::<Value>(),
    })
}

/// An ingress's `outcomes` are those of the connections that ended without a route.
fn ingresses(table: &Table) -> Vec<Value> {
    let views = IngressView::all(&table.routing).zip(&table.ingresses);
    let rows = views.map(|(view, compiled)| {
        json!({
            "name": view.name,
            "listen": view.listen,
            "httpListen": view.http_listen,
            "quicListen": view.quic_listen,
            "quic": view.quic,
            "guards": set_fields(&view.guards),
            "afterSilence": view.after_silence,
            "fences": view.fences,
            "exactNamesOnly": view.exact_names_only,
            "closed": view.closed,
            "activeConnections": compiled.stats.active.load(Relaxed),
            "outcomes": outcomes(&compiled.stats.unrouted),
        })
    });
    rows.collect()
}

/// The endpoints of every pool, and then the removed ones that still have connections.
fn all_endpoints(gateway: &Gateway) -> Vec<EndpointView> {
    let key = |view: &EndpointView| (view.deployment_config.clone(), view.address.clone());
    let in_use = gateway.upstreams.endpoints_in_use();
    let mut removed: Vec<_> =
        in_use.iter().map(|each| EndpointView::of_address(each, "removed", None)).collect();
    removed.sort_by_cached_key(key);
    let pools = gateway.upstreams.pools();
    let current = pools.iter().flat_map(|pool| EndpointView::of_pool(pool, None)).map(|(view, _)| view);
    // One address can be in the pools of several ports.
    let mut seen = HashSet::new();
    current.chain(removed).filter(|view| seen.insert(key(view))).collect()
}

view! {
    RouteRow(FoundRoute { route, stats, .. } => &FoundRoute, rules => Vec<RuleRow>) {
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
    RuleRow(count => usize, names => Vec<String>, view => ActionView, compiled => &CompiledAction) {
        /// How many matches there are, before any are left out.
        match_count: usize = count.max(1),
        matches: Vec<String> = if count == 0 { vec!["what is not TLS".to_owned()] } else { names },
        refuse: bool = view.refuse,
        guards: Map<String, Value> = set_fields(&view.guards),
        http_port: Option<u16> = view.http_port,
        destinations: Vec<DestinationRow> =
            view.destinations.iter().zip(compiled.target.backends()).map(DestinationRow::new).collect(),
    }
}

view! {
    DestinationRow((view, compiled) => (&DestinationView, &WeightedBackend)) {
        deployment_config: Arc<str> = view.deployment_config.clone(),
        weight: u32 = view.weight,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        drain: bool = view.drain,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        standby: bool = view.standby,
        #[serde(flatten)]
        flags: Map<String, Value> = set_fields(&BackendFlags::new(&compiled.pool.spec.backend)),
        /// Taken since the rule's destinations or weights last changed.
        connections: u64 = compiled.taken.load(Relaxed),
    }
}

pub struct FoundRoute<'a> {
    route: &'a Route,
    actions: &'a [Arc<CompiledAction>],
    stats: &'a RouteStats,
}

fn find_routes<'a>(table: &'a Table, search: &Search) -> Vec<FoundRoute<'a>> {
    let all = table.routing.routes.iter().zip(&table.actions.by_route);
    all.filter(|(route, _)| search.is_in(&route.label) || route.names().any(|name| search.finds_name(name)))
        .filter_map(|(route, actions)| Some(FoundRoute { route, actions, stats: &actions.first()?.route }))
        .collect()
}

impl FoundRoute<'_> {
    /// Unless it `is_whole`, each rule has only a few of its names, and first those that `search` finds.
    fn describe(&self, endpoints: &Endpoints, search: &Search, is_whole: bool) -> RouteRow {
        let Self { route, actions, .. } = *self;
        let rule = |at: usize| {
            let mut names: Vec<_> = listed_names(&route.rules[at]).collect();
            let count = names.len();
            if !is_whole && count > SHOWN_NAMES {
                names.sort_by_cached_key(|(_, name)| (!search.is_served_by(name), !search.finds_name(name)));
                names.truncate(SHOWN_NAMES);
            }
            let names = names.iter().map(|(each, name)| each.describe(name)).collect();
            RuleRow::new(count, names, ActionView::of_rule(route, at, endpoints), &actions[at])
        };
        RouteRow::new(self, written(&route.rules).map(rule).collect())
    }
}

fn traffic(stats: &RouteStats) -> Option<u64> {
    let counts = stats.counts()?;
    Some(counts.outcomes.iter().chain([&counts.active]).map(|count| count.load(Relaxed)).sum())
}

fn outcomes(stats: &RouteStats) -> BTreeMap<String, u64> {
    let counts = stats.counts().into_iter().flat_map(|counts| &counts.outcomes);
    let all = Outcome::ALL.into_iter().zip(counts.map(|count| count.load(Relaxed)));
    all.filter(|(_, count)| *count > 0).map(|(outcome, count)| (outcome.as_str().to_owned(), count)).collect()
}

/// Which rows a request wants. A search without text finds everything.
struct Search {
    text: String,
    /// The text, if it is a host name with a dot.
    host: Option<Hostname>,
}

impl Search {
    fn new(text: &str) -> Self {
        let host = Hostname::parse(text).ok().filter(|host| host.parents().next().is_some());
        Self { text: text.to_lowercase(), host }
    }

    fn is_in(&self, name: &str) -> bool {
        self.text.is_empty() || name.to_lowercase().contains(&self.text)
    }

    /// Whether the text is this name, or its last part.
    fn is(&self, name: &str) -> bool {
        let is_scope = |scope: &str| scope.is_empty() || scope.ends_with('/');
        !self.text.is_empty() && name.to_lowercase().strip_suffix(&self.text).is_some_and(is_scope)
    }

    fn is_served_by(&self, pattern: &NamePattern) -> bool {
        self.host.is_some() && pattern.matches(self.host.as_ref())
    }

    fn finds_name(&self, pattern: &NamePattern) -> bool {
        self.text.is_empty() || self.is_served_by(pattern) || self.is_in(&pattern.to_string())
    }

    fn finds_connection(&self, record: &Record) -> bool {
        let sni = record.sni.as_ref().map(Hostname::as_str);
        let names =
            [sni, record.route.as_deref(), record.deployment_config.as_deref(), Some(&record.ingress)];
        names.into_iter().flatten().any(|name| self.is_in(name))
            || self.is_in(&record.client.to_string())
            || record.endpoint.as_ref().is_some_and(|endpoint| self.is_in(&endpoint.to_string()))
            || (self.host.is_some() && record.sni == self.host)
    }
}

/// Leaves in `rows` the page that starts at the parameter `offset`, and gives how many rows there were. Without a
/// limit the list keeps its own order.
fn page<T, K: Ord>(
    query: &Query,
    offset: &str,
    rows: &mut Vec<T>,
    rank: impl Fn(&T) -> K,
) -> QueryResult<usize> {
    let count = rows.len();
    let limit = query.number("limit")?;
    if limit.is_some() {
        rows.sort_by_cached_key(rank);
    }
    rows.drain(..query.number(offset)?.unwrap_or(0).min(count));
    rows.truncate(limit.unwrap_or(usize::MAX));
    Ok(count)
}

//! `/status`: the gateway's state as JSON, for the page, `snigate status` and scripts.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use jiff::Timestamp;
use serde::Serialize;

use crate::controller::{ConfigStatus, Gateway};
use crate::domain::Report;
use crate::model;
use crate::model::hostname::{Hostname, NamePattern};
use crate::route::{Action, Table};
use crate::telemetry::{Outcome, Record, RouteStats};
use crate::upstream::State;

const SHOWN_DIAGNOSTICS: usize = 50;
/// A rule may list thousands of names.
const SHOWN_NAMES: usize = 20;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    version: &'static str,
    pid: u32,
    ready: bool,
    time: Timestamp,
    started_at: Timestamp,
    active_connections: usize,
    connection_limit: usize,
    config: Config,
    ingresses: Vec<Ingress>,
    /// How many there are, before `q` and `limit`.
    route_count: usize,
    routes: Vec<Route>,
    endpoint_count: usize,
    endpoints: Vec<Endpoint>,
    domain_count: usize,
    domains: Vec<Report>,
    refused: Vec<Record>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Config {
    generation: u64,
    loaded_at: Option<Timestamp>,
    error: Option<String>,
    failed_at: Option<Timestamp>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Ingress {
    name: Arc<str>,
    listen: Vec<String>,
    active_connections: usize,
    /// Of the connections that ended without a route.
    outcomes: BTreeMap<&'static str, u64>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Route {
    name: Arc<str>,
    ingress: Arc<str>,
    active_connections: u64,
    outcomes: BTreeMap<&'static str, u64>,
    bytes_in: u64,
    bytes_out: u64,
    rules: Vec<Rule>,
}

#[derive(Serialize)]
struct Rule {
    matches: Vec<String>,
    destinations: Vec<Destination>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Destination {
    deployment_config: Arc<str>,
    weight: u32,
    /// Taken since the rule's destinations or weights last changed.
    connections: u64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Endpoint {
    deployment_config: Arc<str>,
    address: String,
    state: &'static str,
    active_connections: u32,
    error: Option<String>,
    error_at: Option<Timestamp>,
}

/// With a `limit`, gives the busiest routes and the least healthy endpoints and Domains among those that `search` finds.
pub fn report(gateway: &Gateway, search: &str, limit: Option<usize>) -> Status {
    let (table, search) = (gateway.dataplane.table(), search.to_lowercase());
    let (active_connections, connection_limit) = gateway.dataplane.occupancy();
    let mut endpoints = endpoints(gateway);
    let endpoint_count = endpoints.len();
    endpoints.retain(|endpoint| {
        endpoint.deployment_config.to_lowercase().contains(&search) || endpoint.address.contains(&search)
    });
    let mut domains = gateway.domains.reports();
    let domain_count = domains.len();
    domains.retain(|domain| {
        domain.host.as_str().contains(&search) || domain.metadata.to_string().contains(&search)
    });
    if let Some(limit) = limit {
        domains.sort_by_key(|domain| (domain.status.domain_ready, domain.status.expires_at));
        domains.truncate(limit);
        endpoints.sort_by_key(|endpoint| {
            (endpoint.state == State::Healthy.as_str(), Reverse(endpoint.active_connections))
        });
        endpoints.truncate(limit);
    }
    let ingresses = table.ingresses.iter().map(|ingress| Ingress {
        name: ingress.stats.name.clone(),
        listen: ingress.settings.listen.iter().map(ToString::to_string).collect(),
        active_connections: ingress.stats.active.load(Relaxed),
        outcomes: outcomes(&ingress.stats.unrouted),
    });
    Status {
        version: env!("CARGO_PKG_VERSION"),
        pid: std::process::id(),
        ready: gateway.is_ready(),
        time: Timestamp::now(),
        started_at: gateway.started_at,
        active_connections,
        connection_limit,
        config: config(&gateway.config.get()),
        ingresses: ingresses.collect(),
        route_count: table.routing.routes.len(),
        routes: routes(&table, &search, limit),
        endpoint_count,
        endpoints,
        domain_count,
        domains,
        refused: gateway.dataplane.refused(),
    }
}

fn config(status: &ConfigStatus) -> Config {
    let mut errors: Vec<String> =
        status.errors.iter().take(SHOWN_DIAGNOSTICS).map(ToString::to_string).collect();
    errors.extend(
        (status.errors.len() > SHOWN_DIAGNOSTICS)
            .then(|| format!("and {} more\n", status.errors.len() - SHOWN_DIAGNOSTICS)),
    );
    Config {
        generation: status.generation,
        loaded_at: status.loaded_at,
        error: (!errors.is_empty()).then(|| errors.join("\n")),
        failed_at: status.failed_at,
        warnings: status.warnings.iter().take(SHOWN_DIAGNOSTICS).map(|warning| warning.one_line()).collect(),
    }
}

fn routes(table: &Table, search: &str, limit: Option<usize>) -> Vec<Route> {
    let host = Hostname::parse(search).ok().filter(|host| host.parents().next().is_some());
    let has_name = |pattern: &NamePattern| {
        (host.is_some() && pattern.matches(host.as_ref())) || pattern.to_string().contains(search)
    };
    let is_found = |route: &model::Route| {
        search.is_empty() || route.id.label().to_lowercase().contains(search) || route.names().any(has_name)
    };
    let all = table.routing.routes.iter().zip(&table.actions);
    let mut found: Vec<_> = all
        .filter(|(route, _)| is_found(route))
        .filter_map(|(route, actions)| Some((route, &actions[..], &actions.first()?.route)))
        .collect();
    if let Some(limit) = limit {
        let traffic = |stats: &RouteStats| {
            stats.counts().map(|counts| {
                counts.active.load(Relaxed)
                    + counts.outcomes.iter().map(|count| count.load(Relaxed)).sum::<u64>()
            })
        };
        found.sort_by_cached_key(|(.., stats)| Reverse(traffic(stats)));
        found.truncate(limit);
    }
    let describe = |(route, actions, stats): (&model::Route, &[Arc<Action>], &Arc<RouteStats>)| {
        let bytes =
            |direction: usize| stats.counts().map_or(0, |counts| counts.bytes[direction].load(Relaxed));
        Route {
            name: stats.route.clone(),
            ingress: stats.ingress.clone(),
            active_connections: stats.counts().map_or(0, |counts| counts.active.load(Relaxed)),
            outcomes: outcomes(stats),
            bytes_in: bytes(0),
            bytes_out: bytes(1),
            rules: route.rules.iter().zip(actions).map(|(written, action)| rule(written, action)).collect(),
        }
    };
    found.into_iter().map(describe).collect()
}

fn rule(rule: &model::Rule, action: &Action) -> Rule {
    let matches =
        rule.matches.iter().flat_map(|condition| condition.names.iter().map(|name| condition.describe(name)));
    let destinations = action.backends.iter().map(|weighted| Destination {
        deployment_config: weighted.pool.spec.backend.id.label().clone(),
        weight: weighted.weight,
        connections: weighted.taken.load(Relaxed),
    });
    Rule { matches: matches.take(SHOWN_NAMES).collect(), destinations: destinations.collect() }
}

fn outcomes(stats: &RouteStats) -> BTreeMap<&'static str, u64> {
    let counts =
        stats.counts().into_iter().flat_map(|counts| &counts.outcomes).map(|count| count.load(Relaxed));
    Outcome::ALL.into_iter().map(Outcome::as_str).zip(counts).filter(|(_, count)| *count > 0).collect()
}

fn endpoints(gateway: &Gateway) -> Vec<Endpoint> {
    let mut endpoints = Vec::new();
    let mut seen: HashSet<(model::ObjectId, SocketAddr)> = HashSet::new();
    for pool in gateway.upstreams.pools() {
        let (backend, members) = (&pool.spec.backend.id, pool.members.load());
        for member in
            members.list.iter().filter(|member| seen.insert((backend.clone(), member.endpoint.addr)))
        {
            let (error, error_at) = member.failure().map(|failure| (failure.error, failure.at)).unzip();
            endpoints.push(Endpoint {
                deployment_config: backend.label().clone(),
                address: member.endpoint.addr.to_string(),
                state: member.state().as_str(),
                active_connections: member.endpoint.connections(),
                error,
                error_at,
            });
        }
        for unresolved in &members.unresolved {
            let (error, error_at) = unresolved.failure().map(|failure| (failure.error, failure.at)).unzip();
            endpoints.push(Endpoint {
                deployment_config: backend.label().clone(),
                address: unresolved.target.to_string(),
                state: "unresolved",
                active_connections: 0,
                error: error.or_else(|| Some("the first lookup is under way".to_owned())),
                error_at,
            });
        }
    }
    endpoints
}

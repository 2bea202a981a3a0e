//! `/status`: the gateway's state as JSON, for the page, `snigate status` and scripts.

mod endpoints;
mod routes;
mod search;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use jiff::Timestamp;
use serde::Serialize;

use self::endpoints::Endpoint;
use self::routes::{Route, outcomes};
use self::search::{Search, Window};
use super::http::Response;
use super::query::{BadRequest, Query, json};
use crate::controller::{ConfigStatus, Gateway};
use crate::domain::{Phase, Report};
use crate::model::{self, Guards};
use crate::source::ClusterView;
use crate::telemetry::Record;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    version: &'static str,
    pid: u32,
    ready: bool,
    time: Timestamp,
    started_at: Timestamp,
    upgrade_error: Option<String>,
    active_connections: usize,
    connection_limit: usize,
    config: Config,
    cluster: Option<ClusterView>,
    ingresses: Vec<Ingress>,
    /// How many there are, before `q` and `limit`.
    route_count: usize,
    /// How many `q` finds.
    routes_found: usize,
    routes: Vec<Route>,
    endpoint_count: usize,
    endpoints_found: usize,
    endpoints: Vec<Endpoint>,
    domain_count: usize,
    domains_found: usize,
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
    warning_count: usize,
    warnings: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Ingress {
    name: Arc<str>,
    listen: Vec<String>,
    http_listen: Vec<String>,
    quic: bool,
    guards: Guards,
    after_silence: Option<String>,
    active_connections: usize,
    /// Of the connections that ended without a route.
    outcomes: BTreeMap<&'static str, u64>,
}

pub fn answer(gateway: &Gateway, query: &Query) -> Result<Response, BadRequest> {
    gateway.dataplane.count_offloaded();
    let (table, search) = (gateway.dataplane.table(), Search::new(query.text("q").unwrap_or_default()));
    let (active_connections, connection_limit) = gateway.dataplane.occupancy();

    let (routes_found, routes) =
        routes::find(&table, &search, Window::of(query, "routeOffset")?, query.text("whole"));
    let wants_related = query.switch("related")?;
    let related = routes
        .iter()
        .filter(|route| wants_related || route.serves_search)
        .flat_map(Route::backends)
        .collect();
    let mut endpoints = endpoints::all(gateway);
    let endpoint_count = endpoints.len();
    endpoints.retain(|endpoint| endpoint.is_found(&search, &related));
    let endpoints_found = endpoints.len();
    Window::of(query, "endpointOffset")?.apply(&mut endpoints, |endpoint| endpoint.rank(&search));

    let mut domains = gateway.domains.reports();
    let domain_count = domains.len();
    domains.retain(|domain| search.is_in(domain.host.as_str()) || search.is_in(&domain.metadata.to_string()));
    let domains_found = domains.len();
    Window::of(query, "domainOffset")?.apply(&mut domains, |Report { host, status, .. }| {
        (!search.is(host.as_str()), status.phase != Phase::Failed, status.domain_ready, status.expires_at)
    });

    let mut refused = gateway.dataplane.refused();
    refused.retain(|record| !wants_related || search.finds_connection(record));
    let ingresses = table.ingresses.iter().map(|ingress| Ingress {
        name: ingress.stats.name.clone(),
        listen: ingress.settings.addresses(model::ListenProtocol::Tls).map(|addr| addr.to_string()).collect(),
        http_listen: ingress
            .settings
            .addresses(model::ListenProtocol::Http)
            .map(|addr| addr.to_string())
            .collect(),
        quic: ingress.settings.quic,
        guards: ingress.settings.guards.clone(),
        after_silence: ingress.settings.after_silence.map(model::duration::format),
        active_connections: ingress.stats.active.load(Relaxed),
        outcomes: outcomes(&ingress.stats.unrouted),
    });
    json(&Status {
        version: env!("CARGO_PKG_VERSION"),
        pid: std::process::id(),
        ready: gateway.is_ready(),
        time: Timestamp::now(),
        started_at: gateway.started_at,
        upgrade_error: gateway.upgrade_error(),
        active_connections,
        connection_limit,
        config: config(&gateway.config.get()),
        cluster: gateway.cluster.get().map(|cluster| cluster.view()),
        ingresses: ingresses.collect(),
        route_count: table.routing.routes.len(),
        routes_found,
        routes,
        endpoint_count,
        endpoints_found,
        endpoints,
        domain_count,
        domains_found,
        domains,
        refused,
    })
}

fn config(status: &ConfigStatus) -> Config {
    Config {
        generation: status.generation,
        loaded_at: status.loaded_at,
        error: status.error_text(),
        failed_at: status.failed_at,
        warning_count: status.warnings.len(),
        warnings: status
            .warnings
            .iter()
            .take(ConfigStatus::SHOWN)
            .map(|warning| warning.one_line())
            .collect(),
    }
}

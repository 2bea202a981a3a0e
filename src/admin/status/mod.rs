//! `/status`: the gateway's state as JSON, for the page, `snigate status` and scripts. It is the view of each object
//! that is shown, with that object's counters.

mod routes;
mod search;

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;

use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

use self::routes::outcomes;
use self::search::{Search, Window};
use super::http::Response;
use super::query::{BadRequest, Query, json};
use crate::controller::{ConfigStatus, Gateway};
use crate::domain::{Phase, Report};
use crate::route::Table;
use crate::upstream::State;
use crate::view::{EndpointView, IngressView, LazyList, set_fields};

/// The lists that can be long are kept out of the `Value`, in which they would take many times the memory.
#[derive(Serialize)]
struct StatusAnswer<Routes> {
    #[serde(flatten)]
    head: Value,
    routes: Routes,
    endpoints: Vec<EndpointView>,
    domains: Vec<Report>,
}

pub fn answer(gateway: &Gateway, query: &Query) -> Result<Response, BadRequest> {
    gateway.dataplane.count_offloaded();
    let table = gateway.dataplane.table();
    let search = Search::new(query.text("q").unwrap_or_default());
    let wants_related = query.switch("related")?;

    let route_window = Window::of(query, "routeOffset")?;
    let (routes_found, routes) = routes::find(&table, &search, route_window);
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
    let endpoints_found = Window::of(query, "endpointOffset")?.apply(&mut endpoints, |endpoint| {
        let is_exact = search.is(&endpoint.deployment_config) || search.is(&endpoint.address);
        (!is_exact, endpoint.is(State::Healthy), Reverse(endpoint.active_connections))
    });

    let mut domains = gateway.domains.reports();
    let domain_count = domains.len();
    domains.retain(|domain| search.is_in(domain.host.as_str()) || search.is_in(&domain.metadata.to_string()));
    let domains_found =
        Window::of(query, "domainOffset")?.apply(&mut domains, |Report { host, status, .. }| {
            (!search.is(host.as_str()), status.phase != Phase::Failed, status.domain_ready, status.expires_at)
        });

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
    let is_whole = |label: &str| route_window.limit.is_none() || query.text("whole") == Some(label);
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

//! `/status`: the gateway's state as JSON, for the page, `snigate status` and scripts. It is the view of each object
//! that is shown, with that object's counters.

mod endpoints;
mod routes;

use std::cmp::Reverse;
use std::sync::atomic::Ordering::Relaxed;

use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

use self::endpoints::{EndpointRow, SearchedEndpoints};
use self::routes::{FoundRoute, outcomes};
use super::query::{Query, QueryResult, json};
use super::search::{Fit, Search, unicode_name};
use crate::controller::{ConfigStatus, Gateway};
use crate::domain::{DomainReport, Phase};
use crate::route::Table;
use crate::view::{IngressView, LazyList, set_fields};

/// The lists that can be long are kept out of the `Value`, in which they would take many times the memory.
#[derive(Serialize)]
struct StatusAnswer<Routes> {
    #[serde(flatten)]
    head: Value,
    routes: Routes,
    endpoints: Vec<EndpointRow>,
    domains: Vec<DomainRow>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct DomainRow {
    #[serde(flatten)]
    report: DomainReport,
    #[serde(skip_serializing_if = "Option::is_none")]
    unicode_host: Option<String>,
}

pub fn answer(gateway: &Gateway, query: &Query) -> QueryResult {
    gateway.dataplane.count_offloaded();
    let table = gateway.dataplane.table();
    let search = Search::new(query.text("q").unwrap_or_default());
    let wants_related = query.switch("related")?;

    let endpoints = SearchedEndpoints::new(gateway, &search);
    let endpoint_count = endpoints.count();
    let routes = routes::find(&table, &search, &endpoints);
    let related = routes.iter().map(|(_, found)| found).filter(|found| {
        (wants_related && found.is_found_itself) || found.route.names().any(|name| search.is_served_by(name))
    });
    let endpoints = endpoints.found(related.map(|found| found.route));
    let (routes, routes_found) = page(query, "routeOffset", routes, FoundRoute::rank)?;
    let (endpoints, endpoints_found) = page(query, "endpointOffset", endpoints, EndpointRow::rank)?;

    let domains = gateway.domains.reports();
    let domain_count = domains.len();
    let (domains, domains_found) =
        page(query, "domainOffset", find_domains(domains, &search), |DomainRow { report, .. }| {
            (report.status.phase != Phase::Failed, report.status.domain_ready, report.status.expires_at)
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
    let is_whole = |label: &str| query.text("limit").is_none() || query.has("whole", label);
    let rows =
        || routes.iter().map(|found| found.row(&table, &declared, &search, is_whole(&found.route.label)));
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
            "forward": view.forward,
            "guards": set_fields(&view.guards),
            "afterSilence": view.after_silence,
            "afterSilenceByClient": view.after_silence_by_client,
            "fences": view.fences,
            "exactNamesOnly": view.exact_names_only,
            "closed": view.closed,
            "activeConnections": compiled.stats.active.load(Relaxed),
            "outcomes": outcomes(&compiled.stats.unrouted),
        })
    });
    rows.collect()
}

fn find_domains(reports: Vec<DomainReport>, search: &Search) -> Vec<(Fit, DomainRow)> {
    let found = reports.into_iter().filter_map(|report| {
        let fit = search.hostname(&report.host).max(search.name(&report.metadata.to_string()))?;
        Some((fit, DomainRow { unicode_host: unicode_name(report.host.as_str()), report }))
    });
    found.collect()
}

/// Gives the page that starts at the parameter `offset`, and how many rows there are in all. The best fits come first.
/// Rows that fit alike follow `rank` if there is a limit, and otherwise keep their order.
fn page<T, K: Ord>(
    query: &Query,
    offset: &str,
    mut rows: Vec<(Fit, T)>,
    rank: impl Fn(&T) -> K,
) -> QueryResult<(Vec<T>, usize)> {
    let count = rows.len();
    let limit = query.number("limit")?;
    rows.sort_by_cached_key(|(fit, row)| (Reverse(*fit), limit.map(|_| rank(row))));
    let shown = rows.into_iter().skip(query.number(offset)?.unwrap_or(0)).take(limit.unwrap_or(usize::MAX));
    Ok((shown.map(|(_, row)| row).collect(), count))
}

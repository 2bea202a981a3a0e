//! `/connections`, `/drained`, and the cut of the control socket, which all select by the same filters.

use std::cmp::Reverse;
use std::collections::HashMap;

use serde_json::json;

use super::query::{Query, QueryResult, Rejection, json};
use crate::controller::Gateway;
use crate::dataplane::Filter;
use crate::model::{HostPort, NamePattern, Shown, parse_network, untranslated};
use crate::view::view;

const FILTERS: [&str; 4] = ["client", "route", "sni", "endpoint"];
const DEFAULT_PAGE_SIZE: usize = 100;
pub const MAX_PAGE_SIZE: usize = 1000;

view! {
    /// How far an endpoint's drain has come.
    DrainProgress(open_in => Vec<String>, connections => u32) {
        /// It is draining, and has no connection.
        drained: bool = open_in.is_empty() && connections == 0,
        /// The DeploymentConfigs that may still give it new connections.
        not_draining_in: Vec<String> = open_in,
        connections: u32 = connections,
    }
}

pub fn list(gateway: &Gateway, query: &Query) -> QueryResult {
    query.refuse_all_but(&[&FILTERS[..], &["top", "limit", "after"]].concat())?;
    let filter = filter(gateway, query)?;
    let limit = query.number("limit")?.unwrap_or(DEFAULT_PAGE_SIZE).clamp(1, MAX_PAGE_SIZE);
    let after = query.number("after")?.unwrap_or(0);
    let page = if query.switch("top")? {
        let mut counts = HashMap::<_, usize>::new();
        for (address, count) in gateway.dataplane.count_by_client(&filter) {
            *counts.entry(untranslated(address)).or_default() += count;
        }
        let mut clients = Vec::from_iter(counts);
        clients.sort_by_key(|&(client, count)| (Reverse(count), client));
        let shown = clients.iter().skip(after).take(limit);
        json!({
            "total": clients.iter().map(|(_, count)| count).sum::<usize>(),
            "clientCount": clients.len(),
            "clients": Vec::from_iter(shown.map(|(client, count)| json!({"client": client, "connections": count}))),
            "next": Some(after.saturating_add(limit)).filter(|next| *next < clients.len()),
        })
    } else {
        let (total, mut connections) = gateway.dataplane.connections(&filter, after as u64, limit + 1);
        let next = (connections.len() > limit).then(|| connections[limit - 1].id);
        connections.truncate(limit);
        json!({"total": total, "connections": connections, "next": next})
    };
    // An empty list may only mean that the new process has them by now.
    if page["total"] == 0 {
        Rejection::unless_settled(gateway)?;
    }
    json(&page)
}

pub fn cut(gateway: &Gateway, query: &Query) -> QueryResult {
    query.refuse_all_but(&FILTERS)?;
    let filter = filter(gateway, query)?;
    if filter.is_empty() {
        return Err(Rejection::bad("a cut wants at least one filter"));
    }
    Rejection::unless_settled(gateway)?;
    let cut = gateway.dataplane.cut(&filter);
    let [client, route, sni, endpoint] = FILTERS.map(|key| query.text(key));
    tracing::info!(connections = cut, client, route, sni, endpoint, "cut on request");
    Rejection::unless_settled(gateway)?;
    json(&json!({"cut": cut}))
}

pub fn drained(gateway: &Gateway, query: &Query) -> QueryResult {
    query.refuse_all_but(&["endpoint"])?;
    let wanted = query.filter("endpoint", HostPort::parse_endpoint)?;
    let wanted = wanted.ok_or_else(|| Rejection::wrong("endpoint", "it is missing"))?;
    let found = gateway.find_endpoint(&wanted).ok_or_else(|| unknown(gateway, query, "endpoint"))?;
    // An endpoint's own count includes the connects that are under way, which `/connections` leaves out.
    let in_use = gateway.upstreams.endpoints_in_use();
    let its_own = in_use.iter().filter(|endpoint| {
        let is_on_its_host = endpoint.addr.target().host == wanted.host;
        found.filter.matches(endpoint) || (found.is_inherited && endpoint.is_removed() && is_on_its_host)
    });
    let connections = its_own.map(|endpoint| endpoint.connections()).sum();
    Rejection::unless_settled(gateway)?;
    json(&DrainProgress::new(found.open_in.iter().map(ToString::to_string).collect(), connections))
}

fn filter(gateway: &Gateway, query: &Query) -> QueryResult<Filter> {
    let route = query.filter("route", str::parse::<String>)?;
    if route.as_ref().is_some_and(|name| !gateway.knows_route(name)) {
        return Err(unknown(gateway, query, "route"));
    }
    let find = |wanted| gateway.find_endpoint(&wanted).ok_or_else(|| unknown(gateway, query, "endpoint"));
    let endpoint = query.filter("endpoint", HostPort::parse_endpoint)?.map(find).transpose()?;
    Ok(Filter {
        client: query.filter("client", parse_network)?,
        route,
        sni: query.filter("sni", NamePattern::parse)?,
        endpoint: endpoint.map(|found| found.filter),
    })
}

/// The error for a filter that names nothing that the gateway knows.
fn unknown(gateway: &Gateway, query: &Query, key: &str) -> Rejection {
    if gateway.config.get().generation == 0 {
        return Rejection::for_now("the gateway is starting");
    }
    let name = Shown(query.text(key).unwrap_or_default());
    Rejection::bad(format!("the gateway knows no {key} `{name}`; `snigate status` lists those that it has"))
}

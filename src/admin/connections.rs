//! `/connections`, and the cut of the control socket, which selects by the same filters.

use std::cmp::Reverse;
use std::convert::Infallible;

use serde_json::json;

use super::http::Response;
use super::query::{BadRequest, Query, json};
use crate::controller::Gateway;
use crate::dataplane::{EndpointFilter, Filter};
use crate::model::hostname::NamePattern;
use crate::model::network::parse_network;

const FILTERS: [&str; 4] = ["client", "route", "sni", "endpoint"];
const DEFAULT_PAGE_SIZE: usize = 100;
pub const MAX_PAGE_SIZE: usize = 1000;

pub fn list(gateway: &Gateway, query: &Query) -> Result<Response, BadRequest> {
    query.refuse_all_but(&[&FILTERS[..], &["top", "limit", "after"]].concat())?;
    let filter = filter(query)?;
    let limit = query.number("limit")?.unwrap_or(DEFAULT_PAGE_SIZE).clamp(1, MAX_PAGE_SIZE);
    let after = query.number("after")?.unwrap_or(0);
    let page = if query.switch("top")? {
        let mut clients = Vec::from_iter(gateway.dataplane.count_by_client(&filter));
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
        BadRequest::unless_settled(gateway)?;
    }
    json(&page)
}

pub fn cut(gateway: &Gateway, query: &Query) -> Result<Response, BadRequest> {
    query.refuse_all_but(&FILTERS)?;
    let filter = Some(filter(query)?).filter(|filter| !filter.is_empty()).ok_or(BadRequest::NoFilter)?;
    BadRequest::unless_settled(gateway)?;
    let cut = gateway.dataplane.cut(&filter);
    let [client, route, sni, endpoint] = FILTERS.map(|key| query.text(key));
    tracing::info!(connections = cut, client, route, sni, endpoint, "cut on request");
    BadRequest::unless_settled(gateway)?;
    json(&json!({"cut": cut}))
}

fn filter(query: &Query) -> Result<Filter, BadRequest> {
    Ok(Filter {
        client: query.filter("client", parse_network)?,
        route: query.filter("route", |name| Ok::<_, Infallible>(name.to_owned()))?,
        sni: query.filter("sni", NamePattern::parse)?,
        endpoint: query.filter("endpoint", str::parse::<EndpointFilter>)?,
    })
}

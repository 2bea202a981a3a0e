//! What each path of the admin address answers.

use std::collections::HashMap;
use std::sync::Arc;

use hyper::StatusCode;
use hyper::header::{CONTENT_SECURITY_POLICY, HeaderValue};
use serde::Serialize;

use super::{metrics, status};
use crate::admin::http::{self, Request, Response};
use crate::controller::Gateway;
use crate::model::hostname::{Hostname, NameError};
use crate::protocol::{AlpnList, Hello};
use crate::route::{Explanation, UnknownIngress, choose_ingress};
use crate::telemetry::Record;

const PAGE: &str = include_str!("page.html");
/// The page may run its own script and ask this address, and nothing else.
const PAGE_POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:; frame-ancestors 'none'";

const DEFAULT_PAGE_SIZE: usize = 100;
const MAX_PAGE_SIZE: usize = 1000;

type Query = HashMap<String, String>;

#[derive(Debug, thiserror::Error)]
enum BadRequest {
    #[error("`{0}` must be a whole number")]
    Number(&'static str),
    #[error("that is not a host name: {0}")]
    Host(#[from] NameError),
    #[error(transparent)]
    Ingress(#[from] UnknownIngress),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
}

pub async fn answer(gateway: Arc<Gateway>, request: Request) -> Response {
    let build: fn(&Gateway, &Query) -> Result<Response, BadRequest> = match request.uri.path() {
        "/healthz" => return http::text(StatusCode::OK, "ok\n"),
        "/readyz" if gateway.is_ready() => return http::text(StatusCode::OK, "ready\n"),
        "/readyz" => return http::text(StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
        "/" => return page(),
        "/metrics" => |gateway, _| {
            Ok(http::respond(
                StatusCode::OK,
                "text/plain; version=0.0.4; charset=utf-8",
                metrics::render(gateway),
            ))
        },
        "/status" => |gateway, query| {
            json(&status::report(gateway, text(query, "q").unwrap_or_default(), number(query, "limit")?))
        },
        "/connections" => connections,
        "/explain" => explain,
        _ => {
            return http::text(
                StatusCode::NOT_FOUND,
                "not found; try /, /status, /connections, /metrics, /healthz or /readyz\n",
            );
        }
    };
    let query =
        form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
    // Work that nobody waits for any more is skipped, so that abandoned requests can't pile up.
    let (reply, built) = tokio::sync::oneshot::channel();
    tokio::task::spawn_blocking(move || {
        (!reply.is_closed()).then(|| drop(reply.send(build(&gateway, &query))))
    });
    match built.await {
        Ok(Ok(response)) => response,
        Ok(Err(mistake)) => http::text(StatusCode::BAD_REQUEST, format!("{mistake}\n")),
        Err(_) => http::text(StatusCode::INTERNAL_SERVER_ERROR, "can't build the answer\n"),
    }
}

fn page() -> Response {
    let mut response = http::respond(StatusCode::OK, "text/html; charset=utf-8", PAGE);
    response.headers_mut().insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static(PAGE_POLICY));
    response
}

fn connections(gateway: &Gateway, query: &Query) -> Result<Response, BadRequest> {
    #[derive(Serialize)]
    struct Page {
        total: usize,
        connections: Vec<Record>,
        /// The `after` of the next page.
        next: Option<u64>,
    }
    let limit = number(query, "limit")?.unwrap_or(DEFAULT_PAGE_SIZE).clamp(1, MAX_PAGE_SIZE);
    let mut connections = gateway.dataplane.connections(number(query, "after")?.unwrap_or(0), limit + 1);
    let next = (connections.len() > limit).then(|| connections[limit - 1].id);
    connections.truncate(limit);
    json(&Page { total: gateway.dataplane.occupancy().0, connections, next })
}

fn explain(gateway: &Gateway, query: &Query) -> Result<Response, BadRequest> {
    let name = text(query, "host").map(Hostname::parse).transpose()?;
    let alpn =
        AlpnList::from_ids(text(query, "alpn").unwrap_or_default().split(',').map(|id| id.trim().as_bytes()));
    let table = gateway.dataplane.table();
    let ingress = choose_ingress(&table.routing, text(query, "ingress"))?;
    json(&Explanation::new(
        &table.routing,
        &gateway.upstreams.endpoints(),
        ingress,
        &table.indexes[ingress],
        &Hello { name, alpn },
    ))
}

fn text<'a>(query: &'a Query, key: &str) -> Option<&'a str> {
    query.get(key).map(|value| value.trim()).filter(|value| !value.is_empty())
}

fn number<T: std::str::FromStr>(query: &Query, key: &'static str) -> Result<Option<T>, BadRequest> {
    text(query, key).map(str::parse).transpose().map_err(|_| BadRequest::Number(key))
}

fn json(value: &impl Serialize) -> Result<Response, BadRequest> {
    let body = serde_json::to_string(value)?;
    Ok(http::respond(StatusCode::OK, "application/json", body + "\n"))
}

//! What each path of the admin address answers.

use std::collections::HashMap;

use hyper::StatusCode;
use hyper::header::{CONTENT_SECURITY_POLICY, HeaderValue};
use serde::Serialize;

use super::{Subject, metrics, status};
use crate::admin::http::{self, Request, Response};
use crate::model::hostname::Hostname;
use crate::protocol::{AlpnList, Hello};
use crate::route::{Explanation, choose_ingress};
use crate::telemetry::Record;

const PAGE: &str = include_str!("page.html");
/// The page may run its own script and ask this address, and nothing else.
const PAGE_POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:; frame-ancestors 'none'";

const DEFAULT_PAGE_SIZE: usize = 100;
const MAX_PAGE_SIZE: usize = 1000;

type Query = HashMap<String, String>;

pub async fn answer(subject: Subject, request: Request) -> Response {
    let build: fn(&Subject, &Query) -> Result<Response, String> = match request.uri.path() {
        "/healthz" => return http::text(StatusCode::OK, "ok\n"),
        "/readyz" if subject.gateway.is_ready() => return http::text(StatusCode::OK, "ready\n"),
        "/readyz" => return http::text(StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
        "/" => return page(),
        "/metrics" => |subject, _| {
            Ok(http::respond(
                StatusCode::OK,
                "text/plain; version=0.0.4; charset=utf-8",
                metrics::render(subject),
            ))
        },
        "/status" => |subject, query| {
            json(&status::report(subject, text(query, "q").unwrap_or_default(), number(query, "limit")?))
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
        (!reply.is_closed()).then(|| drop(reply.send(build(&subject, &query))))
    });
    match built.await {
        Ok(Ok(response)) => response,
        Ok(Err(mistake)) => http::text(StatusCode::BAD_REQUEST, mistake + "\n"),
        Err(_) => http::text(StatusCode::INTERNAL_SERVER_ERROR, "can't build the answer\n"),
    }
}

fn page() -> Response {
    let mut response = http::respond(StatusCode::OK, "text/html; charset=utf-8", PAGE);
    response.headers_mut().insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static(PAGE_POLICY));
    response
}

fn connections(Subject { gateway, .. }: &Subject, query: &Query) -> Result<Response, String> {
    #[derive(Serialize)]
    struct Page {
        total: usize,
        connections: Vec<Record>,
        /// The `after` of the next page.
        next: Option<u64>,
    }
    let limit = number(query, "limit")?.unwrap_or(DEFAULT_PAGE_SIZE).clamp(1, MAX_PAGE_SIZE);
    let mut connections = gateway.connections(number(query, "after")?.unwrap_or(0), limit + 1);
    let next = (connections.len() > limit).then(|| connections[limit - 1].id);
    connections.truncate(limit);
    json(&Page { total: gateway.occupancy().0, connections, next })
}

fn explain(Subject { gateway, .. }: &Subject, query: &Query) -> Result<Response, String> {
    let name = text(query, "host")
        .map(Hostname::parse)
        .transpose()
        .map_err(|error| format!("that is not a host name: {error}"))?;
    let alpn =
        AlpnList::from_ids(text(query, "alpn").unwrap_or_default().split(',').map(|id| id.trim().as_bytes()));
    let table = gateway.table();
    let ingress = choose_ingress(&table.model, text(query, "ingress"))?;
    json(&Explanation::new(&table.model, ingress, &table.indexes[ingress], &Hello { name, alpn }))
}

fn text<'a>(query: &'a Query, key: &str) -> Option<&'a str> {
    query.get(key).map(|value| value.trim()).filter(|value| !value.is_empty())
}

fn number<T: std::str::FromStr>(query: &Query, key: &str) -> Result<Option<T>, String> {
    text(query, key).map(str::parse).transpose().map_err(|_| format!("`{key}` must be a whole number"))
}

fn json(value: &impl Serialize) -> Result<Response, String> {
    let body = serde_json::to_string(value).map_err(|error| error.to_string())?;
    Ok(http::respond(StatusCode::OK, "application/json", body + "\n"))
}

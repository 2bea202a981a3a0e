//! What each path of the admin address, and of the metrics address, answers.

use std::sync::Arc;

use hyper::StatusCode;

use super::http::{self, Request, Response};
use super::query::{BadRequest, Query};
use super::{config, connections, explain, hosts, metrics, page, status, wait};
use crate::controller::Gateway;
use crate::model::hostname::Hostname;

/// These take any Host, since probes and scrapers send whatever name they were given.
const MONITORING: [&str; 3] = ["/metrics", "/healthz", "/readyz"];

/// For `--admin`. `names` are those of `--admin-host`.
pub async fn answer(gateway: Arc<Gateway>, names: Arc<[Hostname]>, request: Request) -> Response {
    if MONITORING.contains(&request.uri.path()) {
        return answer_monitor(gateway, request).await;
    }
    if let Some(refusal) = hosts::refusal(&request, &names) {
        return refusal;
    }
    let build = match request.uri.path() {
        "/" => return page::answer(),
        "/wait" => return wait::answer(&gateway).await.unwrap_or_else(BadRequest::response),
        "/status" => status::answer,
        "/connections" => connections::list,
        "/drained" => connections::drained,
        "/explain" => explain::hello,
        "/host" => explain::host,
        "/config" => config::answer,
        _ => {
            return http::text(
                StatusCode::NOT_FOUND,
                "not found; try /, /status, /connections, /metrics, /healthz or /readyz\n",
            );
        }
    };
    let query = Query::of(&request);
    beside_the_runtime(move || build(&gateway, &query).unwrap_or_else(BadRequest::response)).await
}

/// For `--metrics`.
pub async fn answer_monitor(gateway: Arc<Gateway>, request: Request) -> Response {
    match request.uri.path() {
        "/healthz" => http::text(StatusCode::OK, "ok\n"),
        "/readyz" if gateway.is_ready() => http::text(StatusCode::OK, "ready\n"),
        "/readyz" => http::text(StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
        "/metrics" => {
            let content_type = "text/plain; version=0.0.4; charset=utf-8";
            beside_the_runtime(move || http::respond(StatusCode::OK, content_type, metrics::render(&gateway)))
                .await
        }
        _ => http::text(StatusCode::NOT_FOUND, "not found; try /metrics, /healthz or /readyz\n"),
    }
}

/// Work that nobody waits for any more is skipped, so that abandoned requests can't pile up.
async fn beside_the_runtime(build: impl FnOnce() -> Response + Send + 'static) -> Response {
    let (reply, built) = tokio::sync::oneshot::channel();
    tokio::task::spawn_blocking(move || (!reply.is_closed()).then(|| drop(reply.send(build()))));
    built.await.unwrap_or_else(|_| http::text(StatusCode::INTERNAL_SERVER_ERROR, "can't build the answer\n"))
}

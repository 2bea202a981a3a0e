//! What each path of the admin address answers.

use std::sync::Arc;

use hyper::StatusCode;

use super::query::{BadRequest, Query};
use super::{config, connections, explain, metrics, page, status, wait};
use crate::admin::http::{self, Request, Response};
use crate::controller::Gateway;

pub async fn answer(gateway: Arc<Gateway>, request: Request) -> Response {
    let build: fn(&Gateway, &Query) -> Result<Response, BadRequest> = match request.uri.path() {
        "/healthz" => return http::text(StatusCode::OK, "ok\n"),
        "/readyz" if gateway.is_ready() => return http::text(StatusCode::OK, "ready\n"),
        "/readyz" => return http::text(StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
        "/" => return page::answer(),
        "/metrics" => |gateway, _| {
            Ok(http::respond(
                StatusCode::OK,
                "text/plain; version=0.0.4; charset=utf-8",
                metrics::render(gateway),
            ))
        },
        "/wait" => return wait::answer(&gateway).await.unwrap_or_else(BadRequest::response),
        "/status" => status::answer,
        "/connections" => connections::list,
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
    // Work that nobody waits for any more is skipped, so that abandoned requests can't pile up.
    let (reply, built) = tokio::sync::oneshot::channel();
    tokio::task::spawn_blocking(move || {
        (!reply.is_closed()).then(|| drop(reply.send(build(&gateway, &query))))
    });
    match built.await {
        Ok(answer) => answer.unwrap_or_else(BadRequest::response),
        Err(_) => http::text(StatusCode::INTERNAL_SERVER_ERROR, "can't build the answer\n"),
    }
}

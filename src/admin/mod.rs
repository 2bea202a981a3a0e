//! What each path answers: on the read-only admin and metrics addresses, and on the plain HTTP listener for ACME.

mod config;
mod connections;
mod control;
mod explain;
pub mod http;
mod metrics;
mod query;
mod search;
mod status;

use std::sync::Arc;

use hyper::header::{CONTENT_SECURITY_POLICY, HOST, HeaderValue, LOCATION};
use hyper::{StatusCode, Version};

pub use self::config::{ServedConfig, Verdict};
pub use self::connections::{DrainProgress, MAX_PAGE_SIZE};
pub use self::control::ControlSocket;
pub use self::explain::Live;
use self::http::{HttpRequest, HttpResponse, respond, text};
use self::query::{Query, Rejection};
use crate::controller::Gateway;
use crate::model::{Host, HostPort, Hostname};
use crate::protocol::http::CHALLENGE_PATH;

/// The paths that take any Host, since probes and scrapers send whatever name they were given.
const MONITORING: [&str; 3] = ["/metrics", "/healthz", "/readyz"];
const NOT_FOUND: &str = "not found; try /, /status, /connections, /metrics, /healthz or /readyz\n";
const METRICS_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";
/// One document, which needs nothing but this address.
const PAGE: &str = concat!(
    include_str!("page/head.html"),
    "<style>\n",
    include_str!("page/style.css"),
    "</style>\n",
    include_str!("page/body.html"),
    "<script>\n\"use strict\";\n",
    include_str!("page/dom.js"),
    include_str!("page/draw.js"),
    include_str!("page/follow.js"),
    "</script>\n</html>\n",
);
/// The page may run its own script and ask this address, and nothing else.
const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:; frame-ancestors 'none'";

/// For `--admin`. `names` are those of `--admin-host`.
pub async fn answer(gateway: Arc<Gateway>, names: Arc<[Hostname]>, request: HttpRequest) -> HttpResponse {
    if MONITORING.contains(&request.uri.path()) {
        return answer_monitor(gateway, request).await;
    }
    if let Some(refusal) = refuse_host(&request, &names) {
        return refusal;
    }
    let build = match request.uri.path() {
        "/" => {
            let mut page = respond(StatusCode::OK, "text/html; charset=utf-8", PAGE);
            page.headers_mut().insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static(POLICY));
            return page;
        }
        "/wait" => return config::verdict(&gateway).await.unwrap_or_else(Rejection::response),
        "/status" => status::answer,
        "/connections" => connections::list,
        "/drained" => connections::drained,
        "/explain" => explain::hello,
        "/host" => explain::host,
        "/config" => config::served,
        _ => return text(StatusCode::NOT_FOUND, NOT_FOUND),
    };
    beside_the_runtime(move || build(&gateway, &Query::of(&request)).unwrap_or_else(Rejection::response))
        .await
}

/// For `--metrics`.
pub async fn answer_monitor(gateway: Arc<Gateway>, request: HttpRequest) -> HttpResponse {
    match request.uri.path() {
        "/healthz" => text(StatusCode::OK, "ok\n"),
        "/readyz" if gateway.is_ready() => text(StatusCode::OK, "ready\n"),
        "/readyz" => text(StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
        "/metrics" => {
            beside_the_runtime(move || respond(StatusCode::OK, METRICS_TYPE, metrics::render(&gateway))).await
        }
        _ => text(StatusCode::NOT_FOUND, "not found; try /metrics, /healthz or /readyz\n"),
    }
}

/// For `--acme-listen`, which answers challenges, and sends everything else to HTTPS.
pub async fn answer_challenge(gateway: Arc<Gateway>, request: HttpRequest) -> HttpResponse {
    let found = match request.uri.path().strip_prefix(CHALLENGE_PATH) {
        Some(token) => gateway.domains.store().challenge(token).map(|answer| text(StatusCode::OK, answer)),
        None => redirect(&gateway, &request),
    };
    found.unwrap_or_else(|| text(StatusCode::NOT_FOUND, "not found\n"))
}

fn redirect(gateway: &Gateway, request: &HttpRequest) -> Option<HttpResponse> {
    let host = request.headers.get(HOST)?.to_str().ok()?.split(':').next()?;
    let host = Hostname::parse(host).ok().filter(|host| gateway.dataplane.table().has_public_host(host))?;
    let path = request.uri.path_and_query().map(|path| path.as_str()).filter(|path| path.starts_with('/'));
    let mut response = text(StatusCode::PERMANENT_REDIRECT, "");
    response.headers_mut().insert(LOCATION, format!("https://{host}{}", path.unwrap_or("/")).parse().ok()?);
    Some(response)
}

/// `None` if the request names only IP addresses, `localhost`, or hosts among `allowed`. A web page can have its own
/// name resolve to this address, and so read it from a browser, but such a request still carries the page's name.
fn refuse_host(request: &HttpRequest, allowed: &[Hostname]) -> Option<HttpResponse> {
    let headers = request.headers.get_all(HOST).iter().map(|header| header.to_str().unwrap_or_default());
    let mut hosts = Vec::from_iter(headers);
    // HTTP/1.0 may leave the header out, which no browser does.
    if hosts.len() > 1 || (hosts.is_empty() && request.version != Version::HTTP_10) {
        return Some(text(StatusCode::BAD_REQUEST, "send one Host header, such as `Host: localhost`\n"));
    }
    hosts.extend(request.uri.authority().map(|authority| authority.as_str()));
    hosts.into_iter().find_map(|host| match host.parse() {
        Ok(HostPort { host: Host::Name(name), .. }) => {
            let name = name.trim_end_matches('.');
            let is_allowed = name == "localhost" || allowed.iter().any(|allowed| allowed.as_str() == name);
            let why = || format!("this address doesn't answer for that name; ask by IP address, or run the gateway with `--admin-host {name}`\n");
            (!is_allowed).then(|| text(StatusCode::FORBIDDEN, why()))
        }
        Ok(HostPort { host: Host::Ip(_) | Host::Scoped(_), .. }) => None,
        _ => Some(text(StatusCode::BAD_REQUEST, "the Host is neither a name nor an IP address\n")),
    })
}

/// Work that nobody waits for any more is skipped, so that abandoned requests can't pile up.
async fn beside_the_runtime(build: impl FnOnce() -> HttpResponse + Send + 'static) -> HttpResponse {
    let (reply, built) = tokio::sync::oneshot::channel();
    tokio::task::spawn_blocking(move || (!reply.is_closed()).then(|| drop(reply.send(build()))));
    built.await.unwrap_or_else(|_| http::internal_error())
}

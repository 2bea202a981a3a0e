//! The read-only admin address. It has a thread and a runtime of its own, to answer under load.

use std::io;
use std::sync::Arc;

use hyper::StatusCode;
use socket2::Socket;

use crate::gateway::Gateway;
use crate::http::{self, Request, Response};

pub fn spawn(socket: Socket, gateway: Arc<Gateway>) -> io::Result<()> {
    // Large answers are built one at a time beside the runtime, so that probes never wait for them.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(1)
        .thread_name("admin")
        .build()?;
    let listener = {
        let _inside = runtime.enter();
        tokio::net::TcpListener::from_std(socket.into())?
    };
    let serve = http::serve(listener, move |request| answer(gateway.clone(), request));
    std::thread::Builder::new().name("admin".to_owned()).spawn(move || runtime.block_on(serve))?;
    Ok(())
}

async fn answer(gateway: Arc<Gateway>, request: Request) -> Response {
    match request.uri.path() {
        "/healthz" => http::text(StatusCode::OK, "ok\n"),
        "/readyz" if gateway.is_ready() => http::text(StatusCode::OK, "ready\n"),
        "/readyz" => http::text(StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
        "/metrics" => match tokio::task::spawn_blocking(move || gateway.stats.render(|| ())).await {
            Ok(metrics) => http::respond(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", metrics),
            Err(_) => http::text(StatusCode::INTERNAL_SERVER_ERROR, "can't render the metrics\n"),
        },
        _ => http::text(StatusCode::NOT_FOUND, "not found; try /metrics, /healthz or /readyz\n"),
    }
}

//! A small HTTP server with limits of its own, for listeners that must not be held hostage.

mod server;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;

pub use self::server::Server;
use crate::sys::task::Task;

/// One more closes the oldest, so stalled clients can't keep a probe out.
const MAX_CONNECTIONS: usize = 64;
const MAX_HEAD_BYTES: usize = 16 * 1024;
const HEAD_DEADLINE: Duration = Duration::from_secs(5);
/// For a whole exchange; each connection carries one.
const DEADLINE: Duration = Duration::from_secs(30);
const LAST_ANSWERS: Duration = Duration::from_secs(2);
const ACCEPT_BACK_OFF: Duration = Duration::from_millis(50);

pub type Request = hyper::http::request::Parts;
pub type Response = hyper::Response<Full<Bytes>>;

/// Answers GET and HEAD with `handle`, and nothing else. After `stop` it finishes what it has accepted.
async fn serve<F>(
    listener: TcpListener,
    stop: impl Future,
    handle: impl Fn(Request) -> F + Send + Sync + 'static,
) where
    F: Future<Output = Response> + Send + 'static,
{
    let handle = Arc::new(handle);
    let mut open: VecDeque<Task> = VecDeque::new();
    let mut stop = std::pin::pin!(stop);
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = &mut stop => break,
        };
        let Ok((stream, _)) = accepted else {
            tokio::time::sleep(ACCEPT_BACK_OFF).await;
            continue;
        };
        open.retain(|task| !task.is_finished());
        if open.len() >= MAX_CONNECTIONS {
            open.pop_front();
        }
        let handle = handle.clone();
        let service = service_fn(move |request: hyper::Request<_>| {
            let answer = matches!(*request.method(), Method::GET | Method::HEAD)
                .then(|| handle(request.into_parts().0));
            async move {
                Ok::<_, Infallible>(match answer {
                    Some(answer) => answer.await,
                    None => text(StatusCode::METHOD_NOT_ALLOWED, "this address is read-only\n"),
                })
            }
        });
        let mut builder = http1::Builder::new();
        builder
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_DEADLINE)
            .max_buf_size(MAX_HEAD_BYTES)
            .keep_alive(false)
            .half_close(true);
        let exchange = builder.serve_connection(TokioIo::new(stream), service);
        open.push_back(tokio::spawn(async { drop(tokio::time::timeout(DEADLINE, exchange).await) }).into());
        // Lets this one be read before a flood behind it can push it out.
        tokio::task::yield_now().await;
    }
    drop(listener);
    let _ = tokio::time::timeout(LAST_ANSWERS, async {
        for task in &mut open {
            task.finished().await;
        }
    })
    .await;
}

pub fn respond(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

pub fn text(status: StatusCode, body: impl Into<Bytes>) -> Response {
    respond(status, "text/plain; charset=utf-8", body)
}

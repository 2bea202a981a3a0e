//! The limits on a server's connections, and the one exchange that each carries.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};

use super::incoming::{Incoming, past_header};
use super::message::{Request, Response, text};
use crate::model::Networks;
use crate::net::Acceptor;
use crate::sys::task::within;
use crate::telemetry::log::panic;

/// Enough for probes, scrapers and people, and few enough to come out of the spare descriptors.
pub const MAX_CONNECTIONS: usize = 64;
const MAX_HEAD_BYTES: usize = 16 * 1024;
const HEAD_DEADLINE: Duration = Duration::from_secs(5);
const EXCHANGE_DEADLINE: Duration = Duration::from_secs(30);
/// How long the answers that are under way get after a stop.
const LAST_ANSWERS: Duration = Duration::from_secs(2);

/// Answers GET and HEAD with `handle`, and nothing else. After `stop` it finishes what it has accepted.
pub async fn serve<F>(
    name: &'static str,
    incoming: Incoming,
    proxies: Networks,
    stop: impl Future,
    handle: impl Fn(Request) -> F + Send + Sync + 'static,
) where
    F: Future<Output = Response> + Send + 'static,
{
    let shared = Arc::new((handle, proxies));
    let connection = |stream, evictable| {
        let shared = shared.clone();
        async move {
            let _evictable = evictable;
            let (handle, proxies) = &*shared;
            let answer = |request: Request| async move {
                match request.method {
                    Method::GET | Method::HEAD => or_internal_error(async { handle(request).await }).await,
                    _ => text(StatusCode::METHOD_NOT_ALLOWED, "this address is read-only\n"),
                }
            };
            if let Ok(stream) = within(HEAD_DEADLINE, past_header(stream, proxies)).await {
                exchange(stream, answer).await;
            }
        }
    };
    let mut open = Acceptor::new(name, MAX_CONNECTIONS).run(|| incoming.next(), stop, connection).await;
    drop(incoming);
    let _ = tokio::time::timeout(LAST_ANSWERS, async { while open.join_next().await.is_some() {} }).await;
}

/// Answers one request, whose body is ignored, and closes.
pub async fn exchange<F: Future<Output = Response>>(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    answer: impl Fn(Request) -> F,
) {
    let service = service_fn(|request: hyper::Request<_>| {
        let response = answer(request.into_parts().0);
        async { Ok::<_, Infallible>(response.await) }
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_DEADLINE)
        .max_buf_size(MAX_HEAD_BYTES)
        .keep_alive(false)
        .half_close(true)
        .serve_connection(TokioIo::new(stream), service);
    let _ = tokio::time::timeout(EXCHANGE_DEADLINE, connection).await;
}

/// A panic while answering costs only this request.
async fn or_internal_error(answer: impl Future<Output = Response>) -> Response {
    let mut answer = std::pin::pin!(answer);
    let failed = || Poll::Ready(text(StatusCode::INTERNAL_SERVER_ERROR, "can't build the answer\n"));
    std::future::poll_fn(|context| panic::recover(|| answer.as_mut().poll(context)).unwrap_or_else(failed))
        .await
}

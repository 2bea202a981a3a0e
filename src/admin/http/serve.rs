//! The accept loop, and the limits on each connection.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};

use super::incoming::{Incoming, past_header};
use super::message::{Request, Response, text};
use crate::model::Networks;
use crate::sys::task::{Task, within};
use crate::telemetry::log::panic;

/// One more closes the oldest, so stalled clients can't keep a probe out.
const MAX_CONNECTIONS: usize = 64;
const MAX_HEAD_BYTES: usize = 16 * 1024;
const HEAD_DEADLINE: Duration = Duration::from_secs(5);
/// For a whole exchange; each connection carries one.
const DEADLINE: Duration = Duration::from_secs(30);
const LAST_ANSWERS: Duration = Duration::from_secs(2);
const ACCEPT_BACK_OFF: Duration = Duration::from_millis(50);

/// Answers GET and HEAD with `handle`, and nothing else. After `stop` it finishes what it has accepted.
pub async fn serve<F>(
    mut incoming: Incoming,
    proxies: Networks,
    stop: impl Future,
    handle: impl Fn(Request) -> F + Send + Sync + 'static,
) where
    F: Future<Output = Response> + Send + 'static,
{
    let (handle, proxies) = (Arc::new(handle), Arc::new(proxies));
    let mut open: VecDeque<Task> = VecDeque::new();
    let mut stop = std::pin::pin!(stop);
    loop {
        let accepted = tokio::select! {
            accepted = incoming.next() => accepted,
            _ = &mut stop => break,
        };
        let Ok(stream) = accepted else {
            tokio::time::sleep(ACCEPT_BACK_OFF).await;
            continue;
        };
        open.retain(|task| !task.is_finished());
        if open.len() >= MAX_CONNECTIONS {
            open.pop_front();
        }
        let handle = handle.clone();
        let service = service_fn(move |request: hyper::Request<_>| {
            let (handle, request) = (handle.clone(), request.into_parts().0);
            async move {
                Ok::<_, Infallible>(match request.method {
                    Method::GET | Method::HEAD => {
                        or_internal_error(async move { handle(request).await }).await
                    }
                    _ => text(StatusCode::METHOD_NOT_ALLOWED, "this address is read-only\n"),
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
        let proxies = proxies.clone();
        let exchange = async move {
            if let Ok(stream) = within(HEAD_DEADLINE, past_header(stream, &proxies)).await {
                let _ = builder.serve_connection(TokioIo::new(stream), service).await;
            }
        };
        open.push_back(tokio::spawn(async { drop(tokio::time::timeout(DEADLINE, exchange).await) }).into());
        // Lets this one be read before a flood behind it can push it out.
        tokio::task::yield_now().await;
    }
    drop(incoming);
    let _ = tokio::time::timeout(LAST_ANSWERS, async {
        for task in &mut open {
            task.finished().await;
        }
    })
    .await;
}

/// A panic while answering costs only this request.
async fn or_internal_error(answer: impl Future<Output = Response>) -> Response {
    let mut answer = std::pin::pin!(answer);
    let failed = || Poll::Ready(text(StatusCode::INTERNAL_SERVER_ERROR, "can't build the answer\n"));
    std::future::poll_fn(|context| panic::recover(|| answer.as_mut().poll(context)).unwrap_or_else(failed))
        .await
}

//! A small HTTP server with limits of its own, for listeners that must not be held hostage.

use std::convert::Infallible;
use std::io::{self, Cursor};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::Socket;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{oneshot, watch};

use crate::model::Networks;
use crate::net::Acceptor;
use crate::protocol::proxy;
use crate::sys::backlog::Backlog;
use crate::sys::task::within;
use crate::telemetry::log::panic;

/// Enough for probes, scrapers and people, and few enough to come out of the spare descriptors.
pub const MAX_CONNECTIONS: usize = 64;
const MAX_HEAD_BYTES: usize = 16 * 1024;
const HEAD_DEADLINE: Duration = Duration::from_secs(5);
const EXCHANGE_DEADLINE: Duration = Duration::from_secs(30);
/// How long the answers that are under way get after a stop.
const LAST_ANSWERS: Duration = Duration::from_secs(2);

pub type HttpRequest = hyper::http::request::Parts;
pub type HttpResponse = hyper::Response<Full<Bytes>>;

pub enum Source<Listener = Socket> {
    Listener(Listener),
    /// Connections that workers have accepted.
    Workers(Arc<Backlog>),
}

/// A listener with a thread and a runtime of its own, so that it answers under load.
pub struct Server {
    pub socket: Option<Socket>,
    /// The first message opens the server, and dropping the sender closes it.
    open: watch::Sender<()>,
    closed: oneshot::Receiver<()>,
}

impl Server {
    /// The server accepts nothing until [`Self::open`]. Peers among `proxies` may send a PROXY header first.
    pub fn spawn<F: Future<Output = HttpResponse> + Send + 'static>(
        name: &'static str,
        source: Source,
        proxies: Networks,
        handle: impl Fn(HttpRequest) -> F + Send + Sync + 'static,
    ) -> io::Result<Self> {
        // Large answers are built beside the runtime, so that probes never wait for them, and two
        // at a time at most, which bounds their memory.
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(2)
            .thread_name(name)
            // These threads only build answers, and the runtime catches their panics.
            .on_thread_start(panic::recover_on_this_thread)
            .build()?;
        let (source, socket) = match source {
            Source::Listener(socket) => {
                let _inside = runtime.enter();
                (Source::Listener(TcpListener::from_std(socket.try_clone()?.into())?), Some(socket))
            }
            Source::Workers(accepted) => (Source::Workers(accepted), None),
        };
        let (open, mut opened) = watch::channel(());
        let (done, closed) = oneshot::channel();
        let serving = async move {
            if opened.changed().await.is_ok() {
                serve(name, source, proxies, async { while opened.changed().await.is_ok() {} }, handle).await;
            }
            drop(done);
        };
        std::thread::Builder::new().name(name.to_owned()).spawn(move || runtime.block_on(serving))?;
        Ok(Self { socket, open, closed })
    }

    pub fn open(&self) {
        self.open.send_replace(());
    }

    /// Stops all from accepting, by dropping them, and waits for the answers that are under way.
    pub async fn close_all(servers: Vec<Self>) {
        let closing: Vec<_> = servers.into_iter().map(|server| server.closed).collect();
        for closed in closing {
            let _ = closed.await;
        }
    }
}

pub fn respond(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> HttpResponse {
    let mut response = HttpResponse::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

pub fn text(status: StatusCode, body: impl Into<Bytes>) -> HttpResponse {
    respond(status, "text/plain; charset=utf-8", body)
}

pub fn internal_error() -> HttpResponse {
    text(StatusCode::INTERNAL_SERVER_ERROR, "can't build the answer\n")
}

/// Answers one request, whose body is ignored, and closes.
pub async fn exchange<F: Future<Output = HttpResponse>>(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    answer: impl Fn(HttpRequest) -> F,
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

/// Answers GET and HEAD with `handle`, and nothing else. After `stop` it finishes what it has accepted.
async fn serve<F: Future<Output = HttpResponse> + Send + 'static>(
    name: &'static str,
    source: Source<TcpListener>,
    proxies: Networks,
    stop: impl Future,
    handle: impl Fn(HttpRequest) -> F + Send + Sync + 'static,
) {
    let accept = || async {
        match &source {
            Source::Listener(listener) => Ok(listener.accept().await?.0),
            Source::Workers(accepted) => TcpStream::from_std(accepted.pop().await),
        }
    };
    let shared = Arc::new((handle, proxies));
    let connection = |stream, evictable| {
        let shared = shared.clone();
        async move {
            let _evictable = evictable;
            let (handle, proxies) = &*shared;
            let answer = |request: HttpRequest| async move {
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
    let mut open = Acceptor::new(name, MAX_CONNECTIONS).run(accept, stop, connection).await;
    drop(source);
    let _ = tokio::time::timeout(LAST_ANSWERS, async { while open.join_next().await.is_some() {} }).await;
}

/// The stream from its request on, without a PROXY header. A broken header is left in, and so gets a 400.
async fn past_header(mut stream: TcpStream, from: &Networks) -> io::Result<impl AsyncRead + AsyncWrite> {
    let mut received = Vec::new();
    if from.contains(stream.peer_addr()?.ip().to_canonical()) {
        while stream.read_buf(&mut received).await? > 0 && matches!(proxy::read(&received), Ok(None)) {}
        if let Ok(Some((_, len))) = proxy::read(&received) {
            received.drain(..len);
        }
    }
    let (read, write) = stream.into_split();
    Ok(tokio::io::join(Cursor::new(received).chain(read), write))
}

/// A panic while answering costs only this request.
async fn or_internal_error(answer: impl Future<Output = HttpResponse>) -> HttpResponse {
    let mut answer = std::pin::pin!(answer);
    let failed = || Poll::Ready(internal_error());
    std::future::poll_fn(|context| panic::recover(|| answer.as_mut().poll(context)).unwrap_or_else(failed))
        .await
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    use super::*;
    use crate::telemetry::log::testing::in_child;
    use crate::telemetry::log::{self, Format, Level};

    async fn answer(request: HttpRequest) -> HttpResponse {
        match request.uri.path() {
            "/inline" => panic!("inline"),
            "/blocking" => tokio::task::spawn_blocking(|| panic!("blocking")).await.unwrap(),
            _ => text(StatusCode::OK, ""),
        }
    }

    #[test]
    fn a_panic_costs_only_its_request() {
        let (status, log) = in_child(|| {
            let _log = log::start(Level::Info, Format::Text).unwrap();
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            listener.set_nonblocking(true).unwrap();
            let address = listener.local_addr().unwrap();
            let source = Source::Listener(listener.into());
            let server = Server::spawn("admin", source, Networks::default(), answer).unwrap();
            server.open();
            for (path, code) in [("/inline", 500), ("/blocking", 500), ("/", 200)] {
                let mut client = TcpStream::connect(address).unwrap();
                let mut response = String::new();
                write!(client, "GET {path} HTTP/1.1\r\n\r\n").unwrap();
                client.read_to_string(&mut response).unwrap();
                assert!(response.starts_with(&format!("HTTP/1.1 {code}")), "{path}: {response}");
            }
        });
        assert_eq!(status, Some(0), "{log}");
        assert!(log.contains(r#"cause="inline""#) && log.contains(r#"cause="blocking""#), "{log}");
    }
}

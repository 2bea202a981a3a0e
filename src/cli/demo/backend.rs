//! Servers that answer anything with their own name.

use std::convert::Infallible;
use std::error::Error;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use crate::admin::http;
use crate::net::{Acceptor, tls};
use crate::pki::Authority;

const LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);
/// For each backend, and far more than a person who tries the demo opens.
const MAX_CONNECTIONS: usize = 1024;

pub fn spawn(
    name: &'static str,
    listener: TcpListener,
    authority: &Authority,
) -> Result<(), Box<dyn Error + Send + Sync>> {
    let host = if name == "apps" { "*.apps.example.com" } else { "shop.example.com" };
    let mut config = tls::server_config(authority, host, LIFETIME)?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    let acceptor = TlsAcceptor::from(Arc::new(config));
    accept(listener, move |stream| {
        let handshake = acceptor.accept(stream);
        async move {
            let stream = handshake.await?;
            let session = stream.get_ref().1;
            let sni = session.server_name().unwrap_or("none");
            let alpn = String::from_utf8_lossy(session.alpn_protocol().unwrap_or(b"none"));
            let greeting = format!("Hello from {name} (SNI {sni}, ALPN {alpn})\n");
            answer(stream, greeting).await
        }
    });
    Ok(())
}

pub fn spawn_plain(name: &'static str, listener: TcpListener) {
    accept(listener, move |stream| answer(stream, format!("Hello from {name}\n")));
}

fn accept<F: Future<Output = io::Result<()>> + Send + 'static>(
    listener: TcpListener,
    serve: impl Fn(TcpStream) -> F + Send + Sync + 'static,
) {
    tokio::spawn(async move {
        let handle = |(stream, _), _| {
            let served = serve(stream);
            async { drop(served.await) }
        };
        Acceptor::new("demo", MAX_CONNECTIONS)
            .run(|| listener.accept(), std::future::pending::<()>(), handle)
            .await
    });
}

async fn answer(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    greeting: String,
) -> io::Result<()> {
    let reply = greeting.clone();
    let service = service_fn(move |_| {
        std::future::ready(Ok::<_, Infallible>(http::text(StatusCode::OK, reply.clone())))
    });
    // Whatever was negotiated, the client may be a person at `openssl s_client`.
    let mut stream = BufReader::new(stream);
    let first = String::from_utf8_lossy(stream.fill_buf().await?).into_owned();
    if first.starts_with("PRI * HTTP/2.0") {
        http2::Builder::new(TokioExecutor::new())
            .serve_connection(TokioIo::new(stream), service)
            .await
            .map_err(io::Error::other)
    } else if first.contains(" HTTP/1.") {
        http1::Builder::new()
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), service)
            .await
            .map_err(io::Error::other)
    } else {
        stream.write_all(greeting.as_bytes()).await?;
        stream.shutdown().await?;
        // A close before the client's own goodbye has been read would reset the connection.
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.map(drop)
    }
}

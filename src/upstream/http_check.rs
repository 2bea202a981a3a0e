//! The request of an `http` or `https` health check.

use std::io;

use bytes::Bytes;
use http_body_util::Empty;
use hyper::Request;
use hyper::client::conn::http1;
use hyper::header::{CONNECTION, HOST, USER_AGENT};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::model::text::with_causes;

/// Bounds what an endpoint can make a check hold.
const MAX_HEAD_BYTES: usize = 64 * 1024;

/// Passes for a status from 200 to 399. The body isn't read.
pub async fn get(stream: impl AsyncRead + AsyncWrite + Unpin, host: &str, path: &str) -> io::Result<()> {
    let request = Request::get(path)
        .header(HOST, host)
        .header(USER_AGENT, concat!("snigate/", env!("CARGO_PKG_VERSION")))
        .header(CONNECTION, "close")
        .body(Empty::<Bytes>::new())
        .map_err(io::Error::other)?;
    let failed = |error: hyper::Error| {
        io::Error::other(format!("GET {path} got no HTTP answer: {}", with_causes(&error)))
    };
    let mut builder = http1::Builder::new();
    builder.max_buf_size(MAX_HEAD_BYTES).title_case_headers(true);
    let (mut sender, connection) = builder.handshake(TokioIo::new(stream)).await.map_err(failed)?;
    let status = async { sender.send_request(request).await.map(|response| response.status()) };
    match tokio::join!(status, connection).0.map_err(failed)? {
        status if status.is_success() || status.is_redirection() => Ok(()),
        status => Err(io::Error::other(format!("GET {path} answered {status}"))),
    }
}

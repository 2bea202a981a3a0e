//! The request of an `http` or `https` check, and the reading of its answer.
//!
//! Only the status counts. An HTTP library would also refuse answers for faults in their headers, which small
//! health responders have and which HAProxy's checks let pass.

use std::io;

use hyper::StatusCode;
use tokio::io::{
    AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader,
};

/// Bounds what an endpoint can make a check hold.
const MAX_HEAD_BYTES: u64 = 64 * 1024;

/// Passes for a status from 200 to 399. The body isn't read.
pub async fn run(mut stream: impl AsyncRead + AsyncWrite + Unpin, host: &str, path: &str) -> io::Result<()> {
    let version = env!("CARGO_PKG_VERSION");
    let request = format!(
        "GET {path} HTTP/1.1\r\nHost: {host}\r\nUser-Agent: snigate/{version}\r\nConnection: close\r\n\r\n"
    );
    // A responder may answer and close without reading the request, so only the read says whether the check failed.
    let _ = stream.write_all(request.as_bytes()).await;
    let _ = stream.flush().await;
    let status = final_status(BufReader::new((&mut stream).take(MAX_HEAD_BYTES))).await;
    let _ = stream.shutdown().await;
    match status.map_err(|error| io::Error::other(format!("GET {path} got no HTTP answer: {error}")))? {
        status if status.is_success() || status.is_redirection() => Ok(()),
        status => Err(io::Error::other(format!("GET {path} answered {status}"))),
    }
}

/// Reads to the end of the first head that isn't an interim one.
async fn final_status(mut answer: impl AsyncBufRead + Unpin) -> io::Result<StatusCode> {
    let mut status: Option<StatusCode> = None;
    loop {
        let mut line = Vec::new();
        answer.read_until(b'\n', &mut line).await?;
        if !line.ends_with(b"\n") {
            return Err(io::Error::other("its head is cut short, or longer than 64 KiB"));
        }
        let is_blank = matches!(&line[..], b"\n" | b"\r\n");
        status = match (status, is_blank) {
            (None, false) => Some(status_of(&line).ok_or_else(|| io::Error::other("it has no status line"))?),
            (Some(status), true)
                if !status.is_informational() || status == StatusCode::SWITCHING_PROTOCOLS =>
            {
                return Ok(status);
            }
            (_, true) => None,
            (status, false) => status,
        };
    }
}

fn status_of(line: &[u8]) -> Option<StatusCode> {
    let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    words.next().filter(|version| version.starts_with(b"HTTP/") || version.starts_with(b"RTSP/"))?;
    StatusCode::from_bytes(words.next()?).ok()
}

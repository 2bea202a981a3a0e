//! The request of an `http` or `https` check, and the reading of its answer.
//!
//! Only the status counts, and the start of the body where text is expected. An HTTP library would also refuse answers for faults in their headers, which small
//! health responders have and which HAProxy's checks let pass.

use std::io;

use hyper::StatusCode;
use tokio::io::{
    AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader,
};

use crate::model::{HealthCheck, Shown};

/// Bounds what an endpoint can make a check hold.
const MAX_HEAD_BYTES: u64 = 64 * 1024;
/// `expect` looks at this much of a body.
const MAX_BODY_BYTES: usize = 16 * 1024;

#[derive(Clone, Copy)]
struct Head {
    status: StatusCode,
    length: Option<u64>,
    is_chunked: bool,
}

/// Passes for a status from 200 to 399. The body is read only for `expect`.
pub async fn run(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    host: &str,
    check: &HealthCheck,
) -> io::Result<()> {
    let path = &check.path;
    let version = env!("CARGO_PKG_VERSION");
    let request = format!(
        "GET {path} HTTP/1.1\r\nHost: {host}\r\nUser-Agent: snigate/{version}\r\nConnection: close\r\n\r\n"
    );
    // A responder may answer and close without reading the request, so only the read says whether the check failed.
    let _ = stream.write_all(request.as_bytes()).await;
    let _ = stream.flush().await;
    let verdict = judge(BufReader::new(&mut stream), check.expect.as_deref()).await;
    let _ = stream.shutdown().await;
    verdict.map_err(|fault| io::Error::other(format!("GET {path} {fault}")))
}

async fn judge(mut answer: impl AsyncBufRead + Unpin, expected: Option<&str>) -> Result<(), String> {
    let head = final_head((&mut answer).take(MAX_HEAD_BYTES)).await;
    let head @ Head { status, .. } = head.map_err(|error| format!("got no HTTP answer: {error}"))?;
    if !status.is_success() && !status.is_redirection() {
        return Err(format!("answered {status}"));
    }
    let Some(text) = expected else { return Ok(()) };
    // A body that breaks off, as one does when TLS is closed without notice, is judged as far as it came.
    match body_holds(answer, head, text.as_bytes()).await {
        Ok(true) => Ok(()),
        _ => Err(format!("answered {status}, but the first 16 KiB of its body lack `{}`", Shown(text))),
    }
}

/// Reads to the end of the first head that isn't an interim one.
async fn final_head(mut answer: impl AsyncBufRead + Unpin) -> io::Result<Head> {
    let mut head: Option<Head> = None;
    loop {
        let mut line = Vec::new();
        answer.read_until(b'\n', &mut line).await?;
        if !line.ends_with(b"\n") {
            return Err(io::Error::other("its head is cut short, or longer than 64 KiB"));
        }
        let is_blank = matches!(&line[..], b"\n" | b"\r\n");
        head = match (head, is_blank) {
            (None, false) => {
                let status = status_of(&line).ok_or_else(|| io::Error::other("it has no status line"))?;
                Some(Head { status, length: None, is_chunked: false })
            }
            (Some(head), true)
                if !head.status.is_informational() || head.status == StatusCode::SWITCHING_PROTOCOLS =>
            {
                return Ok(head);
            }
            (_, true) => None,
            (Some(head), false) => {
                Some(match String::from_utf8_lossy(&line).to_ascii_lowercase().split_once(':') {
                    Some(("content-length", value)) => Head { length: value.trim().parse().ok(), ..head },
                    Some(("transfer-encoding", value)) => {
                        Head { is_chunked: value.contains("chunked"), ..head }
                    }
                    _ => head,
                })
            }
        };
    }
}

/// Reads no further than it takes to tell, so an endless body passes as soon as it has the text.
async fn body_holds(mut answer: impl AsyncBufRead + Unpin, head: Head, text: &[u8]) -> io::Result<bool> {
    let mut body = Vec::new();
    let mut left = match head.status {
        StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED => return Ok(false),
        _ if head.is_chunked => 0,
        _ => head.length.unwrap_or(u64::MAX),
    };
    while body.len() < MAX_BODY_BYTES {
        if left == 0 && head.is_chunked {
            left = chunk_size(&mut answer).await?;
        }
        let room = left.min((MAX_BODY_BYTES - body.len()) as u64);
        let searched = body.len().saturating_sub(text.len());
        match (&mut answer).take(room).read_buf(&mut body).await? {
            0 => break,
            _ if body[searched..].windows(text.len()).any(|window| window == text) => return Ok(true),
            read => left -= read as u64,
        }
    }
    Ok(false)
}

/// Zero for the last chunk, and for one that is malformed.
async fn chunk_size(answer: impl AsyncBufRead + Unpin) -> io::Result<u64> {
    let mut answer = answer.take(MAX_HEAD_BYTES);
    let mut line = Vec::new();
    // The line end of the chunk before comes first.
    while line.trim_ascii().is_empty() && answer.read_until(b'\n', &mut line).await? > 0 {}
    let digits = String::from_utf8_lossy(&line);
    Ok(u64::from_str_radix(digits.split(';').next().unwrap_or_default().trim(), 16).unwrap_or(0))
}

fn status_of(line: &[u8]) -> Option<StatusCode> {
    let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    words.next().filter(|version| version.starts_with(b"HTTP/") || version.starts_with(b"RTSP/"))?;
    StatusCode::from_bytes(words.next()?).ok()
}

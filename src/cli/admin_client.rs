//! Asks a running gateway, over HTTP.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use hyper::StatusCode;
use serde::de::DeserializeOwned;

use super::output::{CommandError, CommandResult};
use crate::model::{ListenAddr, Shown};

pub const DEFAULT_ADMIN: &str = "127.0.0.1:9901";
pub const PATIENCE: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// The gateway sends a handful of headers.
const MAX_HEADERS: usize = 64;

/// The keys and values of a query.
pub type Pairs = [(&'static str, String)];

#[derive(Clone, Copy, clap::Args)]
pub struct AdminFlag {
    /// The gateway's admin address
    #[arg(long, env = "SNIGATE_ADMIN", value_name = "ADDR", default_value = DEFAULT_ADMIN)]
    pub admin: ListenAddr,
}

#[derive(Debug, thiserror::Error)]
pub enum AskError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the answer is not snigate's, or is that of another version")]
    Foreign,
    #[error("it answers {}: {}", .0.as_u16(), Shown(.1))]
    Refused(StatusCode, String),
}

impl AskError {
    /// Whether the gateway has said to ask again.
    pub fn is_for_now(&self) -> bool {
        matches!(self, Self::Refused(StatusCode::SERVICE_UNAVAILABLE, _))
    }
}

/// Asks until an answer or an error that won't pass, for `patience` at most. `ask` gets the time that is left.
pub fn retry<T>(
    patience: Duration,
    will_pass: impl Fn(&AskError) -> bool,
    mut ask: impl FnMut(Duration) -> Result<T, AskError>,
) -> Result<T, AskError> {
    let started = Instant::now();
    let left = || patience.saturating_sub(started.elapsed());
    loop {
        match ask(left().max(RETRY_PAUSE)) {
            Err(error) if will_pass(&error) && left() > 2 * RETRY_PAUSE => std::thread::sleep(RETRY_PAUSE),
            result => return result,
        }
    }
}

impl AdminFlag {
    pub fn address(self) -> SocketAddr {
        self.admin.local_target()
    }

    /// The JSON at `path`.
    pub fn get<T: DeserializeOwned>(self, path: &str, query: &Pairs) -> CommandResult<T> {
        retry(PATIENCE, AskError::is_for_now, |_| self.ask(path, query, PATIENCE))
            .map_err(|error| self.failure(path, error))
    }

    /// Asks once. `within` is the time for connecting, and for each read.
    pub fn ask<T: DeserializeOwned>(
        self,
        path: &str,
        query: &Pairs,
        within: Duration,
    ) -> Result<T, AskError> {
        let stream = TcpStream::connect_timeout(&self.address(), within)?;
        stream.set_read_timeout(Some(within))?;
        exchange(stream, "GET", &self.address().to_string(), path, query)
    }

    pub fn failure(self, path: &str, error: AskError) -> CommandError {
        let help = match error {
            AskError::Refused(StatusCode::BAD_REQUEST, _) => "correct the arguments",
            AskError::Refused(StatusCode::NOT_FOUND, _) => "upgrade the gateway to this version",
            _ => "check that the gateway is running, and give its `--admin` address",
        };
        let what = if path == "/drained" { "drain's progress" } else { path.trim_start_matches('/') };
        CommandError::new(format!("can't get the {what} from {}: {error}", self.address()), help)
    }
}

/// One request, and the JSON of its answer.
pub fn exchange<T: DeserializeOwned>(
    mut stream: impl Read + Write,
    method: &str,
    host: &str,
    path: &str,
    query: &Pairs,
) -> Result<T, AskError> {
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
    stream.write_all(format!("{method} {path}?{query} HTTP/1.0\r\nHost: {host}\r\n\r\n").as_bytes())?;
    let mut received = Vec::new();
    stream.read_to_end(&mut received).map_err(|error| match error.kind() {
        // A read that times out gives `WouldBlock`.
        io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
        _ => error,
    })?;
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut response = httparse::Response::new(&mut headers);
    let body = match response.parse(&received).map_err(|_| AskError::Foreign)? {
        httparse::Status::Complete(head_len) => &received[head_len..],
        httparse::Status::Partial => return Err(io::Error::other("it closed without an answer").into()),
    };
    match response.code.and_then(|code| StatusCode::from_u16(code).ok()).ok_or(AskError::Foreign)? {
        StatusCode::OK => serde_json::from_slice(body).map_err(|_| AskError::Foreign),
        status => Err(AskError::Refused(status, String::from_utf8_lossy(body).trim().to_owned())),
    }
}

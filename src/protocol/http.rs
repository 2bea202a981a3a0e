//! The head of a plain HTTP request, and the few answers that the gateway gives itself.

use std::net::{Ipv4Addr, Ipv6Addr};

use hyper::StatusCode;
use hyper::http::uri::{Authority, Uri};

use super::hello::HelloError::{self, BadRequest, HeadTooLarge};
use crate::model::Hostname;

/// The same limit as for a TLS hello.
const MAX_HEAD: usize = 64 * 1024;
/// What most servers take, with room for what proxies add.
const MAX_HEADERS: usize = 128;
pub const CHALLENGE_PATH: &str = "/.well-known/acme-challenge/";
const NOT_HTTP: HelloError = BadRequest("this is not a well-formed HTTP/1 request");

#[derive(Debug, PartialEq)]
pub struct Request {
    /// `None` where the Host is an address, for which a browser sends no SNI either.
    pub name: Option<Hostname>,
    /// The host as a URL writes it.
    pub host: String,
    pub port: Option<u16>,
    /// The path with its query.
    pub path: String,
    /// A HEAD request gets no body.
    pub wants_body: bool,
}

/// Reads a head that arrives in any number of pieces.
#[derive(Default)]
pub struct HeadReader {
    /// How much of the input has been looked at.
    seen: usize,
}

impl HeadReader {
    /// Takes all that the client has sent so far. `None` asks for more.
    pub fn read(&mut self, received: &[u8]) -> Result<Option<Request>, HelloError> {
        let head = &received[..received.len().min(MAX_HEAD)];
        let seen = std::mem::replace(&mut self.seen, head.len());
        match head.first() {
            Some(22) => return Err(BadRequest("this is a TLS hello, on an address for plain HTTP")),
            // This includes empty lines, of which the parser would skip any number.
            Some(byte) if !byte.is_ascii_graphic() => return Err(NOT_HTTP),
            _ => {}
        }
        // Only whole lines are judged, so that the verdict is the same however they arrive. Their number is
        // bounded, and with it how often the parser starts again.
        let lines = match head[seen..].iter().rposition(|&byte| byte == b'\n') {
            _ if head.len() == MAX_HEAD => head,
            Some(end) => &head[..=seen + end],
            None => return Ok(None),
        };
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut parsed = httparse::Request::new(&mut headers);
        match parsed.parse(lines) {
            Ok(httparse::Status::Complete(_)) => Request::judge(&parsed).map(Some),
            Ok(httparse::Status::Partial) if head.len() < MAX_HEAD => Ok(None),
            Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => Err(HeadTooLarge),
            Err(_) => Err(NOT_HTTP),
        }
    }
}

impl Request {
    /// Refuses whatever a backend could take for another host than the gateway does.
    fn judge(parsed: &httparse::Request<'_, '_>) -> Result<Self, HelloError> {
        let mut hosts = parsed.headers.iter().filter(|header| header.name.eq_ignore_ascii_case("host"));
        let (Some(header), None) = (hosts.next(), hosts.next()) else {
            return Err(BadRequest("the request doesn't have exactly one Host"));
        };
        let origin = Authority::try_from(header.value).ok().as_ref().and_then(HostAndPort::of);
        let origin = origin.ok_or(BadRequest("the request's Host is not a host name"))?;
        let path = match parsed.path.unwrap_or_default() {
            _ if parsed.method == Some("CONNECT") => {
                return Err(BadRequest("the request is a CONNECT, which names another host"));
            }
            path if path.starts_with('/') => path.to_owned(),
            "*" => "/".to_owned(),
            target => {
                let has_origin = |uri: &Uri| {
                    uri.scheme_str() == Some("http")
                        && uri.authority().and_then(HostAndPort::of).as_ref() == Some(&origin)
                };
                let uri = target.parse().ok().filter(has_origin);
                let uri = uri.ok_or(BadRequest("the request's target disagrees with its Host"))?;
                uri.path().to_owned() + &uri.query().map(|query| format!("?{query}")).unwrap_or_default()
            }
        };
        let HostAndPort { name, host, port } = origin;
        Ok(Self { name, host, port, path, wants_body: parsed.method != Some("HEAD") })
    }

    /// The token, if this asks for the answer to an ACME challenge.
    pub fn challenge(&self) -> Option<&str> {
        self.path.strip_prefix(CHALLENGE_PATH)?.split('?').next()
    }

    /// The response that sends the client to HTTPS at `port`, or else at 443.
    pub fn redirect(&self, port: Option<u16>) -> Vec<u8> {
        let port = port.filter(|port| *port != 443).map(|port| format!(":{port}")).unwrap_or_default();
        let location = format!("Location: https://{}{port}{}\r\n", self.host, self.path);
        response(StatusCode::PERMANENT_REDIRECT, &location, "", false)
    }

    pub fn answer(&self, status: StatusCode, text: &str) -> Vec<u8> {
        response(status, "", text, self.wants_body)
    }
}

/// The response to a head that is refused.
pub fn refusal(error: HelloError) -> Vec<u8> {
    let status = match error {
        HeadTooLarge => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
        _ => StatusCode::BAD_REQUEST,
    };
    response(status, "", &format!("{}\n", error.reason()), true)
}

fn response(status: StatusCode, headers: &str, text: &str, has_body: bool) -> Vec<u8> {
    let len = text.len();
    let body = if has_body { text } else { "" };
    format!("HTTP/1.1 {status}\r\n{headers}Content-Type: text/plain; charset=utf-8\r\nContent-Length: {len}\r\nConnection: close\r\n\r\n{body}").into_bytes()
}

/// A host and a port, in the form in which they compare.
#[derive(PartialEq)]
struct HostAndPort {
    name: Option<Hostname>,
    host: String,
    /// `None` for 80.
    port: Option<u16>,
}

impl HostAndPort {
    fn of(authority: &Authority) -> Option<Self> {
        let host = authority.host();
        // This also refuses a user's name before the host.
        let port = match authority.as_str().strip_prefix(host)? {
            "" | ":" => None,
            // Rust would read a sign, and a backend might not.
            port if port.contains('+') => return None,
            port => Some(port.strip_prefix(':')?.parse().ok()?).filter(|port| *port != 80),
        };
        let bracketed = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        if bracketed.map_or(host.parse::<Ipv4Addr>().is_ok(), |inner| inner.parse::<Ipv6Addr>().is_ok()) {
            return Some(Self { name: None, host: host.to_ascii_lowercase(), port });
        }
        let is_plain = host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
        let name = Hostname::from_wire(host.as_bytes()).ok().filter(|_| is_plain)?;
        Some(Self { host: name.to_string(), name: Some(name), port })
    }
}

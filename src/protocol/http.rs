//! The head of a plain HTTP request, and the few answers that the gateway gives itself.

use std::borrow::Cow;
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
/// What a server may take for a dot, a slash or the end of a path.
const MISLEADING: [&str; 6] = ["\\", "#", "%2e", "%2f", "%5c", "%00"];
/// Other ways to write those: an escape whose own characters are escaped, IIS's `%u002e`, and overlong UTF-8.
const DISGUISES: [&str; 9] = ["%25", "%%", "%0%", "%2%", "%5%", "%u00", "%c0", "%c1", "%e0%80"];
const NOT_HTTP: HelloError = BadRequest("this is not a well-formed HTTP/1 request");

#[derive(Debug, PartialEq)]
pub struct Request {
    /// `None` where there is no Host, or it is an address, for which a browser sends no SNI either.
    pub name: Option<Hostname>,
    /// The host as a URL writes it. HTTP/1.0 needs none.
    pub host: Option<String>,
    pub port: Option<u16>,
    /// The path with its query, in ASCII.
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
        let lines = with_ascii_target(lines);
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut parsed = httparse::Request::new(&mut headers);
        match parsed.parse(&lines) {
            Ok(httparse::Status::Complete(_)) => Request::judge(&parsed).map(Some),
            Ok(httparse::Status::Partial) if head.len() < MAX_HEAD => Ok(None),
            Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => Err(HeadTooLarge),
            Err(_) => Err(NOT_HTTP),
        }
    }
}

/// The parser takes only UTF-8 in a target, while old clients write other encodings there, and servers take them.
/// This copy is only judged: the backend gets the client's own bytes.
fn with_ascii_target(head: &[u8]) -> Cow<'_, [u8]> {
    let mut words = head.split_inclusive(|byte| b" \n".contains(byte));
    let (Some(method), Some(target)) = (words.next(), words.next().filter(|target| !target.is_ascii()))
    else {
        return head.into();
    };
    let mut copy = method.to_vec();
    for &byte in target {
        if byte.is_ascii() { copy.push(byte) } else { copy.extend(format!("%{byte:02X}").bytes()) }
    }
    copy.extend(&head[method.len() + target.len()..]);
    copy.into()
}

impl Request {
    /// Refuses whatever a backend could take for another host than the gateway does.
    fn judge(parsed: &httparse::Request<'_, '_>) -> Result<Self, HelloError> {
        let mut hosts = parsed.headers.iter().filter(|header| header.name.eq_ignore_ascii_case("host"));
        let mut origin = match (hosts.next(), hosts.next()) {
            (Some(header), None) => {
                let origin = Authority::try_from(header.value).ok().as_ref().and_then(HostAndPort::of);
                Some(origin.ok_or(BadRequest("the request's Host is not a host name"))?)
            }
            (None, _) if parsed.version == Some(0) => None,
            _ => return Err(BadRequest("the request doesn't have exactly one Host")),
        };
        let path = match parsed.path.unwrap_or_default() {
            _ if parsed.method == Some("CONNECT") => {
                return Err(BadRequest("the request is a CONNECT, which names another host"));
            }
            path if path.starts_with('/') => path.to_owned(),
            "*" => "/".to_owned(),
            target => {
                let disagrees = BadRequest("the request's target disagrees with its Host");
                let uri = target
                    .parse()
                    .ok()
                    .filter(|uri: &Uri| uri.scheme_str() == Some("http"))
                    .ok_or(disagrees)?;
                let named = uri.authority().and_then(HostAndPort::of).ok_or(disagrees)?;
                // Without a Host, a backend goes by the target's.
                if origin.is_some_and(|origin| origin != named) {
                    return Err(disagrees);
                }
                origin = Some(named);
                // The parser's own path ends at a `#`, and a backend's may not.
                let after_scheme = target.split_once("//").map_or("", |(_, rest)| rest);
                let path = after_scheme.find(['/', '?', '#']).map_or("", |at| &after_scheme[at..]);
                format!("/{}", path.strip_prefix('/').unwrap_or(path))
            }
        };
        let (name, host, port) = origin.map_or((None, None, None), |it| (it.name, Some(it.host), it.port));
        Ok(Self { name, host, port, path, wants_body: parsed.method != Some("HEAD") })
    }

    /// The token, if this asks for the answer to an ACME challenge.
    pub fn challenge(&self) -> Option<&str> {
        self.path.strip_prefix(CHALLENGE_PATH)?.split('?').next()
    }

    /// Whether its path starts with one of `prefixes`, however a backend reads it.
    pub fn is_below(&self, prefixes: &[Box<str>]) -> bool {
        let path = self.path.split('?').next().unwrap_or_default();
        is_plain_path(path) && prefixes.iter().any(|prefix| path.starts_with(&**prefix))
    }

    /// The response that sends the client to HTTPS at `port`, or else at 443.
    pub fn redirect(&self, port: Option<u16>) -> Result<Vec<u8>, HelloError> {
        let host = self.host.as_ref().ok_or(BadRequest("the request has no Host to be redirected to"))?;
        let port = port.filter(|port| *port != 443).map(|port| format!(":{port}")).unwrap_or_default();
        let location = format!("Location: https://{host}{port}{}\r\n", self.path);
        Ok(response(StatusCode::PERMANENT_REDIRECT, &location, "", false))
    }

    pub fn answer(&self, status: StatusCode, text: &str) -> Vec<u8> {
        response(status, "", text, self.wants_body)
    }
}

/// False if a server could take some part of the path for a step up or for a slash. Some decode it twice, and some
/// ignore what follows a semicolon in a segment.
pub fn is_plain_path(path: &str) -> bool {
    let path = path.to_ascii_lowercase().replace("%25", "%");
    let is_dots = |segment: &str| matches!(segment.split([';', '%']).next(), Some("." | ".."));
    !MISLEADING.iter().chain(&DISGUISES).any(|part| path.contains(part)) && !path.split('/').any(is_dots)
}

/// A request that has to be the only one that its backend gets.
#[derive(Debug, PartialEq)]
pub struct SoleRequest {
    /// Its head, and as much of its body as has come.
    pub bytes: Vec<u8>,
    /// How much of its body is still to come.
    pub body_left: u64,
    /// The client has already sent more than this request.
    pub is_followed: bool,
}

impl SoleRequest {
    /// `received` starts with a head that [`HeadReader`] has taken. The head is written anew, so that no backend can see
    /// it end elsewhere. It asks the backend to close, which tells the client to send its next request on a new connection.
    pub fn new(received: &[u8]) -> Result<Self, HelloError> {
        let received = with_ascii_target(received);
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut parsed = httparse::Request::new(&mut headers);
        let Ok(httparse::Status::Complete(head_len)) = parsed.parse(&received) else { return Err(NOT_HTTP) };
        let (Some(method), Some(target), Some(minor)) = (parsed.method, parsed.path, parsed.version) else {
            return Err(NOT_HTTP);
        };
        let mut bytes = format!("{method} {target} HTTP/1.{minor}\r\n").into_bytes();
        let mut length = None;
        for header in parsed.headers.iter() {
            // Some servers take an underscore in a header's name for a hyphen.
            match &*header.name.to_ascii_lowercase().replace('_', "-") {
                "connection" | "keep-alive" | "upgrade" => {}
                "transfer-encoding" => return Err(HelloError::LengthRequired),
                "content-length" => {
                    let is_plain =
                        length.is_none() && !header.name.contains('_') && !header.value.starts_with(b"+");
                    let number = str::from_utf8(header.value).ok().and_then(|text| text.parse::<u64>().ok());
                    let bad = BadRequest("the request doesn't have one plain Content-Length");
                    length = Some(number.filter(|_| is_plain).ok_or(bad)?);
                }
                _ => bytes.extend([header.name.as_bytes(), b": ", header.value, b"\r\n"].concat()),
            }
        }
        // A server might read a leading zero as the start of an octal number.
        bytes
            .extend(length.map(|length| format!("Content-Length: {length}\r\n")).unwrap_or_default().bytes());
        bytes.extend(b"Connection: close\r\n\r\n");
        let length = length.unwrap_or(0);
        let rest = &received[head_len..];
        let body = &rest[..length.min(rest.len() as u64) as usize];
        bytes.extend(body);
        Ok(Self { bytes, body_left: length - body.len() as u64, is_followed: body.len() < rest.len() })
    }
}

/// The response to a head that is refused.
pub fn refusal(error: HelloError) -> Vec<u8> {
    let status = match error {
        HeadTooLarge => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
        HelloError::LengthRequired => StatusCode::LENGTH_REQUIRED,
        _ => StatusCode::BAD_REQUEST,
    };
    response(status, "", &format!("{}\n", error.reason()), true)
}

/// It has no body, so it suits any method.
pub fn bare_answer(status: StatusCode) -> Vec<u8> {
    response(status, "", "", false)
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

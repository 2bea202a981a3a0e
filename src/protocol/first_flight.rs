//! All that a client may send before it is routed: a PROXY header, PostgreSQL's preamble, and the hello or a
//! request's head.

use serde::{Deserialize, Serialize};

use super::hello::{Hello, HelloError};
use super::http::{HeadReader, Request};
use super::postgres;
use super::proxy::{self, Addresses};
use super::records::HelloReader;

/// Reads a first flight that arrives in any number of pieces.
///
/// It passes to the next process in an upgrade, where the readers start again from the bytes.
#[derive(Serialize, Deserialize)]
pub struct FirstFlight {
    stage: Stage,
    after_header: Stage,
    /// The bytes of the current stage, and any after them.
    #[serde(with = "crate::model::base64")]
    received: Vec<u8>,
    #[serde(skip)]
    reader: HelloReader,
    #[serde(skip)]
    head: HeadReader,
    ssl_requested: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Stage {
    ProxyHeader,
    Preamble { gss_declined: bool },
    Hello,
    Head,
}

/// What a connection speaks, as far as the gateway can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tls,
    Http,
    /// Whatever `nonTls` takes.
    Tcp,
    Quic,
}

#[derive(Debug, PartialEq)]
pub enum Part {
    /// `None` where the header names no client, as for a balancer's own health check.
    ProxyHeader(Option<Addresses>),
    /// The client waits for this answer.
    Answer(&'static [u8]),
    Hello(Hello),
    Request(Request),
}

impl FirstFlight {
    pub fn new(needs_proxy_header: bool, takes_postgres: bool) -> Self {
        Self::with(
            needs_proxy_header,
            if takes_postgres { Stage::Preamble { gss_declined: false } } else { Stage::Hello },
        )
    }

    /// For a plain HTTP request.
    pub fn http(needs_proxy_header: bool) -> Self {
        Self::with(needs_proxy_header, Stage::Head)
    }

    /// One that has been read whole before, and is to be read again from `bytes`.
    pub fn again(protocol: Protocol, bytes: &[u8], ssl_requested: bool) -> Self {
        let stage = if protocol == Protocol::Http { Stage::Head } else { Stage::Hello };
        Self { received: bytes.to_vec(), ssl_requested, ..Self::with(false, stage) }
    }

    /// A copy whose readers start again.
    pub fn restarted(&self) -> Self {
        Self {
            stage: self.stage,
            received: self.received.clone(),
            ssl_requested: self.ssl_requested,
            ..Self::with(false, self.after_header)
        }
    }

    pub fn awaits_proxy_header(&self) -> bool {
        self.stage == Stage::ProxyHeader
    }

    fn with(needs_proxy_header: bool, after_header: Stage) -> Self {
        Self {
            stage: if needs_proxy_header { Stage::ProxyHeader } else { after_header },
            after_header,
            received: Vec::new(),
            reader: HelloReader::default(),
            head: HeadReader::default(),
            ssl_requested: false,
        }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.received.extend_from_slice(bytes);
    }

    /// The next whole part. `None` asks for more bytes.
    pub fn next_part(&mut self) -> Result<Option<Part>, HelloError> {
        let (part, len, next) = match self.stage {
            _ if self.received.is_empty() => return Ok(None),
            Stage::ProxyHeader => {
                let Some((addresses, len)) = proxy::read(&self.received)? else { return Ok(None) };
                (Part::ProxyHeader(addresses), len, self.after_header)
            }
            Stage::Preamble { gss_declined } if postgres::starts_request(&self.received) => {
                match postgres::read(&self.received)? {
                    None => return Ok(None),
                    Some(postgres::Request::Gss) if gss_declined => return Err(HelloError::PlainPostgres),
                    Some(postgres::Request::Gss) => (
                        Part::Answer(postgres::NO),
                        postgres::REQUEST_LEN,
                        Stage::Preamble { gss_declined: true },
                    ),
                    Some(postgres::Request::Ssl) => {
                        self.ssl_requested = true;
                        (Part::Answer(postgres::YES), postgres::REQUEST_LEN, Stage::Hello)
                    }
                }
            }
            Stage::Head => return Ok(self.head.read(&self.received)?.map(Part::Request)),
            Stage::Preamble { .. } | Stage::Hello => {
                return Ok(self.reader.read(&self.received)?.map(Part::Hello));
            }
        };
        self.received.drain(..len);
        self.stage = next;
        Ok(Some(part))
    }

    /// What is wrong if the client ends here. `None` between parts, where probes end.
    pub fn cut_short(&self) -> Option<HelloError> {
        match self.stage {
            _ if self.received.is_empty() => None,
            Stage::ProxyHeader => {
                Some(HelloError::BadProxyHeader("the peer closed in the middle of its PROXY header"))
            }
            Stage::Head => Some(HelloError::Malformed("the client closed in the middle of its request")),
            _ => Some(HelloError::Malformed("the client closed in the middle of its hello")),
        }
    }

    /// Whether the client began with an SSLRequest, which the backend then needs too.
    pub fn ssl_requested(&self) -> bool {
        self.ssl_requested
    }

    pub fn is_only_hello(&self) -> bool {
        self.reader.is_only_hello()
    }

    /// The hello's bytes, and any that followed.
    pub fn take_bytes(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.received)
    }

    /// The memory that this holds.
    pub fn held(&self) -> usize {
        self.received.capacity() + self.reader.held()
    }

    /// Whether the client has sent nothing of its own.
    pub fn is_silent(&self) -> bool {
        self.stage == self.after_header && self.received.is_empty()
    }

    /// Whether what was refused as a hello is another protocol, or `None` if it takes more bytes to tell. TLS that
    /// is broken or unusual is not, since a lenient server might still find a hello in it.
    pub fn is_other_protocol(&self) -> Option<bool> {
        match self.received[..] {
            _ if self.stage != self.after_header => Some(false),
            // The kinds of record, and the hello of SSL 2.
            [20..=24, ..] | [0x80..=0xff, _, 1, 0 | 3, ..] => Some(false),
            [0x80..=0xff] | [0x80..=0xff, _] | [0x80..=0xff, _, 1] => None,
            _ => proxy::is_header(&self.received).map(|is_header| !is_header),
        }
    }
}

//! All that a client may send before it is routed: a PROXY header, PostgreSQL's preamble, and the hello.

use super::hello::{Hello, HelloError};
use super::postgres;
use super::proxy::{self, Addresses};
use super::records::HelloReader;

/// Reads a first flight that arrives in any number of pieces.
pub struct FirstFlight {
    stage: Stage,
    takes_postgres: bool,
    /// The bytes of the current stage, and any after them.
    received: Vec<u8>,
    reader: HelloReader,
    ssl_requested: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    ProxyHeader,
    Preamble { gss_declined: bool },
    Hello,
}

#[derive(Debug, PartialEq)]
pub enum Part {
    /// `None` where the header names no client, as for a balancer's own health check.
    ProxyHeader(Option<Addresses>),
    /// The client waits for this answer.
    Answer(&'static [u8]),
    Hello(Hello),
}

impl FirstFlight {
    pub fn new(needs_proxy_header: bool, takes_postgres: bool) -> Self {
        let mut flight = Self {
            stage: Stage::ProxyHeader,
            takes_postgres,
            received: Vec::new(),
            reader: HelloReader::default(),
            ssl_requested: false,
        };
        if !needs_proxy_header {
            flight.stage = flight.after_header();
        }
        flight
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
                (Part::ProxyHeader(addresses), len, self.after_header())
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

    fn after_header(&self) -> Stage {
        if self.takes_postgres { Stage::Preamble { gss_declined: false } } else { Stage::Hello }
    }
}

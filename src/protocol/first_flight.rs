//! All that a client may send before it is routed: a PROXY header, PostgreSQL's preamble, and the hello or a
//! request's head.

use serde::{Deserialize, Serialize};

use super::hello::Hello;
use super::hello::HelloError::{self, BadProxyHeader, Malformed};
use super::http::{HeadReader, Request};
use super::other::OtherProtocol;
use super::postgres::{self, EncryptionRequest, REQUEST_LEN};
use super::proxy::{self, Addresses};
use super::records::HelloReader;

/// Reads a first flight that arrives in any number of pieces.
pub struct FirstFlight {
    stage: FlightStage,
    after_header: FlightStage,
    /// The bytes of the current stage, and any after them.
    received: Vec<u8>,
    reader: HelloReader,
    head: HeadReader,
    /// Whether the client began with an SSLRequest, which the backend then needs too.
    pub ssl_requested: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum FlightStage {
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
    /// Whatever `nonTls` or `forward` takes.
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
    Other(OtherProtocol),
}

impl FirstFlight {
    pub fn new(needs_proxy_header: bool, takes_postgres: bool) -> Self {
        let preamble = FlightStage::Preamble { gss_declined: false };
        Self::with(needs_proxy_header, if takes_postgres { preamble } else { FlightStage::Hello })
    }

    /// For a plain HTTP request.
    pub fn http(needs_proxy_header: bool) -> Self {
        Self::with(needs_proxy_header, FlightStage::Head)
    }

    /// A flight that has been read whole before, and is to be read again from `bytes`.
    pub fn again(protocol: Protocol, bytes: &[u8], ssl_requested: bool) -> Self {
        let stage = if protocol == Protocol::Http { FlightStage::Head } else { FlightStage::Hello };
        Self { received: bytes.to_vec(), ssl_requested, ..Self::with(false, stage) }
    }

    fn with(needs_proxy_header: bool, after_header: FlightStage) -> Self {
        Self {
            stage: if needs_proxy_header { FlightStage::ProxyHeader } else { after_header },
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

    /// The next whole part. `None` asks for more bytes. A hello, a request or another protocol is the last part.
    pub fn next_part(&mut self) -> Result<Option<Part>, HelloError> {
        match self.read_stage() {
            Err(HelloError::NotTls | HelloError::PlainPostgres) if self.may_be_another_protocol() => {
                let takes_postgres = matches!(self.stage, FlightStage::Preamble { .. });
                Ok(OtherProtocol::detect(&self.received, takes_postgres)?.map(Part::Other))
            }
            result => result,
        }
    }

    fn read_stage(&mut self) -> Result<Option<Part>, HelloError> {
        let (part, len, next) = match self.stage {
            _ if self.received.is_empty() => return Ok(None),
            FlightStage::ProxyHeader => {
                let Some((addresses, len)) = proxy::read(&self.received)? else { return Ok(None) };
                (Part::ProxyHeader(addresses), len, self.after_header)
            }
            FlightStage::Preamble { gss_declined } if postgres::starts_request(&self.received) => {
                match postgres::read(&self.received)? {
                    None => return Ok(None),
                    Some(EncryptionRequest::Gss) if gss_declined => {
                        return Err(HelloError::PlainPostgres);
                    }
                    Some(EncryptionRequest::Gss) => (
                        Part::Answer(postgres::NO),
                        REQUEST_LEN,
                        FlightStage::Preamble { gss_declined: true },
                    ),
                    Some(EncryptionRequest::Ssl) => {
                        self.ssl_requested = true;
                        (Part::Answer(postgres::YES), REQUEST_LEN, FlightStage::Hello)
                    }
                }
            }
            FlightStage::Head => return Ok(self.head.read(&self.received)?.map(Part::Request)),
            FlightStage::Preamble { .. } | FlightStage::Hello => {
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
            FlightStage::ProxyHeader => {
                Some(BadProxyHeader("the peer closed in the middle of its PROXY header"))
            }
            FlightStage::Head => Some(Malformed("the client closed in the middle of its request")),
            _ => Some(Malformed("the client closed in the middle of its hello")),
        }
    }

    pub fn is_only_hello(&self) -> bool {
        self.reader.is_only_hello
    }

    /// What the client has sent of its own so far.
    pub fn bytes(&self) -> &[u8] {
        &self.received
    }

    pub fn is_past_proxy_header(&self) -> bool {
        self.stage != FlightStage::ProxyHeader
    }

    /// The hello's bytes, and any that followed.
    pub fn take_bytes(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.received)
    }

    /// The memory that the flight holds.
    pub fn held(&self) -> usize {
        self.received.capacity() + self.reader.held()
    }

    /// Whether the client has sent nothing of its own.
    pub fn is_silent(&self) -> bool {
        self.stage == self.after_header && self.received.is_empty()
    }

    /// Whether the bytes so far are no TLS handshake, and too few to tell what else they are.
    pub fn is_undetected(&mut self) -> bool {
        self.may_be_another_protocol() && self.reader.read(&self.received) == Err(HelloError::NotTls)
    }

    /// Whether the bytes so far could begin a PostgreSQL cancel request.
    pub fn may_be_cancel(&self) -> bool {
        postgres::cancel_len(&self.received).is_some()
    }

    /// Whether this is a flight for a TLS port, whose client has not been answered as PostgreSQL's.
    pub fn may_be_another_protocol(&self) -> bool {
        self.stage == self.after_header && self.stage != FlightStage::Head
    }
}

/// A first flight as it passes to the next process in an upgrade, where the readers start again from its bytes.
#[derive(Serialize, Deserialize)]
pub struct SavedFlight {
    stage: SavedStage,
    after_header: SavedStage,
    #[serde(with = "crate::model::base64")]
    received: Vec<u8>,
    ssl_requested: bool,
}

#[derive(Serialize, Deserialize)]
enum SavedStage {
    ProxyHeader,
    Preamble { gss_declined: bool },
    Hello,
    Head,
}

impl SavedFlight {
    pub fn awaits_proxy_header(&self) -> bool {
        matches!(self.stage, SavedStage::ProxyHeader)
    }
}

impl FirstFlight {
    pub fn save(&self) -> SavedFlight {
        let [stage, after_header] = [self.stage, self.after_header].map(|stage| match stage {
            FlightStage::ProxyHeader => SavedStage::ProxyHeader,
            FlightStage::Preamble { gss_declined } => SavedStage::Preamble { gss_declined },
            FlightStage::Hello => SavedStage::Hello,
            FlightStage::Head => SavedStage::Head,
        });
        let received = self.received.clone();
        SavedFlight { stage, after_header, received, ssl_requested: self.ssl_requested }
    }
}

impl From<SavedFlight> for FirstFlight {
    fn from(SavedFlight { stage, after_header, received, ssl_requested }: SavedFlight) -> Self {
        let [stage, after_header] = [stage, after_header].map(|stage| match stage {
            SavedStage::ProxyHeader => FlightStage::ProxyHeader,
            SavedStage::Preamble { gss_declined } => FlightStage::Preamble { gss_declined },
            SavedStage::Hello => FlightStage::Hello,
            SavedStage::Head => FlightStage::Head,
        });
        Self { stage, received, ssl_requested, ..Self::with(false, after_header) }
    }
}

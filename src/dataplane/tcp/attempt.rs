//! One try at one endpoint: connect, say what must come before the client's bytes, and send the first of those.

use std::io;

use bytes::Bytes;
use socket2::Socket;

use super::relay::{Received, RelaySocket};
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::listen;
use crate::dataplane::offload::Offer;
use crate::model::ProxyVersion;
use crate::protocol::postgres;
use crate::protocol::proxy::{self, Addresses};

/// The PROXY header that names this client, or nothing for a backend that takes none.
pub fn proxy_header(version: Option<ProxyVersion>, client: &RelaySocket, info: &ConnectionInfo) -> Vec<u8> {
    let Some(version) = version else { return Vec::new() };
    // The socket knows what the client connected to, unless a proxy has said.
    let server = info.server.as_deref().copied().or_else(|| listen::local_addr(&client.socket));
    let addresses = server.map(|server| Addresses { client: info.client, server });
    proxy::header(version, addresses, info.hello.name.as_ref())
}

pub struct Attempt {
    pub peer: RelaySocket,
    stage: AttemptStage,
    /// The PROXY header, if any, until it has been sent.
    header: Vec<u8>,
    pub offer: Option<Box<Offer>>,
}

#[derive(PartialEq)]
enum AttemptStage {
    SslRequest,
    SslAnswer,
    FirstFlight,
}

impl Attempt {
    pub fn new(socket: Socket, header: Vec<u8>, ssl_request: bool, mut offer: Option<Box<Offer>>) -> Self {
        let stage = if ssl_request { AttemptStage::SslRequest } else { AttemptStage::FirstFlight };
        if let Some(offer) = &mut offer {
            offer.preamble_len = header.len() + usize::from(ssl_request) * postgres::REQUEST_LEN;
        }
        Self { peer: RelaySocket::new(socket), stage, header, offer }
    }

    /// Gives how much of the first flight the endpoint has taken, after which there is no way back.
    ///
    /// A send is the cheapest way to learn how the connect went, and on a near backend it works at once.
    pub fn advance(&mut self, first_flight: &Bytes) -> io::Result<Option<usize>> {
        loop {
            self.stage = match self.stage {
                AttemptStage::SslRequest => match self.send(&postgres::SSL_REQUEST)? {
                    None => return Ok(None),
                    Some(postgres::REQUEST_LEN) => AttemptStage::SslAnswer,
                    Some(_) => return Err(io::ErrorKind::WriteZero.into()),
                },
                AttemptStage::SslAnswer => {
                    // A short read shows that nothing follows, so a later FIN is seen as an event before it is read.
                    let mut answer = [0; 2];
                    match self.peer.recv(&mut answer) {
                        Received::Nothing => return Ok(None),
                        Received::Bytes(len) if answer[..len] == *postgres::YES => AttemptStage::FirstFlight,
                        _ => return Err(postgres::declined()),
                    }
                }
                AttemptStage::FirstFlight if first_flight.is_empty() => {
                    // An endpoint that speaks first may have spoken and closed already, and a send would then fail.
                    let is_connected = self.header.is_empty() && self.peer.socket.peer_addr().is_ok();
                    return if is_connected { Ok(Some(0)) } else { self.send(&[]) };
                }
                AttemptStage::FirstFlight => {
                    if let Some(offer) = &mut self.offer {
                        offer.arm(&self.peer.socket, first_flight.len());
                    }
                    return self.send(first_flight);
                }
            };
        }
    }

    /// Whether the endpoint has taken PostgreSQL's SSLRequest, and has yet to agree.
    pub fn awaits_answer(&self) -> bool {
        self.stage == AttemptStage::SslAnswer
    }

    /// Sends the header and `bytes` in one packet, and gives how many of `bytes` went.
    fn send(&mut self, bytes: &[u8]) -> io::Result<Option<usize>> {
        let sent = match self.header.is_empty() {
            true => self.peer.send(bytes, false)?,
            false => self.peer.send(&[&self.header, bytes].concat(), false)?,
        };
        // A send of nothing also blocks until the connect is done.
        if sent == 0 && !self.peer.state.is_writable() {
            return Ok(None);
        }
        // A new socket has room for far more than a header.
        let header_len = std::mem::take(&mut self.header).len();
        Ok(Some(sent.checked_sub(header_len).ok_or(io::ErrorKind::WriteZero)?))
    }
}

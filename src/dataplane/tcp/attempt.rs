//! One try at one endpoint: connect, say what must come before the client's bytes, and send the first of those.

use std::io;
use std::net::SocketAddr;

use bytes::Bytes;
use socket2::Socket;

use super::relay::{Peer, Received};
use crate::dataplane::offload::Offer;
use crate::model::address::Address;
use crate::protocol::postgres;
use crate::upstream::connect::{self, ConnectOptions};

pub struct Attempt {
    pub peer: Peer,
    stage: AttemptStage,
    /// The PROXY header, if any, until it has been sent.
    header: Vec<u8>,
    /// How many bytes come before the first flight.
    preamble_len: usize,
    pub offer: Option<Box<Offer>>,
}

#[derive(PartialEq)]
enum AttemptStage {
    SslRequest,
    SslAnswer,
    FirstFlight,
}

impl Attempt {
    /// `offer` may prepare a TCP socket for the kernel to take over.
    pub fn start(
        address: &Address,
        options: ConnectOptions,
        header: Vec<u8>,
        ssl_request: bool,
        offer: impl FnOnce(&Socket, SocketAddr) -> Option<Box<Offer>>,
    ) -> io::Result<Self> {
        let mut offered = None;
        let socket = connect::start(address, options, |socket, addr| offered = offer(socket, addr))?;
        Ok(Self {
            peer: Peer::new(socket),
            stage: if ssl_request { AttemptStage::SslRequest } else { AttemptStage::FirstFlight },
            preamble_len: header.len() + usize::from(ssl_request) * postgres::REQUEST_LEN,
            header,
            offer: offered,
        })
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
                AttemptStage::FirstFlight => {
                    if let Some(offer) = &mut self.offer {
                        offer.arm(self.peer.socket(), self.preamble_len + first_flight.len());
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
        if sent == 0 && !self.peer.is_writable() {
            return Ok(None);
        }
        // A new socket has room for far more than a header.
        sent.checked_sub(std::mem::take(&mut self.header).len())
            .map(Some)
            .ok_or_else(|| io::ErrorKind::WriteZero.into())
    }
}

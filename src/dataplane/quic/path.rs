//! One address of a client, with a socket of its own to the backend, which so sees each address as another.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use socket2::Socket;

use super::directory::Pair;
use super::ports::Port;
use super::turn::Context;
use crate::sys;
use crate::sys::udp::{self, Datagram, Peer, Sent};
use crate::telemetry::Dropped;

/// RFC 9000 section 8: an address that may be forged is sent no more than this many times what came from it.
const AMPLIFICATION: usize = 3;
/// A backend's burst has to fit while the worker serves others. The kernel lowers this to `net.core.rmem_max`.
const BUFFER_BYTES: usize = 2 << 20;

pub struct Path {
    pub pair: Pair,
    pub port: Arc<Port>,
    pub upstream: Option<Upstream>,
    /// When the client last sent.
    pub heard: Instant,
    /// When either side last did.
    pub active: Instant,
    /// How many more bytes the client may be sent, while its address is unconfirmed.
    pub credit: Option<u32>,
    pub is_answered: bool,
    /// Whether the session began here.
    pub is_origin: bool,
    /// Counts it among a worker's paths that no permit has a descriptor for.
    pub spare: Option<Arc<()>>,
}

pub struct Upstream {
    pub socket: Socket,
    pub is_ipv4: bool,
    /// Tells its events from those of a socket before it, once it is on the poller.
    pub serial: Option<u32>,
}

impl Upstream {
    /// Sends from `source`, if that is given.
    pub fn connect(endpoint: SocketAddr, source: Option<IpAddr>) -> io::Result<Self> {
        let socket = udp::open(endpoint)?;
        udp::tune(&socket, endpoint.is_ipv6())?;
        if let Some(source) = source {
            sys::bind_transparently(&socket, source)?;
        }
        socket.connect(&endpoint.into())?;
        Ok(Self { socket, is_ipv4: endpoint.is_ipv4(), serial: None })
    }
}

impl Path {
    pub fn new(port: Arc<Port>, pair: Pair, now: Instant) -> Self {
        Self {
            pair,
            port,
            upstream: None,
            heard: now,
            active: now,
            credit: Some(0),
            is_answered: false,
            is_origin: false,
            spare: None,
        }
    }

    pub fn is_confirmed(&self) -> bool {
        self.credit.is_none()
    }

    pub fn confirm(&mut self) {
        if let Some((_, upstream)) = self.credit.take().zip(self.upstream.as_ref()) {
            // At worst a burst loses its end, and is sent again.
            let _ = upstream.socket.set_recv_buffer_size(BUFFER_BYTES);
        }
    }

    pub fn note_heard(&mut self, datagrams: &[Datagram<'_>], now: Instant) {
        (self.heard, self.active) = (now, now);
        if let Some(credit) = &mut self.credit {
            let bytes: usize = datagrams.iter().map(|datagram| datagram.bytes.len()).sum();
            *credit = credit.saturating_add((AMPLIFICATION * bytes) as u32);
        }
    }

    pub fn send_to_backend(&self, datagrams: &[Datagram<'_>], cx: &Context<'_>) -> Sent {
        let sent = match &self.upstream {
            Some(Upstream { socket, is_ipv4, .. }) => {
                udp::send(socket, Peer::Connected { is_ipv4: *is_ipv4 }, datagrams)
            }
            None => Sent { dropped: datagrams.len(), ..Sent::default() },
        };
        cx.note_dropped(Dropped::SendFailed, sent.dropped);
        sent
    }

    /// Gives the bytes sent.
    pub fn send_to_client(&mut self, datagrams: &[Datagram<'_>], cx: &Context<'_>) -> usize {
        (self.active, self.is_answered) = (cx.now, true);
        let allowed = match &mut self.credit {
            None => datagrams.len(),
            Some(credit) => {
                let pay = |datagram: &Datagram<'_>| {
                    credit.checked_sub(datagram.bytes.len() as u32).map(|left| *credit = left)
                };
                datagrams.iter().map_while(pay).count()
            }
        };
        let sent = self.port.send(self.pair, &datagrams[..allowed]);
        cx.note_dropped(Dropped::Amplification, datagrams.len() - allowed);
        cx.note_dropped(Dropped::SendFailed, sent.dropped);
        sent.bytes
    }
}

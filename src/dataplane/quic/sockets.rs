//! The sockets of one of a session's paths, and the datagrams that wait to be sent on it.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use socket2::Socket;

use super::context::QuicContext;
use super::handshake::HeldDatagrams;
use super::ports::UdpListener;
use crate::model::Address;
use crate::sys;
use crate::sys::udp::{self, Datagram, Recipient, SendReport};
use crate::telemetry::{Dropped, QuicStats};

/// A backend's burst has to fit while the worker serves others. The kernel lowers this to `net.core.rmem_max`.
const BUFFER_BYTES: usize = 2 << 20;

/// Each path has its own socket to the backend, so the backend sees a new address and validates it.
pub struct PathSockets {
    pub port: Arc<UdpListener>,
    /// `None` until an endpoint has answered.
    pub backend: Option<BackendSocket>,
    /// Counts the path among the worker's extra ones, for which no permit has set a descriptor aside.
    pub extra: Option<Arc<()>>,
    pub withheld: Option<Box<Withheld>>,
}

impl PathSockets {
    pub fn new(port: Arc<UdpListener>, backend: Option<BackendSocket>) -> Self {
        Self { port, backend, extra: None, withheld: None }
    }

    pub fn is_transparent(&self) -> bool {
        self.backend.as_ref().is_some_and(|backend| backend.is_transparent)
    }

    /// Only a confirmed path gets the large buffer, so that forged senders can't fill the kernel's memory.
    pub fn enlarge_buffer(&self) {
        if let Some(backend) = &self.backend {
            // If this fails, a burst may lose its end, which the backend sends again.
            let _ = backend.socket.set_recv_buffer_size(BUFFER_BYTES);
        }
    }

    pub fn send_to_backend(&self, datagrams: &[Datagram<'_>], cx: &QuicContext<'_>) {
        match &self.backend {
            Some(backend) => _ = backend.send(datagrams, cx),
            None => cx.note_dropped(Dropped::SendFailed, datagrams.len()),
        }
    }

    /// Keeps datagrams that the client may not be sent yet, and drops those for which there is no room.
    pub fn withhold(&mut self, datagrams: &[Datagram<'_>], cx: &QuicContext<'_>) {
        let empty = || Withheld { held: HeldDatagrams::default(), stats: cx.shared.quic.stats.clone() };
        let withheld = self.withheld.get_or_insert_with(|| empty().into());
        let dropped = datagrams.iter().filter(|datagram| !withheld.held.push(**datagram)).count();
        cx.note_dropped(Dropped::Amplification, dropped);
    }

    pub fn withheld_bytes(&self) -> usize {
        self.withheld.as_ref().map_or(0, |withheld| withheld.held.bytes())
    }
}

/// The backend's datagrams to an unconfirmed address that has used up its credit, oldest first. Those that are left
/// when the path ends count as dropped.
pub struct Withheld {
    pub held: HeldDatagrams,
    stats: Arc<QuicStats>,
}

impl Drop for Withheld {
    fn drop(&mut self) {
        self.stats.add_dropped(Dropped::Amplification, self.held.0.len());
    }
}

pub struct BackendSocket {
    pub socket: Socket,
    pub is_ipv4: bool,
    /// Whether it sends from the client's address.
    pub is_transparent: bool,
    /// Tells this socket's events from those of another. `None` until it is on the poller.
    pub serial: Option<u32>,
}

impl BackendSocket {
    /// Sends from `source`, if that is given.
    pub fn connect(endpoint: &Address, source: Option<IpAddr>) -> io::Result<Self> {
        let endpoint = endpoint.as_ip().ok_or(io::ErrorKind::Unsupported)?;
        let socket = udp::open(endpoint)?;
        udp::tune(&socket, endpoint.is_ipv6())?;
        if let Some(source) = source {
            sys::bind_transparently(&socket, source)?;
        }
        socket.connect(&endpoint.into())?;
        Ok(Self { socket, is_ipv4: endpoint.is_ipv4(), is_transparent: source.is_some(), serial: None })
    }

    pub fn send(&self, datagrams: &[Datagram<'_>], cx: &QuicContext<'_>) -> SendReport {
        let sent = udp::send(&self.socket, Recipient::Connected { is_ipv4: self.is_ipv4 }, datagrams);
        cx.note_dropped(Dropped::SendFailed, sent.dropped);
        sent
    }

    /// Sends an empty datagram, whose loss isn't counted.
    pub fn probe(&self, cx: &QuicContext<'_>) {
        let empty = [Datagram { bytes: &[], ecn: 0 }];
        let sent = udp::send(&self.socket, Recipient::Connected { is_ipv4: self.is_ipv4 }, &empty);
        // The send has taken the error of an earlier datagram, which no read will now report.
        cx.note_dropped(Dropped::SendFailed, sent.was_refused.into());
    }
}

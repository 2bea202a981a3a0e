//! The sockets of one path. Each path has its own to the backend, so the backend sees a new address and validates it.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use socket2::Socket;

use super::context::Context;
use super::ports::Port;
use crate::model::address::Address;
use crate::sys;
use crate::sys::udp::{self, Datagram, Recipient, SendReport};
use crate::telemetry::Dropped;

/// A backend's burst has to fit while the worker serves others. The kernel lowers this to `net.core.rmem_max`.
const BUFFER_BYTES: usize = 2 << 20;

pub struct PathSockets {
    pub port: Arc<Port>,
    /// `None` while no endpoint has the client's first flight.
    pub backend: Option<BackendSocket>,
    /// Counts the path among the worker's extra ones, for which no permit has set a descriptor aside.
    pub extra: Option<Arc<()>>,
}

pub struct BackendSocket {
    pub socket: Socket,
    pub is_ipv4: bool,
    /// Whether it sends from the client's address.
    pub is_transparent: bool,
    /// Tells this socket's events from those of an earlier one. `None` until it is on the poller.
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
}

impl PathSockets {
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

    pub fn send_to_backend(&self, datagrams: &[Datagram<'_>], cx: &Context<'_>) -> SendReport {
        let sent = match &self.backend {
            Some(backend) => {
                udp::send(&backend.socket, Recipient::Connected { is_ipv4: backend.is_ipv4 }, datagrams)
            }
            None => SendReport { dropped: datagrams.len(), ..SendReport::default() },
        };
        cx.note_dropped(Dropped::SendFailed, sent.dropped);
        sent
    }
}

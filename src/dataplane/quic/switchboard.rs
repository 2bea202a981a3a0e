//! What the workers share of QUIC: the directory, and a way to pass a datagram to the worker that has its session.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use super::directory::{FourTuple, SessionDirectory};
use super::ports::Port;
use crate::sys::task::locked;
use crate::sys::udp::{Datagram, OwnedDatagram};
use crate::telemetry::QuicStats;

/// A worker's inbox holds as much as a socket's queue does.
const MAX_INBOX_BYTES: usize = 4 << 20;

pub struct Switchboard {
    pub directory: SessionDirectory,
    pub stats: Arc<QuicStats>,
    /// Whether any ingress takes QUIC.
    pub is_on: AtomicBool,
    pub is_draining: AtomicBool,
    inboxes: Vec<Mutex<Inbox>>,
}

#[derive(Default)]
struct Inbox {
    datagrams: Vec<OwnedInbound>,
    bytes: usize,
}

/// A client's datagram, with where it came in.
#[derive(Clone, Copy)]
pub struct Inbound<'a> {
    pub port: &'a Arc<Port>,
    pub tuple: FourTuple,
    pub datagram: Datagram<'a>,
}

/// An [`Inbound`] that outlives its batch.
pub struct OwnedInbound {
    port: Arc<Port>,
    tuple: FourTuple,
    datagram: OwnedDatagram,
}

impl From<Inbound<'_>> for OwnedInbound {
    fn from(Inbound { port, tuple, datagram }: Inbound<'_>) -> Self {
        Self { port: port.clone(), tuple, datagram: datagram.into() }
    }
}

impl OwnedInbound {
    pub fn inbound(&self) -> Inbound<'_> {
        Inbound { port: &self.port, tuple: self.tuple, datagram: self.datagram.as_datagram() }
    }
}

impl Switchboard {
    pub fn new(workers: usize, stats: Arc<QuicStats>) -> Self {
        let inboxes = (0..workers).map(|_| Mutex::default()).collect();
        Self {
            directory: SessionDirectory::new(),
            stats,
            is_on: false.into(),
            is_draining: false.into(),
            inboxes,
        }
    }

    /// Says whether the worker has to be woken, or `None` if it has too much waiting.
    pub fn post(&self, worker: usize, inbound: Inbound<'_>) -> Option<bool> {
        let mut inbox = locked(&self.inboxes[worker]);
        inbox.bytes = Some(inbox.bytes + size_of::<OwnedInbound>() + inbound.datagram.bytes.len())
            .filter(|bytes| *bytes <= MAX_INBOX_BYTES)?;
        inbox.datagrams.push(inbound.into());
        Some(inbox.datagrams.len() == 1)
    }

    pub fn collect(&self, worker: usize) -> Vec<OwnedInbound> {
        std::mem::take(&mut *locked(&self.inboxes[worker])).datagrams
    }
}

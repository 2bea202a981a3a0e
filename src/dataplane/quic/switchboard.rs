//! What the workers share of QUIC: the directory, and a way to pass a datagram to the worker that has its session.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use super::directory::{Directory, Pair};
use super::ports::Port;
use crate::sys::task::locked;
use crate::sys::udp::Datagram;
use crate::telemetry::QuicStats;

/// As much as a socket's queue holds.
const MAX_INBOX_BYTES: usize = 4 << 20;

pub struct Switchboard {
    pub directory: Directory,
    pub stats: Arc<QuicStats>,
    /// Whether any ingress takes QUIC.
    pub is_on: AtomicBool,
    pub is_draining: AtomicBool,
    inboxes: Vec<Mutex<Inbox>>,
}

#[derive(Default)]
struct Inbox {
    datagrams: Vec<OwnedIncoming>,
    bytes: usize,
}

/// A client's datagram, with where it came in.
#[derive(Clone, Copy)]
pub struct Incoming<'a> {
    pub port: &'a Arc<Port>,
    pub pair: Pair,
    pub datagram: Datagram<'a>,
}

/// An [`Incoming`] that outlives its batch.
pub struct OwnedIncoming {
    port: Arc<Port>,
    pair: Pair,
    bytes: Box<[u8]>,
    ecn: u8,
}

impl From<Incoming<'_>> for OwnedIncoming {
    fn from(Incoming { port, pair, datagram }: Incoming<'_>) -> Self {
        Self { port: port.clone(), pair, bytes: datagram.bytes.into(), ecn: datagram.ecn }
    }
}

impl OwnedIncoming {
    pub fn incoming(&self) -> Incoming<'_> {
        Incoming {
            port: &self.port,
            pair: self.pair,
            datagram: Datagram { bytes: &self.bytes, ecn: self.ecn },
        }
    }
}

impl Switchboard {
    pub fn new(workers: usize, stats: Arc<QuicStats>) -> Self {
        let inboxes = (0..workers).map(|_| Mutex::default()).collect();
        Self { directory: Directory::new(), stats, is_on: false.into(), is_draining: false.into(), inboxes }
    }

    /// Says whether the worker has to be woken, or `None` if it has too much waiting.
    pub fn post(&self, worker: usize, incoming: Incoming<'_>) -> Option<bool> {
        let mut inbox = locked(&self.inboxes[worker]);
        inbox.bytes = Some(inbox.bytes + size_of::<OwnedIncoming>() + incoming.datagram.bytes.len())
            .filter(|bytes| *bytes <= MAX_INBOX_BYTES)?;
        inbox.datagrams.push(incoming.into());
        Some(inbox.datagrams.len() == 1)
    }

    pub fn collect(&self, worker: usize) -> Vec<OwnedIncoming> {
        std::mem::take(&mut *locked(&self.inboxes[worker])).datagrams
    }
}

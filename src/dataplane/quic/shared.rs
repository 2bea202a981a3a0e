//! What the workers share of QUIC: the directory, and a way to pass a datagram to the worker that has its session.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};

use smallvec::SmallVec;

use super::ports::{FourTuple, UdpListener};
use crate::protocol::quic::ConnectionId;
use crate::sys::task::locked;
use crate::sys::udp::{Datagram, OwnedDatagram};
use crate::telemetry::QuicStats;

/// A worker's inbox holds as much as a socket's queue does.
const MAX_INBOX_BYTES: usize = 4 << 20;
const SHARDS: usize = 64;
/// One datagram causes work for no more sessions than this.
const MAX_FOUND: usize = 8;

#[derive(Default)]
pub struct QuicShared {
    pub directory: SessionDirectory,
    pub stats: Arc<QuicStats>,
    /// Each socket of a dial beyond its first holds a clone of this.
    pub racers: Arc<()>,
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
    pub port: &'a Arc<UdpListener>,
    pub tuple: FourTuple,
    pub datagram: Datagram<'a>,
}

/// An [`Inbound`] that outlives its batch.
pub struct OwnedInbound {
    port: Arc<UdpListener>,
    tuple: FourTuple,
    datagram: OwnedDatagram,
}

impl OwnedInbound {
    pub fn inbound(&self) -> Inbound<'_> {
        Inbound { port: &self.port, tuple: self.tuple, datagram: self.datagram.as_datagram() }
    }
}

impl QuicShared {
    pub fn new(workers: usize, stats: Arc<QuicStats>) -> Self {
        let inboxes = (0..workers).map(|_| Mutex::default()).collect();
        Self { stats, inboxes, ..Self::default() }
    }

    /// Says whether the worker has to be woken, or `None` if it has too much waiting.
    pub fn post(&self, worker: usize, Inbound { port, tuple, datagram }: Inbound<'_>) -> Option<bool> {
        let mut inbox = locked(&self.inboxes[worker]);
        inbox.bytes = Some(inbox.bytes + size_of::<OwnedInbound>() + datagram.bytes.len())
            .filter(|bytes| *bytes <= MAX_INBOX_BYTES)?;
        inbox.datagrams.push(OwnedInbound { port: port.clone(), tuple, datagram: datagram.into() });
        Some(inbox.datagrams.len() == 1)
    }

    pub fn collect(&self, worker: usize) -> Vec<OwnedInbound> {
        std::mem::take(&mut *locked(&self.inboxes[worker])).datagrams
    }
}

#[derive(Clone, Copy, Hash)]
pub enum LookupKey {
    /// Any path of a session.
    Path(FourTuple),
    /// The path that a session began on.
    Origin(FourTuple),
    /// An id that a session's Initial keys come from, or may come from after a Retry.
    Opening(FourTuple, ConnectionId),
    /// One of the ids that a session's backend gave.
    Id(ConnectionId),
}

/// Names a session, and orders it by age.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SessionRef {
    pub id: u64,
    pub slot: u32,
    pub worker: u32,
}

/// The sessions that have a key, latest first.
pub type Owners = SmallVec<[SessionRef; MAX_FOUND]>;

/// A key as it is stored. The hash is keyed, so that nobody can make two collide.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Digest(u64);

/// Finds a datagram's session, whichever worker has it.
pub struct SessionDirectory {
    shards: [Mutex<BTreeSet<(Digest, SessionRef)>>; SHARDS],
    hasher: RandomState,
    /// A bit for each length of id that a backend has used, since a short header doesn't state it.
    id_lengths: AtomicU32,
}

impl Default for SessionDirectory {
    fn default() -> Self {
        let shards = std::array::from_fn(|_| Mutex::default());
        Self { shards, hasher: RandomState::new(), id_lengths: 0.into() }
    }
}

impl SessionDirectory {
    pub fn digest(&self, key: LookupKey) -> Digest {
        Digest(self.hasher.hash_one(key))
    }

    pub fn insert(&self, key: LookupKey, handle: SessionRef) {
        if let LookupKey::Id(id) = key {
            self.id_lengths.fetch_or(1 << id.len(), Relaxed);
        }
        let digest = self.digest(key);
        locked(self.shard(digest)).insert((digest, handle));
    }

    pub fn remove(&self, digest: Digest, handle: SessionRef) {
        locked(self.shard(digest)).remove(&(digest, handle));
    }

    pub fn find(&self, key: LookupKey) -> Owners {
        let digest = self.digest(key);
        let last = (digest, SessionRef { id: u64::MAX, slot: u32::MAX, worker: u32::MAX });
        let shard = locked(self.shard(digest));
        let found = shard.range(..=last).rev().take_while(|(other, _)| *other == digest);
        found.take(MAX_FOUND).map(|(_, handle)| *handle).collect()
    }

    /// Whether the session has a path with this tuple.
    pub fn is_at(&self, handle: SessionRef, tuple: FourTuple) -> bool {
        let digest = self.digest(LookupKey::Path(tuple));
        locked(self.shard(digest)).contains(&(digest, handle))
    }

    /// The ids that these bytes may begin with, longest first.
    pub fn ids_in(&self, bytes: &[u8]) -> impl Iterator<Item = ConnectionId> {
        let lengths = self.id_lengths.load(Relaxed);
        let used = (1..=ConnectionId::MAX).rev().filter(move |len| lengths & 1 << len != 0);
        used.filter_map(|len| ConnectionId::new(bytes.get(..len)?))
    }

    fn shard(&self, digest: Digest) -> &Mutex<BTreeSet<(Digest, SessionRef)>> {
        &self.shards[digest.0 as usize % SHARDS]
    }
}

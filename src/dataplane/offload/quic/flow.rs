//! The kernel's table of QUIC flows, and one session's slot in it.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::maps::QuicMaps;
use crate::dataplane::offload::slot::Ends;
use crate::protocol::quic::ConnectionId;
use crate::sys::flow::Tuple;
use crate::sys::quic_flow::{QUIC_IDS, QuicEntry, SharedQuicFlow, SharedQuicSide};
use crate::sys::task::locked;
use crate::telemetry::QuicOffloadResult;

/// The values of `enum quic_state`.
const OPEN: u32 = 0;
const SHARED: u32 = 2;
const COUNT_CLOSED: u64 = 1 << 63;
/// A slot rests for this long after it is unlisted, since a program may still be running on it.
const REST: Duration = Duration::from_millis(250);

pub struct QuicTable {
    maps: Arc<QuicMaps>,
    slots: Mutex<QuicSlots>,
}

#[derive(Default)]
struct QuicSlots {
    /// The slots from this one on have never had a flow.
    first_unused: u32,
    /// Oldest first.
    retired: VecDeque<(Instant, u32)>,
}

/// The client or the backend, as one of the gateway's sockets knows it.
#[derive(Clone, Copy)]
pub struct QuicEnd {
    pub remote: SocketAddr,
    pub local: SocketAddr,
    /// The socket's `SO_COOKIE`.
    pub socket: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum QuicFlowStatus {
    /// The programs have yet to see the relay carry a datagram each way.
    Watching,
    Forwarding,
    /// The route to an end is no longer the one that the programs have learnt.
    Rerouted,
    /// The client's address has another session.
    Shared,
}

/// A flow has to be dropped before its sockets, or it could take the datagrams of whoever gets their ports next.
pub struct QuicFlow {
    table: Arc<QuicTable>,
    slot: u32,
    /// The client's, and the backend's.
    tuples: [Tuple; 2],
    client_entry: QuicEntry,
}

impl QuicTable {
    pub(in crate::dataplane::offload) fn new(maps: Arc<QuicMaps>) -> Self {
        Self { maps, slots: Mutex::default() }
    }

    pub fn in_use(&self) -> usize {
        let slots = locked(&self.slots);
        slots.first_unused as usize - slots.retired.len()
    }

    /// Has the programs watch a client and a backend, and then forward between them. `ids` are the backend's.
    ///
    /// `is_alone` says whether the client's address has no other session. It is asked under the lock that
    /// [`Self::note_shared`] takes, so a session that another worker opens meanwhile is missed by neither.
    pub fn open(
        self: &Arc<Self>,
        ends: [QuicEnd; 2],
        ids: &[ConnectionId],
        is_alone: impl FnOnce() -> bool,
    ) -> Result<QuicFlow, QuicOffloadResult> {
        let mut slots = locked(&self.slots);
        if !is_alone() {
            return Err(QuicOffloadResult::Shared);
        }
        let slot = slots.take(self.maps.flows().len()).ok_or(QuicOffloadResult::Full)?;
        let shared = &self.maps.flows()[slot as usize];
        let tuples = ends.map(|QuicEnd { remote, local, .. }| Tuple::from(Ends { remote, local }));
        shared.sides.iter().zip(tuples).for_each(|(side, tuple)| fill(side, tuple));
        shared.state.store(OPEN, SeqCst);
        let [client_entry, backend_entry] = [0, 1].map(|side| QuicEntry {
            socket: ends[side].socket,
            headers: Default::default(),
            id_len: 0,
            slot,
            side: side as u16,
        });
        let client_entry = with_ids(client_entry, ids);
        if self.maps.list(tuples[0], client_entry) {
            if self.maps.list(tuples[1], backend_entry) {
                return Ok(QuicFlow { table: self.clone(), slot, tuples, client_entry });
            }
            self.maps.unlist(tuples[0]);
        }
        slots.retired.push_back((Instant::now(), slot));
        Err(QuicOffloadResult::Full)
    }

    /// Stops the flow of a client's address that has got a second session, whichever worker has that flow.
    pub fn note_shared(&self, remote: SocketAddr, local: SocketAddr) {
        let _slots = locked(&self.slots);
        let entry = self.maps.find(Ends { remote, local }.into());
        if let Some(shared) = entry.and_then(|entry| self.maps.flows().get(entry.slot as usize)) {
            shared.state.store(SHARED, SeqCst);
        }
    }
}

impl QuicSlots {
    fn take(&mut self, limit: usize) -> Option<u32> {
        if let Some((_, slot)) = self.retired.pop_front_if(|(since, _)| since.elapsed() >= REST) {
            return Some(slot);
        }
        let slot = Some(self.first_unused).filter(|slot| (*slot as usize) < limit)?;
        self.first_unused += 1;
        Some(slot)
    }
}

impl QuicFlow {
    pub fn status(&self) -> QuicFlowStatus {
        match self.shared().state.load(SeqCst) {
            OPEN if self.is_seen() => QuicFlowStatus::Forwarding,
            OPEN => QuicFlowStatus::Watching,
            SHARED => QuicFlowStatus::Shared,
            _ => QuicFlowStatus::Rerouted,
        }
    }

    /// Whether the programs have seen enough to forward, even if the flow has been stopped since.
    pub fn is_seen(&self) -> bool {
        self.shared().sides.iter().all(|side| {
            let ifindex = side.ifindex.load(SeqCst);
            ifindex != 0 && ifindex == side.arrives_by.load(SeqCst)
        })
    }

    /// Has the client's datagrams forwarded if they have one of these ids. It makes no system call if nothing is new.
    pub fn set_ids(&mut self, ids: &[ConnectionId]) {
        let entry = with_ids(self.client_entry, ids);
        if entry.headers != self.client_entry.headers && self.table.maps.replace(self.tuples[0], entry) {
            self.client_entry = entry;
        }
    }

    /// Takes the bytes that have been forwarded since the last call: from the client, and to it.
    pub fn take_bytes(&self) -> [u64; 2] {
        self.shared().sides.each_ref().map(|side| side.bytes.swap(0, SeqCst))
    }

    /// Takes the times, on the monotonic clock, of the client's and the backend's last datagrams since the last call.
    pub fn take_times(&self) -> [Option<Duration>; 2] {
        let take = |side: &SharedQuicSide| Some(side.heard_at.swap(0, Relaxed)).filter(|time| *time != 0);
        self.shared().sides.each_ref().map(|side| take(side).map(Duration::from_nanos))
    }

    /// Says whether both routes still hold. `send` has each socket send an empty datagram, which the programs discard.
    pub fn probe(&self, send: impl FnOnce()) -> bool {
        let sides = &self.shared().sides;
        sides.iter().for_each(|side| side.is_probed.store(0, SeqCst));
        send();
        sides.iter().all(|side| side.is_probed.load(SeqCst) != 0)
    }

    /// Ends the forwarding, and gives the last bytes as [`Self::take_bytes`] does.
    pub fn close(self) -> [u64; 2] {
        self.shared().sides.each_ref().map(|side| side.bytes.swap(COUNT_CLOSED, SeqCst))
    }

    pub(in crate::dataplane::offload) fn shared(&self) -> &SharedQuicFlow {
        &self.table.maps.flows()[self.slot as usize]
    }
}

impl Drop for QuicFlow {
    fn drop(&mut self) {
        self.tuples.into_iter().for_each(|tuple| self.table.maps.unlist(tuple));
        locked(&self.table.slots).retired.push_back((Instant::now(), self.slot));
    }
}

fn fill(side: &SharedQuicSide, tuple: Tuple) {
    side.tuple.iter().zip(tuple).for_each(|(place, word)| place.store(word, Relaxed));
    side.bytes.store(0, Relaxed);
    side.heard_at.store(0, Relaxed);
    side.ifindex.store(0, Relaxed);
    side.arrives_by.store(0, Relaxed);
}

/// The programs compare ids of one length, which is the first's. A datagram with any other id is left to the relay.
fn with_ids(mut entry: QuicEntry, ids: &[ConnectionId]) -> QuicEntry {
    let len = ids.first().map_or(0, |id| id.len());
    let ids = ids.iter().filter(|id| id.len() == len).cycle().take(QUIC_IDS);
    for (header, id) in entry.headers.iter_mut().zip(ids) {
        header[1..=len].copy_from_slice(id);
    }
    QuicEntry { id_len: len as u16, ..entry }
}

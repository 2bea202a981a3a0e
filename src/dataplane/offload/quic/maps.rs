//! Reaches the two BPF maps of QUIC.

use std::error::Error;
use std::sync::Mutex;

use aya::Ebpf;
use aya::maps::{HashMap, Map, MapData};

use crate::sys::flow::Tuple;
use crate::sys::offload::FlowTable;
use crate::sys::quic_flow::{QuicEntry, SharedQuicFlow};
use crate::sys::task::locked;

const BPF_NOEXIST: u64 = 1;
const BPF_EXIST: u64 = 2;

pub struct QuicMaps {
    table: FlowTable<SharedQuicFlow>,
    tuples: Mutex<HashMap<MapData, Tuple, QuicEntry>>,
}

impl QuicMaps {
    /// `object` has been loaded with room for this many flows.
    pub fn take(object: &mut Ebpf, flows: u32) -> Result<Self, Box<dyn Error>> {
        let mut take = |name| object.take_map(name).ok_or("a map is missing");
        let Map::Array(array) = take("quic_flows")? else { return Err("the flows are no array".into()) };
        Ok(Self {
            table: FlowTable::map(array.fd(), flows as usize)?,
            tuples: Mutex::new(take("quic_tuples")?.try_into()?),
        })
    }

    pub fn flows(&self) -> &[SharedQuicFlow] {
        self.table.flows()
    }

    pub fn find(&self, tuple: Tuple) -> Option<QuicEntry> {
        locked(&self.tuples).get(&tuple, 0).ok()
    }

    /// False if another flow has the tuple, or there is no room.
    pub fn list(&self, tuple: Tuple, entry: QuicEntry) -> bool {
        locked(&self.tuples).insert(tuple, entry, BPF_NOEXIST).is_ok()
    }

    /// False if the kernel has no memory for the new entry. The old one then stays.
    pub fn replace(&self, tuple: Tuple, entry: QuicEntry) -> bool {
        locked(&self.tuples).insert(tuple, entry, BPF_EXIST).is_ok()
    }

    pub fn unlist(&self, tuple: Tuple) {
        let _ = locked(&self.tuples).remove(&tuple);
    }
}

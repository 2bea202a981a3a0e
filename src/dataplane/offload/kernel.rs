//! Loads the BPF programs, and reaches their maps.

use std::error::Error;
use std::sync::{Arc, Mutex};

use aya::maps::{HashMap, Map, MapData, SkStorage};
use aya::util::KernelVersion;
use aya::{Btf, Ebpf, EbpfLoader};
use rustix::thread::CapabilitySet;
use socket2::Socket;

use super::hooks::Hooks;
use super::settings::{OffloadError, OffloadSettings};
use crate::sys::flow::{SharedFlow, Tuple};
use crate::sys::offload::{self, FlowTable};
use crate::sys::task::locked;

const BPF_NOEXIST: u64 = 1;
/// As bits, by the option's kind.
const SACK_PERMITTED: u32 = 1 << 4;
const TIMESTAMPS: u32 = 1 << 8;
/// What timestamps take of each segment.
const TIMESTAMPS_LEN: u32 = 12;

pub struct Kernel {
    table: FlowTable,
    tuples: Mutex<HashMap<MapData, Tuple, u32>>,
    withheld: Mutex<SkStorage<MapData, u32>>,
    pub(super) hooks: Arc<Hooks>,
}

impl Kernel {
    pub fn load(settings: &OffloadSettings) -> Result<Self, OffloadError> {
        check_capabilities()?;
        let types = Btf::from_sys_fs().map_err(|error| OffloadError {
            cause: format!("offload can't read the kernel's types: {}", causes(&error)),
            help: "it needs a kernel with CONFIG_DEBUG_INFO_BTF, and /sys mounted",
        })?;
        let kernel = Self::open(settings, &types).map_err(|error| refused("load its programs", &*error))?;
        kernel.hooks.start(refused)?;
        Ok(kernel)
    }

    fn open(settings: &OffloadSettings, types: &Btf) -> Result<Self, Box<dyn Error>> {
        let mut object: Ebpf = EbpfLoader::new()
            .btf(Some(types))
            .map_max_entries("flows", settings.flows)
            .map_max_entries("tuples", 2 * settings.flows)
            .load(aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/offload.o")))?;
        Hooks::load(&mut object)?;
        let mut take = |name| object.take_map(name).ok_or("a map is missing");
        let Map::Array(flows) = take("flows")? else { return Err("the flows are no array".into()) };
        Ok(Self {
            table: FlowTable::map(flows.fd(), settings.flows as usize)?,
            tuples: Mutex::new(take("tuples")?.try_into()?),
            withheld: Mutex::new(take("withheld")?.try_into()?),
            hooks: Hooks::new(object, settings.interfaces.clone()),
        })
    }

    pub fn flows(&self) -> &[SharedFlow] {
        self.table.flows()
    }

    /// Has the programs find `entry` for the packets of `tuple`. False if another flow has it, or there is no room.
    pub fn list(&self, tuple: Tuple, entry: u32) -> bool {
        locked(&self.tuples).insert(tuple, entry, BPF_NOEXIST).is_ok()
    }

    pub fn unlist(&self, tuple: Tuple) {
        let _ = locked(&self.tuples).remove(&tuple);
    }

    /// Has `backend` offer its endpoint no more than `client` has agreed to. If that fails, the flow is declined later.
    pub fn match_terms(&self, client: &Socket, backend: &Socket) {
        let Some(terms) = offload::tcp_terms(client) else { return };
        let _ = backend.set_tcp_mss(terms.segment + u32::from(terms.has_timestamps) * TIMESTAMPS_LEN);
        let kinds =
            u32::from(!terms.has_timestamps) * TIMESTAMPS + u32::from(!terms.has_sack) * SACK_PERMITTED;
        if kinds != 0 {
            let _ = locked(&self.withheld).insert(backend, kinds, 0);
        }
    }

    pub fn probe(&self, socket: &Socket) {
        offload::send_probe(socket);
    }

    /// When this returns, the programs see no more packets.
    pub fn detach(&self) {
        self.hooks.stop();
    }
}

fn check_capabilities() -> Result<(), OffloadError> {
    let held = rustix::thread::capabilities(None).map_or(CapabilitySet::all(), |sets| sets.effective);
    let needed = [
        ("CAP_NET_ADMIN", CapabilitySet::NET_ADMIN),
        ("CAP_BPF", CapabilitySet::BPF | CapabilitySet::SYS_ADMIN),
        ("CAP_PERFMON", CapabilitySet::PERFMON | CapabilitySet::SYS_ADMIN),
    ];
    let missing: Vec<_> =
        needed.iter().filter(|(_, any)| !held.intersects(*any)).map(|(name, _)| *name).collect();
    if missing.is_empty() {
        return Ok(());
    }
    Err(OffloadError {
        cause: format!("offload needs {}, which this process lacks", missing.join(" and ")),
        help: "grant them in the unit or to the container, or leave out `--offload`",
    })
}

fn refused(doing: &str, error: &dyn Error) -> OffloadError {
    let is_old = KernelVersion::current().is_ok_and(|version| version < KernelVersion::new(6, 6, 0));
    let help = match is_old {
        true => "it needs Linux 6.6 or later, and this kernel is older",
        false => "it can't run in a user namespace, or where a filter forbids the `bpf` call or netlink",
    };
    OffloadError { cause: format!("offload can't {doing}: {}", causes(error)), help }
}

fn causes(error: &dyn Error) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

//! Loads the BPF programs, attaches them, and reaches their maps.

use std::collections::HashMap;
use std::error::Error;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use aya::maps::{self, Map, MapData, RingBuf, SkStorage};
use aya::programs::tc::TcAttachOptions;
use aya::programs::{LinkOrder, MultiProgLink, ProgramFd, SchedClassifier, TcAttachType};
use aya::util::KernelVersion;
use aya::{Btf, Ebpf, EbpfLoader};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use rustix::thread::{CapabilitySet, MembarrierCommand, membarrier};
use socket2::Socket;

use super::quic::maps::QuicMaps;
use super::{OffloadError, OffloadSettings};
use crate::dataplane::handover::saved::SavedSide;
use crate::model::Shown;
use crate::sys::flow::{SharedFlow, Tuple};
use crate::sys::offload::{self, FlowTable, Interface};
use crate::sys::task::locked;
use crate::telemetry::log::throttled;

const BPF_NOEXIST: u64 = 1;
/// As bits, by the option's kind.
const SACK_PERMITTED: u32 = 1 << 4;
const TIMESTAMPS: u32 = 1 << 8;
/// What timestamps take of each segment.
const TIMESTAMPS_LEN: u32 = 12;
/// A program runs for microseconds, unless its core is taken away.
const LONGEST_RUN: Duration = Duration::from_millis(20);
/// What a notice takes of the ring, with its header.
const NOTICE_LEN: u32 = 16;
/// The pause has many notices share one wake-up. A worker holds a switched flow's hello for this much longer.
const NOTICE_PAUSE: Duration = Duration::from_millis(5);
const EVERY_INTERFACE: &str = "all";
/// Egress is first, since a flow can be switched only once its sockets' packets are seen.
const PROGRAMS: [(&str, TcAttachType); 2] =
    [("snigate_egress", TcAttachType::Egress), ("snigate_ingress", TcAttachType::Ingress)];

pub struct Kernel {
    table: FlowTable<SharedFlow>,
    quic: Arc<QuicMaps>,
    tuples: Mutex<maps::HashMap<MapData, Tuple, u32>>,
    withheld: Mutex<SkStorage<MapData, u32>>,
    sender: ProgramFd,
    /// Until the thread that reads them has started.
    notices: Mutex<Option<RingBuf<MapData>>>,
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
        kernel.hooks.start()?;
        Ok(kernel)
    }

    fn open(settings: &OffloadSettings, types: &Btf) -> Result<Self, Box<dyn Error>> {
        let mut object: Ebpf = EbpfLoader::new()
            .btf(Some(types))
            .map_max_entries("flows", settings.flows)
            .map_max_entries("tuples", 2 * settings.flows)
            .map_max_entries("notices", NOTICE_LEN * settings.flows)
            .map_max_entries("quic_flows", settings.flows)
            .map_max_entries("quic_tuples", 2 * settings.flows)
            .load(aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/offload.o")))?;
        for (name, _) in PROGRAMS {
            program(&mut object, name)?.load()?;
        }
        let sender = program(&mut object, "snigate_send")?;
        sender.load()?;
        let sender = sender.fd()?.try_clone()?;
        let quic = QuicMaps::take(&mut object, settings.flows)?.into();
        let mut take = |name| object.take_map(name).ok_or("a map is missing");
        let Map::Array(flows) = take("flows")? else { return Err("the flows are no array".into()) };
        Ok(Self {
            table: FlowTable::map(flows.fd(), settings.flows as usize)?,
            quic,
            tuples: Mutex::new(take("tuples")?.try_into()?),
            withheld: Mutex::new(take("withheld")?.try_into()?),
            sender,
            notices: Mutex::new(Some(take("notices")?.try_into()?)),
            hooks: Arc::new(Hooks {
                wanted: settings.interfaces.clone(),
                attached: Mutex::new(Attached { object, links: HashMap::new() }),
            }),
        })
    }

    pub fn flows(&self) -> &[SharedFlow] {
        self.table.flows()
    }

    pub fn quic_maps(&self) -> Arc<QuicMaps> {
        self.quic.clone()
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

    /// Has a thread call `each` with the slots that the programs want looked at.
    pub fn read_notices(&self, each: impl Fn(&[u32]) + Send + 'static) -> Result<(), OffloadError> {
        let Some(mut ring) = locked(&self.notices).take() else { return Ok(()) };
        let start = || {
            let mut poll = Poll::new()?;
            poll.registry().register(&mut SourceFd(&ring.as_raw_fd()), Token(0), Interest::READABLE)?;
            let mut events = Events::with_capacity(1);
            std::thread::Builder::new().name("offload".into()).spawn(move || {
                loop {
                    let _ = poll.poll(&mut events, None);
                    std::thread::sleep(NOTICE_PAUSE);
                    // A notice leaves the ring before its flow can be given another.
                    let notices = std::iter::from_fn(|| ring.next()?.first_chunk().copied());
                    each(&notices.map(u32::from_ne_bytes).collect::<Vec<_>>());
                }
            })
        };
        start().map(drop).map_err(|error| refused("start a thread", &error))
    }

    /// Sends a frame on the way that the programs forward by.
    pub fn send(&self, frame: &[u8], to: &SavedSide) {
        if let Err(error) = offload::run_program(&self.sender, frame, to.terms.ifindex) {
            throttled!(warn, to = %to.ends.remote, %error, "can't send to an end of an offloaded connection");
        }
    }

    /// The largest packet that can be forwarded to this side now.
    pub fn path_mtu(&self, to: &SavedSide) -> Option<u16> {
        offload::path_mtu(to.ends.local, to.ends.remote, to.terms.ifindex).ok()?.try_into().ok()
    }

    /// Shows the host's firewall a packet of the socket's connection, which the programs then drop.
    pub fn remind_firewall(&self, socket: &Socket) {
        offload::send_probe(socket);
    }

    /// Waits until the programs are done with every packet that they have begun on.
    pub fn wait_for_programs(&self) {
        // This barrier is a grace period of RCU, which a program's run can't outlast. Kernels with `nohz_full` refuse it.
        if membarrier(MembarrierCommand::Global).is_err() {
            std::thread::sleep(LONGEST_RUN);
        }
    }
}

/// Keeps the programs attached to the interfaces that are wanted, as those come and go.
///
/// A TCX link ends with its descriptor, so nothing outlasts the process. Ours go last, after any other tc program.
pub(super) struct Hooks {
    wanted: Vec<String>,
    pub(super) attached: Mutex<Attached>,
}

pub(super) struct Attached {
    pub object: Ebpf,
    /// What keeps the links of each interface, by its index.
    links: HashMap<i32, OwnedFd>,
}

impl Hooks {
    fn start(self: &Arc<Self>) -> Result<(), OffloadError> {
        let changes =
            offload::interface_changes().map_err(|error| refused("watch the interfaces", &error))?;
        let interfaces = offload::interfaces().map_err(|error| refused("list the interfaces", &error))?;
        for name in self.wanted.iter().filter(|name| *name != EVERY_INTERFACE) {
            let cause = match interfaces.iter().find(|interface| interface.name == *name) {
                Some(interface) if interface.is_ethernet => continue,
                Some(_) => format!("offload works only on Ethernet, which the interface {name:?} isn't"),
                None => format!("there is no interface {name:?} to offload on"),
            };
            let help = "name one that `ip link` shows with `link/ether`, or say `all`";
            return Err(OffloadError { cause, help });
        }
        if !interfaces.iter().any(|interface| self.wants(interface)) && !self.wanted.is_empty() {
            tracing::warn!("there is no Ethernet interface yet, so nothing is offloaded");
        }
        if let Some((name, error)) = self.follow(&interfaces).pop() {
            return Err(refused(&format!("attach to {name:?}"), &*error));
        }
        let hooks = Arc::downgrade(self);
        let thread =
            std::thread::Builder::new().name("interfaces".into()).spawn(move || watch(&changes, &hooks));
        thread.map(drop).map_err(|error| refused("start a thread", &error))
    }

    fn wants(&self, interface: &Interface) -> bool {
        interface.is_ethernet
            && self.wanted.iter().any(|name| name == EVERY_INTERFACE || *name == interface.name)
    }

    /// Gives the interfaces that it couldn't attach to. One that is renamed keeps its links, for its flows' sake.
    fn follow(&self, interfaces: &[Interface]) -> Vec<(String, Box<dyn Error>)> {
        let mut attached = locked(&self.attached);
        let mut failures = Vec::new();
        let Attached { object, links } = &mut *attached;
        links.retain(|index, _| interfaces.iter().any(|interface| interface.index == *index));
        for Interface { name, index, .. } in interfaces.iter().filter(|interface| self.wants(interface)) {
            if links.contains_key(index) {
                continue;
            }
            match attach(object, name) {
                Ok(both) => {
                    tracing::info!(interface = %Shown(name), "offloading");
                    links.insert(*index, both);
                }
                Err(error) => failures.push((name.clone(), error)),
            }
        }
        failures
    }
}

pub(super) fn program<'a>(
    object: &'a mut Ebpf,
    name: &str,
) -> Result<&'a mut SchedClassifier, Box<dyn Error>> {
    Ok(object.program_mut(name).ok_or("a program is missing")?.try_into()?)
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

fn watch(changes: &OwnedFd, hooks: &Weak<Hooks>) {
    // Messages that were lost to a full queue mean the same as any other.
    let read = |flags| {
        matches!(rustix::net::recv(changes, &mut [0; 1], flags), Ok(_) | Err(Errno::NOBUFS | Errno::INTR))
    };
    while read(RecvFlags::empty()) {
        while read(RecvFlags::DONTWAIT) {}
        let Some(hooks) = hooks.upgrade() else { return };
        match offload::interfaces() {
            Ok(interfaces) => {
                for (name, error) in hooks.follow(&interfaces) {
                    throttled!(warn, interface = %Shown(&name), %error, "can't offload on an interface");
                }
            }
            Err(error) => throttled!(warn, %error, "can't list the interfaces"),
        }
    }
}

/// Gives a descriptor that keeps both links. When the process is killed, they outlast its sockets, whose resets
/// the programs have to bring up to date.
fn attach(object: &mut Ebpf, interface: &str) -> Result<OwnedFd, Box<dyn Error>> {
    let [egress, ingress] = PROGRAMS;
    let mut link = |(name, direction)| -> Result<_, Box<dyn Error>> {
        let program = program(object, name)?;
        let last = TcAttachOptions::TcxOrder(LinkOrder::last());
        let id = program.attach_with_options(interface, direction, last)?;
        Ok(program.take_link(id)?)
    };
    Ok(offload::close_last([link(egress)?.fd()?, link(ingress)?.fd()?])?)
}

//! The process's one offload: the kernel's side, which of its slots are in use, and what their flows need done.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::Notify;

use super::inbox::{self, FlowOwner};
use super::kernel::Kernel;
use super::quic::QuicTable;
use super::slot::{CUT, ENDED, SWITCHED};
use super::{OffloadError, OffloadSettings, packets};
use crate::dataplane::handover::saved::SavedSide;
use crate::sys::flow::SharedFlow;
use crate::sys::task::locked;
use crate::telemetry::{OffloadResult, Stats};

/// An ended flow is forwarded for this much longer, in case its last acknowledgement was lost. A flow that was
/// cut has its packets answered with resets for as long.
const LINGER: Duration = Duration::from_secs(2);
/// A slot also rests for this long after it is unlisted, since a program may still be running on it.
const SWEEP: Duration = Duration::from_millis(250);

pub struct Offload {
    pub(crate) kernel: Kernel,
    pub quic: Arc<QuicTable>,
    slots: Mutex<Slots>,
    has_retired: Notify,
    stats: Arc<Stats>,
}

#[derive(Default)]
struct Slots {
    /// The last is taken first, which keeps the memory in use small.
    free: Vec<u32>,
    /// Oldest first.
    retired: VecDeque<(Instant, u32)>,
    /// By slot, up to the highest that has had one.
    owners: Vec<Option<FlowOwner>>,
}

impl Offload {
    pub fn start(
        settings: &OffloadSettings,
        stats: Arc<Stats>,
        runtime: &Handle,
    ) -> Result<Arc<Self>, OffloadError> {
        let kernel = Kernel::load(settings)?;
        let offload = Arc::new(Self {
            quic: QuicTable::new(kernel.quic_maps()).into(),
            kernel,
            slots: Mutex::new(Slots { free: (0..settings.flows).rev().collect(), ..Slots::default() }),
            has_retired: Notify::new(),
            stats,
        });
        let weak = Arc::downgrade(&offload);
        offload
            .kernel
            .read_notices(move |slots| weak.upgrade().iter().for_each(|it| it.on_notices(slots)))?;
        // Reading the kernel's types has taken and freed tens of megabytes.
        crate::sys::return_free_memory();
        crate::sys::map_large_blocks();
        runtime.spawn(offload.clone().sweep());
        Ok(offload)
    }

    /// How many slots are in use or lingering, and how many there are.
    pub fn occupancy(&self) -> (usize, usize) {
        let all = self.kernel.flows().len();
        (all - locked(&self.slots).free.len(), all)
    }

    /// Leaves every flow to the programs of the next process. When this returns, no program here changes any flow.
    ///
    /// The programs stay attached until the exit, since leaving takes tens of milliseconds for each interface.
    pub fn stand_down(&self) {
        let sides = self.kernel.flows().iter().flat_map(|flow| &flow.sides);
        if sides.filter(|side| side.is_listed.swap(0, SeqCst) != 0).count() > 0 {
            self.kernel.wait_for_programs();
        }
    }

    pub fn count(&self, result: OffloadResult) {
        self.stats.offload[result as usize].fetch_add(1, Relaxed);
    }

    /// Resets both ends of a flow.
    pub(super) fn reset(&self, slot: u32) {
        let [client, backend] = &self.sides(slot);
        for (to, from) in [(client, backend), (backend, client)] {
            packets::resets(to, from).for_each(|reset| self.kernel.send(&reset, to));
        }
    }

    pub(super) fn probe(&self, slot: u32, side: usize) {
        let sides = self.sides(slot);
        self.kernel.send(&packets::probe(&sides[side], &sides[1 - side]), &sides[side]);
    }

    pub(super) fn set_owner(&self, slot: u32, owner: FlowOwner) {
        let owners = &mut locked(&self.slots).owners;
        let shared = self.shared(slot);
        // The flow's notice has been read already, and found no owner.
        if matches!(shared.state.load(SeqCst), SWITCHED | ENDED) && shared.is_noticed.load(SeqCst) == 0 {
            inbox::notify(vec![owner.clone()]);
        }
        owners.resize(owners.len().max(slot as usize + 1), None);
        owners[slot as usize] = Some(owner);
    }

    pub(super) fn take_slot(&self) -> Option<u32> {
        locked(&self.slots).free.pop()
    }

    pub(super) fn shared(&self, slot: u32) -> &SharedFlow {
        &self.kernel.flows()[slot as usize]
    }

    /// Has the programs find one side of the flow in `slot`.
    pub(super) fn list(&self, slot: u32, side: usize) -> bool {
        let shared = &self.shared(slot).sides[side];
        let is_listed =
            self.kernel.list(shared.tuple.each_ref().map(|word| word.load(Relaxed)), 2 * slot + side as u32);
        shared.is_listed.store(is_listed.into(), SeqCst);
        is_listed
    }

    pub(super) fn unlist(&self, slot: u32) {
        for side in self.shared(slot).sides.iter().filter(|side| side.is_listed.swap(0, SeqCst) != 0) {
            self.kernel.unlist(side.tuple.each_ref().map(|word| word.load(Relaxed)));
        }
    }

    pub(super) fn retire(&self, slot: u32) {
        let mut slots = locked(&self.slots);
        slots.owners.get_mut(slot as usize).map(Option::take);
        slots.retired.push_back((Instant::now(), slot));
        if slots.retired.len() == 1 {
            self.has_retired.notify_one();
        }
    }

    fn sides(&self, slot: u32) -> [SavedSide; 2] {
        self.shared(slot).sides.each_ref().map(SavedSide::read)
    }

    /// Does what the programs have asked for, which each flow's state tells, and has its connection look at it.
    fn on_notices(&self, slots: &[u32]) {
        for &slot in slots {
            let shared = self.shared(slot);
            shared.is_noticed.store(0, SeqCst);
            match shared.state.load(SeqCst) {
                SWITCHED => (0..2).for_each(|side| self.check_path(slot, side)),
                CUT => self.reset(slot),
                _ => {}
            }
        }
        let owners = locked(&self.slots).owners_of(slots);
        inbox::notify(owners);
    }

    /// Tells a side whose packet is stuck, if that is too big for the gateway's own link or route to the other.
    fn check_path(&self, slot: u32, side: usize) {
        let len = self.shared(slot).sides[side].stuck_len.swap(0, SeqCst);
        if len > 0
            && let sides = self.sides(slot)
            && let Some(mtu) = self.kernel.path_mtu(&sides[1 - side]).filter(|mtu| *mtu < len)
        {
            self.kernel.send(&packets::too_big(&sides[side], len, mtu), &sides[side]);
        }
    }

    async fn sweep(self: Arc<Self>) {
        loop {
            let due: Vec<u32> = {
                let retired = &mut locked(&self.slots).retired;
                let count = retired.partition_point(|(since, _)| since.elapsed() >= LINGER);
                retired.drain(..count).map(|(_, slot)| slot).collect()
            };
            for &slot in &due {
                self.unlist(slot);
            }
            tokio::time::sleep(SWEEP).await;
            locked(&self.slots).free.extend(due);
            if locked(&self.slots).retired.is_empty() {
                self.has_retired.notified().await;
            }
        }
    }
}

impl Slots {
    fn owners_of(&self, slots: &[u32]) -> Vec<FlowOwner> {
        slots.iter().filter_map(|&slot| self.owners.get(slot as usize)?.clone()).collect()
    }
}

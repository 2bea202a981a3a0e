//! The process's one offload: the kernel's side, and which of its slots are in use.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::Notify;

use super::kernel::Kernel;
use super::{OffloadError, OffloadSettings};
use crate::sys::flow::SharedFlow;
use crate::sys::task::locked;
use crate::telemetry::{OffloadResult, Stats};

/// An ended flow is forwarded for this much longer, in case its last acknowledgement was lost.
const LINGER: Duration = Duration::from_secs(2);
/// A slot also rests for this long after it is unlisted, since a program may still be running on it.
const SWEEP: Duration = Duration::from_millis(250);

pub struct Offload {
    pub(crate) kernel: Kernel,
    slots: Mutex<Slots>,
    has_retired: Notify,
    stats: Arc<Stats>,
}

struct Slots {
    /// The last is taken first, which keeps the memory in use small.
    free: Vec<u32>,
    /// Oldest first.
    retired: VecDeque<(Instant, u32)>,
}

impl Offload {
    pub fn start(
        settings: &OffloadSettings,
        stats: Arc<Stats>,
        runtime: &Handle,
    ) -> Result<Arc<Self>, OffloadError> {
        let offload = Arc::new(Self {
            kernel: Kernel::load(settings)?,
            slots: Mutex::new(Slots { free: (0..settings.flows).rev().collect(), retired: VecDeque::new() }),
            has_retired: Notify::new(),
            stats,
        });
        crate::sys::return_free_memory();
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

    pub fn detach(&self) {
        self.stand_down();
    }

    pub fn count(&self, result: OffloadResult) {
        self.stats.offload[result as usize].fetch_add(1, Relaxed);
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
        let retired = &mut locked(&self.slots).retired;
        retired.push_back((Instant::now(), slot));
        if retired.len() == 1 {
            self.has_retired.notify_one();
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

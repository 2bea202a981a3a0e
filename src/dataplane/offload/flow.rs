//! One connection's slot, from its arming to its end.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use socket2::Socket;

use super::engine::Offload;
use super::tuple::Ends;
use crate::dataplane::handover::saved::{SavedFlow, SavedSide};
use crate::sys::flow::{SharedFlow, SharedSide};
use crate::telemetry::{OffloadResult, Outcome, Party};

/// The values of `enum state`. Those from `DECLINED` on are the reasons that follow `Offloaded` in [`OffloadResult`].
const ARMED: u32 = 1;
const DECIDING: u32 = 2;
const SWITCHED: u32 = 3;
const ENDED: u32 = 4;
const DECLINED: u32 = 5;

const SIDES: [Party; 2] = [Party::Client, Party::Backend];
/// A reset that answers the last words of a closing end, such as TLS's own, cuts nothing short.
const LAST_WORDS: u64 = 16 * 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    Undecided,
    Switched,
    Declined(OffloadResult),
}

/// A flow has to outlive its sockets: the programs bring their last resets up to date, or hold them back.
pub struct Flow {
    offload: Arc<Offload>,
    slot: u32,
}

impl Flow {
    /// The flow can be switched once the backend has acknowledged `expected` bytes. `None` if there is no room.
    pub(super) fn arm(offload: &Arc<Offload>, ends: [Ends; 2], expected: u32) -> Option<Self> {
        let flow = Self::fill(offload, &ends.map(SavedSide::new), ARMED)?;
        flow.shared().expected.store(expected, Relaxed);
        offload.list(flow.slot, 1).then_some(flow)
    }

    /// `None` if there is no room.
    pub fn resume(offload: &Arc<Offload>, saved: &SavedFlow) -> Option<Self> {
        let flow = Self::fill(offload, &saved.sides, SWITCHED)?;
        flow.catch_up(saved);
        let is_listed = saved.has_ended || (offload.list(flow.slot, 0) && offload.list(flow.slot, 1));
        is_listed.then_some(flow)
    }

    fn fill(offload: &Arc<Offload>, sides: &[SavedSide; 2], state: u32) -> Option<Self> {
        let flow = Self { offload: offload.clone(), slot: offload.take_slot()? };
        let shared = flow.shared();
        for (saved, side) in sides.iter().zip(&shared.sides) {
            saved.write(side);
        }
        shared.first_to_close.store(0, Relaxed);
        shared.first_to_break.store(0, Relaxed);
        shared.moved_at.store(0, Relaxed);
        shared.state.store(state, SeqCst);
        Some(flow)
    }

    pub fn status(&self) -> Status {
        match self.shared().state.load(SeqCst) {
            ..SWITCHED => Status::Undecided,
            SWITCHED | ENDED => Status::Switched,
            state => Status::Declined(OffloadResult::ALL[(state - DECLINED + 1) as usize]),
        }
    }

    /// Keeps the flow from being switched, unless it has been.
    pub fn decline(&self, reason: OffloadResult) {
        let declined = |state| matches!(state, ARMED | DECIDING).then_some(reason as u32 + DECLINED - 1);
        let _ = self.shared().state.fetch_update(SeqCst, SeqCst, declined);
    }

    pub fn count(&self, result: OffloadResult) {
        self.offload.count(result);
    }

    /// How many bytes have passed since the switch: from the client, and to it.
    pub fn bytes(&self) -> [u64; 2] {
        self.shared()
            .sides
            .each_ref()
            .map(|side| side.sent.load(SeqCst).min(side.fin.load(SeqCst).wrapping_sub(1)))
    }

    /// When a byte last passed, in nanoseconds of the monotonic clock; zero for never.
    pub fn moved_at(&self) -> u64 {
        self.shared().moved_at.load(Relaxed)
    }

    /// When the client, and the backend, last acknowledged anything.
    pub fn heard_at(&self) -> [u64; 2] {
        self.shared().sides.each_ref().map(|side| side.heard_at.load(Relaxed))
    }

    pub fn probe(&self, socket: &Socket) {
        self.offload.kernel.probe(socket);
    }

    /// How the flow has ended, if it has.
    pub fn end(&self) -> Option<(Outcome, Party)> {
        let shared = self.shared();
        if shared.state.load(SeqCst) != ENDED {
            return None;
        }
        let is_whole = |side: &SharedSide| {
            let fin = side.fin.load(Relaxed);
            fin > 0 && fin <= side.acked.load(Relaxed) + LAST_WORDS
        };
        Some(match party(&shared.first_to_break) {
            Some(party) if !shared.sides.iter().all(is_whole) => (Outcome::Reset, party),
            _ => (Outcome::Closed, party(&shared.first_to_close).unwrap_or(Party::Gateway)),
        })
    }

    pub fn save(&self) -> SavedFlow {
        let shared = self.shared();
        SavedFlow {
            has_ended: shared.state.load(SeqCst) == ENDED,
            sides: shared.sides.each_ref().map(SavedSide::read),
            first_to_close: party(&shared.first_to_close),
            first_to_break: party(&shared.first_to_break),
        }
    }

    /// Takes in what the old process's programs have seen, and says whether either stream was further than was known.
    pub fn catch_up(&self, saved: &SavedFlow) -> bool {
        let shared = self.shared();
        let news = [0, 1].map(|side| saved.sides[side].stream.merge_into(&shared.sides[side]));
        for (place, first) in
            [(&shared.first_to_close, saved.first_to_close), (&shared.first_to_break, saved.first_to_break)]
        {
            if let Some(side) = SIDES.iter().position(|side| Some(*side) == first) {
                place.store(side as u32 + 1, Relaxed);
            }
        }
        let is_closed = |side: &SharedSide| (1..=side.acked.load(Relaxed)).contains(&side.fin.load(Relaxed));
        if saved.has_ended || shared.sides.iter().all(is_closed) {
            shared.state.store(ENDED, SeqCst);
            // A later connection may have opened on one of its tuples, while it still looked alive here.
            self.offload.unlist(self.slot);
        }
        news.contains(&true)
    }

    fn shared(&self) -> &SharedFlow {
        self.offload.shared(self.slot)
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.decline(OffloadResult::Unanswered);
        if self.shared().state.load(SeqCst) != ENDED {
            self.offload.unlist(self.slot);
        }
        self.offload.retire(self.slot);
    }
}

fn party(place: &AtomicU32) -> Option<Party> {
    SIDES.get((place.load(Relaxed) as usize).checked_sub(1)?).copied()
}

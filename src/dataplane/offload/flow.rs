//! One connection's slot, from the offer of an attempt at an endpoint to the flow's end.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use socket2::Socket;

use super::engine::Offload;
use super::inbox::FlowOwner;
use super::slot::{ARMED, CUT, DECIDING, DECLINED, ENDED, Ends, SWITCHED};
use crate::dataplane::handover::saved::{SavedFlow, SavedSide};
use crate::dataplane::listen::local_addr;
use crate::model::unmapped;
use crate::sys::flow::{SharedFlow, SharedSide};
use crate::telemetry::{OffloadResult, Outcome, Party};

const SIDES: [Party; 2] = [Party::Client, Party::Backend];
/// A reset that answers the last words of a closing end, such as TLS's own, cuts nothing short.
const LAST_WORDS: u64 = 16 * 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OffloadStatus {
    Undecided,
    Switched,
    Declined(OffloadResult),
}

/// A flow has to outlive its sockets: the programs bring their last resets up to date, or hold them back.
pub struct OffloadedFlow {
    pub offload: Arc<Offload>,
    slot: u32,
    has_owner: bool,
}

impl OffloadedFlow {
    /// The flow can be switched once the backend has acknowledged `expected` bytes. `None` if there is no room.
    fn arm(offload: &Arc<Offload>, ends: [Ends; 2], expected: u32) -> Option<Self> {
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
        let flow = Self { offload: offload.clone(), slot: offload.take_slot()?, has_owner: false };
        let shared = flow.shared();
        for (saved, side) in sides.iter().zip(&shared.sides) {
            saved.write(side);
        }
        shared.first_to_close.store(0, Relaxed);
        shared.first_to_break.store(0, Relaxed);
        shared.moved_at.store(0, Relaxed);
        shared.is_doubted.store(0, Relaxed);
        shared.state.store(state, SeqCst);
        Some(flow)
    }

    pub fn status(&self) -> OffloadStatus {
        match self.shared().state.load(SeqCst) {
            ..SWITCHED => OffloadStatus::Undecided,
            SWITCHED | ENDED | CUT => OffloadStatus::Switched,
            state => OffloadStatus::Declined(OffloadResult::ALL[(state - DECLINED + 1) as usize]),
        }
    }

    /// Keeps the flow from being switched, unless it has been.
    pub fn decline(&self, reason: OffloadResult) {
        let declined = |state| matches!(state, ARMED | DECIDING).then_some(reason as u32 + DECLINED - 1);
        let _ = self.shared().state.fetch_update(SeqCst, SeqCst, declined);
    }

    /// Stops a flow that the kernel forwards, and has both its ends reset when it is dropped.
    pub fn cut(&self) {
        let _ = self.shared().state.compare_exchange(SWITCHED, CUT, SeqCst, SeqCst);
    }

    /// Has `owner` woken when the flow is switched, and when it ends or may have. Only the first call has an effect.
    pub fn report_to(&mut self, owner: impl FnOnce() -> FlowOwner) {
        if !std::mem::replace(&mut self.has_owner, true) {
            self.offload.set_owner(self.slot, owner());
        }
    }

    /// Whether a reset has passed since the last call that the programs could not vouch for.
    pub fn take_doubt(&self) -> bool {
        self.shared().is_doubted.swap(0, SeqCst) != 0
    }

    /// Asks one side for an acknowledgement, in the name of the other.
    pub fn probe(&self, side: usize) {
        self.offload.probe(self.slot, side);
    }

    /// How many bytes have passed since the switch: from the client, and to it.
    pub fn bytes(&self) -> [u64; 2] {
        let sides = self.shared().sides.each_ref();
        sides.map(|side| side.sent.load(SeqCst).min(side.fin.load(SeqCst).wrapping_sub(1)))
    }

    /// When a byte last passed, in nanoseconds of the monotonic clock; zero for never.
    pub fn moved_at(&self) -> u64 {
        self.shared().moved_at.load(Relaxed)
    }

    /// When the client, and the backend, last acknowledged anything.
    pub fn heard_at(&self) -> [u64; 2] {
        self.shared().sides.each_ref().map(|side| side.heard_at.load(Relaxed))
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

impl Drop for OffloadedFlow {
    fn drop(&mut self) {
        self.decline(OffloadResult::Unanswered);
        match self.shared().state.load(SeqCst) {
            ENDED => {}
            CUT => self.offload.reset(self.slot),
            _ => self.offload.unlist(self.slot),
        }
        self.offload.retire(self.slot);
    }
}

/// One attempt at an endpoint, as offload sees it: prepared before the connect, and armed before the client's first
/// bytes are sent. Only the attempt that has won gets those, so no other can be switched.
pub struct Offer {
    offload: Arc<Offload>,
    /// How many bytes the gateway sends the endpoint before the client's.
    pub preamble_len: usize,
    stage: OfferStage,
}

enum OfferStage {
    Prepared { client: Ends, endpoint: SocketAddr },
    Armed(OffloadedFlow),
    Declined(OffloadResult),
}

impl Offer {
    /// `backend` is yet to connect to `endpoint`. `peer` is the far end of `client`, if the caller knows it.
    pub fn new(
        offload: &Arc<Offload>,
        client: &Socket,
        peer: Option<SocketAddr>,
        backend: &Socket,
        endpoint: SocketAddr,
    ) -> Box<Self> {
        let remote = peer.or_else(|| client.peer_addr().ok()?.as_socket().map(unmapped));
        let endpoint = unmapped(endpoint);
        let stage = match remote.zip(local_addr(client)) {
            None => OfferStage::Declined(OffloadResult::Unanswered),
            Some((remote, local))
                if [remote, endpoint].iter().any(|end| end.ip().is_loopback() || end.ip() == local.ip()) =>
            {
                OfferStage::Declined(OffloadResult::Unseen)
            }
            Some((remote, _)) if remote.is_ipv4() != endpoint.is_ipv4() => {
                OfferStage::Declined(OffloadResult::Family)
            }
            Some((remote, local)) => {
                offload.kernel.match_terms(client, backend);
                OfferStage::Prepared { client: Ends { remote, local }, endpoint }
            }
        };
        Box::new(Self { offload: offload.clone(), preamble_len: 0, stage })
    }

    pub fn awaits_arming(&self) -> bool {
        matches!(self.stage, OfferStage::Prepared { .. })
    }

    pub fn is_armed(&self) -> bool {
        matches!(self.stage, OfferStage::Armed(_))
    }

    /// Comes before the client's first `len` bytes are sent, and does nothing a second time.
    pub fn arm(&mut self, backend: &Socket, len: usize) {
        if let OfferStage::Prepared { client, endpoint } = self.stage {
            let expected = self.preamble_len + len;
            let ends = local_addr(backend).map(|local| [client, Ends { remote: endpoint, local }]);
            let flow = ends.and_then(|ends| OffloadedFlow::arm(&self.offload, ends, expected as u32));
            self.stage = flow.map_or(OfferStage::Declined(OffloadResult::Full), OfferStage::Armed);
        }
    }

    /// Counts why a connection stays with the relay, where its offer isn't armed.
    pub fn withdraw(self, reason: OffloadResult) {
        self.offload.count(reason);
    }

    /// For the attempt that has won. Gives its flow, or counts why it has none.
    pub fn conclude(self, has_sent_all: bool) -> Option<OffloadedFlow> {
        self.offload.count(match self.stage {
            OfferStage::Armed(flow) if has_sent_all => return Some(flow),
            OfferStage::Declined(reason) => reason,
            OfferStage::Armed(_) | OfferStage::Prepared { .. } => OffloadResult::EarlyData,
        });
        None
    }
}

fn party(place: &AtomicU32) -> Option<Party> {
    SIDES.get((place.load(Relaxed) as usize).checked_sub(1)?).copied()
}

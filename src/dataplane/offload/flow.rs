//! One connection's slot, from the offer of an attempt at an endpoint to the flow's end.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use socket2::Socket;

use super::engine::Offload;
use crate::dataplane::handover::saved::{SavedAddresses, SavedFlow, SavedSide, SavedStream, SavedTerms};
use crate::dataplane::listen::local_addr;
use crate::model::unmapped;
use crate::sys::flow::{SharedFlow, SharedSide, Tuple};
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
pub enum OffloadStatus {
    Undecided,
    Switched,
    Declined(OffloadResult),
}

/// A flow has to outlive its sockets: the programs bring their last resets up to date, or hold them back.
pub struct OffloadedFlow {
    pub offload: Arc<Offload>,
    slot: u32,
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

    pub fn status(&self) -> OffloadStatus {
        match self.shared().state.load(SeqCst) {
            ..SWITCHED => OffloadStatus::Undecided,
            SWITCHED | ENDED => OffloadStatus::Switched,
            state => OffloadStatus::Declined(OffloadResult::ALL[(state - DECLINED + 1) as usize]),
        }
    }

    /// Keeps the flow from being switched, unless it has been.
    pub fn decline(&self, reason: OffloadResult) {
        let declined = |state| matches!(state, ARMED | DECIDING).then_some(reason as u32 + DECLINED - 1);
        let _ = self.shared().state.fetch_update(SeqCst, SeqCst, declined);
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
        if self.shared().state.load(SeqCst) != ENDED {
            self.offload.unlist(self.slot);
        }
        self.offload.retire(self.slot);
    }
}

/// One attempt at an endpoint, as offload sees it: prepared before the connect, and armed before the hello.
pub struct Offer {
    offload: Arc<Offload>,
    stage: OfferStage,
}

enum OfferStage {
    Prepared { client: Ends, endpoint: SocketAddr },
    Armed(OffloadedFlow),
    Declined(OffloadResult),
}

impl Offer {
    /// `backend` is yet to connect to `endpoint`. A client that `is_silent` waits for the endpoint to speak.
    pub fn new(
        offload: &Arc<Offload>,
        client: &Socket,
        backend: &Socket,
        endpoint: SocketAddr,
        is_silent: bool,
    ) -> Box<Self> {
        let remote = client.peer_addr().ok().and_then(|address| address.as_socket()).map(unmapped);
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
            // Its endpoint may speak before the gateway has chosen it among those that race.
            Some(_) if is_silent => OfferStage::Declined(OffloadResult::EarlyData),
            Some((remote, local)) => {
                offload.kernel.match_terms(client, backend);
                OfferStage::Prepared { client: Ends { remote, local }, endpoint }
            }
        };
        Box::new(Self { offload: offload.clone(), stage })
    }

    /// Comes before the last of the `expected` bytes are sent, and does nothing a second time.
    pub fn arm(&mut self, backend: &Socket, expected: usize) {
        if let OfferStage::Prepared { client, endpoint } = self.stage {
            let ends = local_addr(backend).map(|local| [client, Ends { remote: endpoint, local }]);
            let flow = ends.and_then(|ends| OffloadedFlow::arm(&self.offload, ends, expected as u32));
            self.stage = flow.map_or(OfferStage::Declined(OffloadResult::Full), OfferStage::Armed);
        }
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

/// Copies one side of a flow between the memory that the programs share and the messages of an upgrade.
impl SavedSide {
    /// A side that has carried nothing yet.
    fn new(Ends { remote, local }: Ends) -> Self {
        let ends = SavedAddresses { remote, local };
        Self { ends, terms: SavedTerms::default(), stream: SavedStream::default() }
    }

    fn read(side: &SharedSide) -> Self {
        let Ends { remote, local } = side.tuple.each_ref().map(|word| word.load(Relaxed)).into();
        Self {
            ends: SavedAddresses { remote, local },
            terms: SavedTerms {
                ifindex: side.ifindex.load(Relaxed),
                seq_base: side.seq_base.load(Relaxed),
                ack_base: side.ack_base.load(Relaxed),
                clock_shift: side.clock_shift.load(Relaxed),
                own_scale: side.own_scale.load(Relaxed),
                gateway_scale: side.gateway_scale.load(Relaxed),
            },
            stream: SavedStream {
                window: side.window.load(Relaxed),
                timestamp: side.timestamp.load(Relaxed),
                sent: side.sent.load(Relaxed),
                acked: side.acked.load(Relaxed),
                fin: side.fin.load(Relaxed),
                claimed: side.claimed.load(Relaxed),
            },
        }
    }

    /// The side must not be listed, or a program could read it half written.
    fn write(&self, side: &SharedSide) {
        let Self { ends: SavedAddresses { remote, local }, terms, stream } = *self;
        for (place, value) in side.tuple.iter().zip(Tuple::from(Ends { remote, local })).chain([
            (&side.ifindex, terms.ifindex),
            (&side.seq_base, terms.seq_base),
            (&side.ack_base, terms.ack_base),
            (&side.clock_shift, terms.clock_shift),
            (&side.own_scale, terms.own_scale),
            (&side.gateway_scale, terms.gateway_scale),
            (&side.window, stream.window),
            (&side.timestamp, stream.timestamp),
        ]) {
            place.store(value, Relaxed);
        }
        for (place, value) in [
            (&side.sent, stream.sent),
            (&side.acked, stream.acked),
            (&side.fin, stream.fin),
            (&side.claimed, stream.claimed),
            (&side.heard_at, 0),
        ] {
            place.store(value, Relaxed);
        }
    }
}

impl SavedStream {
    /// Adds to a side in use what another program has seen of it, and says whether that was news.
    fn merge_into(self, side: &SharedSide) -> bool {
        let is_further = side.sent.fetch_max(self.sent, Relaxed) < self.sent;
        let is_acked_further = side.acked.fetch_max(self.acked, Relaxed) < self.acked;
        side.claimed.fetch_max(self.claimed, Relaxed);
        let has_closed = self.fin > 0 && side.fin.swap(self.fin, Relaxed) != self.fin;
        if side.heard_at.load(Relaxed) == 0 {
            side.window.store(self.window, Relaxed);
            side.timestamp.store(self.timestamp, Relaxed);
        }
        is_further || is_acked_further || has_closed
    }
}

/// The two ends of one of the gateway's TCP connections. The programs know it by the [`Tuple`] of these.
#[derive(Clone, Copy)]
struct Ends {
    remote: SocketAddr,
    local: SocketAddr,
}

impl From<Ends> for Tuple {
    fn from(Ends { remote, local }: Ends) -> Self {
        let mut bytes = [0; size_of::<Self>()];
        for (at, end) in [remote, local].into_iter().enumerate() {
            let ip = match end.ip() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                IpAddr::V6(ip) => ip,
            };
            bytes[16 * at..][..16].copy_from_slice(&ip.octets());
            bytes[32 + 2 * at..][..2].copy_from_slice(&end.port().to_be_bytes());
        }
        std::array::from_fn(|word| u32::from_ne_bytes(bytes.as_chunks().0[word]))
    }
}

impl From<Tuple> for Ends {
    fn from(tuple: Tuple) -> Self {
        let words = tuple.map(u32::to_ne_bytes);
        let bytes = words.as_flattened();
        let [remote, local] = [0, 1].map(|at| {
            let ip = Ipv6Addr::from(bytes.as_chunks::<16>().0[at]);
            SocketAddr::new(ip.to_canonical(), u16::from_be_bytes(bytes.as_chunks().0[16 + at]))
        });
        Self { remote, local }
    }
}

fn party(place: &AtomicU32) -> Option<Party> {
    SIDES.get((place.load(Relaxed) as usize).checked_sub(1)?).copied()
}

//! What a slot of the shared memory holds, as plain values.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;

use crate::dataplane::handover::saved::{SavedAddresses, SavedSide, SavedStream, SavedTerms};
use crate::sys::flow::{SharedSide, Tuple};

/// The values of `enum state`. Those from `DECLINED` on are the reasons that follow `Offloaded` in `OffloadResult`.
pub const ARMED: u32 = 1;
pub const DECIDING: u32 = 2;
pub const SWITCHED: u32 = 3;
pub const ENDED: u32 = 4;
pub const CUT: u32 = 5;
pub const DECLINED: u32 = 6;

/// Copies one side of a flow between the memory that the programs share and the messages of an upgrade.
impl SavedSide {
    /// A side that has carried nothing yet.
    pub(super) fn new(Ends { remote, local }: Ends) -> Self {
        let ends = SavedAddresses { remote, local };
        Self { ends, terms: SavedTerms::default(), stream: SavedStream::default() }
    }

    pub(super) fn read(side: &SharedSide) -> Self {
        let Ends { remote, local } = side.tuple.each_ref().map(|word| word.load(Relaxed)).into();
        Self {
            ends: SavedAddresses { remote, local },
            terms: SavedTerms {
                ifindex: side.ifindex.load(Relaxed),
                seq_base: side.seq_base.load(Relaxed),
                ack_base: side.ack_base.load(Relaxed),
                clock_shift: side.clock_shift.load(Relaxed),
                own_scale: side.own_scale.load(Relaxed).into(),
                gateway_scale: side.gateway_scale.load(Relaxed).into(),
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
    pub(super) fn write(&self, side: &SharedSide) {
        let Self { ends: SavedAddresses { remote, local }, terms, stream } = *self;
        for (place, value) in side.tuple.iter().zip(Tuple::from(Ends { remote, local })).chain([
            (&side.ifindex, terms.ifindex),
            (&side.seq_base, terms.seq_base),
            (&side.ack_base, terms.ack_base),
            (&side.clock_shift, terms.clock_shift),
            (&side.resent, 0),
            (&side.window, stream.window),
            (&side.timestamp, stream.timestamp),
        ]) {
            place.store(value, Relaxed);
        }
        side.own_scale.store(terms.own_scale as u8, Relaxed);
        side.gateway_scale.store(terms.gateway_scale as u8, Relaxed);
        side.stuck_len.store(0, Relaxed);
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
    pub(super) fn merge_into(self, side: &SharedSide) -> bool {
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
pub struct Ends {
    pub remote: SocketAddr,
    pub local: SocketAddr,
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

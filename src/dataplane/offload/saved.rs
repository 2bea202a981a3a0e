//! Copies one side of a flow between the memory that the programs share and the messages of an upgrade.

use std::sync::atomic::Ordering::Relaxed;

use super::tuple::Ends;
use crate::dataplane::handover::saved::{SavedAddresses, SavedSide, SavedStream, SavedTerms};
use crate::sys::flow::{SharedSide, Tuple};

impl SavedSide {
    /// A side that has carried nothing yet.
    pub(super) fn new(Ends { remote, local }: Ends) -> Self {
        Self {
            ends: SavedAddresses { remote, local },
            terms: SavedTerms::default(),
            stream: SavedStream::default(),
        }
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
    pub(super) fn write(&self, side: &SharedSide) {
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

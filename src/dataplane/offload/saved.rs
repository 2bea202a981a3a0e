//! A flow as plain values: what a slot starts from, and what passes to the next process in an upgrade.

use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::tuple::Ends;
use crate::sys::flow::{SharedSide, Tuple};
use crate::telemetry::Party;

#[derive(Clone, Serialize, Deserialize)]
pub struct SavedFlow {
    pub(super) sides: [SavedSide; 2],
    pub(super) first_to_close: Option<Party>,
    pub(super) first_to_break: Option<Party>,
    pub(super) has_ended: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct SavedSide {
    pub ends: Ends,
    pub terms: Terms,
    pub stream: Stream,
}

/// Fixed at the switch.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Terms {
    pub ifindex: u32,
    pub seq_base: u32,
    pub ack_base: u32,
    pub clock_shift: u32,
    pub own_scale: u32,
    pub gateway_scale: u32,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Stream {
    pub window: u32,
    pub timestamp: u32,
    pub sent: u64,
    pub acked: u64,
    pub fin: u64,
    pub claimed: u64,
}

impl SavedSide {
    pub fn new(ends: Ends) -> Self {
        Self { ends, terms: Terms::default(), stream: Stream::default() }
    }

    pub fn read(side: &SharedSide) -> Self {
        Self {
            ends: side.tuple.each_ref().map(|word| word.load(Relaxed)).into(),
            terms: Terms {
                ifindex: side.ifindex.load(Relaxed),
                seq_base: side.seq_base.load(Relaxed),
                ack_base: side.ack_base.load(Relaxed),
                clock_shift: side.clock_shift.load(Relaxed),
                own_scale: side.own_scale.load(Relaxed),
                gateway_scale: side.gateway_scale.load(Relaxed),
            },
            stream: Stream {
                window: side.window.load(Relaxed),
                timestamp: side.timestamp.load(Relaxed),
                sent: side.sent.load(Relaxed),
                acked: side.acked.load(Relaxed),
                fin: side.fin.load(Relaxed),
                claimed: side.claimed.load(Relaxed),
            },
        }
    }

    /// Only for a side that isn't listed.
    pub fn write(&self, side: &SharedSide) {
        let Self { ends, terms, stream } = *self;
        for (place, value) in side.tuple.iter().zip(Tuple::from(ends)).chain([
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

impl Stream {
    /// Adds to a side in use what another program has seen of it, and says whether that was news.
    pub fn merge_into(self, side: &SharedSide) -> bool {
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

//! Bounds the kernel memory that a bulk flow pins when its reader stalls.
//!
//! The kernel grows a receive buffer by how fast it is read, to many megabytes for a relay that splices. If the sink then
//! stops, all of that fills up. Small buffers cost wake-ups, so a flow gets larger ones once its reader has shown that it reads.

use std::time::Duration;

use socket2::Socket;

use crate::sys;

/// Far more than the buffers of a peer that doesn't read can take.
const PROVEN_AFTER: u64 = 4 << 20;
/// A source that needs more than this is far away, and the kernel knows best.
const MOST_WINDOW: u32 = 2 << 20;
/// A window must let one flow reach 10 Gbit/s.
const BYTES_PER_MICROSECOND: u32 = 1250;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Buffers {
    /// The flow has never been bulk, and saves the system calls.
    Untouched,
    Tight,
    Roomy,
}

impl Buffers {
    /// For a bulk flow whose sink has taken `delivered` bytes.
    pub fn fit(&mut self, source: &Socket, sink: &Socket, delivered: u64) {
        let (wanted, least_window, unsent) = match delivered {
            ..PROVEN_AFTER => (Self::Tight, 384 << 10, 256 << 10),
            _ => (Self::Roomy, 1280 << 10, 1 << 20),
        };
        if std::mem::replace(self, wanted) != wanted {
            sys::limit_unsent(sink, unsent);
            let window = |round_trip| window_for(round_trip, least_window, sys::largest_window());
            sys::fix_window(source, sys::least_round_trip(source).and_then(window));
        }
    }
}

/// `None` where a window of at most `allowed` would slow the flow down.
fn window_for(round_trip: Duration, least: u32, allowed: u32) -> Option<u32> {
    let needed = u32::try_from(round_trip.as_micros()).ok()?.checked_mul(BYTES_PER_MICROSECOND)?;
    (needed <= allowed.min(MOST_WINDOW) && allowed >= least / 2).then(|| needed.max(least).min(allowed))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_is_fixed_only_where_it_slows_nothing() {
        for (micros, allowed, window) in [
            (20, 4 << 20, Some(400_000)),
            (20, 212_992, Some(212_992)),
            (20, 100_000, None),
            (1000, 4 << 20, Some(1_250_000)),
            (1000, 212_992, None),
            (30_000, u32::MAX, None),
            (u64::MAX, u32::MAX, None),
        ] {
            assert_eq!(
                window_for(Duration::from_micros(micros), 400_000, allowed),
                window,
                "{micros} {allowed}"
            );
        }
    }
}

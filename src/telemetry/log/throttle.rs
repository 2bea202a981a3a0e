//! Limits how often one message is logged.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

/// Each throttled message may appear this many times in each window.
const BURST: u64 = 5;
const WINDOW_SECONDS: u64 = 10;

/// Logs like the `tracing` macro of that level, for a message that traffic could repeat without end.
macro_rules! throttled {
    ($level:ident, $($event:tt)+) => {{
        static THROTTLE: $crate::telemetry::log::Throttle = $crate::telemetry::log::Throttle::new();
        if let Some(suppressed) = THROTTLE.admit() {
            tracing::$level!(suppressed = (suppressed > 0).then_some(suppressed), $($event)+);
        }
    }};
}
pub(crate) use throttled;

pub struct Throttle {
    window: AtomicU64,
    seen: AtomicU64,
}

impl Throttle {
    pub const fn new() -> Self {
        Self { window: AtomicU64::new(0), seen: AtomicU64::new(0) }
    }

    /// If this occurrence may be logged, gives how many were held back before it.
    pub fn admit(&self) -> Option<u64> {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        self.admit_in(START.elapsed().as_secs() / WINDOW_SECONDS)
    }

    fn admit_in(&self, window: u64) -> Option<u64> {
        if self.window.fetch_max(window, Relaxed) < window {
            return Some(self.seen.swap(1, Relaxed).saturating_sub(BURST));
        }
        (self.seen.fetch_add(1, Relaxed) < BURST).then_some(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_to_a_burst_and_then_counted() {
        let throttle = Throttle::new();
        assert_eq!((0..1000).filter_map(|_| throttle.admit_in(0)).count() as u64, BURST);
        assert_eq!(throttle.admit_in(1), Some(1000 - BURST));
    }
}

//! Silence on a connection: keepalive finds a dead peer, and one idle clock covers both directions.

use std::time::{Duration, Instant};

use socket2::TcpKeepalive;

/// Under the idle limits of common NATs and load balancers; a dead peer is found in two minutes.
pub const KEEPALIVE_AFTER: Duration = Duration::from_secs(60);
pub const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);
pub const KEEPALIVE_PROBES: u32 = 6;
pub const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(KEEPALIVE_AFTER)
    .with_interval(KEEPALIVE_INTERVAL)
    .with_retries(KEEPALIVE_PROBES);
/// The time that a worker is told is that of its last wake-up, and the kernel counts in ticks, so
/// an activity may be recorded a little early. The clock must never fire early.
const MARGIN: Duration = Duration::from_millis(20);

pub struct IdleClock {
    /// Zero is never.
    timeout: Duration,
    last_activity: Instant,
}

impl IdleClock {
    pub fn new(timeout: Duration, now: Instant) -> Self {
        Self { timeout, last_activity: now }
    }

    /// Goes on from what another process knew at `saved_at`.
    pub fn resume(timeout: Duration, idle_for: Duration, saved_at: Instant) -> Self {
        Self::new(timeout, saved_at.checked_sub(idle_for).unwrap_or(saved_at))
    }

    pub fn touch(&mut self, now: Instant) {
        self.last_activity = now;
    }

    /// Its timeout, and how much of that has passed.
    pub fn reading(&self, now: Instant) -> (Duration, Duration) {
        (self.timeout, now - self.last_activity)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.last_activity.checked_add(self.timeout + MARGIN).filter(|_| !self.timeout.is_zero())
    }

    /// A slow reader can drain a full send queue for seconds without waking us, so before it
    /// fires, the clock asks how long ago the kernel last sent anything.
    pub fn has_expired(&mut self, now: Instant, since_last_send: impl FnOnce() -> Option<Duration>) -> bool {
        let is_due = |clock: &Self| clock.deadline().is_some_and(|deadline| deadline <= now);
        if is_due(self)
            && let Some(sent) = since_last_send().and_then(|ago| now.checked_sub(ago))
        {
            self.last_activity = self.last_activity.max(sent);
        }
        is_due(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn fires_after_the_last_byte_ours_or_the_kernels() {
        let start = Instant::now();
        let mut clock = IdleClock::new(10 * SECOND, start);
        clock.touch(start + SECOND);
        assert!(!clock.has_expired(start + 11 * SECOND, || None));
        assert!(!clock.has_expired(start + 12 * SECOND, || Some(3 * SECOND)));
        assert_eq!(clock.deadline(), Some(start + 19 * SECOND + MARGIN));
        assert!(clock.has_expired(start + 20 * SECOND, || Some(11 * SECOND)));
    }

    #[test]
    fn zero_is_never() {
        let start = Instant::now();
        assert!(!IdleClock::new(Duration::ZERO, start).has_expired(start + 1_000_000 * SECOND, || None));
    }
}

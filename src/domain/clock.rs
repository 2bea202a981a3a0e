//! Notices when the date is set, so that timers which are kept as dates can move with it.

use std::time::Instant;

use jiff::{SignedDuration, Timestamp};

/// A smaller difference is left to add up, since the two clocks aren't read at one moment.
const SMALLEST_JUMP: SignedDuration = SignedDuration::from_secs(1);

pub struct Clock {
    date: Timestamp,
    instant: Instant,
}

impl Clock {
    pub fn new() -> Self {
        Self { date: Timestamp::now(), instant: Instant::now() }
    }

    /// How far the date has moved, beyond the time that has passed, since the last jump.
    pub fn jump(&mut self) -> Option<SignedDuration> {
        let now = Self::new();
        let passed = SignedDuration::try_from(now.instant - self.instant).ok()?;
        let jump = now.date.duration_since(self.date) - passed;
        if jump.abs() < SMALLEST_JUMP {
            return None;
        }
        *self = now;
        Some(jump)
    }
}

//! Tells whether one direction of a connection is bulk, which is spliced and waits for its turn.

use std::time::Instant;

use super::scratch::BUFFER_SIZE;
use crate::sys::task::ticks;

/// Below this, copying is cheaper than a pipe.
const WORTH_SPLICING: usize = BUFFER_SIZE / 4;
/// A bulk flow has the odd small read, and going back to copying for it would cost more.
const PATIENCE: u8 = 3;
/// A transfer outruns its sender for moments. After a longer pause, what comes next is a new message.
const LONGEST_PAUSE_MILLIS: u32 = 10;

#[derive(Clone, Copy)]
pub enum Pace {
    Small,
    /// `patience` is how many more small reads it takes to end this.
    Bulk {
        patience: u8,
    },
    /// Bulk, with nothing left to move since this time in [`millis`].
    Paused {
        patience: u8,
        since: u32,
    },
}

impl Pace {
    pub fn is_bulk(self) -> bool {
        !matches!(self, Self::Small)
    }

    pub fn on_copy(&mut self, len: usize) {
        *self = if len == BUFFER_SIZE { Self::Bulk { patience: PATIENCE } } else { Self::Small };
    }

    pub fn on_splice(&mut self, len: usize) {
        *self = match *self {
            _ if len >= WORTH_SPLICING => Self::Bulk { patience: PATIENCE },
            Self::Bulk { patience: left @ 2.. } => Self::Bulk { patience: left - 1 },
            _ => Self::Small,
        };
    }

    /// Follows the pauses of a bulk flow. It `is_busy` while it has bytes to read or to send.
    pub fn observe(&mut self, is_busy: bool, now: Instant) {
        *self = match *self {
            Self::Paused { since, .. } if millis(now).wrapping_sub(since) > LONGEST_PAUSE_MILLIS => {
                Self::Small
            }
            Self::Paused { patience, .. } if is_busy => Self::Bulk { patience },
            Self::Bulk { patience } if !is_busy => Self::Paused { patience, since: millis(now) },
            unchanged => unchanged,
        };
    }
}

/// A clock small enough to cost a connection no memory. Where it wraps, a flow waits for one turn too many.
fn millis(now: Instant) -> u32 {
    (ticks(now) / 1000) as u32
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn bulk() -> Pace {
        let mut pace = Pace::Small;
        pace.on_copy(BUFFER_SIZE);
        pace
    }

    #[test]
    fn small_reads_in_a_row_end_bulk() {
        let mut pace = bulk();
        let is_bulk = [50, 50, WORTH_SPLICING, 50, 50, 50].map(|len| {
            pace.on_splice(len);
            pace.is_bulk()
        });
        assert_eq!(is_bulk, [true, true, true, true, true, false]);
    }

    #[test]
    fn a_pause_ends_bulk_and_a_slow_reader_does_not() {
        let start = Instant::now() + Duration::from_secs(3600);
        for (was_busy, millis, is_bulk) in [(false, 2, true), (false, 50, false), (true, 5000, true)] {
            let mut pace = bulk();
            pace.observe(was_busy, start);
            pace.observe(true, start + Duration::from_millis(millis));
            assert_eq!(pace.is_bulk(), is_bulk, "{was_busy} {millis}");
        }
    }
}

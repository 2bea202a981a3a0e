//! When each operation starts.

use std::time::{Duration, Instant};

#[derive(Clone, Copy)]
pub enum Pace {
    /// This many, each as soon as there is room for it.
    Count(usize),
    /// Each as soon as there is room for it, for this long.
    Flat(Duration),
    /// Evenly spaced over `length`, whether or not the proxy keeps up.
    Fixed { per_second: u32, length: Duration },
    /// The same rate, at random moments as of independent clients, so that operations overlap even at a low rate.
    Random { per_second: u32, length: Duration },
}

#[derive(Debug, PartialEq, Eq)]
pub enum Next {
    /// Start one, and count its latency from this moment, which may be long past.
    Due(Instant),
    NotBefore(Instant),
    Over,
}

pub struct Schedule {
    pace: Pace,
    start: Instant,
    started: usize,
    /// When the next operation is due at a random pace, from the start.
    drawn: Duration,
}

impl Schedule {
    pub fn new(pace: Pace, start: Instant) -> Self {
        Self { pace, start, started: 0, drawn: Duration::ZERO }
    }

    pub fn next(&mut self, now: Instant) -> Next {
        let due = match self.pace {
            Pace::Count(count) => (self.started < count).then_some(now),
            Pace::Flat(length) => (self.started == 0 || now < self.start + length).then_some(now),
            Pace::Fixed { per_second, length } => {
                let offset = Duration::from_secs(self.started as u64) / per_second;
                (offset < length).then(|| self.start + offset)
            }
            Pace::Random { length, .. } => (self.drawn < length).then(|| self.start + self.drawn),
        };
        match due {
            None => Next::Over,
            Some(due) if due > now => Next::NotBefore(due),
            Some(due) => {
                self.started += 1;
                if let Pace::Random { per_second, .. } = self.pace {
                    let gap = -(1.0 - rand::random::<f64>()).ln();
                    self.drawn += Duration::from_secs_f64(gap) / per_second;
                }
                Next::Due(due)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_operation_keeps_its_intended_time() {
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let pace = Pace::Fixed { per_second: 100, length: Duration::from_millis(30) };
        let mut schedule = Schedule::new(pace, start);

        assert_eq!(schedule.next(at(0)), Next::Due(at(0)));
        assert_eq!(schedule.next(at(1)), Next::NotBefore(at(10)));
        // A pause past the end of the turn omits nothing.
        assert_eq!(schedule.next(at(500)), Next::Due(at(10)));
        assert_eq!(schedule.next(at(500)), Next::Due(at(20)));
        assert_eq!(schedule.next(at(500)), Next::Over);
    }
}

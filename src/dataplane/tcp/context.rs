//! What a worker lends a connection while it runs: a share of its time, its buffer and its pipes.

use std::time::{Duration, Instant};

use super::pipes::PipePool;
use crate::dataplane::ending::Ending;

/// Holds two full TLS records. A read that fills it marks a flow as bulk.
pub const BUFFER_SIZE: usize = 32 * 1024;
/// Large turns are the cheapest per byte, but a small flow waits behind one. So a turn is smaller the more recently
/// a small flow has moved. Within the first of these times, a near peer's answer to that is likely on its way.
const QUANTA_IN_COMPANY: [(Duration, usize); 2] =
    [(Duration::from_micros(200), 16 << 10), (Duration::from_millis(2), 64 << 10)];
const QUANTUM_ALONE: usize = 2 << 20;

pub struct TcpContext<'a> {
    pub scratch: &'a mut Scratch,
    pub cause: Cause,
    pub now: Instant,
}

/// An error is the end of the connection, be that a clean one.
pub type TcpStep<T = Next> = Result<T, Ending>;

/// Why a connection is being run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The connection is new, or one of its sockets is ready. It does only what is quick.
    Event,
    /// The connection had yielded, and its turn has come. Only now does a bulk flow move.
    Turn,
    Deadline,
}

/// What a connection that goes on needs next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// There is nothing to do until a socket is ready or the deadline comes.
    Wait,
    /// There is more to do now, after its neighbours have had a turn.
    Yield,
}

/// What all the connections of one worker share, so that an idle one holds nothing.
pub struct Scratch {
    pub buffer: Box<[u8]>,
    pub pipes: PipePool,
    pub(super) last_small_flow: Option<Instant>,
}

impl Scratch {
    /// With no pipes, everything is copied.
    pub fn new(max_pipes: usize) -> Self {
        Self { buffer: vec![0; BUFFER_SIZE].into(), pipes: PipePool::new(max_pipes), last_small_flow: None }
    }

    /// How much a bulk flow moves before its neighbours get a turn.
    pub(super) fn quantum(&self, now: Instant) -> usize {
        let since = self.last_small_flow.map_or(Duration::MAX, |last| now - last);
        let in_company = QUANTA_IN_COMPANY.into_iter().find(|(window, _)| since < *window);
        in_company.map_or(QUANTUM_ALONE, |(_, quantum)| quantum)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_grows_with_the_time_since_a_small_flow_moved() {
        let start = Instant::now();
        let mut scratch = Scratch::new(0);
        assert_eq!(scratch.quantum(start), 2 << 20);
        scratch.last_small_flow = Some(start);
        let quanta = [0, 199, 200, 2000].map(|micros| scratch.quantum(start + Duration::from_micros(micros)));
        assert_eq!(quanta, [16 << 10, 16 << 10, 64 << 10, 2 << 20]);
    }
}

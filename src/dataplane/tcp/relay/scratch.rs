//! What all the connections of one worker share, so that an idle one holds nothing.

use std::time::{Duration, Instant};

use super::pipes::PipePool;

/// Holds two full TLS records. A read that fills it marks a flow as bulk.
pub const BUFFER_SIZE: usize = 32 * 1024;
/// Large turns are the cheapest per byte, but a small flow waits behind one. So they shrink while
/// a small flow has moved within the window.
const QUANTUM_ALONE: usize = 2 << 20;
const QUANTUM_IN_COMPANY: usize = 64 << 10;
const COMPANY_WINDOW: Duration = Duration::from_millis(2);

pub struct Scratch {
    pub buffer: Box<[u8]>,
    pub(super) pipes: PipePool,
    last_small_flow: Option<Instant>,
}

impl Scratch {
    /// With no pipes, everything is copied.
    pub fn new(max_pipes: usize) -> Self {
        Self { buffer: vec![0; BUFFER_SIZE].into(), pipes: PipePool::new(max_pipes), last_small_flow: None }
    }

    pub fn close_spare_pipes(&mut self) {
        self.pipes.close_spares();
    }

    pub(super) fn note_small_flow(&mut self, now: Instant) {
        self.last_small_flow = Some(now);
    }

    /// How much a bulk flow moves before its neighbours get a turn.
    pub(super) fn quantum(&self, now: Instant) -> usize {
        let has_company = self.last_small_flow.is_some_and(|last| now - last < COMPANY_WINDOW);
        if has_company { QUANTUM_IN_COMPANY } else { QUANTUM_ALONE }
    }
}

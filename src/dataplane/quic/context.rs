//! What the worker lends a session while it runs, and how a session ends.

use std::time::Instant;

use mio::Registry;

use crate::dataplane::ending::{ConnectionLog, Ending};
use crate::dataplane::shared::Shared;
use crate::dataplane::woken::WokenDials;
use crate::protocol::quic::CloseCode;
use crate::telemetry::{Dropped, Outcome};

pub struct QuicContext<'a> {
    pub shared: &'a Shared,
    pub registry: &'a Registry,
    pub log: &'a mut ConnectionLog,
    pub woken: &'a WokenDials,
    pub now: Instant,
}

impl QuicContext<'_> {
    pub fn note_dropped(&self, reason: Dropped, count: usize) {
        self.shared.quic.stats.add_dropped(reason, count);
    }
}

/// How a session ends, and what a client that still waits for its first answer is told.
#[derive(Clone, Copy)]
pub struct SessionEnd {
    pub ending: Ending,
    pub code: Option<CloseCode>,
}

/// An ending is a refusal, unless it is made [`SessionEnd::silent`].
impl<E: Into<Ending>> From<E> for SessionEnd {
    fn from(ending: E) -> Self {
        Self { ending: ending.into(), code: Some(CloseCode::ConnectionRefused) }
    }
}

impl SessionEnd {
    pub fn silent(ending: impl Into<Ending>) -> Self {
        Self { ending: ending.into(), code: None }
    }
}

/// An error ends the session.
pub type SessionStep<T = ()> = Result<T, SessionEnd>;

pub fn refuse<T>(outcome: Outcome, reason: &'static str) -> SessionStep<T> {
    Err(SessionEnd::from(Ending::refused(outcome, reason)))
}

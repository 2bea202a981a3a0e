//! What the worker lends a session while it runs, and how a session ends.

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Instant;

use mio::Registry;

use crate::dataplane::connection_log::ConnectionLog;
use crate::dataplane::ending::Ending;
use crate::dataplane::shared::Shared;
use crate::dataplane::woken::WokenDials;
use crate::protocol::quic::CloseCode;
use crate::telemetry::{Dropped, Outcome};

pub struct Context<'a> {
    pub shared: &'a Shared,
    pub registry: &'a Registry,
    pub log: &'a mut ConnectionLog,
    pub woken: &'a WokenDials,
    pub now: Instant,
}

impl Context<'_> {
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

impl SessionEnd {
    pub fn refusal(ending: impl Into<Ending>) -> Self {
        Self { ending: ending.into(), code: Some(CloseCode::ConnectionRefused) }
    }

    pub fn silent(ending: impl Into<Ending>) -> Self {
        Self { ending: ending.into(), code: None }
    }
}

pub type SessionStep<T = ()> = ControlFlow<SessionEnd, T>;

pub fn refuse<T>(outcome: Outcome, reason: &'static str) -> SessionStep<T> {
    Break(SessionEnd::refusal(Ending::refused(outcome, reason)))
}

pub fn or_refuse<T>(result: Result<T, impl Into<Ending>>) -> SessionStep<T> {
    result.map_or_else(|error| Break(SessionEnd::refusal(error)), Continue)
}

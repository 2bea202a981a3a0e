//! What a session is lent while it runs, and how it ends.

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Instant;

use mio::Registry;

use crate::dataplane::connection_log::ConnectionLog;
use crate::dataplane::ending::Ending;
use crate::dataplane::shared::Shared;
use crate::protocol::quic::CloseCode;
use crate::telemetry::Dropped;

pub struct Context<'a> {
    pub shared: &'a Shared,
    pub registry: &'a Registry,
    pub log: &'a mut ConnectionLog,
    pub now: Instant,
}

impl Context<'_> {
    pub fn note_dropped(&self, reason: Dropped, count: usize) {
        self.shared.quic.stats.add_dropped(reason, count);
    }
}

/// How a session ends, and what a client that still waits for its first answer is told.
#[derive(Clone, Copy)]
pub struct End {
    pub ending: Ending,
    pub code: Option<CloseCode>,
}

impl End {
    pub fn refusal(ending: impl Into<Ending>) -> Self {
        Self { ending: ending.into(), code: Some(CloseCode::ConnectionRefused) }
    }

    pub fn silent(ending: impl Into<Ending>) -> Self {
        Self { ending: ending.into(), code: None }
    }
}

pub type Step<T = ()> = ControlFlow<End, T>;

pub fn or_refuse<T>(result: Result<T, impl Into<Ending>>) -> Step<T> {
    result.map_or_else(|error| Break(End::refusal(error)), Continue)
}

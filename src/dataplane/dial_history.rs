//! What became of a connection's attempts to reach an endpoint.

use std::sync::Arc;
use std::time::Duration;

use crate::model::address::Address;
use crate::telemetry::{DialFailure, Record};

#[derive(Default)]
pub struct DialHistory {
    pub attempts: u8,
    pub connect_ms: u32,
    /// No connect has worked since the last failure.
    is_failing: bool,
    #[allow(clippy::box_collection, reason = "most connections have none, and pay for one pointer")]
    failures: Option<Box<Vec<DialFailure>>>,
}

impl DialHistory {
    pub fn note_attempt(&mut self) {
        self.attempts = self.attempts.saturating_add(1);
    }

    pub fn note_connected(&mut self, took: Duration) {
        self.connect_ms = took.as_millis().try_into().unwrap_or(u32::MAX);
        self.is_failing = false;
    }

    pub fn note_failure(&mut self, backend: &Arc<str>, endpoint: Option<&Address>, error: impl ToString) {
        let endpoint = endpoint.cloned();
        let failure =
            DialFailure { deployment_config: backend.clone(), endpoint, error: error.to_string().into() };
        self.failures.get_or_insert_default().push(failure);
        self.is_failing = true;
    }

    pub fn failures(&self) -> &[DialFailure] {
        self.failures.as_deref().map_or(&[], Vec::as_slice)
    }

    pub fn standing_error(&self) -> Option<Arc<str>> {
        self.failures().last().filter(|_| self.is_failing).map(|failure| failure.error.clone())
    }
}

impl From<&Record> for DialHistory {
    fn from(record: &Record) -> Self {
        Self {
            attempts: record.attempts,
            connect_ms: record.connect_ms.unwrap_or(0),
            is_failing: record.error.is_some(),
            failures: (!record.failures.is_empty()).then(|| record.failures.clone().into()),
        }
    }
}

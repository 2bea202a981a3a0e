//! How a connection ends, with one outcome and by one party, and how that is recorded.

use std::time::Instant;

use crate::admission::Refusal;
use crate::dataplane::connection_info::ConnectionInfo;
use crate::model::Shown;
use crate::protocol::HelloError;
use crate::telemetry::access_log::{AccessLog, Batch};
use crate::telemetry::log::throttled;
use crate::telemetry::{Outcome, Party, Record, Refusals};
use crate::upstream::DialError;

#[derive(Clone, Copy, Debug)]
pub struct Ending {
    pub outcome: Outcome,
    pub by: Party,
    /// Why the gateway refused the connection, if it did.
    pub reason: Option<&'static str>,
}

impl Ending {
    pub fn refused(outcome: Outcome, reason: &'static str) -> Self {
        Self { outcome, by: Party::Gateway, reason: Some(reason) }
    }

    pub fn by(self, by: Party) -> Self {
        Self { by, ..self }
    }
}

impl From<Outcome> for Ending {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, by: Party::Gateway, reason: None }
    }
}

impl From<HelloError> for Ending {
    fn from(error: HelloError) -> Self {
        Self::refused(error.into(), error.reason())
    }
}

impl From<DialError> for Ending {
    fn from(error: DialError) -> Self {
        let outcome = match error {
            DialError::Refused | DialError::Denied(_) | DialError::NotEnforcing => Outcome::Denied,
            DialError::NoEndpoint | DialError::Drained | DialError::Unhealthy | DialError::Unreachable => {
                Outcome::ConnectFailed
            }
        };
        Self::refused(outcome, error.reason())
    }
}

impl From<Refusal> for Ending {
    fn from(refusal: Refusal) -> Self {
        Self::refused(refusal.outcome(), refusal.reason())
    }
}

/// Numbers a worker's connections, and records those that end, for the access log and for the list of refusals.
pub struct ConnectionLog {
    access_log: Option<Batch>,
    pub refused: Refusals,
    pub last_id: u64,
    /// The step between this worker's ids, so that no two workers give the same one.
    workers: u64,
}

impl ConnectionLog {
    pub fn new(access_log: Option<&AccessLog>, worker: usize, workers: usize) -> Self {
        let access_log = access_log.map(AccessLog::batch);
        Self { access_log, refused: Refusals::default(), last_id: worker as u64, workers: workers as u64 }
    }

    pub fn next_id(&mut self) -> u64 {
        self.last_id += self.workers;
        self.last_id
    }

    /// Makes the ids of new connections higher than `id`.
    pub fn number_after(&mut self, id: u64) {
        self.last_id += id.saturating_sub(self.last_id).next_multiple_of(self.workers);
    }

    /// When the lines gathered for the access log have to be flushed.
    pub fn due(&self) -> Option<Instant> {
        self.access_log.as_ref()?.due
    }

    pub fn flush(&mut self) {
        if let Some(batch) = &mut self.access_log {
            batch.flush();
        }
    }

    pub fn note(&mut self, info: &ConnectionInfo, ending: Ending, now: Instant) {
        let has_failed = ending.reason.is_some() || info.dials.standing_error().is_some();
        if self.access_log.is_none() && !has_failed {
            return;
        }
        let record = Record {
            outcome: Some(ending.outcome),
            reason: ending.reason.map(Into::into),
            ended_by: Some(ending.by),
            ..info.record(now)
        };
        if let Some(batch) = &mut self.access_log {
            batch.add(&record, now);
        }
        if let Some(reason) = ending.reason {
            let sni = record.sni.as_ref().map(|name| name.as_str());
            let ingress = Shown(&record.ingress);
            throttled!(info, client = %record.client, %ingress, sni, outcome = %ending.outcome.as_str(), reason, "connection refused");
        }
        if has_failed {
            self.refused.push(record);
        }
    }
}

//! Records a worker's ended connections, for the access log and for the list of refusals.

use std::collections::VecDeque;
use std::time::Instant;

use crate::dataplane::connection_info::{ConnectionInfo, Ending};
use crate::model::text::Shown;
use crate::telemetry::Record;
use crate::telemetry::access_log::{AccessLog, Batch};
use crate::telemetry::log::throttled;

/// How many refused connections `/status` shows.
pub const LATEST_REFUSED: usize = 50;

pub struct ConnectionLog {
    access_log: Option<Batch>,
    pub refused: VecDeque<Record>,
}

impl ConnectionLog {
    pub fn new(access_log: Option<&AccessLog>) -> Self {
        Self { access_log: access_log.map(AccessLog::batch), refused: VecDeque::new() }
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
        if self.access_log.is_none() && ending.reason.is_none() {
            return;
        }
        let record = Record { outcome: Some(ending.outcome), reason: ending.reason, ..info.record(now) };
        if let Some(batch) = &mut self.access_log {
            batch.add(&record, now);
        }
        if let Some(reason) = ending.reason {
            let (sni, ingress) = (record.sni.as_ref().map(|name| name.as_str()), Shown(&record.ingress));
            throttled!(info, client = %record.client, %ingress, sni, outcome = %ending.outcome.as_str(), reason, "connection refused");
            self.refused.truncate(LATEST_REFUSED - 1);
            self.refused.push_front(record);
        }
    }
}

//! Keeps the record of Domains' hosts in step with the state folder.

use std::io;
use std::sync::Arc;

use crate::domain::store::{Record, StateFolder, Store, StoredRecord};
use crate::telemetry::log::throttled;

pub struct Ledger {
    /// `None` in a cluster, where each Domain's status is its record.
    folder: Option<Arc<StateFolder>>,
    record: Record,
    /// What the folder holds.
    stored: StoredRecord,
    /// Set by the first Domain. Until then nothing is written, since the folder may be another gateway's.
    is_ours: bool,
    is_unsaved: bool,
}

impl Ledger {
    pub fn new(folder: Option<Arc<StateFolder>>) -> Self {
        Self {
            folder,
            record: Record::default(),
            stored: StoredRecord::default(),
            is_ours: false,
            is_unsaved: false,
        }
    }

    /// The record, read from the folder unless this process has the newer one.
    pub fn read(&mut self) -> &Record {
        let Some(folder) = self.folder.as_ref().filter(|_| !(self.is_ours && self.record.is_whole())) else {
            return &self.record;
        };
        let read = folder
            .record()
            .and_then(|stored| Ok((Record::from_stored(&stored).map_err(io::Error::other)?, stored)));
        match read {
            Ok((record, stored)) => {
                let seen = std::mem::replace(&mut self.record, record);
                if self.is_ours {
                    self.record.extend(seen);
                }
                self.stored = stored;
            }
            Err(error) => self.record.unreadable = Some(error.to_string()),
        }
        &self.record
    }

    /// `has_domains` says whether the files being served declare any.
    pub(super) fn commit(&mut self, record: Record, has_domains: bool) {
        self.record = record;
        self.is_ours |= has_domains;
        if let (Some(error), true) = (&self.record.unreadable, has_domains) {
            tracing::warn!(%error, "can't read which Domain has which host");
        }
        self.is_unsaved = self.is_ours && self.record.is_whole();
        self.save();
    }

    pub(super) fn is_unsaved(&self) -> bool {
        self.is_unsaved
    }

    pub(super) fn save(&mut self) {
        let Some(folder) = self.folder.as_ref().filter(|_| self.is_unsaved) else {
            self.is_unsaved = false;
            return;
        };
        let wanted = self.record.to_stored();
        match if wanted == self.stored { Ok(()) } else { folder.set_record(&wanted) } {
            Ok(()) => (self.stored, self.is_unsaved) = (wanted, false),
            // In an upgrade, the old process has the folder for a while yet.
            Err(_) if !folder.is_writer().unwrap_or(true) => {}
            Err(error) => throttled!(warn, %error, "can't record which Domain has which host"),
        }
    }
}

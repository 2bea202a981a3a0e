//! Keeps the record of Domains' hosts in step with the state folder.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use super::resolve::LoadRefusal;
use crate::domain::store::{ClaimRecord, StateFolder, Store, StoredRecord};
use crate::telemetry::log::throttled;

#[derive(Default)]
pub struct Ledger {
    /// `None` in a cluster, where each Domain's status is its record.
    folder: Option<Arc<StateFolder>>,
    record: ClaimRecord,
    /// What the folder holds.
    stored: StoredRecord,
    /// Set by the first Domain. Until then nothing is written, since the folder may be another gateway's.
    is_ours: bool,
    pub(super) is_unsaved: bool,
}

impl Ledger {
    pub fn new(folder: Option<Arc<StateFolder>>) -> Self {
        Self { folder, ..Self::default() }
    }

    /// The record, read from the folder unless this process has the newer one.
    pub fn read(&mut self) -> &ClaimRecord {
        let Some(folder) = self.folder.as_ref().filter(|_| !(self.is_ours && self.record.is_whole())) else {
            return &self.record;
        };
        let parse =
            |stored: StoredRecord| Ok((ClaimRecord::from_stored(&stored).map_err(io::Error::other)?, stored));
        match folder.record().and_then(parse) {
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

    /// Takes the record of a configuration that is about to be served. `has_domains` says whether its files declare
    /// any. It fails, and changes nothing, if an enforced host would be served without being on record.
    pub(super) fn commit(&mut self, record: ClaimRecord, has_domains: bool) -> Result<(), LoadRefusal> {
        let is_ours = self.is_ours || has_domains;
        let saved = match &record.unreadable {
            _ if !is_ours => Ok(true),
            Some(error) => Err(error.clone()),
            None => self.write(&record).map_err(|error| error.to_string()),
        };
        if let Err(error) = &saved {
            let stored = ClaimRecord::from_stored(&self.stored).unwrap_or_default();
            let enforced = |record: &ClaimRecord| -> BTreeSet<_> {
                let entries = record.iter().filter(|(.., recorded)| recorded.enforced);
                entries.map(|(name, host, recorded)| (host.clone(), name.clone(), recorded.granted)).collect()
            };
            if let Some((host, ..)) = enforced(&record).difference(&enforced(&stored)).next() {
                let message = format!("{host} enforces mTLS, and that can't be recorded: {error}");
                return Err(LoadRefusal::new(
                    message,
                    "repair the state folder, or give another `--state-dir`",
                ));
            }
            tracing::warn!(%error, "can't record which Domain has which host");
        }
        self.is_unsaved = saved != Ok(true) && record.is_whole();
        self.record = record;
        self.is_ours = is_ours;
        Ok(())
    }

    /// Tries again what couldn't be saved.
    pub(super) fn save(&mut self) {
        if self.is_unsaved {
            match self.write(&self.record.clone()) {
                Ok(is_saved) => self.is_unsaved = !is_saved,
                Err(error) => throttled!(warn, %error, "can't record which Domain has which host"),
            }
        }
    }

    /// False in an upgrade, while the old process still has the folder.
    fn write(&mut self, record: &ClaimRecord) -> io::Result<bool> {
        let wanted = record.to_stored();
        if let Some(folder) = self.folder.as_ref().filter(|_| wanted != self.stored) {
            match folder.set_record(&wanted) {
                Ok(()) => self.stored = wanted,
                Err(_) if !folder.is_writer().unwrap_or(true) => return Ok(false),
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }
}

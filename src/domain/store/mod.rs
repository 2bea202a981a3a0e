//! Where certificates, keys and records are kept: what the state folder and Kubernetes Secrets both offer.

mod disk;
mod folder;
mod record;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

pub use self::disk::write_atomically;
pub use self::folder::StateFolder;
pub use self::record::{ClaimRecord, Recorded, StoredRecord};
use crate::model::ObjectName;
use crate::sys::task::blocking;

pub const CERTIFICATE: &str = "tls.crt";
pub const KEY: &str = "tls.key";
pub const REQUEST: &str = "tls.csr";
pub const CA_CERTIFICATE: &str = "ca.crt";
pub const CA_KEY: &str = "ca.key";
/// Who issued a certificate, and when.
pub const ORIGIN: &str = "origin.json";
pub const ACCOUNT: &str = "account.json";
/// The `--acme-eab-kid` that an account was made with.
pub const ACCOUNT_BINDING: &str = "eab-kid";

/// Files that change together, by name.
pub type Files = BTreeMap<String, Vec<u8>>;

/// Names one set of files: a folder in the state folder, or a Secret.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum StoreKey {
    Authority,
    /// An ACME account, by a digest of its directory's URL.
    Account(String),
    Platform,
    Certificate(ObjectName),
    Identity(ObjectName),
}

/// A small record beside a slot's files, which is written separately from them.
#[derive(Clone, Copy, Debug)]
pub enum Annotation {
    Attempts,
    LastTry,
    /// An open ACME order, which holds a private key.
    Order,
    Delivered,
}

impl Annotation {
    pub fn name(self) -> &'static str {
        match self {
            Self::Attempts => "attempts.json",
            Self::LastTry => "last-try.json",
            Self::Order => "order.json",
            Self::Delivered => "delivered",
        }
    }
}

/// One set of files in a store.
#[derive(Clone)]
pub struct Slot {
    pub store: Arc<dyn Store>,
    pub key: StoreKey,
}

impl Slot {
    pub fn place(&self) -> String {
        self.store.place(&self.key)
    }

    pub fn note(&self, note: Annotation) -> io::Result<Option<Vec<u8>>> {
        self.store.annotation(&self.key, note)
    }

    pub async fn set_note(&self, note: Annotation, content: Option<Vec<u8>>) -> io::Result<()> {
        self.change(move |store, key| store.annotate(key, note, content)).await
    }

    /// Runs `write` beside the runtime, since a store's writes may block for long.
    pub async fn change(
        &self,
        write: impl FnOnce(&dyn Store, &StoreKey) -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let Self { store, key } = self.clone();
        blocking(move || write(&*store, &key)).await
    }
}

/// Keeps certificates, keys and records. Reads are quick. Writes may block for long.
pub trait Store: Send + Sync {
    /// Where the slot is, for people and for `--on-certificate`.
    fn place(&self, slot: &StoreKey) -> String;

    /// Empty for a slot that has nothing yet.
    fn read(&self, slot: &StoreKey) -> io::Result<Files>;

    /// The chain in a slot that somebody else, such as cert-manager, has made and renews.
    fn foreign_certificate(&self, _slot: &StoreKey) -> Option<Vec<u8>> {
        None
    }

    /// Changes when the slot or its notes do, and costs far less than reading them.
    fn stamp(&self, slot: &StoreKey) -> u64;

    /// Replaces all of a slot's files at once, save the workload's request. The CA is never replaced.
    fn write(&self, slot: &StoreKey, files: Files) -> io::Result<()>;

    fn annotation(&self, slot: &StoreKey, note: Annotation) -> io::Result<Option<Vec<u8>>>;

    fn annotate(&self, slot: &StoreKey, note: Annotation, content: Option<Vec<u8>>) -> io::Result<()>;

    /// At a start, makes the keys that are stored as readable as new ones will be.
    fn share_stored_keys(&self) {}

    /// Fails if a new key couldn't be made readable by its workload.
    fn check_key_access(&self) -> io::Result<()> {
        Ok(())
    }

    /// Whether this process is the one that writes; it becomes so if it can.
    fn is_writer(&self) -> io::Result<bool>;

    /// Stops writing for good, so that another process can.
    fn retire(&self);

    /// Whether each `platform` Domain needs a copy of the shared certificate and key in its own slot.
    fn copies_platform_certificate(&self) -> bool;

    /// The answer to a pending ACME challenge.
    fn challenge(&self, token: &str) -> Option<String>;

    /// Returns once every process that may be asked knows the answer.
    fn set_challenge(&self, token: &str, answer: Option<String>) -> io::Result<()>;
}

//! The state folder. Nothing of it is made until something has to be written.

use std::collections::HashMap;
use std::fs::{self, File, TryLockError};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError, RwLock};

use super::disk::{CURRENT, FileAccess, create_folders, detach, draft, write_atomically};
use super::record::StoredRecord;
use super::{
    ACCOUNT, ACCOUNT_BINDING, Annotation, CA_CERTIFICATE, CA_KEY, CERTIFICATE, Files, KEY, ORIGIN, REQUEST,
    Store, StoreKey,
};
use crate::sys::task::locked;
use crate::telemetry::log::throttled;

const FORMAT: &str = "1";
/// Which Domain has each host.
const CLAIMS: &str = "claims.json";
/// Which Domains enforce mTLS.  A folder that 0.1 wrote lacks this file.
const ENFORCEMENT: &str = "enforced.json";
/// A workload may write to its folder, so reads are bounded, at far more than any chain.
const MAX_FILE_BYTES: u64 = 1 << 20;

pub struct StateFolder {
    /// `None` where neither a flag nor the environment gives one.
    root: Option<PathBuf>,
    key_group: Option<u32>,
    /// Each write holds this for reading, so that retiring waits for them.
    lock: RwLock<WriterLock>,
    challenges: Mutex<HashMap<String, String>>,
}

/// In an upgrade the new process only reads, until the old one has retired.
enum WriterLock {
    Wanted,
    Held(File),
    Retired,
}

impl StateFolder {
    pub fn new(root: Option<PathBuf>, key_group: Option<u32>) -> Self {
        let root = root.map(|root| std::path::absolute(&root).unwrap_or(root));
        Self { root, key_group, lock: RwLock::new(WriterLock::Wanted), challenges: Mutex::default() }
    }

    /// The record is empty where there is no state folder.
    pub fn record(&self) -> io::Result<StoredRecord> {
        if self.root.is_none() {
            return Ok(StoredRecord::default());
        }
        let root = self.checked_root()?;
        Ok(StoredRecord {
            claims: read_json(&root.join(CLAIMS))?,
            enforcement: read_json(&root.join(ENFORCEMENT))?,
        })
    }

    /// A record that can't be read is left for someone to repair.
    pub fn set_record(&self, record: &StoredRecord) -> io::Result<()> {
        self.record()?;
        let root = self.checked_root()?;
        self.while_writer(|| {
            // In this order, a kill between the two leaves no enforced host off the record.
            self.replace(&root.join(ENFORCEMENT), &serde_json::to_vec_pretty(&record.enforcement)?)?;
            self.replace(&root.join(CLAIMS), &serde_json::to_vec_pretty(&record.claims)?)
        })
    }

    /// The root, if it is in a format that this version knows.
    fn checked_root(&self) -> io::Result<&Path> {
        let Some(root) = &self.root else {
            return Err(io::Error::other("there is no state folder; give `--state-dir`"));
        };
        match read(&root.join("VERSION"), MAX_FILE_BYTES)? {
            Some(version) if version.trim_ascii() != FORMAT.as_bytes() => {
                let cause = "it names a format that this version doesn't know; use the version that wrote it, or another `--state-dir`";
                Err(named(&root.join("VERSION"), io::Error::other(cause)))
            }
            _ => Ok(root),
        }
    }

    fn created_root(&self) -> io::Result<&Path> {
        let root = self.checked_root()?;
        if !root.join("VERSION").exists() {
            self.replace(&root.join("VERSION"), format!("{FORMAT}\n").as_bytes())?;
        }
        Ok(root)
    }

    fn folder(&self, slot: &StoreKey) -> PathBuf {
        let root = self.root.as_deref().unwrap_or(Path::new("the state folder"));
        root.join(match slot {
            StoreKey::Authority => "ca".to_owned(),
            StoreKey::Account(directory) => format!("acme/{directory}"),
            StoreKey::Platform => "platform".to_owned(),
            StoreKey::Certificate(domain) => format!("certificates/{domain}"),
            StoreKey::Identity(domain) => format!("identities/{domain}"),
        })
    }

    /// An open order is kept out of the folder that its workload mounts, and may write to.
    fn note_path(&self, slot: &StoreKey, note: Annotation) -> PathBuf {
        match (&self.root, slot, note) {
            (Some(root), StoreKey::Certificate(domain), Annotation::Order) => {
                root.join(format!("orders/{domain}"))
            }
            _ => self.folder(slot),
        }
        .join(note.name())
    }

    fn access(&self) -> FileAccess {
        FileAccess::new(self.root.as_deref(), self.key_group)
    }

    /// The access for files that go to `folder`, which may be outside the state folder.
    pub fn access_for(&self, folder: &Path) -> FileAccess {
        let real = |path: &Path| {
            std::path::absolute(path).ok()?.ancestors().find_map(|ancestor| ancestor.canonicalize().ok())
        };
        let holds_it =
            |root: &&Path| real(folder).zip(real(root)).is_some_and(|(it, root)| it.starts_with(root));
        FileAccess::new(self.root.as_deref().filter(holds_it), self.key_group)
    }

    fn replace(&self, path: &Path, content: &[u8]) -> io::Result<()> {
        let folder = path.parent().unwrap_or(path);
        let access = self.access();
        let mode = if path.ends_with(Annotation::Order.name()) { 0o600 } else { 0o644 };
        let replace = || {
            create_folders(folder, access)?;
            let mut draft = tempfile::Builder::new()
                .prefix("..draft-")
                .permissions(fs::Permissions::from_mode(mode))
                .tempfile_in(folder)?;
            access.own_file(draft.as_file())?;
            draft.write_all(content)?;
            draft.as_file().sync_all()?;
            draft.persist(path)?;
            File::open(folder)?.sync_all()
        };
        replace().map_err(|error| named(path, error))
    }

    fn while_writer(&self, write: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        self.is_writer()?;
        match *self.lock.read().unwrap_or_else(PoisonError::into_inner) {
            WriterLock::Held(_) => self.created_root().and_then(|_| write()),
            _ => Err(io::Error::other("another process has the state folder")),
        }
    }

    /// Takes no lock, since `snigate identity` may be first: a rename succeeds only onto nothing.
    fn create_authority(&self, files: &Files) -> io::Result<()> {
        let root = self.created_root()?;
        let draft = draft(root, "..ca-", files, self.access())?;
        fs::rename(draft.path(), self.folder(&StoreKey::Authority))?;
        let _ = draft.keep();
        File::open(root)?.sync_all()
    }
}

impl Store for StateFolder {
    fn place(&self, slot: &StoreKey) -> String {
        self.folder(slot).display().to_string()
    }

    fn read(&self, slot: &StoreKey) -> io::Result<Files> {
        self.checked_root()?;
        let folder = self.folder(slot);
        let names: &[&str] = match slot {
            StoreKey::Authority => &[CA_CERTIFICATE, CA_KEY],
            StoreKey::Account(_) => &[ACCOUNT, ACCOUNT_BINDING],
            // Beside a request, the key is the workload's and not for us to read.
            _ if folder.join(REQUEST).exists() => &[CERTIFICATE, ORIGIN, REQUEST],
            _ => &[CERTIFICATE, KEY, ORIGIN, CA_CERTIFICATE],
        };
        loop {
            let before = fs::read_link(folder.join(CURRENT)).ok();
            let found = names.iter().filter_map(|name| {
                let content = read(&folder.join(name), MAX_FILE_BYTES).transpose()?;
                Some(content.map(|bytes| ((*name).to_owned(), bytes)))
            });
            let files = found.collect();
            // If the link has moved meanwhile, the files may be of two versions.
            if fs::read_link(folder.join(CURRENT)).ok() == before {
                return files;
            }
        }
    }

    fn stamp(&self, slot: &StoreKey) -> u64 {
        let folder = self.folder(slot);
        let mut stamp = DefaultHasher::new();
        let names: &[&str] = match slot {
            StoreKey::Authority => &[CA_CERTIFICATE, CA_KEY],
            _ => &["", CERTIFICATE, REQUEST],
        };
        for metadata in names.iter().map(|name| fs::metadata(folder.join(name)).ok()) {
            metadata.map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec())).hash(&mut stamp);
        }
        stamp.finish()
    }

    fn write(&self, slot: &StoreKey, files: Files) -> io::Result<()> {
        let folder = self.folder(slot);
        match slot {
            StoreKey::Authority => self.create_authority(&files),
            _ => self.while_writer(|| {
                // The workload's own key may have been written through our link, or be the one we made.
                if !files.contains_key(KEY) {
                    detach(&folder, KEY)?;
                }
                write_atomically(&folder, &files, self.access())
            }),
        }
        .map_err(|error| named(&folder, error))
    }

    fn annotation(&self, slot: &StoreKey, note: Annotation) -> io::Result<Option<Vec<u8>>> {
        read(&self.note_path(slot, note), MAX_FILE_BYTES)
    }

    fn annotate(&self, slot: &StoreKey, note: Annotation, content: Option<Vec<u8>>) -> io::Result<()> {
        let path = self.note_path(slot, note);
        self.while_writer(|| match content {
            Some(content) => self.replace(&path, &content),
            None if path.exists() => fs::remove_file(&path),
            None => Ok(()),
        })
    }

    fn share_stored_keys(&self) {
        let (Some(_), Ok(root)) = (self.key_group, self.checked_root()) else { return };
        let access = self.access();
        if let Some(group) = access.foreign_group() {
            tracing::warn!(group, "snigate's user isn't in the `--key-group`; add it to that group");
        }
        let namespaces =
            ["certificates", "identities"].into_iter().flat_map(|kind| subfolders(&root.join(kind)));
        let slots = namespaces.flat_map(|namespace| subfolders(&namespace)).chain([root.join("platform")]);
        // Beside a request, the key is the workload's.
        for slot in slots.filter(|slot| !slot.join(REQUEST).exists()) {
            for key in subfolders(&slot).into_iter().chain([slot]).map(|version| version.join(KEY)) {
                if let Err(error) = access.share_stored(&key) {
                    throttled!(warn, place = ?key, %error, "can't share a stored key");
                }
            }
        }
    }

    fn check_key_access(&self) -> io::Result<()> {
        if self.key_group.is_none() {
            return Ok(());
        }
        let root = self.created_root()?;
        self.access().share(&tempfile::tempfile_in(root).map_err(|error| named(root, error))?)
    }

    fn is_writer(&self) -> io::Result<bool> {
        match *self.lock.read().unwrap_or_else(PoisonError::into_inner) {
            WriterLock::Held(_) => return Ok(true),
            WriterLock::Retired => return Ok(false),
            WriterLock::Wanted => {}
        }
        let mut lock = self.lock.write().unwrap_or_else(PoisonError::into_inner);
        if let WriterLock::Wanted = *lock {
            let path = self.created_root()?.join("lock");
            let file = File::options().create(true).append(true).mode(0o600).open(&path);
            let file = file.map_err(|error| named(&path, error))?;
            // A lock file with a second hard link is some other file too, which isn't ours to give away.
            if file.metadata()?.nlink() == 1 {
                self.access().own(&path).map_err(|error| named(&path, error))?;
            }
            match file.try_lock() {
                Ok(()) => *lock = WriterLock::Held(file),
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(error)) => return Err(named(&path, error)),
            }
        }
        Ok(matches!(*lock, WriterLock::Held(_)))
    }

    fn retire(&self) {
        let mut lock = self.lock.write().unwrap_or_else(PoisonError::into_inner);
        if let WriterLock::Held(file) = std::mem::replace(&mut *lock, WriterLock::Retired) {
            let _ = file.unlock();
        }
    }

    fn copies_platform_certificate(&self) -> bool {
        false
    }

    fn challenge(&self, token: &str) -> Option<String> {
        locked(&self.challenges).get(token).cloned()
    }

    fn set_challenge(&self, token: &str, answer: Option<String>) -> io::Result<()> {
        let mut challenges = locked(&self.challenges);
        challenges.remove(token);
        challenges.extend(answer.map(|answer| (token.to_owned(), answer)));
        Ok(())
    }
}

fn read(path: &Path, limit: u64) -> io::Result<Option<Vec<u8>>> {
    // Room for a usual chain, which then takes one read.
    let mut bytes = Vec::with_capacity(4096);
    // A workload may have put a FIFO there, which must not block the open.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    match file.and_then(|file| file.take(limit).read_to_end(&mut bytes)) {
        Ok(_) => Ok(Some(bytes)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(named(path, error)),
    }
}

fn read_json<T: serde::de::DeserializeOwned + Default>(path: &Path) -> io::Result<T> {
    let Some(bytes) = read(path, u64::MAX)? else { return Ok(T::default()) };
    serde_json::from_slice(&bytes).map_err(|error| named(path, error.into()))
}

/// The folders in `parent`, without links to any.
fn subfolders(parent: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    folders.map(|entry| entry.path()).collect()
}

fn named(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

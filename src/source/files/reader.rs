//! Reads and parses manifest files, and remembers them, so that an unchanged one costs nothing the next time.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};

use super::listing::{ListedFile, Listing, Stamp, has_misspelt_ending, unreadable};
use super::snapshot::{Snapshot, Version, Versions};

use crate::manifest::diagnostic::Diagnostic;
use crate::manifest::{self, Excess, MAX_FILE_BYTES, ManifestFile, Options, Room};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum OnError {
    /// Refuse the whole configuration
    Refuse,
    /// Keep a bad file's last good version, or leave it out, and load the others
    Skip,
}

pub struct Reader {
    pub(super) root: Arc<Path>,
    pub(super) on_error: OnError,
    options: Options,
    hasher: RandomState,
    known: HashMap<Arc<Path>, Content>,
}

struct Content {
    /// Of the file when it was read. Inherited content has none.
    stamp: Option<Stamp>,
    digest: u64,
    bytes: Arc<[u8]>,
    parsed: Option<Version>,
}

impl Reader {
    pub fn new(root: &Path, options: Options, on_error: OnError) -> Self {
        Self { root: root.into(), on_error, options, hasher: RandomState::new(), known: HashMap::new() }
    }

    /// The files as they are now, without waiting for anyone who is writing one.
    pub fn read(&mut self) -> Snapshot {
        let listing = Listing::of(&self.root);
        let mut errors = Vec::new();
        for file in &listing.files {
            if !self.has_read(file) {
                errors.extend(self.learn(file, read_bytes(file)).err().map(|error| *error));
            }
        }
        self.snapshot(&listing, errors)
    }

    /// What an upgrade's old process was serving.
    pub fn inherit(&mut self, files: Vec<(Arc<Path>, Arc<[u8]>)>) -> Snapshot {
        let paths: Vec<_> = files.iter().map(|(path, _)| path.clone()).collect();
        for (path, bytes) in files {
            self.remember(path, None, bytes);
        }
        self.parse(paths, Vec::new())
    }

    /// Whether the file's stamp is still that of the content in memory.
    pub(super) fn has_read(&self, file: &ListedFile) -> bool {
        self.known.get(&file.path).is_some_and(|content| content.stamp == Some(file.stamp))
    }

    /// Has the file read again the next time, whatever its stamp.
    pub(super) fn distrust(&mut self, file: &ListedFile) {
        if let Some(content) = self.known.get_mut(&file.path) {
            content.stamp = None;
        }
    }

    pub(super) fn learn(
        &mut self,
        file: &ListedFile,
        read: Result<Vec<u8>, Box<Diagnostic>>,
    ) -> Result<(), Box<Diagnostic>> {
        match read {
            Ok(bytes) => self.remember(file.path.clone(), Some(file.stamp), bytes.into()),
            Err(error) => {
                self.known.remove(&file.path);
                return Err(error);
            }
        }
        Ok(())
    }

    /// The listed files, but for those that `errors` are about. Any others are forgotten.
    pub(super) fn snapshot(&mut self, listing: &Listing, errors: Vec<Diagnostic>) -> Snapshot {
        for path in errors.iter().filter_map(Diagnostic::path) {
            self.known.remove(path);
        }
        let paths = listing.files.iter().map(|file| file.path.clone()).collect();
        self.parse(paths, [listing.errors.clone(), errors].concat())
    }

    fn remember(&mut self, path: Arc<Path>, stamp: Option<Stamp>, bytes: Arc<[u8]>) {
        let digest = self.hasher.hash_one(&bytes);
        match self.known.get_mut(&path) {
            Some(same) if same.digest == digest => same.stamp = stamp,
            _ => drop(self.known.insert(path, Content { stamp, digest, bytes, parsed: None })),
        }
    }

    fn parse(&mut self, paths: Vec<Arc<Path>>, errors: Vec<Diagnostic>) -> Snapshot {
        let mut contents: Vec<_> = paths.iter().filter_map(|path| self.known.remove_entry(path)).collect();
        // What was there before takes its room first, so that a changed file is the one to pass the limit.
        contents.sort_by_key(|(_, content)| content.parsed.is_none());

        let mut files = Vec::new();
        let mut room = Room::ALL;
        let mut within_limit = true;
        for (path, content) in &mut contents {
            let version = content.parsed.take().unwrap_or_else(|| self.parse_one(path, content, room));
            let left = room.manifests.checked_sub(version.file.count);
            room = Room {
                manifests: left.unwrap_or(room.manifests),
                findings: room.findings.saturating_sub(version.file.diagnostics.len()),
            };
            // A file that didn't fit was read only in part, and may fit another time.
            content.parsed = left.map(|_| version.clone());
            files.push((path.clone(), version));
            within_limit &= left.is_some();
            if !within_limit && self.on_error == OnError::Refuse {
                break;
            }
        }
        self.known = contents.into_iter().collect();
        Snapshot {
            root: self.root.clone(),
            files: Versions::from_iter(files),
            errors,
            within_limit,
            is_forced: false,
        }
    }

    fn parse_one(&self, path: &Arc<Path>, content: &Content, room: Room) -> Version {
        let mut file = ManifestFile::read(path.clone(), content.bytes.to_vec(), &self.options, room);
        if *path != self.root && path.file_name().is_some_and(has_misspelt_ending) {
            let help =
                "end it in `.yaml`, `.yml` or `.json`; to leave it out, move it away or end it in `.bak`";
            file.diagnostics = vec![Diagnostic::error("this file's name looks misspelt", help).in_file(path)];
        }
        let is_partly_unread = file.is_partly_unread() || file.count > room.manifests;
        let has_ingress =
            file.has_ingress() || (is_partly_unread && manifest::mentions_ingress(&content.bytes));
        Version { file: Arc::new(file), digest: content.digest, bytes: content.bytes.clone(), has_ingress }
    }
}

pub(super) fn read_bytes(file: &ListedFile) -> Result<Vec<u8>, Box<Diagnostic>> {
    let too_large = || Box::new(Excess::FileSize.diagnostic().in_file(&file.path));
    if file.stamp.len > MAX_FILE_BYTES {
        return Err(too_large());
    }
    let mut bytes = Vec::with_capacity(file.stamp.len as usize);
    File::open(&file.real)
        .and_then(|opened| opened.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| unreadable(&file.path, &error))?;
    if bytes.len() as u64 > MAX_FILE_BYTES { Err(too_large()) } else { Ok(bytes) }
}

//! Reads manifest files into a snapshot, and remembers them, so that an unchanged one costs nothing the next time.

use std::collections::BTreeMap;
use std::fs::File;
use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};

use super::listing::{ListedFile, Listing, Stamp, has_misspelt_ending, unreadable};
use crate::manifest::diagnostic::{Diagnostic, Findings};
use crate::manifest::limits::{Excess, MAX_FILE_BYTES, MAX_FINDINGS, MAX_MANIFESTS};
use crate::manifest::{self, Compressed, ManifestFile, Options};

type Fallible<T> = Result<T, Box<Diagnostic>>;
pub type Versions = BTreeMap<Arc<Path>, FileVersion>;

/// One content of one file.
#[derive(Clone)]
pub struct FileVersion {
    pub file: Arc<ManifestFile>,
    pub digest: u64,
    /// For the process that may replace this one.
    pub bytes: Compressed,
    /// It declares an ingress, or is broken and seems to.
    pub has_ingress: bool,
}

/// Every manifest file at one moment, parsed.
#[derive(Clone)]
pub struct Snapshot {
    /// `--config`.
    pub root: Arc<Path>,
    pub files: Versions,
    /// What couldn't be listed or read.
    pub errors: Vec<Diagnostic>,
    /// False if there are more manifests than the limit, in which case some files may be missing.
    pub within_limit: bool,
    /// SIGHUP asked for it, so a file that looks cut short is meant to be so.
    pub is_forced: bool,
}

impl Snapshot {
    pub fn empty(root: Arc<Path>) -> Self {
        Self { root, files: Versions::new(), errors: Vec::new(), within_limit: true, is_forced: false }
    }

    /// Equal for equal content, so that a save that changes nothing is no reload.
    pub fn digest(&self) -> u64 {
        let mut digest = DefaultHasher::new();
        for (path, version) in &self.files {
            (path.as_os_str(), version.digest).hash(&mut digest);
        }
        for error in &self.errors {
            error.one_line().hash(&mut digest);
        }
        digest.finish()
    }
}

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
    bytes: Compressed,
    parsed: Option<FileVersion>,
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
            self.remember(path, None, &bytes);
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

    pub(super) fn learn(&mut self, file: &ListedFile, read: Fallible<Vec<u8>>) -> Fallible<()> {
        let bytes = read.inspect_err(|_| drop(self.known.remove(&file.path)))?;
        self.remember(file.path.clone(), Some(file.stamp), &bytes);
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

    fn remember(&mut self, path: Arc<Path>, stamp: Option<Stamp>, bytes: &[u8]) {
        let digest = self.hasher.hash_one(bytes);
        match self.known.get_mut(&path) {
            Some(same) if same.digest == digest => same.stamp = stamp,
            _ => drop(
                self.known
                    .insert(path, Content { stamp, digest, bytes: Compressed::new(bytes), parsed: None }),
            ),
        }
    }

    fn parse(&mut self, paths: Vec<Arc<Path>>, errors: Vec<Diagnostic>) -> Snapshot {
        let mut contents: Vec<_> = paths.iter().filter_map(|path| self.known.remove_entry(path)).collect();
        // What was there before takes its room first, so that a changed file is the one to pass the limit.
        contents.sort_by_key(|(_, content)| content.parsed.is_none());

        let mut snapshot = Snapshot { errors, ..Snapshot::empty(self.root.clone()) };
        let mut files = Vec::with_capacity(contents.len());
        let mut room = MAX_MANIFESTS;
        let mut findings_left = MAX_FINDINGS;
        for (path, content) in &mut contents {
            let findings = Findings::up_to(findings_left);
            let version =
                content.parsed.take().unwrap_or_else(|| self.parse_one(path, content, room, findings));
            let left = room.checked_sub(version.file.count);
            room = left.unwrap_or(room);
            findings_left = findings_left.saturating_sub(version.file.diagnostics.len());
            // A file that didn't fit was read only in part, and may fit another time.
            content.parsed = left.map(|_| version.clone());
            files.push((path.clone(), version));
            snapshot.within_limit &= left.is_some();
            if !snapshot.within_limit && self.on_error == OnError::Refuse {
                break;
            }
        }
        self.known.clear();
        self.known.extend(contents);
        Snapshot { files: files.into_iter().collect(), ..snapshot }
    }

    fn parse_one(&self, path: &Arc<Path>, content: &Content, room: usize, findings: Findings) -> FileVersion {
        let mut file = ManifestFile::read(path.clone(), &content.bytes, &self.options, room, findings);
        if *path != self.root && path.file_name().is_some_and(has_misspelt_ending) {
            let help =
                "end it in `.yaml`, `.yml` or `.json`; to leave it out, move it away or end it in `.bak`";
            file.diagnostics = vec![Diagnostic::error("this file's name looks misspelt", help).in_file(path)];
        }
        let is_partly_unread = file.is_partly_unread() || file.count > room;
        let has_ingress = !file.ingresses.is_empty()
            || (is_partly_unread && manifest::mentions_ingress(&content.bytes.to_vec()));
        FileVersion {
            file: Arc::new(file),
            digest: content.digest,
            bytes: content.bytes.clone(),
            has_ingress,
        }
    }
}

pub(super) fn read_bytes(file: &ListedFile) -> Fallible<Vec<u8>> {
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

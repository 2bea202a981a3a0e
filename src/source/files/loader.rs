//! Turns snapshots into models, remembering enough of the last good one to notice a loss.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::listing::Listing;
use super::skipping::{self, Version, Versions};
use super::snapshot::Snapshot;
use crate::manifest::diagnostic::Diagnostic;
use crate::manifest::{self, ManifestFile, Options, Room};
use crate::source::Loaded;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum OnError {
    /// Refuse the whole configuration
    Refuse,
    /// Keep a bad file's last good version, or leave it out, and load the others
    Skip,
}

pub struct Loader {
    pub(super) root: PathBuf,
    pub(super) on_error: OnError,
    options: Options,
    hasher: RandomState,
    served: Served,
}

/// What is remembered of the configuration being served.
#[derive(Default)]
pub struct Served {
    holding_manifests: HashSet<Arc<Path>>,
    /// Only with [`OnError::Skip`], which needs them to fall back on.
    versions: Versions,
    /// The digests of the contents that were held back.
    refused: HashSet<u64>,
}

/// The content of each file that is being served.
pub type ServedFiles = Vec<(Arc<Path>, Arc<[u8]>)>;

impl Loader {
    pub fn new(root: PathBuf, options: Options, on_error: OnError) -> Self {
        Self { root, on_error, options, hasher: RandomState::new(), served: Served::default() }
    }

    /// Reads the configuration once, as it is now.
    pub fn load(self) -> Loaded {
        self.load_snapshot(Snapshot::read(&Listing::of(&self.root))).0
    }

    /// Gives the configuration, and what to [`commit`](Self::commit) if it comes to be served.
    pub(super) fn load_snapshot(&self, snapshot: Snapshot) -> (Loaded, Served) {
        let (versions, within_limit) = self.parse(snapshot.files);
        let mut refused: HashSet<u64> = versions.values().map(|version| version.digest).collect();
        let mut errors = snapshot.errors;
        let all_good = errors.is_empty() && !versions.values().any(|version| version.file.has_errors());
        let served_any = !self.served.holding_manifests.is_empty();
        if all_good && served_any && versions.values().all(|version| version.file.count == 0) {
            let help = "put them back; to serve nothing, stop the gateway";
            errors.push(Diagnostic::error("no manifest is left", help).in_file(&self.root));
        }
        let can_skip = self.on_error == OnError::Skip
            && !errors.iter().any(|error| error.path().is_some_and(|path| **path == self.root));
        let settled = can_skip
            .then(|| skipping::settle(versions.clone(), &errors, &self.served.versions, &self.options));
        let (mut loaded, versions) =
            settled.flatten().unwrap_or_else(|| (self.link_all(&versions, errors, within_limit), versions));
        for diagnostics in [&mut loaded.diagnostics, &mut loaded.skipped] {
            diagnostics.sort_by(|a, b| (a.count > 1, &a.location).cmp(&(b.count > 1, &b.location)));
            diagnostics.dedup();
        }
        loaded.domain_locations =
            versions.values().flat_map(|version| version.file.domain_locations()).collect();
        let holding_manifests = versions
            .iter()
            .filter(|(_, version)| version.file.count > 0)
            .map(|(path, _)| path.clone())
            .collect();
        let versions = if self.on_error == OnError::Skip { versions } else { Versions::new() };
        versions.values().for_each(|version| _ = refused.remove(&version.digest));
        (loaded, Served { holding_manifests, versions, refused })
    }

    pub(super) fn commit(&mut self, served: Served) -> ServedFiles {
        self.served = served;
        self.served.versions.iter().map(|(path, version)| (path.clone(), version.bytes.clone())).collect()
    }

    /// Takes what an upgrade's old process was serving for the last good versions.
    pub fn inherit(&mut self, files: ServedFiles) {
        let files = files.into_iter().map(|(path, bytes)| (path, bytes.to_vec())).collect();
        let (loaded, served) = self.load_snapshot(Snapshot { files, errors: Vec::new() });
        if !loaded.has_errors() {
            self.served = served;
        }
    }

    /// Also says whether the files kept within the limit on manifests. Unless files are skipped, reading stops there.
    fn parse(&self, files: Vec<(Arc<Path>, Vec<u8>)>) -> (Versions, bool) {
        let identify = |(path, bytes): (Arc<Path>, Vec<u8>)| {
            let digest = self.hasher.hash_one(&bytes);
            (self.served.versions.get(&path).filter(|known| known.digest == digest), path, bytes, digest)
        };
        let mut files: Vec<_> = files.into_iter().map(identify).collect();
        // What serves already takes its room first, so that a changed file is the one to pass the limit.
        files.sort_by_key(|(known, ..)| known.is_none());

        let (mut versions, mut room, mut within_limit) = (Versions::new(), Room::ALL, true);
        for (known, path, bytes, digest) in files {
            let version = match known {
                Some(known) => Version { was_refused: false, ..known.clone() },
                None => self.parse_file(path.clone(), bytes, digest, room),
            };
            let left = room.manifests.checked_sub(version.file.count);
            room = Room {
                manifests: left.unwrap_or(room.manifests),
                findings: room.findings.saturating_sub(version.file.diagnostics.len()),
            };
            versions.insert(path, version);
            within_limit &= left.is_some();
            if !within_limit && self.on_error == OnError::Refuse {
                break;
            }
        }
        (versions, within_limit)
    }

    fn parse_file(&self, path: Arc<Path>, bytes: Vec<u8>, digest: u64, room: Room) -> Version {
        let copy: Arc<[u8]> = if self.on_error == OnError::Skip { bytes[..].into() } else { Arc::default() };
        let mut file = ManifestFile::read(path, bytes, &self.options, room);
        if file.count == 0 && !file.has_errors() && self.served.holding_manifests.contains(&file.path) {
            let help = "if its manifests are meant to go, delete the file";
            file.diagnostics.push(
                Diagnostic::error("this file held manifests and is now empty", help).in_file(&file.path),
            );
        }
        let is_partly_unread = file.is_partly_unread() || file.count > room.manifests;
        let has_ingress = file.has_ingress() || (is_partly_unread && manifest::mentions_ingress(&copy));
        Version {
            file: Arc::new(file),
            digest,
            bytes: copy,
            was_refused: self.served.refused.contains(&digest),
            has_ingress,
        }
    }

    fn link_all(&self, versions: &Versions, mut diagnostics: Vec<Diagnostic>, within_limit: bool) -> Loaded {
        let files: Vec<&ManifestFile> = versions.values().map(|version| &*version.file).collect();
        let all_read = diagnostics.is_empty();
        let (model, linked) = manifest::link(&files, &self.options);
        // With files missing, what is said of the whole would mislead.
        diagnostics.extend(
            linked
                .into_iter()
                .filter(|found| within_limit && (all_read || found.is_error() || found.location.is_some())),
        );
        diagnostics.extend(files.iter().flat_map(|file| file.diagnostics.iter().cloned()));
        Loaded { model, diagnostics, ..Loaded::default() }
    }
}

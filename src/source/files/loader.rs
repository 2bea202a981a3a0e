//! Turns snapshots into models, remembering enough of the last good one to notice a loss.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::listing::Listing;
use super::snapshot::Snapshot;
use crate::manifest::{self, Diagnostic, MAX_MANIFESTS, ManifestFile, Options};
use crate::source::Loaded;

pub struct Loader {
    pub(super) root: PathBuf,
    options: Options,
    /// The files that held manifests in the configuration being served.
    served: HashSet<Arc<Path>>,
}

impl Loader {
    pub fn new(root: PathBuf, options: Options) -> Self {
        Self { root, options, served: HashSet::new() }
    }

    /// Reads the configuration once, as it is now.
    pub fn load(mut self) -> Loaded {
        let snapshot = Snapshot::read(&Listing::of(&self.root));
        self.load_snapshot(snapshot).0
    }

    /// Gives the configuration, and what to [`commit`](Self::commit) if it comes to be served.
    pub(super) fn load_snapshot(&mut self, snapshot: Snapshot) -> (Loaded, HashSet<Arc<Path>>) {
        let mut diagnostics = snapshot.errors;
        let mut files = Vec::new();
        let mut room = Some(MAX_MANIFESTS);
        for (path, bytes) in snapshot.files {
            let Some(left) = room else { break };
            let mut file = ManifestFile::read(path, bytes, &self.options, left);
            room = left.checked_sub(file.count);
            if file.count == 0 && !file.has_errors() && self.served.contains(&file.path) {
                let help = "if its manifests are meant to go, delete the file";
                file.diagnostics.push(
                    Diagnostic::error("this file held manifests and is now empty", help).in_file(&file.path),
                );
            }
            diagnostics.extend(file.diagnostics.iter().cloned());
            files.push(file);
        }
        let holding: HashSet<_> =
            files.iter().filter(|file| file.count > 0).map(|file| file.path.clone()).collect();
        let readable = !diagnostics.iter().any(Diagnostic::is_error);
        if readable && holding.is_empty() && !self.served.is_empty() {
            let help = "put them back; to serve nothing, stop the gateway";
            diagnostics.push(Diagnostic::error("no manifest is left", help).in_file(&self.root));
        }
        let (model, mut linked) = manifest::link(&files.iter().collect::<Vec<_>>(), &self.options);
        // With files missing, what is said of the whole would mislead.
        linked.retain(|diagnostic| {
            room.is_some() && (readable || diagnostic.is_error() || diagnostic.location.is_some())
        });
        diagnostics.append(&mut linked);
        diagnostics.sort_by(|a, b| a.location.cmp(&b.location));
        diagnostics.dedup();
        (Loaded { model, diagnostics }, holding)
    }

    pub(super) fn commit(&mut self, served: HashSet<Arc<Path>>) {
        self.served = served;
    }
}

//! `--on-error skip`: finds the files to hold back so that the others can load.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use crate::manifest::diagnostic::Diagnostic;
use crate::manifest::{self, ManifestFile, Options};
use crate::source::Loaded;

pub type Versions = BTreeMap<Arc<Path>, Version>;

/// One content of one file.
#[derive(Clone)]
pub struct Version {
    pub file: Arc<ManifestFile>,
    pub digest: u64,
    /// For the process that may replace this one.
    pub bytes: Arc<[u8]>,
    /// This very content was held back the last time.
    pub was_refused: bool,
    pub has_ingress: bool,
}

/// Gives the configuration and the versions in it. `None` where skipping can't help: an ingress is
/// never skipped, since without it private routes could be served in public.
pub fn settle(
    found: Versions,
    unreadable: &[Diagnostic],
    served: &Versions,
    options: &Options,
) -> Option<(Loaded, Versions)> {
    let mut selection = Selection { chosen: found, served };
    let mut skipped = unreadable.to_vec();
    for path in unreadable.iter().filter_map(Diagnostic::path) {
        // It may be a whole folder.
        served
            .keys()
            .filter(|known| known.starts_with(path))
            .try_for_each(|known| selection.hold_back(known))?;
    }
    let broken: Vec<_> = selection.files().into_iter().filter(|file| file.has_errors()).cloned().collect();
    for file in broken {
        skipped.extend(file.diagnostics.iter().filter(|found| found.is_error()).cloned());
        selection.hold_back(&file.path)?;
    }
    // What can't be read may be the only ingress, and the built-in one is public.
    if !unreadable.is_empty()
        && served.is_empty()
        && !selection.chosen.values().any(|version| version.has_ingress)
    {
        return None;
    }
    // Each round holds a changed file back, so the rounds end.
    loop {
        let files: Vec<&ManifestFile> = selection.files().into_iter().map(|file| &**file).collect();
        let (model, mut diagnostics) = manifest::link(&files, options);
        if !diagnostics.iter().any(Diagnostic::is_error) {
            diagnostics.extend(files.iter().flat_map(|file| file.diagnostics.iter().cloned()));
            return Some((Loaded { model, diagnostics, skipped, ..Loaded::default() }, selection.chosen));
        }
        let mut culprits = BTreeSet::new();
        for error in diagnostics.into_iter().filter(Diagnostic::is_error) {
            let Some(culprit) = selection.culprit(&error) else { continue };
            skipped.push(match &error.location {
                Some(location) if location.path != culprit => {
                    let message = format!("the change to this file would break another: {}", error.message);
                    Diagnostic::error(message, "change the other file first")
                        .in_file(&culprit)
                        .against(location.clone())
                }
                _ => error,
            });
            culprits.insert(culprit);
        }
        culprits.first()?;
        culprits.iter().try_for_each(|culprit| selection.hold_back(culprit))?;
    }
}

struct Selection<'a> {
    chosen: Versions,
    served: &'a Versions,
}

impl Selection<'_> {
    fn files(&self) -> Vec<&Arc<ManifestFile>> {
        self.chosen.values().map(|version| &version.file).collect()
    }

    fn is_changed(&self, path: &Path) -> bool {
        let digest = |versions: &Versions| versions.get(path).map(|version| version.digest);
        digest(&self.chosen) != digest(self.served)
    }

    /// Goes back to the version being served, or to none. Refuses for a file with an ingress.
    fn hold_back(&mut self, path: &Arc<Path>) -> Option<()> {
        let (refused, kept) = (self.chosen.remove(path), self.served.get(path));
        if refused.iter().chain(kept).any(|version| version.has_ingress) {
            return None;
        }
        self.chosen.extend(kept.map(|kept| (path.clone(), kept.clone())));
        Some(())
    }

    /// The changed file that brought an error about: what serves already has the right of way.
    fn culprit(&self, error: &Diagnostic) -> Option<Arc<Path>> {
        let parties = error.location.iter().chain(&error.related).map(|location| &location.path);
        let had_missing =
            |version: &Version| error.missing.as_ref().is_some_and(|name| version.file.has_deployment(name));
        let former_owners =
            self.served.iter().filter(|(_, version)| had_missing(version)).map(|(path, _)| path);
        // If both have changed, the newcomer is the one that was refused before, or was never served.
        let seniority = |path: &&Arc<Path>| {
            (
                !self.chosen.get(*path).is_some_and(|version| version.was_refused),
                self.served.contains_key(*path),
            )
        };
        let party = parties.filter(|path| self.is_changed(path)).min_by_key(seniority);
        party.or_else(|| former_owners.into_iter().find(|path| self.is_changed(path))).cloned()
    }
}

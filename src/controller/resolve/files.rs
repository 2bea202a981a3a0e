//! Chooses the version of each file to serve, and links those.

use std::path::Path;
use std::sync::Arc;

use super::history::{Gap, Gaps, History, refuse_accidents};
use super::link::link;
use super::skipping;
use crate::manifest::diagnostic::Diagnostic;
use crate::manifest::{ManifestFile, Options};
use crate::model::Declared;
use crate::model::hostname::Hostname;
use crate::source::files::{OnError, Snapshot, Versions};

/// What the command line says about loading.
#[derive(Clone)]
pub struct Settings {
    pub manifests: Options,
    pub on_error: OnError,
    pub strict: bool,
    /// What `platform` hosts are one label under.
    pub platform_domain: Option<Hostname>,
}

#[derive(Default)]
pub struct Chosen {
    pub declared: Declared,
    pub versions: Versions,
    pub gaps: Gaps,
    pub diagnostics: Vec<Diagnostic>,
    pub skipped: Vec<Diagnostic>,
}

/// On an error, gives all that was found.
pub fn choose(snapshot: &Snapshot, served: &History, settings: &Settings) -> Result<Chosen, Vec<Diagnostic>> {
    let mut found = snapshot.files.clone();
    let errors = [snapshot.errors.clone(), refuse_accidents(snapshot, &mut found, &served.versions)].concat();
    let may_skip =
        settings.on_error == OnError::Skip && errors.iter().all(|error| error.path() != Some(&snapshot.root));
    if may_skip
        && let Some(kept) = skipping::hold_back_culprits(found.clone(), &errors, served, &settings.manifests)
    {
        let gaps = if kept.skipped.is_empty() {
            Gaps::new()
        } else {
            gaps(snapshot, &kept.versions, &errors, served)
        };
        let skipping::Kept { mut declared, versions, diagnostics, mut skipped } = kept;
        skipped.extend(skipping::close_names(&mut declared, &gaps, &versions));
        return Ok(Chosen {
            declared,
            versions,
            gaps,
            diagnostics: sorted(diagnostics),
            skipped: sorted(skipped),
        });
    }

    let files: Vec<&ManifestFile> = found.values().map(|version| &*version.file).collect();
    let (declared, mut diagnostics) = link(&files, &settings.manifests);
    // With files missing, what is said of the whole would mislead.
    diagnostics.retain(|found| {
        snapshot.within_limit && (errors.is_empty() || found.is_error() || found.location.is_some())
    });
    diagnostics
        .extend(errors.into_iter().chain(files.iter().flat_map(|file| file.diagnostics.iter().cloned())));
    let diagnostics = sorted(diagnostics);
    if diagnostics.iter().any(Diagnostic::is_error) {
        return Err(diagnostics);
    }
    Ok(Chosen { declared, versions: found, diagnostics, ..Chosen::default() })
}

fn gaps(snapshot: &Snapshot, chosen: &Versions, unread: &[Diagnostic], served: &History) -> Gaps {
    let held_back = snapshot
        .files
        .iter()
        .filter(|(path, on_disk)| chosen.get(*path).is_none_or(|kept| kept.digest != on_disk.digest));
    let held_back = held_back.map(|(path, on_disk)| (path, Some((on_disk.digest, on_disk.file.clone()))));
    let unread = unread.iter().filter_map(Diagnostic::path).map(|path| (path, None));
    let gap = |(path, content): (&Arc<Path>, _)| {
        let mut gap = Gap { content, since: served.load + 1 };
        // What can't be read may have changed without our knowing, so it is always new.
        if let Some(known) =
            served.gaps.get(path).filter(|known| gap.digest().is_some() && known.digest() == gap.digest())
        {
            gap.since = known.since;
        }
        (path.clone(), gap)
    };
    unread.chain(held_back).map(gap).collect()
}

fn sorted(mut diagnostics: Vec<Diagnostic>) -> Vec<Diagnostic> {
    diagnostics.sort_by(|a, b| (a.count > 1, &a.location).cmp(&(b.count > 1, &b.location)));
    diagnostics.dedup();
    diagnostics
}

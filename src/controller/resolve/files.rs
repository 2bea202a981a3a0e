//! Chooses the version of each file to serve, and links those.

use std::path::Path;
use std::sync::Arc;

use super::history::{Gap, Gaps, History};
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
    let (found, errors) = without_losses(snapshot, served);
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
        let skipping::Kept { declared, versions, diagnostics, skipped } = kept;
        return Ok(Chosen {
            declared,
            versions,
            gaps,
            diagnostics: sorted(diagnostics),
            skipped: sorted(skipped),
        });
    }

    let files: Vec<&ManifestFile> = found.values().map(|version| &*version.file).collect();
    let (declared, mut diagnostics) = link(&files, &settings.manifests, &served.routing);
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

/// The files that were read, and the errors of the others. A file that has lost all its manifests counts as unread,
/// since that is what a failed save or template leaves behind.
fn without_losses(snapshot: &Snapshot, served: &History) -> (Versions, Vec<Diagnostic>) {
    let (mut found, mut errors) = (snapshot.files.clone(), snapshot.errors.clone());
    let is_empty = |file: &ManifestFile| file.count == 0 && !file.has_errors();
    let held_manifests =
        |path: &Path| served.versions.get(path).is_some_and(|version| version.file.count > 0);
    for (path, _) in found.extract_if(.., |path, version| is_empty(&version.file) && held_manifests(path)) {
        let help = "if its manifests are meant to go, delete the file";
        errors.push(Diagnostic::error("this file held manifests and is now empty", help).in_file(&path));
    }
    if errors.is_empty()
        && found.values().all(|version| is_empty(&version.file))
        && served.versions.values().any(|version| version.file.count > 0)
    {
        let help = "put them back; to serve nothing, stop the gateway";
        errors.push(Diagnostic::error("no manifest is left", help).in_file(&snapshot.root));
    }
    (found, errors)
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

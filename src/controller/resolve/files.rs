//! Chooses the version of each file to serve, and links those. Under `--on-error skip`, it holds files back so that the
//! others can load, and keeps closed what those may guard.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;
use std::sync::Arc;

use super::history::{Gap, Gaps, History, is_among, refuse_accidents};
use super::link::link;
use crate::manifest::diagnostic::Diagnostic;
use crate::manifest::{ManifestFile, Options};
use crate::model::Declared;
use crate::model::hostname::Hostname;
use crate::source::files::{OnError, Snapshot, Version, Versions};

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
    if may_skip && let Some(mut chosen) = skip_culprits(found.clone(), &errors, served, &settings.manifests) {
        if !chosen.skipped.is_empty() {
            chosen.gaps = gaps(snapshot, &chosen.versions, &errors, served);
        }
        close_names(&mut chosen);
        sort(&mut chosen.diagnostics);
        sort(&mut chosen.skipped);
        return Ok(chosen);
    }

    let files: Vec<&ManifestFile> = found.values().map(|version| &*version.file).collect();
    let (declared, mut diagnostics) = link(&files, &settings.manifests);
    // With files missing, what is said of the whole would mislead.
    diagnostics.retain(|found| {
        snapshot.within_limit && (errors.is_empty() || found.is_error() || found.location.is_some())
    });
    diagnostics.extend(errors);
    diagnostics.extend(files.iter().flat_map(|file| file.diagnostics.iter().cloned()));
    sort(&mut diagnostics);
    if diagnostics.iter().any(Diagnostic::is_error) {
        return Err(diagnostics);
    }
    Ok(Chosen { declared, versions: found, diagnostics, ..Chosen::default() })
}

/// `None` where skipping can't help: an ingress is never skipped, since without it private routes could be served in
/// public.
fn skip_culprits(
    found: Versions,
    unreadable: &[Diagnostic],
    history: &History,
    options: &Options,
) -> Option<Chosen> {
    let served = &history.versions;
    let mut candidates = Candidates { chosen: found, history };
    let mut skipped = unreadable.to_vec();
    for path in unreadable.iter().filter_map(Diagnostic::path) {
        // It may be a whole folder.
        let mut within = served.keys().filter(|known| known.starts_with(path));
        within.try_for_each(|known| candidates.hold_back(known))?;
    }
    let broken: Vec<_> = candidates.files().filter(|file| file.has_errors()).cloned().collect();
    for file in broken {
        skipped.extend(file.diagnostics.iter().filter(|found| found.is_error()).cloned());
        candidates.hold_back(&file.path)?;
    }
    // What can't be read may be the only ingress, and the built-in one is public.
    let has_ingress = candidates.chosen.values().any(|version| version.has_ingress);
    if !unreadable.is_empty() && served.is_empty() && !has_ingress {
        return None;
    }
    // Each round holds a changed file back, so the rounds end.
    loop {
        let files: Vec<&ManifestFile> = candidates.files().map(|file| &**file).collect();
        let (declared, mut diagnostics) = link(&files, options);
        if !diagnostics.iter().any(Diagnostic::is_error) {
            diagnostics.extend(files.iter().flat_map(|file| file.diagnostics.iter().cloned()));
            let versions = candidates.chosen;
            return Some(Chosen { declared, versions, gaps: Gaps::new(), diagnostics, skipped });
        }
        let mut culprits = BTreeSet::new();
        for error in diagnostics.into_iter().filter(Diagnostic::is_error) {
            let Some(culprit) = candidates.culprit(&error) else { continue };
            skipped.push(match &error.location {
                Some(location) if location.path != culprit => {
                    let message = format!("the change to this file would break another: {}", error.message);
                    let error = Diagnostic::error(message, "change the other file first");
                    error.in_file(&culprit).against(location.clone())
                }
                _ => error,
            });
            culprits.insert(culprit);
        }
        culprits.first()?;
        culprits.iter().try_for_each(|culprit| candidates.hold_back(culprit))?;
    }
}

/// Keeps the names of skipped files from falling to a wildcard, since such a file may guard them. Adds an error for
/// each file whose names can't be told, which leaves only exact names served.
fn close_names(Chosen { declared, versions, gaps, skipped, .. }: &mut Chosen) {
    let mut closed = HashSet::new();
    let mut errors = Vec::new();
    for (path, gap) in gaps.iter() {
        // The path may be a folder's.
        let mut last_good =
            versions.range(path.clone()..).take_while(|(file, _)| file.starts_with(path)).peekable();
        let has_last_good = last_good.peek().is_some();
        match gap.content.as_ref().and_then(|version| version.file.names()) {
            Some(names) => {
                let served: HashSet<_> =
                    last_good.filter_map(|(_, version)| version.file.names()).flatten().collect();
                closed.extend(names.filter(|name| !served.contains(name)));
            }
            None if has_last_good => {}
            None => {
                let message =
                    "the names in this file can't be read, so only exact names are served, and no wildcard";
                errors.push(Diagnostic::error(message, "fix or remove the file").in_file(path));
            }
        }
    }
    for ingress in &mut declared.ingresses {
        ingress.fences.extend(closed.iter().cloned());
        ingress.exact_names_only = !errors.is_empty();
    }
    skipped.extend(errors);
}

struct Candidates<'a> {
    chosen: Versions,
    history: &'a History,
}

impl Candidates<'_> {
    fn files(&self) -> impl Iterator<Item = &Arc<ManifestFile>> {
        self.chosen.values().map(|version| &version.file)
    }

    fn is_changed(&self, path: &Path) -> bool {
        let digest = |versions: &Versions| versions.get(path).map(|version| version.digest);
        digest(&self.chosen) != digest(&self.history.versions)
    }

    /// Whether this very content was held back the last time.
    fn was_refused(&self, path: &Path) -> bool {
        self.history.gaps.get(path).is_some_and(|gap| gap.holds(self.chosen.get(path)))
    }

    /// Goes back to the version being served, or to none. Refuses for a file with an ingress.
    fn hold_back(&mut self, path: &Arc<Path>) -> Option<()> {
        let refused = self.chosen.remove(path);
        let kept = self.history.versions.get(path);
        if refused.iter().chain(kept).any(|version| version.has_ingress) {
            return None;
        }
        self.chosen.extend(kept.map(|kept| (path.clone(), kept.clone())));
        Some(())
    }

    /// The changed file that brought an error about: what serves already has the right of way.
    fn culprit(&self, error: &Diagnostic) -> Option<Arc<Path>> {
        let parties = error.location.iter().chain(&error.related).map(|location| &location.path);
        // If both have changed, the newcomer is the one that was refused before, or was never served.
        let seniority =
            |path: &&Arc<Path>| (!self.was_refused(path), self.history.versions.contains_key(*path));
        let party = parties.filter(|path| self.is_changed(path)).min_by_key(seniority);
        party.or_else(|| self.former_home(error.missing.as_ref()?)).cloned()
    }

    /// The changed or removed file whose served version has what is missing.
    fn former_home(&self, missing: &str) -> Option<&Arc<Path>> {
        let homes = self.history.versions.iter().filter(|(_, version)| version.file.has_deployment(missing));
        homes.map(|(path, _)| path).find(|path| self.is_changed(path))
    }
}

fn gaps(snapshot: &Snapshot, chosen: &Versions, unread: &[Diagnostic], served: &History) -> Gaps {
    let held_back = snapshot.files.iter().filter(|(path, version)| !is_among(chosen, path, version));
    let held_back = held_back.map(|(path, version)| (path, Some(version.clone())));
    let unread = unread.iter().filter_map(Diagnostic::path).map(|path| (path, None));
    let gap = |(path, content): (&Arc<Path>, Option<Version>)| {
        // What can't be read may have changed without our knowing, so it is always new.
        let known = served.gaps.get(path).filter(|known| known.holds(content.as_ref()));
        (path.clone(), Gap { content, since: known.map_or(served.load + 1, |known| known.since) })
    };
    unread.chain(held_back).map(gap).collect()
}

fn sort(diagnostics: &mut Vec<Diagnostic>) {
    diagnostics.sort_by(|a, b| (a.count > 1, &a.location).cmp(&(b.count > 1, &b.location)));
    diagnostics.dedup();
}

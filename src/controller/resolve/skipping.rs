//! `--on-error skip`: finds the files to hold back so that the others can load, and keeps closed what those may guard.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use super::history::{Gap, Gaps, History};
use super::link::link;
use crate::domain::store::{Record, Recorded};
use crate::manifest::diagnostic::Diagnostic;
use crate::manifest::{ManifestFile, Options};
use crate::model::hostname::Hostname;
use crate::model::text::Shown;
use crate::model::{Declared, DeclaredDomain, Domain, ObjectName, Owner, Reason};
use crate::source::files::Versions;

/// The versions that load together.
pub struct Kept {
    pub declared: Declared,
    pub versions: Versions,
    pub diagnostics: Vec<Diagnostic>,
    pub skipped: Vec<Diagnostic>,
}

/// `None` where skipping can't help: an ingress is
/// never skipped, since without it private routes could be served in public.
pub fn hold_back_culprits(
    found: Versions,
    unreadable: &[Diagnostic],
    history: &History,
    options: &Options,
) -> Option<Kept> {
    let served = &history.versions;
    let mut candidates = Candidates { chosen: found, history };
    let mut skipped = unreadable.to_vec();
    for path in unreadable.iter().filter_map(Diagnostic::path) {
        // It may be a whole folder.
        served
            .keys()
            .filter(|known| known.starts_with(path))
            .try_for_each(|known| candidates.hold_back(known))?;
    }
    let broken: Vec<_> = candidates.files().into_iter().filter(|file| file.has_errors()).cloned().collect();
    for file in broken {
        skipped.extend(file.diagnostics.iter().filter(|found| found.is_error()).cloned());
        candidates.hold_back(&file.path)?;
    }
    // What can't be read may be the only ingress, and the built-in one is public.
    if !unreadable.is_empty()
        && served.is_empty()
        && !candidates.chosen.values().any(|version| version.has_ingress)
    {
        return None;
    }
    // Each round holds a changed file back, so the rounds end.
    loop {
        let files: Vec<&ManifestFile> = candidates.files().into_iter().map(|file| &**file).collect();
        let (declared, mut diagnostics) = link(&files, options);
        if !diagnostics.iter().any(Diagnostic::is_error) {
            diagnostics.extend(files.iter().flat_map(|file| file.diagnostics.iter().cloned()));
            return Some(Kept { declared, versions: candidates.chosen, diagnostics, skipped });
        }
        let mut culprits = BTreeSet::new();
        for error in diagnostics.into_iter().filter(Diagnostic::is_error) {
            let Some(culprit) = candidates.culprit(&error) else { continue };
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
        culprits.iter().try_for_each(|culprit| candidates.hold_back(culprit))?;
    }
}

/// Keeps the names of skipped files from falling to a wildcard, since such a file may guard them. Gives an error for
/// each file whose names can't be told, which leaves only exact names served.
pub fn close_names(declared: &mut Declared, gaps: &Gaps, kept: &Versions) -> Vec<Diagnostic> {
    let mut closed = HashSet::new();
    let mut errors = Vec::new();
    for (path, gap) in gaps {
        // The path may be a folder's.
        let mut last_good =
            kept.range(path.clone()..).take_while(|(file, _)| file.starts_with(path)).peekable();
        let has_last_good = last_good.peek().is_some();
        match gap.content.as_ref().and_then(|(_, file)| file.names()) {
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
    errors
}

struct Candidates<'a> {
    chosen: Versions,
    history: &'a History,
}

impl Candidates<'_> {
    fn files(&self) -> Vec<&Arc<ManifestFile>> {
        self.chosen.values().map(|version| &version.file).collect()
    }

    fn is_changed(&self, path: &Path) -> bool {
        let digest = |versions: &Versions| versions.get(path).map(|version| version.digest);
        digest(&self.chosen) != digest(&self.history.versions)
    }

    /// Whether this very content was held back the last time.
    fn was_refused(&self, path: &Path) -> bool {
        let refused = self.history.gaps.get(path).and_then(|gap| gap.digest());
        refused.is_some() && refused == self.chosen.get(path).map(|version| version.digest)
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

/// Not knowing is not "none": a Domain stays in force while a skipped file may be where it is.
///
/// Marks the Domains that are on record, and adds a placeholder for each one that is missing and may only be skipped.
/// Gives the load in which each of those was last seen.
pub fn restore_domains(
    domains: &mut Vec<DeclaredDomain>,
    record: &Record,
    gaps: &Gaps,
    served: &History,
) -> Result<HashMap<ObjectName, u64>, Box<Diagnostic>> {
    if let (Some(why), false, 0) = (&record.unreadable, gaps.is_empty(), served.load) {
        let message = format!(
            "a file is skipped, and the record of the hosts that must stay closed can't be read: {why}"
        );
        return Err(Diagnostic::error(
            message,
            "fix that file, restore the record, or give another `--state-dir`",
        )
        .into());
    }
    for declared in domains.iter_mut() {
        declared.on_record |= record.has_granted(&declared.domain);
    }
    pass_claims_to_renamed(domains, record);
    let mut present: HashSet<_> = domains.iter().map(|declared| declared.domain.name.clone()).collect();
    let mut last_seen = HashMap::new();
    // A process without Domains leaves the stored record alone, but it has seen that they are gone.
    let may_be_in_force = served.load == 0 || served.has_domains;
    for (name, host, recorded @ &Recorded { granted, enforced, seen_in }) in
        record.iter().filter(|_| may_be_in_force)
    {
        if present.contains(name) {
            continue;
        }
        let Some((path, _)) = gaps.iter().find(|(_, gap)| may_declare(gap, name, host, recorded)) else {
            continue;
        };
        let domain = Domain::placeholder(name.clone(), host.clone(), enforced);
        domains.push(skipped_domain(domain, "it is on record, and may be", path, granted));
        present.insert(name.clone());
        last_seen.insert(name.clone(), seen_in);
    }
    for (path, (_, file)) in gaps.iter().filter_map(|(path, gap)| Some((path, gap.content.as_ref()?))) {
        for new in file.domains.iter().filter(|domain| domain.mtls && present.insert(domain.name.clone())) {
            domains.push(skipped_domain(
                Domain::placeholder(new.name.clone(), new.host.clone(), true),
                "it is",
                path,
                false,
            ));
        }
    }
    Ok(last_seen)
}

fn skipped_domain(domain: Domain, subject: &str, path: &Path, on_record: bool) -> DeclaredDomain {
    let cause = format!("{subject} in {}, which is skipped", Shown(&path.to_string_lossy()));
    let owner = Owner::Absent(Reason::new(cause, "fix or remove that file"));
    DeclaredDomain { domain, owner, created: None, on_record }
}

/// An enforced Domain that takes the place of one in its namespace has that one's claim, so a new name opens no host.
fn pass_claims_to_renamed(domains: &mut [DeclaredDomain], record: &Record) {
    let declared: HashSet<_> =
        domains.iter().map(|declared| (&declared.domain.name, &declared.domain.host)).collect();
    let left = record
        .iter()
        .filter(|(name, host, was)| was.granted && was.enforced && !declared.contains(&(*name, *host)));
    let left: HashMap<_, _> = left.map(|(name, host, _)| (host, name.namespace())).collect();
    for DeclaredDomain { domain, on_record, .. } in domains {
        *on_record |= domain.mtls && left.get(&domain.host) == Some(&domain.name.namespace());
    }
}

/// A file that was broken in the same way while the Domain was elsewhere, and doesn't mention its host, is not where it
/// has gone. So one tenant's lasting mistake doesn't keep others from removing their Domains.
fn may_declare(gap: &Gap, name: &ObjectName, host: &Hostname, recorded: &Recorded) -> bool {
    let Some((_, file)) = &gap.content else { return true };
    let is_damaged = file.has_errors() || file.is_partly_unread();
    file.domains.iter().any(|domain| domain.name == *name || domain.host == *host)
        || (is_damaged && gap.since > recorded.seen_in)
        || file.unread.iter().any(|document| document.text().to_ascii_lowercase().contains(host.as_str()))
}

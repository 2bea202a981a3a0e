//! Chooses the version of each file to serve, and links those. It refuses the few mistakes that show only beside what
//! is being served. Under `--on-error skip`, it holds files back so that the others can load.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;
use std::sync::Arc;

use foldhash::HashMap;

use super::access::narrowed_names;
use super::link::{LinkCache, Linked, link};
use crate::manifest::action::{DestinationSpec, WrittenAction};
use crate::manifest::diagnostic::Diagnostic;
use crate::manifest::yaml::Place;
use crate::manifest::{ManifestFile, Options};
use crate::model::{
    Declared, Guards, Hostname, Match, NamePattern, Networks, ObjectId, Routing, Shown, Signature, counted,
};
use crate::source::files::{FileVersion, OnError, Snapshot, Versions};

const NAMES_SHOWN: usize = 5;

/// What the command line says about loading.
#[derive(Clone)]
pub struct LoadSettings {
    pub manifests: Options,
    pub on_error: OnError,
    pub strict: bool,
    /// What `platform` hosts are one label under.
    pub platform_domain: Option<Hostname>,
}

/// What is remembered of the configuration being served.
#[derive(Default)]
pub struct History {
    /// How many configurations have been resolved and kept, this one included.
    pub load: u64,
    pub routing: Arc<Routing>,
    /// The content of each file that is being served.
    pub versions: Versions,
    pub gaps: Gaps,
    /// Whether there is any Domain, declared or kept in force.
    pub has_domains: bool,
    pub cache: LinkCache,
}

/// The files and folders whose content on disk is not being served, under `--on-error skip`.
pub type Gaps = BTreeMap<Arc<Path>, Gap>;

pub struct Gap {
    /// What is on disk, unless it couldn't be read.
    pub content: Option<FileVersion>,
    /// The load that first skipped this content.
    pub since: u64,
}

impl Gap {
    fn holds(&self, version: Option<&FileVersion>) -> bool {
        self.content.as_ref().zip(version).is_some_and(|(held, version)| held.digest == version.digest)
    }
}

#[derive(Default)]
pub struct Chosen {
    pub declared: Declared,
    pub versions: Versions,
    pub gaps: Gaps,
    pub diagnostics: Vec<Diagnostic>,
    pub skipped: Vec<Diagnostic>,
    pub cache: LinkCache,
}

/// On an error, gives all that was found.
pub fn choose(
    snapshot: &Snapshot,
    served: &History,
    settings: &LoadSettings,
) -> Result<Chosen, Vec<Diagnostic>> {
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

    let files = || found.values().map(|version| &version.file);
    let Linked { declared, mut diagnostics, cache } = link(files(), &settings.manifests, &served.cache);
    // With files missing, what is said of the whole would mislead.
    diagnostics.retain(|found| {
        snapshot.within_limit && (errors.is_empty() || found.is_error() || found.location.is_some())
    });
    diagnostics.extend(errors);
    diagnostics.extend(files().flat_map(|file| file.diagnostics.iter().cloned()));
    sort(&mut diagnostics);
    if diagnostics.iter().any(Diagnostic::is_error) {
        return Err(diagnostics);
    }
    Ok(Chosen { declared, versions: found, diagnostics, cache, ..Chosen::default() })
}

/// To put before the errors of files that weren't loaded, if they would have kept a name from more clients.
pub fn still_open(snapshot: &Snapshot, served: &History, options: &Options) -> Option<Diagnostic> {
    let may_narrow = |file| {
        guards(file).next().is_some()
            || guarded_matches(file).next().is_some()
            || parents(file).any(|parent| parent.is_some())
    };
    if !changed(&snapshot.files, &served.versions).any(|(_, new, _)| may_narrow(&*new.file)) {
        return None;
    }
    let mut wanted = link(snapshot.files.values().map(|version| &version.file), options, &served.cache);
    let names = narrowed_names(&served.routing, &wanted.declared.take_as_written());

    let mut shown: Vec<_> = names.iter().take(NAMES_SHOWN).cloned().collect();
    shown.extend((names.len() > NAMES_SHOWN).then(|| counted(names.len() - NAMES_SHOWN, "other name")));
    let verb = if names.len() == 1 { "is" } else { "are" };
    let message =
        format!("{} {verb} still open to clients that this change would keep out", shown.join(", "));
    (!names.is_empty())
        .then(|| Diagnostic::error(message, "the change has not been loaded; fix the errors that follow"))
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
        let Linked { declared, mut diagnostics, cache } = link(candidates.files(), options, &history.cache);
        if !diagnostics.iter().any(Diagnostic::is_error) {
            diagnostics.extend(candidates.files().flat_map(|file| file.diagnostics.iter().cloned()));
            let versions = candidates.chosen;
            return Some(Chosen { declared, versions, gaps: Gaps::new(), diagnostics, skipped, cache });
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
        let History { gaps, versions, .. } = self.history;
        let was_refused = |path: &Path| gaps.get(path).is_some_and(|gap| gap.holds(self.chosen.get(path)));
        let seniority = |path: &&Arc<Path>| (!was_refused(path), versions.contains_key(*path));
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
    let held_back = changed(&snapshot.files, chosen).map(|(path, version, _)| (path, Some(version.clone())));
    let unread = unread.iter().filter_map(Diagnostic::path).map(|path| (path, None));
    let gap = |(path, content): (&Arc<Path>, Option<FileVersion>)| {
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

/// The files whose very content `other` doesn't have at their path, each with what it has there instead.
fn changed<'a>(
    files: &'a Versions,
    other: &'a Versions,
) -> impl Iterator<Item = (&'a Arc<Path>, &'a FileVersion, Option<&'a FileVersion>)> {
    // Both are sorted, and to walk them side by side is far cheaper than to look each path up.
    let mut others = other.iter().peekable();
    let paired = files.iter().map(move |(path, version)| {
        while others.next_if(|(theirs, _)| *theirs < path).is_some() {}
        (path, version, others.next_if(|(theirs, _)| *theirs == path).map(|(_, theirs)| theirs))
    });
    paired.filter(|(_, version, theirs)| theirs.is_none_or(|theirs| theirs.digest != version.digest))
}

/// Takes a file that has lost all its manifests out of `found`, since that is what a failed save or template leaves.
fn refuse_accidents(snapshot: &Snapshot, found: &mut Versions, served: &Versions) -> Vec<Diagnostic> {
    let is_empty = |file: &ManifestFile| file.count == 0 && !file.has_errors();
    let mut errors = Vec::new();
    for (path, new, old) in changed(&snapshot.files, served) {
        let Some(old) = old else { continue };
        if is_empty(&new.file) && old.file.count > 0 {
            let help = "if its manifests are meant to go, delete the file";
            errors.push(Diagnostic::error("this file held manifests and is now empty", help).in_file(path));
            found.remove(path);
        } else if !snapshot.is_forced && has_lost_a_guard_with_its_end(old, new) {
            let help = "save it whole; if the end is meant to go, send the gateway SIGHUP";
            let message = "this file has been cut short, and the lost end held a guard";
            errors.push(Diagnostic::error(message, help).in_file(path));
        }
    }
    if errors.is_empty()
        && snapshot.errors.is_empty()
        && found.values().all(|version| is_empty(&version.file))
        && served.values().any(|version| version.file.count > 0)
    {
        let help = "put them back; to serve nothing, stop the gateway";
        errors.push(Diagnostic::error("no manifest is left", help).in_file(&snapshot.root));
    }
    errors.extend(weights_set_to_zero(found, served));
    errors
}

fn has_lost_a_guard_with_its_end(old: &FileVersion, new: &FileVersion) -> bool {
    let enforced = |file: &ManifestFile| file.domains.iter().filter(|domain| domain.mtls).count();
    old.bytes.to_vec().starts_with(&new.bytes.to_vec())
        && !new.file.has_errors()
        && (guards(&old.file).ne(guards(&new.file))
            || guarded_matches(&old.file).ne(guarded_matches(&new.file))
            || entry_clients(&old.file).ne(entry_clients(&new.file))
            || has_lost_a_bound(&old.file, &new.file)
            || enforced(&old.file) != enforced(&new.file)
            || parents(&old.file).zip(parents(&new.file)).any(|(old, new)| old != new))
}

fn guards(file: &ManifestFile) -> impl Iterator<Item = &Guards> {
    let of_actions = actions(file).filter_map(|action| action.spec.guards.as_deref());
    let of_ingresses = file.ingresses.iter().map(|ingress| &ingress.spec.settings.guards);
    of_actions.chain(of_ingresses.filter(|guards| !guards.is_empty()))
}

fn actions(file: &ManifestFile) -> impl Iterator<Item = &WrittenAction> {
    let of_routes = file.routes.iter().flat_map(|route| &route.rules).map(|rule| &rule.action);
    of_routes.chain(file.ingresses.iter().flat_map(|ingress| &ingress.spec.rules).map(|rule| &rule.action))
}

/// Whether `new` has lost a `refuse`, or has the start of `old` with other `paths`, another `reach` or a wider entry of `nonTls`.
fn has_lost_a_bound(old: &ManifestFile, new: &ManifestFile) -> bool {
    fn paths(action: &WrittenAction) -> Option<&[Box<str>]> {
        action.http.as_ref().map(|_| action.spec.http.as_ref().map_or(&[][..], |http| &http.paths))
    }
    fn signatures(file: &ManifestFile) -> impl Iterator<Item = &Signature> {
        let rules = file.ingresses.iter().flat_map(|ingress| &ingress.spec.rules);
        rules.filter_map(|rule| Some(&rule.opening.as_ref()?.signature))
    }
    let refusals = |file| actions(file).filter(|action| action.spec.refuse).count();
    let mut backends =
        old.deployments.iter().zip(&new.deployments).map(|(old, new)| (&old.backend, &new.backend));
    refusals(old) != refusals(new)
        || actions(old).zip(actions(new)).any(|(old, new)| paths(new).is_some() && paths(old) != paths(new))
        || backends.any(|(old, new)| new.by_name.is_some() && old.by_name != new.by_name)
        || signatures(old).zip(signatures(new)).any(|(old, new)| old != new)
}

/// The `client` conditions of the entries of `nonTls`.
fn entry_clients(file: &ManifestFile) -> impl Iterator<Item = &Networks> {
    let rules = file.ingresses.iter().flat_map(|ingress| &ingress.spec.rules);
    rules.filter_map(|rule| rule.opening.as_ref()?.clients.as_deref())
}

fn guarded_matches(file: &ManifestFile) -> impl Iterator<Item = &[Match]> {
    let rules = file.routes.iter().flat_map(|route| &route.rules);
    rules.filter(|rule| rule.has_guards()).map(|rule| &*rule.matches)
}

/// The ingress that each TlsRoute names.
fn parents(file: &ManifestFile) -> impl Iterator<Item = Option<&str>> {
    file.routes.iter().map(|route| route.metadata.parent.as_ref().map(|parent| parent.name.value.as_str()))
}

/// Whoever sets a weight to 0 means to stop its traffic, and 0 means 100.
fn weights_set_to_zero(found: &Versions, served: &Versions) -> Vec<Diagnostic> {
    // For each destination that has any: where its weights of 0 are written, and how many it has had already.
    let mut zeros = HashMap::<_, (Vec<_>, Option<usize>)>::default();
    for (key, to) in changed_destinations(found, served) {
        if let Some(place) = to.zero_weight.as_deref() {
            zeros.entry(key).or_default().0.push(place);
        }
    }
    if zeros.is_empty() {
        return Vec::new();
    }
    for (key, to) in changed_destinations(served, found) {
        let is_zero = usize::from(to.zero_weight.is_some());
        zeros.entry(key).and_modify(|(_, had)| *had.get_or_insert(0) += is_zero);
    }
    let error = |((.., backend), (places, had)): (DestinationKey<'_>, (Vec<&Place>, Option<usize>))| {
        let name = Shown(backend);
        let message =
            format!("a weight of 0 means 100, so this change would not stop the traffic to `{name}`");
        let help = "to send it no new connection, write `drain: true`; for a full share, write 100";
        Some(Diagnostic::error(message, help).at(places.get(had?)?.locate()))
    };
    zeros.into_iter().filter_map(error).collect()
}

/// What a destination is known by from one load to the next: a route, a name and an ALPN id of its rule, and a backend.
type DestinationKey<'a> = (&'a ObjectId, (&'a NamePattern, Option<&'a Arc<str>>), &'a str);

/// The destinations in the files that differ from `other`'s, once for each of their keys.
fn changed_destinations<'a>(
    files: &'a Versions,
    other: &'a Versions,
) -> impl Iterator<Item = (DestinationKey<'a>, &'a DestinationSpec)> {
    let routes = changed(files, other).flat_map(|(_, version, _)| &version.file.routes);
    let rules = routes.flat_map(|route| route.rules.iter().map(|rule| (&route.metadata.id, rule)));
    rules.flat_map(|(route, rule)| {
        let pairs = rule.matches.iter().flat_map(Match::pairs);
        pairs.flat_map(move |pair| {
            rule.action.all_destinations().map(move |to| ((route, pair, &*to.deployment.value), to))
        })
    })
}

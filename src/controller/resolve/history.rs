//! What is remembered of the configuration being served, and the few mistakes that show only beside it. Every other
//! check is a function of the files alone.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use foldhash::HashMap;

use super::access::narrowed_names;
use super::link::link;
use crate::manifest::diagnostic::Diagnostic;
use crate::manifest::tls_route::DestinationSpec;
use crate::manifest::yaml::Place;
use crate::manifest::{ManifestFile, Options};
use crate::model::hostname::NamePattern;
use crate::model::text::{Shown, counted};
use crate::model::{Guards, Match, ObjectId, Routing};
use crate::source::files::{Snapshot, Version, Versions};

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
}

/// The files and folders whose content on disk is not being served, under `--on-error skip`.
pub type Gaps = BTreeMap<Arc<Path>, Gap>;

pub struct Gap {
    /// What is on disk, unless it couldn't be read.
    pub content: Option<Version>,
    /// The load that first skipped this content.
    pub since: u64,
}

impl Gap {
    pub fn holds(&self, version: Option<&Version>) -> bool {
        self.content.as_ref().zip(version).is_some_and(|(held, version)| held.digest == version.digest)
    }
}

/// Whether `versions` has this very content at `path`.
pub fn is_among(versions: &Versions, path: &Path, version: &Version) -> bool {
    versions.get(path).is_some_and(|other| other.digest == version.digest)
}

const NAMES_SHOWN: usize = 5;

/// Takes a file that has lost all its manifests out of `found`, since that is what a failed save or template leaves.
pub fn refuse_accidents(snapshot: &Snapshot, found: &mut Versions, served: &Versions) -> Vec<Diagnostic> {
    let is_empty = |file: &ManifestFile| file.count == 0 && !file.has_errors();
    let mut errors = Vec::new();
    found.retain(|path, new| {
        let Some(old) = served.get(path).filter(|old| old.digest != new.digest) else { return true };
        let is_emptied = is_empty(&new.file) && old.file.count > 0;
        if is_emptied {
            let help = "if its manifests are meant to go, delete the file";
            errors.push(Diagnostic::error("this file held manifests and is now empty", help).in_file(path));
        } else if !snapshot.is_forced && has_lost_a_guard_with_its_end(old, new) {
            let help = "save it whole; if the end is meant to go, send the gateway SIGHUP";
            let message = "this file has been cut short, and the lost end held a guard";
            errors.push(Diagnostic::error(message, help).in_file(path));
        }
        !is_emptied
    });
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

/// To put before the errors of files that weren't loaded, if they would have kept a name from more clients.
pub fn still_open(snapshot: &Snapshot, served: &History, options: &Options) -> Option<Diagnostic> {
    let may_narrow = |file| guards(file).next().is_some() || parents(file).any(|parent| parent.is_some());
    let mut on_disk = snapshot.files.iter();
    if !on_disk.any(|(path, new)| !is_among(&served.versions, path, new) && may_narrow(&*new.file)) {
        return None;
    }
    let files: Vec<_> = snapshot.files.values().map(|version| &*version.file).collect();
    let names = narrowed_names(&served.routing, &link(&files, options).0.take_as_written());

    let mut shown: Vec<_> = names.iter().take(NAMES_SHOWN).cloned().collect();
    shown.extend((names.len() > NAMES_SHOWN).then(|| counted(names.len() - NAMES_SHOWN, "other name")));
    let verb = if names.len() == 1 { "is" } else { "are" };
    let message =
        format!("{} {verb} still open to clients that this change would keep out", shown.join(", "));
    (!names.is_empty())
        .then(|| Diagnostic::error(message, "the change has not been loaded; fix the errors that follow"))
}

fn has_lost_a_guard_with_its_end(old: &Version, new: &Version) -> bool {
    let enforced = |file: &ManifestFile| file.domains.iter().filter(|domain| domain.mtls).count();
    old.bytes.starts_with(&new.bytes)
        && !new.file.has_errors()
        && (guards(&old.file).ne(guards(&new.file))
            || guarded_matches(&old.file).ne(guarded_matches(&new.file))
            || enforced(&old.file) != enforced(&new.file)
            || parents(&old.file).zip(parents(&new.file)).any(|(old, new)| old != new))
}

fn guards(file: &ManifestFile) -> impl Iterator<Item = &Guards> {
    let of_rules = file.routes.iter().flat_map(|route| &route.rules).map(|rule| &rule.action);
    let of_non_tls = file.ingresses.iter().filter_map(|ingress| Some(&ingress.spec.non_tls.as_ref()?.action));
    let of_actions = of_rules.chain(of_non_tls).filter_map(|action| action.guards.as_deref());
    let of_ingresses = file.ingresses.iter().map(|ingress| &ingress.spec.settings.guards);
    of_actions.chain(of_ingresses.filter(|guards| !guards.is_empty()))
}

fn guarded_matches(file: &ManifestFile) -> impl Iterator<Item = &[Match]> {
    let rules = file.routes.iter().flat_map(|route| &route.rules);
    rules.filter(|rule| rule.action.guards.is_some()).map(|rule| &*rule.lowered)
}

/// The ingress that each TlsRoute names.
fn parents(file: &ManifestFile) -> impl Iterator<Item = Option<&str>> {
    file.routes.iter().map(|route| route.metadata.parent.as_ref().map(|(_, name)| name.value.as_str()))
}

/// Whoever sets a weight to 0 means to stop its traffic, and 0 means 100.
fn weights_set_to_zero(found: &Versions, served: &Versions) -> Vec<Diagnostic> {
    // For each destination that has any: where its weights of 0 are written, and how many it has had already.
    let mut zeros = HashMap::<_, (Vec<_>, Option<usize>)>::default();
    for (key, to) in changed_destinations(found, served) {
        if let Some(place) = &to.zero_weight {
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

/// Those of the files that differ from `other`'s, once for each of their keys.
fn changed_destinations<'a>(
    files: &'a Versions,
    other: &'a Versions,
) -> impl Iterator<Item = (DestinationKey<'a>, &'a DestinationSpec)> {
    let changed = files.iter().filter(|(path, version)| !is_among(other, path, version));
    let routes = changed.flat_map(|(_, version)| &version.file.routes);
    let rules = routes.flat_map(|route| route.rules.iter().map(|rule| (&route.metadata.id, rule)));
    rules.flat_map(|(route, rule)| {
        let pairs = rule.lowered.iter().flat_map(Match::pairs);
        pairs.flat_map(move |pair| {
            rule.destinations.iter().map(move |to| ((route, pair, &*to.deployment.value), to))
        })
    })
}

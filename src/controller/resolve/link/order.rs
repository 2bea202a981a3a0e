//! Puts the routes of all files in the order of their full names, which is the order that breaks ties.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::clashes::guard_count;
use super::directory::{Report, duplicate};
use crate::manifest::ManifestFile;
use crate::manifest::diagnostic::Severity;
use crate::manifest::tls_route::TlsRouteManifest;

/// The place of a file, and of a route in it. The limit on manifests keeps both small.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub file: u32,
    pub route: u32,
}

impl Position {
    pub fn manifest<'a>(self, files: &[&'a ManifestFile]) -> &'a TlsRouteManifest {
        &files[self.file as usize].routes[self.route as usize]
    }
}

/// Sorts `new` in among `sorted`, whose routes have distinct ids. Of several routes with one id, it refuses and leaves out
/// all but one.
pub fn merge(
    files: &[&ManifestFile],
    mut sorted: Vec<Position>,
    mut new: Vec<Position>,
    report: &mut Report<'_>,
) -> Vec<Position> {
    let id = |at: &Position| &at.manifest(files).metadata.id;
    // A route whose id a new one has too is judged with the new ones.
    let namesakes = new.iter().filter_map(|at| sorted.binary_search_by_key(&id(at), id).ok());
    let namesakes: BTreeSet<_> = namesakes.map(|at| sorted[at]).collect();
    sorted.retain(|at| !namesakes.contains(at));
    new.extend(namesakes);

    // Of two with one id, the error stands at the one with fewer guards, which `--on-error skip` then leaves out.
    new.sort_by_cached_key(|at| {
        (&**id(at).full_name(), id(at), Reverse(guard_count(at.manifest(files))), *at)
    });
    new.dedup_by(|second, first| {
        let [second, first] = [second, first].map(|at| at.manifest(files));
        let is_same = first.metadata.id == second.metadata.id;
        if is_same {
            let kind = if second.host_map.is_some() { "entry" } else { "TlsRoute" };
            report.findings.push_with(Severity::Error, || duplicate(kind, &second.metadata, &first.metadata));
        }
        is_same
    });

    let mut all = Vec::with_capacity(sorted.len() + new.len());
    let mut rest = &sorted[..];
    for at in new {
        let (before, after) = rest.split_at(rest.partition_point(|other| id(other) < id(&at)));
        all.extend_from_slice(before);
        all.push(at);
        rest = after;
    }
    all.extend_from_slice(rest);
    all
}

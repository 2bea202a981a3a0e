//! Keeps each file's lowered routes from one load to the next, and tells which of them an edit has left as they were.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::order::Position;
use super::routes::LoweredFile;
use crate::manifest::ManifestFile;

/// What a load without errors has worked out. It saves the next one work, and has no bearing on its result.
#[derive(Default)]
pub struct LinkCache {
    pub(super) files: Vec<Arc<LoweredFile>>,
    pub(super) order: Vec<Position>,
}

/// How the files of a load differ from those of the cache. An edited file counts as one gone and one come.
pub struct Changes<'a> {
    cache: &'a LinkCache,
    /// For each file, its place in the cache.
    former_places: Vec<Option<usize>>,
    /// The names of the DeploymentConfigs in the files that have come or gone. Any other name leads where it did,
    /// from every scope.
    touched_names: HashSet<&'a str>,
    touches_ingress: bool,
}

impl LinkCache {
    pub(super) fn changes<'a>(&'a self, files: &[&'a Arc<ManifestFile>]) -> Changes<'a> {
        // The cache holds its files, so no other can have come to have the address of one.
        let mut unmatched: HashMap<_, _> =
            self.files.iter().map(|old| Arc::as_ptr(&old.file)).zip(0..).collect();
        let former_places: Vec<Option<usize>> =
            files.iter().map(|file| unmatched.remove(&Arc::as_ptr(file))).collect();
        let come = files.iter().zip(&former_places).filter(|(_, at)| at.is_none()).map(|(file, _)| *file);
        let gone = unmatched.into_values().map(|at| &self.files[at].file);
        let changed: Vec<_> = come.chain(gone).collect();
        let deployments = changed.iter().flat_map(|file| &file.deployments);
        Changes {
            cache: self,
            former_places,
            touched_names: deployments.map(|deployment| deployment.metadata.id.name()).collect(),
            touches_ingress: changed.iter().any(|file| !file.ingresses.is_empty()),
        }
    }

    /// How many files with routes it has taken from `earlier`, and how many unedited ones it has lowered again.
    #[cfg(test)]
    pub fn kept_and_redone(&self, earlier: &Self) -> [usize; 2] {
        let pairs = self.files.iter().filter(|new| !new.routes.is_empty()).filter_map(|new| {
            Some((new, earlier.files.iter().find(|old| Arc::ptr_eq(&old.file, &new.file))?))
        });
        [true, false].map(|kept| pairs.clone().filter(|(new, old)| Arc::ptr_eq(new, old) == kept).count())
    }
}

impl Changes<'_> {
    /// The routes of the file at the place `at`: as they were if nothing that they depend on has changed, and otherwise
    /// from `lower`. No finding is cached, so a file with one is lowered at each load.
    pub fn kept_or(&self, at: usize, lower: impl FnOnce() -> LoweredFile) -> Arc<LoweredFile> {
        let Some(old) = self.former_places[at].map(|at| &self.cache.files[at]) else { return lower().into() };
        let is_touched = old.references.iter().any(|to| self.touched_names.contains(to.name()));
        if old.is_clean && !is_touched && !self.touches_ingress {
            return old.clone();
        }
        let mut new = lower();
        // The table has the old copy of a route that has come out the same, and one copy is enough.
        for (new, old) in new.routes.iter_mut().zip(&old.routes).filter(|(new, old)| new == old) {
            new.clone_from(old);
        }
        new.into()
    }

    /// The routes of the unedited files, in order.
    pub fn kept_positions(&self) -> Vec<Position> {
        let mut new_places = vec![None; self.cache.files.len()];
        for (file, former_place) in (0..).zip(&self.former_places) {
            former_place.inspect(|at| new_places[*at] = Some(file));
        }
        let moved = |old: &Position| Some(Position { file: new_places[old.file as usize]?, ..*old });
        self.cache.order.iter().filter_map(moved).collect()
    }

    /// The routes of the other files.
    pub fn new_positions(&self, files: &[&ManifestFile]) -> Vec<Position> {
        let come = (0..).zip(files).filter(|(at, _)| self.former_places[*at as usize].is_none());
        come.flat_map(|(at, file)| {
            (0..file.routes.len() as u32).map(move |route| Position { file: at, route })
        })
        .collect()
    }
}

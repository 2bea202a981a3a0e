//! What is remembered of the configuration being served, because a reload is judged against it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use crate::manifest::ManifestFile;
use crate::model::Routing;
use crate::source::files::Versions;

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
    /// What is on disk, with its digest, unless it couldn't be read.
    pub content: Option<(u64, Arc<ManifestFile>)>,
    /// The load that first skipped this content.
    pub since: u64,
}

impl Gap {
    pub fn digest(&self) -> Option<u64> {
        self.content.as_ref().map(|(digest, _)| *digest)
    }
}

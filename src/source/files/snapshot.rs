//! Every manifest file at one moment, parsed.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::sync::Arc;

use crate::manifest::ManifestFile;
use crate::manifest::diagnostic::Diagnostic;

pub type Versions = BTreeMap<Arc<Path>, Version>;

/// One content of one file.
#[derive(Clone)]
pub struct Version {
    pub file: Arc<ManifestFile>,
    pub digest: u64,
    /// For the process that may replace this one.
    pub bytes: Arc<[u8]>,
    /// It declares an ingress, or is broken and seems to.
    pub has_ingress: bool,
}

#[derive(Clone)]
pub struct Snapshot {
    /// `--config`.
    pub root: Arc<Path>,
    pub files: Versions,
    /// What couldn't be listed or read.
    pub errors: Vec<Diagnostic>,
    /// False if there are more manifests than the limit, in which case some files may be missing.
    pub within_limit: bool,
    /// SIGHUP asked for it, so a file that looks cut short is meant to be so.
    pub is_forced: bool,
}

impl Snapshot {
    pub fn empty(root: Arc<Path>) -> Self {
        Self { root, files: Versions::new(), errors: Vec::new(), within_limit: true, is_forced: false }
    }

    /// Equal for equal content, so that a save that changes nothing is no reload.
    pub fn digest(&self) -> u64 {
        let mut digest = DefaultHasher::new();
        for (path, version) in &self.files {
            (path.as_os_str(), version.digest).hash(&mut digest);
        }
        for error in &self.errors {
            error.one_line().hash(&mut digest);
        }
        digest.finish()
    }
}

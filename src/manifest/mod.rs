//! Manifests: from the bytes of files to the [model](crate::model), with every error on the way.
//!
//! Each file is read by itself ([`ManifestFile`]); [`link`] then resolves what they say of each other.

mod deployment;
mod diagnostic;
mod field;
mod file;
mod ingress;
mod link;
mod metadata;
mod tls_route;
mod yaml;

pub use diagnostic::{Diagnostic, Severity};
pub use file::{MAX_FILE_BYTES, MAX_MANIFESTS, ManifestFile};
pub use link::link;
pub use metadata::ScopeFilter;

use crate::address::ListenAddr;

/// What the command line says about reading manifests.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// For ingresses that name no address.
    pub listen: Vec<ListenAddr>,
    pub scope: Vec<ScopeFilter>,
}

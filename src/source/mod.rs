//! Where configuration comes from. Each source hands whole models to a [`Sink`].

pub mod files;

use std::collections::HashMap;

use crate::manifest::diagnostic::{Diagnostic, Location};
use crate::model::{Model, ObjectName};

/// A configuration as it was read: usable only if no diagnostic is an error.
#[derive(Clone, Default)]
pub struct Loaded {
    pub model: Model,
    pub diagnostics: Vec<Diagnostic>,
    /// The errors of the parts that were left out, or kept as they were, so that the rest could load.
    pub skipped: Vec<Diagnostic>,
    /// Where each Domain is written, for what is found out about it later.
    pub domain_locations: HashMap<ObjectName, Location>,
}

impl Loaded {
    pub fn has_errors(&self) -> bool {
        self.diagnostics.iter().any(Diagnostic::is_error)
    }
}

pub trait Sink: Send + Sync {
    /// Serves the configuration, or records why it can't. Says whether it now serves.
    fn offer(&self, loaded: Loaded) -> bool;

    /// Records that what the source holds can't be read at present.
    fn stalled(&self, reason: Diagnostic);
}

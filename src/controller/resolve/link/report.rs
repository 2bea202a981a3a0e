//! Collects what linking finds, and bounds the work spent on saying it well.

use crate::manifest::ManifestFile;
use crate::manifest::diagnostic::{Diagnostic, Findings, Severity};
use crate::manifest::limits::MAX_FINDINGS;
use crate::manifest::yaml::{Document, Place};

/// Looking for what a reference meant reads every name, so only the first few failures get it.
const MAX_SEARCHES: usize = 100;
/// Bounds the looking for a missing name in the documents that couldn't be read.
const MAX_SCANNED_BYTES: usize = 1 << 30;

pub struct Report<'a> {
    pub findings: Findings,
    unread: Vec<&'a Document>,
    searches_left: usize,
    scans_left: usize,
}

impl<'a> Report<'a> {
    pub fn new(files: &[&'a ManifestFile]) -> Self {
        let unread = files.iter().flat_map(|file| &file.unread).map(|document| &**document).collect();
        Self { unread, searches_left: MAX_SEARCHES, ..Self::without_searches() }
    }

    pub fn without_searches() -> Self {
        let findings = Findings::up_to(MAX_FINDINGS);
        Self { findings, unread: Vec::new(), searches_left: 0, scans_left: MAX_SCANNED_BYTES }
    }

    pub fn push(&mut self, diagnostic: Diagnostic) {
        self.findings.push(diagnostic);
    }

    /// Makes the diagnostic only if it will be shown.
    pub fn push_with(&mut self, severity: Severity, make: impl FnOnce() -> Diagnostic) {
        self.findings.push_with(severity, make);
    }

    pub fn error(&mut self, place: &Place, message: impl Into<String>, help: impl Into<String>) {
        self.push_with(Severity::Error, || Diagnostic::error(message, help).at(place.locate()));
    }

    pub fn warn(&mut self, place: &Place, message: impl Into<String>, help: impl Into<String>) {
        self.push_with(Severity::Warning, || Diagnostic::warning(message, help).at(place.locate()));
    }

    pub fn may_search(&mut self) -> bool {
        self.searches_left = self.searches_left.saturating_sub(1);
        self.searches_left > 0
    }

    /// Whether a document that has its own error may be where `name` is written.
    pub fn may_be_unread(&mut self, name: &str) -> bool {
        self.unread.iter().take(MAX_SEARCHES).any(|document| {
            self.scans_left = self.scans_left.saturating_sub(document.text().len());
            self.scans_left == 0 || document.text().contains(name)
        })
    }
}

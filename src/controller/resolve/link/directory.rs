//! Finds the manifest that a reference names, and reports what is wrong, with a bound on the work of saying it well.

use foldhash::{HashMap, HashMapExt};

use crate::manifest::ManifestFile;
use crate::manifest::diagnostic::{Diagnostic, Findings, Severity};
use crate::manifest::field::Placed;
use crate::manifest::limits::MAX_FINDINGS;
use crate::manifest::metadata::Metadata;
use crate::manifest::yaml::{Document, Place};
use crate::model::{Scope, ScopeRef, Shown, near_miss};

/// Looking for what a reference meant reads every name, so only the first few failures get it.
const MAX_SEARCHES: usize = 100;
/// Bounds the looking for a missing name in the documents that couldn't be read.
const MAX_SCANNED_BYTES: usize = 1 << 30;

/// What linking finds.
pub struct Report<'a> {
    pub findings: Findings,
    unread: Vec<&'a Document>,
    searches_left: usize,
    scans_left: usize,
}

impl<'a> Report<'a> {
    pub fn new(files: &[&'a ManifestFile]) -> Self {
        let unread = files.iter().flat_map(|file| &file.unread).collect();
        Self { unread, searches_left: MAX_SEARCHES, ..Self::without_searches() }
    }

    pub fn without_searches() -> Self {
        let findings = Findings::up_to(MAX_FINDINGS);
        Self { findings, unread: Vec::new(), searches_left: 0, scans_left: MAX_SCANNED_BYTES }
    }

    pub fn error(&mut self, place: &Place, message: impl Into<String>, help: impl Into<String>) {
        self.findings.push_with(Severity::Error, || Diagnostic::error(message, help).at(place.locate()));
    }

    pub fn warn(&mut self, place: &Place, message: impl Into<String>, help: impl Into<String>) {
        self.findings.push_with(Severity::Warning, || Diagnostic::warning(message, help).at(place.locate()));
    }

    /// Whether a document that has its own error may be where `name` is written.
    pub fn may_be_unread(&mut self, name: &str) -> bool {
        self.unread.iter().take(MAX_SEARCHES).any(|document| {
            self.scans_left = self.scans_left.saturating_sub(document.text().len());
            self.scans_left == 0 || document.text().contains(name)
        })
    }
}

/// The manifests of one kind, by scope and name.
pub struct Directory<'a, T> {
    kind: &'static str,
    in_order: Vec<&'a Metadata>,
    by_name: HashMap<(ScopeRef<'a>, &'a str), (&'a Metadata, T)>,
}

impl<'a, T: Copy> Directory<'a, T> {
    pub fn new(
        kind: &'static str,
        manifests: impl Iterator<Item = (&'a Metadata, T)>,
        report: &mut Report<'_>,
    ) -> Self {
        let manifests: Vec<_> = manifests.collect();
        let mut in_order = Vec::new();
        let mut by_name = HashMap::with_capacity(manifests.len());
        for (metadata, value) in manifests {
            let key = (metadata.id.scope().values(), metadata.id.name());
            let (first, _) = *by_name.entry(key).or_insert((metadata, value));
            if std::ptr::eq(first, metadata) {
                in_order.push(metadata);
            } else {
                report.findings.push(duplicate(kind, metadata, first));
            }
        }
        Self { kind, in_order, by_name }
    }

    /// The objects of this name in the narrowest scope that encloses `from`. Several are a tie.
    pub fn narrowest(&self, from: &Scope, name: &str) -> Vec<(&'a Metadata, T)> {
        let mut tiers = (0..=from.key_count()).rev().map(|keys| {
            let found = from.enclosing(keys).filter_map(|scope| self.by_name.get(&(scope, name)).copied());
            found.collect::<Vec<_>>()
        });
        tiers.find(|tier| !tier.is_empty()).unwrap_or_default()
    }

    pub fn resolve(
        &self,
        from: &Scope,
        reference: &Placed<impl AsRef<str>>,
        report: &mut Report<'_>,
    ) -> Option<T> {
        let kind = self.kind;
        let name = reference.value.as_ref();
        let error = match self.narrowest(from, name)[..] {
            [(_, value)] => return Some(value),
            [] if report.may_be_unread(name) => return None,
            [] => {
                report.searches_left = report.searches_left.saturating_sub(1);
                let help = (report.searches_left > 0).then(|| self.nearest(name)).flatten();
                let help = help.unwrap_or_else(|| {
                    format!("declare a {kind} with this name, in this scope or one that encloses it")
                });
                let error = Diagnostic::error(format!("there is no {kind} named `{}`", Shown(name)), help);
                Diagnostic { missing: Some(name.to_owned()), ..error }
            }
            [(first, _), (second, _), ..] => Diagnostic::error(
                format!("`{}` is ambiguous: {kind} `{}` or `{}`", Shown(name), &first.id, &second.id),
                "rename one of them, or declare one in this manifest's own scope",
            )
            .against(first.place.locate()),
        };
        report.findings.push(error.at(reference.place.locate()));
        None
    }

    fn nearest(&self, name: &str) -> Option<String> {
        if let Some(elsewhere) = self.in_order.iter().find(|metadata| metadata.id.name() == name) {
            return Some(format!("`{}` is in a scope that doesn't enclose this manifest's", &elsewhere.id));
        }
        let meant = near_miss(name, self.in_order.iter().map(|metadata| metadata.id.name()))?;
        Some(format!("did you mean `{}`?", Shown(meant)))
    }
}

pub fn duplicate(kind: &str, second: &Metadata, first: &Metadata) -> Diagnostic {
    let help = "rename or remove one of them, or give them different scopes";
    let error = Diagnostic::error(format!("duplicate {kind} `{}`", second.id), help);
    error.at(second.place.locate()).against(first.place.locate())
}

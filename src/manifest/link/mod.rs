//! Resolves what manifests say of each other, and lowers them to the model.

mod directory;
mod domains;
mod ingresses;
mod overlap;
mod routes;

use self::directory::Directory;
use self::ingresses::Ingresses;
use super::limits::MAX_FINDINGS;
use super::yaml::Document;
use super::{ManifestFile, Options};
use crate::manifest::diagnostic::{Diagnostic, Findings};
use crate::model::Model;

/// The model is whole only if neither the files nor the diagnostics given back hold an error.
pub fn link(files: &[&ManifestFile], options: &Options) -> (Model, Vec<Diagnostic>) {
    let unread = files.iter().flat_map(|file| &file.unread).map(|document| &**document).collect();
    let mut report = Report { unread, searches_left: MAX_SEARCHES, ..Report::new() };
    let ingresses = Ingresses::new(files, options, &mut report);
    let deployments =
        files.iter().flat_map(|file| &file.deployments).map(|deployment| (&deployment.metadata, deployment));
    let deployments = Directory::new("DeploymentConfig", deployments, &mut report);
    let routes = files.iter().flat_map(|file| &file.routes).map(|route| (&route.metadata, route));
    let mut routes = Directory::new("TlsRoute", routes, &mut report).into_values();
    routes.sort_by(|a, b| a.metadata.id.cmp(&b.metadata.id));

    for warning in super::lint(files) {
        report.push(warning);
    }
    let routes = routes::lower(&routes, &ingresses, &deployments, &mut report);
    let domains = domains::lower(files, &routes, &ingresses, &deployments, &mut report);
    let mut endpoints = crate::model::Endpoints::default();
    for deployment in deployments.into_values() {
        endpoints.insert(deployment.metadata.id.clone(), deployment.endpoints.clone());
    }
    (
        Model { ingresses: ingresses.settings, routes, domains, mappings: Vec::new(), endpoints },
        report.findings.finish(None),
    )
}

/// Looking for what a reference meant reads every name, so only the first few failures get it.
const MAX_SEARCHES: usize = 100;

/// Likewise for looking for it in the documents that couldn't be read.
const MAX_SCANNED_BYTES: usize = 1 << 30;

struct Report<'a> {
    findings: Findings,
    unread: Vec<&'a Document>,
    searches_left: usize,
    scans_left: usize,
}

impl Report<'_> {
    /// One that makes no search for what was meant.
    fn new() -> Self {
        let findings = Findings::up_to(MAX_FINDINGS);
        Self { findings, unread: Vec::new(), searches_left: 0, scans_left: MAX_SCANNED_BYTES }
    }

    fn push(&mut self, diagnostic: Diagnostic) {
        self.findings.push(diagnostic);
    }

    fn may_search(&mut self) -> bool {
        self.searches_left = self.searches_left.saturating_sub(1);
        self.searches_left > 0
    }

    /// Whether a document that has its own error may be where `name` is declared.
    fn may_be_unread(&mut self, name: &str) -> bool {
        self.unread.iter().take(MAX_SEARCHES).any(|document| {
            self.scans_left = self.scans_left.saturating_sub(document.text().len());
            self.scans_left == 0 || document.text().contains(name)
        })
    }
}

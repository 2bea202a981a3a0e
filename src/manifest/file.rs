//! One file, read by itself: the manifests of ours in it, and what is wrong with them.

use std::path::Path;
use std::sync::Arc;

use super::deployment::DeploymentConfig;
use super::diagnostic::Diagnostic;
use super::domain::{DomainManifest, RouteManifest};
use super::ingress::IngressManifest;
use super::metadata::ParentLabel;
use super::tls_route::TlsRouteManifest;
use super::yaml::Document;
use crate::model::hostname::NamePattern;

pub struct ManifestFile {
    pub path: Arc<Path>,
    pub diagnostics: Vec<Diagnostic>,
    /// How many manifests it has, of any kind and scope.
    pub count: usize,
    pub routes: Vec<TlsRouteManifest>,
    pub deployments: Vec<DeploymentConfig>,
    pub ingresses: Vec<IngressManifest>,
    pub workload_routes: Vec<RouteManifest>,
    pub domains: Vec<DomainManifest>,
    /// Documents too broken to tell what they declare.
    pub unread: Vec<Arc<Document>>,
    pub parent_labels: Vec<ParentLabel>,
    /// Whether it declares an ingress that `--scope` leaves out.
    pub has_other_ingress: bool,
    /// The names of manifests that have errors, and so may have lost some. `None` if there are names that can't be read.
    pub(super) salvaged_names: Option<Vec<NamePattern>>,
}

impl ManifestFile {
    pub fn empty(path: Arc<Path>) -> Self {
        Self {
            path,
            diagnostics: Vec::new(),
            count: 0,
            routes: Vec::new(),
            deployments: Vec::new(),
            ingresses: Vec::new(),
            workload_routes: Vec::new(),
            domains: Vec::new(),
            unread: Vec::new(),
            parent_labels: Vec::new(),
            has_other_ingress: false,
            salvaged_names: Some(Vec::new()),
        }
    }

    pub fn has_ingress(&self) -> bool {
        !self.ingresses.is_empty()
    }

    /// Whether it may declare more than could be read.
    pub fn is_partly_unread(&self) -> bool {
        !self.unread.is_empty() || self.count == 0
    }

    pub fn has_deployment(&self, name: &str) -> bool {
        self.deployments.iter().any(|deployment| deployment.metadata.name.value == name)
    }

    /// Every name that it routes, or means to. `None` if it is too broken to tell.
    pub fn names(&self) -> Option<impl Iterator<Item = NamePattern>> {
        let matches = self.routes.iter().flat_map(|route| &route.rules).flat_map(|rule| rule.lowered.iter());
        let hosts = self.workload_routes.iter().map(|route| &route.contract.host);
        let hosts =
            hosts.chain(self.domains.iter().map(|domain| &domain.host)).cloned().map(NamePattern::Exact);
        let salvaged = self.salvaged_names.as_ref()?;
        Some(matches.flat_map(|condition| &condition.names).chain(salvaged).cloned().chain(hosts))
    }

    pub fn has_errors(&self) -> bool {
        self.diagnostics.iter().any(Diagnostic::is_error)
    }
}

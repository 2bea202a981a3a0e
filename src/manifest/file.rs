//! One file, read by itself: the manifests of ours in it, and what is wrong with them.

use std::path::Path;
use std::sync::Arc;

use super::deployment::DeploymentConfig;
use super::diagnostic::Diagnostic;
use super::domain::{Domain, Route};
use super::ignored::Ignored;
use super::ingress::Ingress;
use super::tls_route::TlsRoute;
use super::yaml::Document;

pub struct ManifestFile {
    pub path: Arc<Path>,
    pub diagnostics: Vec<Diagnostic>,
    /// How many manifests it has, of any kind and scope.
    pub count: usize,
    pub routes: Vec<TlsRoute>,
    pub deployments: Vec<DeploymentConfig>,
    pub ingresses: Vec<Ingress>,
    pub workload_routes: Vec<Route>,
    pub domains: Vec<Domain>,
    /// Documents too broken to tell what they declare.
    pub unread: Vec<Arc<Document>>,
    pub(super) ignored: Ignored,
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
            ignored: Ignored::default(),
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

    pub fn route_ids(&self) -> impl Iterator<Item = &crate::model::ObjectId> {
        let tls_routes = self.routes.iter().map(|route| &route.metadata.id);
        tls_routes.chain(self.workload_routes.iter().map(|route| &route.metadata.id))
    }

    pub fn has_errors(&self) -> bool {
        self.diagnostics.iter().any(Diagnostic::is_error)
    }
}

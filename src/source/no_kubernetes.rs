//! Stands in for the Kubernetes source in a build without it. No value of these types can exist.

use std::sync::Arc;

use super::{CanListen, ClusterChange, ClusterSettings, ClusterView};
use crate::domain::Domains;
use crate::domain::store::Store;
use crate::manifest::diagnostic::Diagnostic;
use crate::model::{Declared, Endpoints, Routing};

#[derive(Clone)]
pub enum Kubernetes {}

pub enum Verdicts {}

impl Verdicts {
    pub fn settle(&mut self, _: &Routing) {
        match *self {}
    }

    pub fn warnings(&self) -> Vec<Diagnostic> {
        match *self {}
    }
}

#[derive(Debug, thiserror::Error)]
#[error("this binary has no Kubernetes support")]
pub struct ConnectError;

impl ConnectError {
    pub fn help(&self) -> &'static str {
        "use the image, or build with `--features kubernetes`"
    }
}

impl Kubernetes {
    pub async fn connect(_: ClusterSettings) -> Result<Self, ConnectError> {
        Err(ConnectError)
    }

    pub fn read_once(_: ClusterSettings) -> Result<Self, ConnectError> {
        Err(ConnectError)
    }

    pub fn view(&self) -> ClusterView {
        match *self {}
    }

    pub fn new_endpoints(&self, _: &Endpoints) -> Option<Endpoints> {
        match *self {}
    }

    pub fn store(&self) -> Arc<dyn Store> {
        match *self {}
    }

    pub async fn synced(&self) {
        match *self {}
    }

    pub fn follow(&self, _: Arc<Domains>, _: impl Fn(ClusterChange)) {
        match *self {}
    }

    pub fn declare(&self, _: &mut Declared, _: CanListen<'_>) -> Option<Verdicts> {
        match *self {}
    }

    pub fn publish(&self, _: Verdicts) {
        match *self {}
    }
}

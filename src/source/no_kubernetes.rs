//! Stands in for the Kubernetes source in a build without it. No value of these types can exist.

use std::sync::Arc;

use super::cluster_settings::ClusterSettings;
use crate::dataplane::listen::BindError;
use crate::domain::Domains;
use crate::domain::store::Store;
use crate::model::Declared;
use crate::model::address::ListenAddr;

#[derive(Clone)]
pub enum Kubernetes {}

pub enum Verdicts {}

#[derive(Debug, thiserror::Error)]
#[error("this binary has no Kubernetes support")]
pub struct ConnectError;

impl ConnectError {
    pub const HELP: &str = "use the image, or build with `--features kubernetes`";
}

impl Kubernetes {
    pub async fn connect(_: ClusterSettings) -> Result<Self, ConnectError> {
        Err(ConnectError)
    }

    pub fn store(&self) -> Arc<dyn Store> {
        match *self {}
    }

    pub async fn synced(&self) {
        match *self {}
    }

    pub fn follow(&self, _: Arc<Domains>, _: impl Fn()) {
        match *self {}
    }

    pub fn declare(
        &self,
        _: &mut Declared,
        _: &dyn Fn(ListenAddr) -> Result<(), BindError>,
    ) -> Option<Verdicts> {
        match *self {}
    }

    pub fn publish(&self, _: Verdicts) {
        match *self {}
    }
}

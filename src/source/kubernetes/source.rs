//! What the controller asks of the cluster: what it declares, and when that changes.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::link::{ConnectError, Link};
use super::lower::{Verdicts, lower};
use super::secrets::Secrets;
use super::status;
use crate::dataplane::listen::BindError;
use crate::domain::Domains;
use crate::domain::store::Store;
use crate::model::Declared;
use crate::model::address::ListenAddr;
use crate::source::ClusterSettings;

/// Changes that come within this are served together.
const GATHERING: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct Kubernetes {
    link: Link,
    settings: ClusterSettings,
    verdicts: watch::Sender<Arc<Verdicts>>,
}

impl Kubernetes {
    pub async fn connect(settings: ClusterSettings) -> Result<Self, ConnectError> {
        Ok(Self {
            link: Link::connect(settings.namespace.clone()).await?,
            settings,
            verdicts: watch::Sender::default(),
        })
    }

    pub fn store(&self) -> Arc<dyn Store> {
        Arc::new(Secrets(self.link.clone()))
    }

    /// Waits until every kind has been listed.
    pub async fn synced(&self) {
        let cluster = &self.link.cluster;
        let _ = cluster.changes.wanted.subscribe().wait_for(|()| cluster.snapshot().is_some()).await;
    }

    /// Calls `changed` now, and whenever what the cluster declares may have changed. Also stands for the Lease.
    pub fn follow(&self, domains: Arc<Domains>, changed: impl Fn() + Send + 'static) {
        let Link { runtime, lease, cluster, .. } = self.link.clone();
        let (elected, mut on_elected) = watch::channel(());
        runtime.spawn(async move { lease.contend(&elected).await });
        runtime.spawn(status::keep_current(self.link.clone(), self.verdicts.subscribe(), domains));
        let link = self.link.clone();
        runtime.spawn(async move {
            while on_elected.changed().await.is_ok() {
                link.cluster.changes.any.send_replace(());
                let secrets = Secrets(link.clone());
                tokio::task::spawn_blocking(move || secrets.clear_challenges());
            }
        });
        runtime.spawn(async move {
            let mut wanted = cluster.changes.wanted.subscribe();
            loop {
                wanted.mark_unchanged();
                changed();
                let _ = wanted.changed().await;
                tokio::time::sleep(GATHERING).await;
            }
        });
    }

    /// Adds the cluster's objects to what the files declare. `None` until every kind has been listed.
    pub fn declare(
        &self,
        declared: &mut Declared,
        can_listen: &dyn Fn(ListenAddr) -> Result<(), BindError>,
    ) -> Option<Verdicts> {
        Some(lower(&self.link.cluster.snapshot()?, &self.settings, declared, can_listen))
    }

    /// Has the objects' status say this, now that it is being served.
    pub fn publish(&self, verdicts: Verdicts) {
        self.verdicts.send_replace(Arc::new(verdicts));
    }
}

//! Kubernetes, as one more source of configuration and one more store for Domains.
//!
//! Every replica watches, [lowers](lower) and serves by itself. The one that holds the [`lease`]
//! also writes [`status`] and Secrets.

mod cache;
mod cluster;
mod crds;
mod lease;
mod lower;
mod objects;
mod secrets;
mod status;
mod webhook;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use self::cluster::{ClusterLink, ConnectError};
pub use self::crds::{definitions, policy_definitions};
pub use self::lower::Verdicts;
use self::lower::lower;
use self::objects::ObjectKey;
use self::secrets::Secrets;
use crate::domain::Domains;
use crate::domain::store::Store;
use crate::model::{Declared, Endpoints};
use crate::source::{CanListen, ClusterChange, ClusterSettings, ClusterView};

/// Changes to routing that come within this are served together.
const GATHERING: Duration = Duration::from_millis(50);
/// A view is stale once it has missed three heartbeats.
const STALE_AFTER: Duration = Duration::from_secs(10);
/// How long a command that reads the cluster once waits for it.
const READ_DEADLINE: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Kubernetes {
    link: ClusterLink,
    verdicts: watch::Sender<Arc<Verdicts>>,
    started: Instant,
}

impl Kubernetes {
    pub async fn connect(settings: ClusterSettings) -> Result<Self, ConnectError> {
        let link = ClusterLink::connect(settings).await?;
        webhook::start(&link)?;
        Ok(Self { link, verdicts: watch::Sender::default(), started: Instant::now() })
    }

    /// Returns once every kind has been listed. It writes nothing.
    pub fn read_once(settings: ClusterSettings) -> Result<Self, ConnectError> {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let cluster = Self::connect(ClusterSettings { webhook: None, ..settings }).await?;
            match tokio::time::timeout(READ_DEADLINE, cluster.synced()).await {
                Ok(()) => Ok(cluster),
                Err(_) => Err(ConnectError::Unlisted(cluster.view().error.unwrap_or_default())),
            }
        })
    }

    pub fn store(&self) -> Arc<dyn Store> {
        Arc::new(Secrets(self.link.clone()))
    }

    /// Waits until every kind has been listed.
    pub async fn synced(&self) {
        let cluster = &self.link.cluster;
        let _ = cluster.changes.wanted.subscribe().wait_for(|()| cluster.is_synced()).await;
    }

    pub fn view(&self) -> ClusterView {
        let ClusterLink { cluster, lease, .. } = &self.link;
        let (current_at, error) = cluster.freshness();
        let age = current_at.unwrap_or(self.started).elapsed();
        ClusterView {
            age_seconds: age.as_secs(),
            stale: age > STALE_AFTER,
            error,
            lease: lease.name.clone(),
            leader: lease.holder(),
            is_leader: lease.is_held(),
        }
    }

    /// Calls `changed` now, and whenever what the cluster declares may have changed. Also contends for the Lease.
    pub fn follow(&self, domains: Arc<Domains>, changed: impl Fn(ClusterChange) + Send + Sync + 'static) {
        let ClusterLink { runtime, lease, cluster, .. } = self.link.clone();
        let link = self.link.clone();
        let elected = move || {
            link.cluster.changes.any.send_replace(());
            let secrets = Secrets(link.clone());
            tokio::task::spawn_blocking(move || secrets.clear_challenges());
        };
        runtime.spawn(async move { lease.contend(elected).await });
        runtime.spawn(status::keep_current(self.link.clone(), self.verdicts.subscribe(), domains));
        runtime.spawn(async move {
            let mut wanted = cluster.changes.wanted.subscribe();
            let mut services = cluster.changes.services.subscribe();
            let routing = async {
                loop {
                    wanted.mark_unchanged();
                    changed(ClusterChange::Routing);
                    let _ = wanted.changed().await;
                    tokio::time::sleep(GATHERING).await;
                }
            };
            let endpoints = async {
                while services.changed().await.is_ok() {
                    changed(ClusterChange::Endpoints);
                }
            };
            tokio::join!(routing, endpoints)
        });
    }

    /// Adds the cluster's objects to what the files declare. `None` until every kind has been listed.
    pub fn declare(&self, declared: &mut Declared, can_listen: CanListen<'_>) -> Option<Verdicts> {
        Some(lower(&self.link.cluster.snapshot()?, &self.link.settings, declared, can_listen))
    }

    /// Has the objects' status say this, now that it is being served.
    pub fn publish(&self, verdicts: Verdicts) {
        self.verdicts.send_replace(Arc::new(verdicts));
    }

    /// `served` with the changes to EndpointSlices since the last call, unless no route has any of them.
    pub fn new_endpoints(&self, served: &Endpoints) -> Option<Endpoints> {
        let cluster = &self.link.cluster;
        let verdicts = self.verdicts.borrow().clone();
        let mut changed = HashSet::<ObjectKey>::new();
        cluster.changes.services.send_if_modified(|services| {
            std::mem::swap(&mut changed, services);
            false
        });
        let mut endpoints = None;
        for (key, ports) in changed.iter().filter_map(|key| verdicts.services.get_key_value(key)) {
            let slices = cluster.slices.filtered(|it| it.namespace == key.0 && it.service() == Some(&key.1));
            for port in ports {
                let bodies = || slices.iter().map(|slice| &slice.body);
                let dialled = lower::endpoints(port, bodies());
                let aliases = lower::aliases(port, bodies());
                if dialled != served.of(&port.backend) || Some(&aliases) != served.aliases.get(&port.backend)
                {
                    let endpoints = endpoints.get_or_insert_with(|| served.clone());
                    endpoints.insert(port.backend.clone(), dialled);
                    endpoints.aliases.insert(port.backend.clone(), aliases);
                }
            }
        }
        endpoints
    }
}

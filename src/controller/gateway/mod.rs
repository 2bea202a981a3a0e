//! The running parts that the controller changes and the admin address reports on.

mod inventory;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};

use jiff::Timestamp;

use self::inventory::{FoundEndpoint, Inventory};
use super::status::{LoadFlags, Published};
use crate::dataplane::{Dataplane, Filter};
use crate::domain::Domains;
use crate::model::HostPort;
use crate::source::files::ReloadHandle;
use crate::source::kubernetes::Kubernetes;
use crate::sys::task::locked;
use crate::telemetry::Stats;
use crate::upstream::Upstreams;

pub struct Gateway {
    pub dataplane: Dataplane,
    pub upstreams: Upstreams,
    pub domains: Arc<Domains>,
    pub stats: Arc<Stats>,
    pub config: Published,
    pub flags: LoadFlags,
    pub started_at: Timestamp,
    /// The Kubernetes source, if there is one. The controller sets it as it starts.
    pub cluster: OnceLock<Kubernetes>,
    /// Signals and commands can find this process, so a script that waits for readiness may go on to send one.
    is_present: AtomicBool,
    is_leaving: AtomicBool,
    upgrade: Mutex<UpgradeState>,
    /// The generation that has the files as they were when an upgrade last failed. 0 after a SIGHUP.
    generation_at_failure: AtomicU64,
    inventory: Mutex<Inventory>,
    /// Set once the first configuration is served; to `None` if that doesn't come from files.
    files: OnceLock<Option<ReloadHandle>>,
}

#[derive(Default)]
pub enum UpgradeState {
    #[default]
    None,
    /// A new process is starting, and this one has every connection.
    Starting,
    /// The connections are on their way between the two processes, or have left this one.
    Moving,
    Failed(String),
}

impl Gateway {
    pub fn new(
        dataplane: Dataplane,
        upstreams: Upstreams,
        domains: Arc<Domains>,
        stats: Arc<Stats>,
        flags: LoadFlags,
    ) -> Self {
        Self {
            dataplane,
            upstreams,
            domains,
            config: Published::new(stats.clone()),
            stats,
            flags,
            started_at: Timestamp::now(),
            cluster: OnceLock::new(),
            is_present: AtomicBool::new(false),
            is_leaving: AtomicBool::new(false),
            upgrade: Mutex::default(),
            generation_at_failure: AtomicU64::new(0),
            inventory: Mutex::default(),
            files: OnceLock::new(),
        }
    }

    pub fn is_ready(&self) -> bool {
        self.is_present.load(Relaxed) && !self.is_leaving.load(Relaxed) && self.config.get().generation > 0
    }

    pub fn is_upgrading(&self) -> bool {
        matches!(*locked(&self.upgrade), UpgradeState::Starting | UpgradeState::Moving)
    }

    pub fn is_moving_connections(&self) -> bool {
        matches!(*locked(&self.upgrade), UpgradeState::Moving)
    }

    /// Why the latest upgrade failed, if it did.
    pub fn upgrade_error(&self) -> Option<String> {
        if let UpgradeState::Failed(error) = &*locked(&self.upgrade) { Some(error.clone()) } else { None }
    }

    /// Whether the latest upgrade failed, and a SIGHUP or a later change has been loaded since.
    pub fn has_reloaded_since_failed_upgrade(&self) -> bool {
        self.upgrade_error().is_some()
            && self.config.get().generation > self.generation_at_failure.load(Relaxed)
    }

    /// Must be called inside the runtime.
    pub fn set_upgrade(self: &Arc<Self>, state: UpgradeState) {
        if let UpgradeState::Failed(_) = state {
            // A deploy may save files and then upgrade. Loading those files must not hide the failure.
            self.generation_at_failure.store(u64::MAX, Relaxed);
            let gateway = self.clone();
            tokio::spawn(async move {
                gateway.judge_files().await;
                gateway.generation_at_failure.fetch_min(gateway.config.get().generation, Relaxed);
            });
        }
        *locked(&self.upgrade) = state;
    }

    pub(super) fn follow_files(&self, files: Option<ReloadHandle>) {
        self.remember_served();
        let _ = self.files.set(files);
    }

    /// Notes the routes and endpoints being served, so that commands can name them after they are removed.
    pub fn remember_served(&self) {
        locked(&self.inventory).remember(&self.config.served().routing, &self.upstreams);
    }

    /// Whether a route has this full name, or had it.
    pub fn knows_route(&self, name: &str) -> bool {
        self.remember_served();
        if locked(&self.inventory).has_route(name) {
            return true;
        }
        // After an upgrade, a connection may be of a route that this process never served.
        let filter = Filter { route: Some(name.to_owned()), ..Filter::default() };
        let has_connections = !self.dataplane.count_by_client(&filter).is_empty();
        if has_connections {
            locked(&self.inventory).remember_route(name);
        }
        has_connections
    }

    /// `None` unless a backend has this endpoint, or had it.
    pub fn find_endpoint(&self, wanted: &HostPort) -> Option<FoundEndpoint> {
        locked(&self.inventory).find_endpoint(wanted, &self.config.served().routing, &self.upstreams)
    }

    /// Loads the files now, even if they haven't changed.
    pub fn reload(&self) {
        self.generation_at_failure.store(0, Relaxed);
        if let Some(Some(files)) = self.files.get() {
            files.reload();
        }
    }

    /// Waits until the files, as they are now, have been served or refused. False while the gateway is starting.
    pub async fn judge_files(&self) -> bool {
        match self.files.get() {
            Some(Some(files)) => files.catch_up().await.is_ok(),
            started => started.is_some(),
        }
    }

    pub fn announce_presence(&self) {
        self.is_present.store(true, Relaxed);
    }

    /// Fails the readiness check from now on.
    pub fn announce_leaving(&self) {
        self.is_leaving.store(true, Relaxed);
    }
}

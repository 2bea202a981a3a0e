//! The running parts that the controller changes and the admin address tells of.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use jiff::Timestamp;

use super::served::LoadFlags;
use super::status::Published;
use crate::dataplane::Dataplane;
use crate::domain::Domains;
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
    /// Set as the controller starts, if there is one.
    pub cluster: OnceLock<Kubernetes>,
    is_leaving: AtomicBool,
    upgrade: Mutex<UpgradeState>,
    /// Set once the first configuration is served. `None` if it doesn't come from files.
    files: OnceLock<Option<ReloadHandle>>,
}

#[derive(Default)]
pub enum UpgradeState {
    #[default]
    None,
    /// A new process is starting, or has taken over.
    Begun,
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
            is_leaving: AtomicBool::new(false),
            upgrade: Mutex::default(),
            files: OnceLock::new(),
        }
    }

    pub fn is_ready(&self) -> bool {
        !self.is_leaving.load(Relaxed) && self.config.get().generation > 0
    }

    pub fn is_upgrading(&self) -> bool {
        matches!(*locked(&self.upgrade), UpgradeState::Begun)
    }

    /// Why the latest upgrade failed, if it did.
    pub fn upgrade_error(&self) -> Option<String> {
        if let UpgradeState::Failed(error) = &*locked(&self.upgrade) { Some(error.clone()) } else { None }
    }

    pub fn set_upgrade(&self, state: UpgradeState) {
        *locked(&self.upgrade) = state;
    }

    pub(super) fn follow_files(&self, files: Option<ReloadHandle>) {
        let _ = self.files.set(files);
    }

    /// Loads the files now, even if they haven't changed.
    pub fn reload(&self) {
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

    /// Fails the readiness check from now on.
    pub fn announce_leaving(&self) {
        self.is_leaving.store(true, Relaxed);
    }
}

//! The running gateway: its table, listeners and workers, and how they change and end.

mod capacity;
mod connection;
mod listeners;
mod reload;
mod table;
mod worker;

use std::io;
use std::num::NonZeroUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::runtime::Handle;

use self::capacity::Capacity;
use self::listeners::Listeners;
use self::reload::ConfigStatus;
pub use self::table::Table;
use self::worker::Workers;
use crate::task::locked;
use crate::telemetry::Stats;
use crate::upstream::Upstreams;

/// How often a drain looks whether it is over.
const DRAIN_POLL: Duration = Duration::from_millis(10);

pub struct Settings {
    pub workers: NonZeroUsize,
    pub splice: bool,
}

/// What every worker reads.
struct Shared {
    table: ArcSwap<Table>,
    capacity: Capacity,
    connections: AtomicUsize,
}

pub struct Gateway {
    shared: Arc<Shared>,
    workers: Arc<Workers>,
    /// Held through a whole reload, which makes its holder the table's one writer.
    listeners: Arc<Mutex<Listeners>>,
    upstreams: Upstreams,
    runtime: Handle,
    config: Mutex<ConfigStatus>,
    leaving: AtomicBool,
    pub stats: Arc<Stats>,
}

impl Gateway {
    /// Starts the workers, with nothing to serve yet. Background work runs on `runtime`.
    pub fn start(settings: Settings, runtime: Handle) -> io::Result<Self> {
        let capacity = Capacity::new(crate::sys::raise_file_limit(), settings.workers.get(), settings.splice);
        tracing::info!(version = %env!("CARGO_PKG_VERSION"), workers = settings.workers, max_connections = capacity.connections, "starting");
        let shared =
            Arc::new(Shared { table: ArcSwap::default(), capacity, connections: AtomicUsize::new(0) });
        let workers = Arc::new(Workers::spawn(settings.workers.get(), &shared)?);
        let stats = Arc::new(Stats::default());
        Ok(Self {
            shared,
            listeners: Arc::new(Mutex::new(Listeners::new(workers.clone()))),
            workers,
            upstreams: Upstreams::new(stats.clone(), runtime.clone()),
            runtime,
            config: Mutex::default(),
            leaving: AtomicBool::new(false),
            stats,
        })
    }

    pub fn is_ready(&self) -> bool {
        !self.leaving.load(Relaxed) && locked(&self.config).generation > 0
    }

    /// Fails the readiness check from now on.
    pub fn announce_leaving(&self) {
        self.leaving.store(true, Relaxed);
    }

    /// Stops accepting, and ends when the last connection has.
    pub async fn drain(&self) {
        let listeners = self.listeners.clone();
        let _ = tokio::task::spawn_blocking(move || locked(&listeners).close()).await;
        tracing::info!(connections = self.shared.connections.load(Relaxed), "no longer accepting; draining");
        while self.shared.connections.load(Relaxed) > 0 {
            tokio::time::sleep(DRAIN_POLL).await;
        }
    }

    /// Resets what is left, since an exit would send FINs and make cut streams look whole.
    pub fn stop(&self) {
        let cut = self.workers.stop();
        tracing::info!(connections_cut = cut, "stopped");
    }
}

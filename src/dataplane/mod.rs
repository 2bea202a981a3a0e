//! The running gateway: its table, listeners and workers, and how they change and end.

mod capacity;
mod connection_info;
pub mod handover;
pub mod listen;
mod listeners;
mod reload;
mod shared;
pub mod tcp;
mod worker;

use std::io;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arc_swap::ArcSwap;
use jiff::Timestamp;
use socket2::Socket;
use tokio::runtime::Handle;

use self::capacity::Capacity;
use self::listeners::Listeners;
pub use self::reload::ConfigStatus;
use self::shared::Shared;
use self::worker::Workers;
use crate::model::address::ListenAddr;
use crate::route::Table;
use crate::sys::task::locked;
use crate::telemetry::access_log::AccessLog;
use crate::telemetry::{Record, Stats};
use crate::upstream::{Pool, Upstreams};

/// How often a drain looks whether it is over.
const DRAIN_POLL: Duration = Duration::from_millis(10);

pub struct Settings {
    pub workers: NonZeroUsize,
    pub splice: bool,
    pub nameservers: Vec<SocketAddr>,
    pub access_log: Option<AccessLog>,
    /// Listening sockets from systemd, or from the process that this one replaces.
    pub inherited: Vec<(ListenAddr, Socket)>,
}

pub struct Gateway {
    shared: Arc<Shared>,
    workers: Arc<Workers>,
    /// Held through a whole reload, which makes its holder the table's one writer.
    listeners: Arc<Mutex<Listeners>>,
    upstreams: Upstreams,
    runtime: Handle,
    config: Mutex<Arc<ConfigStatus>>,
    leaving: AtomicBool,
    pub stats: Arc<Stats>,
    pub started_at: Timestamp,
}

impl Gateway {
    /// Starts the workers, with nothing to serve yet. Background work runs on `runtime`.
    pub fn start(settings: Settings, stats: Arc<Stats>, runtime: Handle) -> io::Result<Self> {
        let capacity = Capacity::new(crate::sys::raise_file_limit(), settings.workers.get(), settings.splice);
        tracing::info!(version = %env!("CARGO_PKG_VERSION"), workers = settings.workers, max_connections = capacity.connections, "starting");
        let (pollers, wakers) =
            (0..settings.workers.get()).map(|_| worker::poller()).collect::<io::Result<_>>()?;
        let shared = Arc::new(Shared {
            table: ArcSwap::default(),
            capacity,
            connections: 0.into(),
            wakers,
            access_log: settings.access_log,
        });
        let workers = Arc::new(Workers::spawn(pollers, shared.clone())?);
        Ok(Self {
            shared,
            listeners: Arc::new(Mutex::new(Listeners::new(workers.clone(), settings.inherited))),
            workers,
            upstreams: Upstreams::new(stats.clone(), settings.nameservers, runtime.clone()),
            runtime,
            config: Mutex::default(),
            leaving: AtomicBool::new(false),
            stats,
            started_at: Timestamp::now(),
        })
    }

    pub fn table(&self) -> Arc<Table> {
        self.shared.table.load_full()
    }

    pub fn pools(&self) -> Vec<Arc<Pool>> {
        self.upstreams.pools()
    }

    /// How many connections are open, and how many the limit on open files allows.
    pub fn occupancy(&self) -> (usize, usize) {
        (self.shared.connections.load(Relaxed), self.shared.capacity.connections)
    }

    /// The open connections with the lowest ids above `after`.
    pub fn connections(&self, after: u64, limit: usize) -> Vec<Record> {
        self.workers.connections(after, limit)
    }

    /// The latest refused connections, newest first.
    pub fn refused(&self) -> Vec<Record> {
        self.workers.refused()
    }

    /// Calls `pass_on` with every listening socket, while no reload can change them.
    pub fn with_listeners<T>(&self, pass_on: impl FnOnce(Vec<&Socket>) -> T) -> T {
        pass_on(locked(&self.listeners).sockets().collect())
    }

    /// Whether a configuration could listen here now.
    #[cfg(feature = "kubernetes")]
    pub fn can_listen(&self, addr: ListenAddr) -> io::Result<()> {
        if locked(&self.listeners).has_or_wants_none(addr) {
            Ok(())
        } else {
            crate::dataplane::listen::bind(addr, false, |_| Ok(())).map(drop)
        }
    }

    pub fn reopen_access_log(&self) {
        self.shared.access_log.iter().for_each(AccessLog::reopen);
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
        self.shared.access_log.iter().for_each(AccessLog::wait_until_written);
        tracing::info!(connections_cut = cut, "stopped");
    }
}

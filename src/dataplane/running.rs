//! The data plane as the rest of the process sees it: it starts, takes new tables, drains and stops.

use std::io;
use std::num::NonZeroUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use socket2::Socket;
use tokio::runtime::Handle;

use super::capacity::Capacity;
use super::listen::{self, BindError};
use super::listeners::{GRACE, Listeners, Plan};
use super::shared::Shared;
use super::worker::{self, Workers};
use crate::model::address::ListenAddr;
use crate::route::Table;
use crate::sys;
use crate::sys::task::locked;
use crate::telemetry::Record;
use crate::telemetry::access_log::AccessLog;

/// How often a drain looks whether it is over.
const DRAIN_POLL: Duration = Duration::from_millis(10);
/// A worker holds a table for microseconds. Waiting it out keeps the freeing off its thread.
const LONGEST_BORROW: Duration = Duration::from_millis(100);

pub struct Settings {
    pub workers: NonZeroUsize,
    pub splice: bool,
    pub access_log: Option<AccessLog>,
    /// Listening sockets from systemd, or from the process that this one replaces.
    pub inherited: Vec<(ListenAddr, Socket)>,
}

pub struct Dataplane {
    shared: Arc<Shared>,
    workers: Arc<Workers>,
    listeners: Arc<Mutex<Listeners>>,
    runtime: Handle,
}

/// A table that has been replaced. Dropping this frees it, on the dropping thread.
pub struct Retired(Arc<Table>);

impl Drop for Retired {
    fn drop(&mut self) {
        let started = Instant::now();
        while Arc::strong_count(&self.0) > 1 && started.elapsed() < LONGEST_BORROW {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Dataplane {
    /// Starts the workers, with nothing to serve yet. Background work runs on `runtime`.
    pub fn start(settings: Settings, runtime: Handle) -> io::Result<Self> {
        let capacity = Capacity::new(sys::raise_file_limit(), settings.workers.get(), settings.splice);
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
        let listeners = Arc::new(Mutex::new(Listeners::new(workers.clone(), settings.inherited)));
        Ok(Self { shared, workers, listeners, runtime })
    }

    pub fn table(&self) -> Arc<Table> {
        self.shared.table.load_full()
    }

    pub fn workers(&self) -> usize {
        self.workers.len()
    }

    /// Binds those of the addresses that are new, and accepts nothing on them yet.
    pub fn bind(&self, addresses: Vec<ListenAddr>) -> Result<Plan, BindError> {
        locked(&self.listeners).prepare(addresses)
    }

    /// Whether a table could listen here now.
    pub fn can_listen(&self, addr: ListenAddr) -> Result<(), BindError> {
        if locked(&self.listeners).has_or_wants_none(addr) {
            return Ok(());
        }
        listen::bind(addr, false, |_| Ok(())).map(drop).map_err(|cause| BindError { addr, cause })
    }

    /// Routes by `table` from now on.
    pub fn serve(&self, table: Table) -> Retired {
        Retired(self.shared.table.swap(Arc::new(table)))
    }

    /// Accepts at the addresses of `plan` from now on, and at no others.
    pub fn listen(&self, plan: Plan) {
        if locked(&self.listeners).commit(plan) {
            let listeners = self.listeners.clone();
            self.runtime.spawn(async move {
                tokio::time::sleep(GRACE).await;
                tokio::task::spawn_blocking(move || locked(&listeners).close_retired());
            });
        }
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

    pub fn reopen_access_log(&self) {
        if let Some(log) = &self.shared.access_log {
            log.reopen();
        }
    }

    /// Stops accepting, and ends when the last connection has.
    pub async fn drain(&self) {
        let listeners = self.listeners.clone();
        let _ = tokio::task::spawn_blocking(move || locked(&listeners).close()).await;
        tracing::info!(connections = self.occupancy().0, "no longer accepting; draining");
        while self.occupancy().0 > 0 {
            tokio::time::sleep(DRAIN_POLL).await;
        }
    }

    /// Resets what is left, since an exit would send FINs and make cut streams look whole.
    pub fn stop(&self) {
        let cut = self.workers.stop();
        if let Some(log) = &self.shared.access_log {
            log.wait_until_written();
        }
        tracing::info!(connections_cut = cut, "stopped");
    }
}

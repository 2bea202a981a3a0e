//! The data plane as the rest of the process sees it: it starts, takes new tables, drains and stops.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use socket2::Socket;
use tokio::runtime::Handle;

use super::filter::Filter;
use super::listeners::{GRACE, Listeners, Plan};
use super::offload::Offload;
use super::quic::UdpListeners;
use super::quic::shared::QuicShared;
use super::shared::{Capacity, Challenges, Shared};
use super::worker::{self, Workers};
use crate::model::{Ingress, ListenAddr, ListenProtocol, Listener};
use crate::net::bind::BindError;
use crate::route::Table;
use crate::sys;
use crate::sys::task::locked;
use crate::telemetry::access_log::AccessLog;
use crate::telemetry::{Outcome, QuicStats, Record, Refusals};

/// How often a drain looks whether it is over.
const DRAIN_POLL: Duration = Duration::from_millis(10);
/// A worker holds a table for microseconds. Waiting it out keeps the freeing off its thread.
const LONGEST_BORROW: Duration = Duration::from_millis(100);

pub struct DataplaneSettings {
    pub workers: NonZeroUsize,
    pub splice: bool,
    pub access_log: Option<AccessLog>,
    pub challenges: Option<Challenges>,
    pub offload: Option<Arc<Offload>>,
    /// Listening sockets from systemd, or from the process that this one replaces.
    pub inherited: Vec<(ListenAddr, Socket)>,
    /// The UDP sockets from those sources.
    pub inherited_ports: Vec<(ListenAddr, Socket)>,
    pub quic_stats: Arc<QuicStats>,
    /// Nothing is accepted until [`Dataplane::start_accepting`].
    pub is_held: bool,
}

pub struct Dataplane {
    pub(super) shared: Arc<Shared>,
    pub(super) workers: Arc<Workers>,
    pub(super) listeners: Arc<Mutex<Listeners>>,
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
    pub fn start(settings: DataplaneSettings, runtime: Handle) -> io::Result<Self> {
        // A static binary opens /dev/urandom for its first draw, which would panic once descriptors have run out.
        let _: u8 = rand::random();
        let capacity = Capacity::new(sys::raise_file_limit(), settings.workers.get(), settings.splice);
        tracing::info!(version = %env!("CARGO_PKG_VERSION"), workers = settings.workers, max_connections = capacity.connections, "starting");
        let (pollers, wakers) =
            (0..settings.workers.get()).map(|_| worker::poller()).collect::<io::Result<_>>()?;
        let shared = Arc::new(Shared {
            table: ArcSwap::default(),
            capacity,
            connections: Arc::default(),
            wakers,
            access_log: settings.access_log,
            challenges: settings.challenges,
            offload: settings.offload,
            quic: QuicShared::new(settings.workers.get(), settings.quic_stats),
        });
        let workers = Arc::new(Workers::spawn(pollers, shared.clone())?);
        let ports = UdpListeners::new(workers.len(), settings.inherited_ports);
        let listeners = Listeners::new(workers.clone(), settings.inherited, ports, settings.is_held);
        Ok(Self { shared, workers, listeners: Arc::new(Mutex::new(listeners)), runtime })
    }

    pub fn table(&self) -> Arc<Table> {
        self.shared.table.load_full()
    }

    pub fn workers(&self) -> usize {
        self.workers.len()
    }

    /// Binds those of the addresses that are new, and accepts nothing on them yet.
    pub fn bind(&self, ingresses: &[Ingress]) -> Result<Plan, BindError> {
        let addresses_of = |protocol| ingresses.iter().flat_map(move |ingress| ingress.addresses(protocol));
        let mut addresses: Vec<_> = ingresses.iter().flat_map(Ingress::tcp_addresses).collect();
        if let Some(&Challenges { addr, .. }) = self.shared.challenges.as_ref() {
            if addresses_of(ListenProtocol::Tls).any(|tls| tls.overlaps(addr)) {
                let cause =
                    io::Error::new(io::ErrorKind::AddrInUse, "`--acme-listen` overlaps an address for TLS");
                return Err(BindError { addr, cause });
            }
            // Where `--acme-listen` overlaps an `httpListen`, the wider of the two is bound, and serves both.
            if !addresses.iter().any(|other| other.covers(addr)) {
                addresses.retain(|other| !addr.covers(*other));
                addresses.push(addr);
            }
        }
        let hears_silence =
            ingresses.iter().filter(|ingress| !ingress.silent_entries.is_empty() || ingress.forwards);
        let mut eager: Vec<_> =
            hears_silence.flat_map(|ingress| ingress.addresses(ListenProtocol::Tls)).collect();
        // The challenge server's deadlines, and its choice of the oldest, count from the connect.
        eager.extend(self.shared.challenges.as_ref().map(|challenges| challenges.addr));
        let quic: Vec<_> = addresses_of(ListenProtocol::Quic).collect();
        locked(&self.listeners).prepare(addresses, eager, &quic).map_err(|mut error| {
            if self.shared.challenges.as_ref().is_some_and(|challenges| challenges.addr == error.addr) {
                error.cause =
                    io::Error::new(error.cause.kind(), format!("{}; this is `--acme-listen`", error.cause));
            }
            error
        })
    }

    /// Whether a table could listen here now.
    pub fn can_listen(&self, listener: Listener) -> Result<(), BindError> {
        locked(&self.listeners).can_listen(listener)
    }

    /// Routes by `table` from now on.
    pub fn serve(&self, table: Table) -> Retired {
        let takes_quic = table.ingresses.iter().any(|ingress| ingress.settings.takes(ListenProtocol::Quic));
        self.shared.quic.is_on.store(takes_quic, Relaxed);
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
        (self.shared.connections.load(Relaxed), self.shared.process().limit)
    }

    pub fn offload(&self) -> Option<&Offload> {
        self.shared.offload.as_deref()
    }

    /// Brings the counters up to date with what the kernel has forwarded.
    pub fn count_offloaded(&self) {
        if self.offload().is_some() {
            self.workers.ask(|worker| worker.count_offloaded());
        }
    }

    /// How many open connections match, and those of them with the lowest ids above `after`.
    pub fn connections(&self, filter: &Filter, after: u64, limit: usize) -> (usize, Vec<Record>) {
        let filter = filter.clone();
        let lists = self.workers.ask(move |worker| worker.list(&filter, after, limit));
        let total = lists.iter().map(|(total, _)| total).sum();
        let mut records: Vec<_> = lists.into_iter().flat_map(|(_, records)| records).collect();
        records.sort_by_key(|record| record.id);
        records.truncate(limit);
        (total, records)
    }

    pub fn count_by_client(&self, filter: &Filter) -> HashMap<IpAddr, usize> {
        let filter = filter.clone();
        let clients: Vec<Vec<_>> =
            self.workers.ask(move |worker| worker.matching(&filter).map(|info| info.client.ip()).collect());
        let mut counts = HashMap::new();
        for client in clients.concat() {
            *counts.entry(client).or_default() += 1;
        }
        counts
    }

    /// Resets the connections that match, and says how many there were.
    pub fn cut(&self, filter: &Filter) -> usize {
        let filter = filter.clone();
        self.workers.ask(move |worker| worker.cut(&filter, Outcome::Cut)).into_iter().sum()
    }

    /// The latest refused connections, newest first.
    pub fn refused(&self) -> Vec<Record> {
        let mut records = self.workers.ask(|worker| worker.connections.log.refused.newest_first()).concat();
        records.reverse();
        records.sort_by_key(|record| record.time.as_millisecond() + record.duration_ms as i64);
        let mut merged = Refusals::default();
        for record in records {
            merged.push(record);
        }
        merged.newest_first()
    }

    /// Calls `pass_on` with every listening socket, while no reload can change them.
    pub fn with_listeners<T>(&self, pass_on: impl FnOnce(Vec<&Socket>) -> T) -> T {
        let listeners = locked(&self.listeners);
        let ports = listeners.ports.open();
        pass_on(listeners.sockets().chain(ports.iter().map(|port| &port.socket)).collect())
    }

    pub fn start_accepting(&self) {
        locked(&self.listeners).release();
    }

    pub fn reopen_access_log(&self) {
        if let Some(log) = &self.shared.access_log {
            log.reopen();
        }
    }

    /// Stops accepting, and ends when the last connection has.
    pub async fn drain(&self) {
        self.shared.quic.is_draining.store(true, Relaxed);
        let listeners = self.listeners.clone();
        let _ = tokio::task::spawn_blocking(move || locked(&listeners).close()).await;
        tracing::info!(connections = self.occupancy().0, "no longer accepting; draining");
        while self.occupancy().0 > 0 {
            tokio::time::sleep(DRAIN_POLL).await;
        }
    }

    /// Resets what is left, since an exit would send FINs and make cut streams look whole.
    pub fn stop(&self) {
        let cut = self.workers.ask(|worker| {
            worker.listen(Vec::new());
            worker.cut_all()
        });
        if let Some(log) = &self.shared.access_log {
            log.wait_until_written();
        }
        tracing::info!(connections_cut = cut.iter().sum::<usize>(), "stopped");
    }
}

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

use super::capacity::Capacity;
use super::filter::Filter;
use super::handover::saved::SavedFlow;
use super::handover::{Adoption, Arrivals, Channel, SavedRecord};
use super::listeners::{GRACE, Listeners, Plan};
use super::offload::Offload;
use super::quic::Ports;
use super::quic::switchboard::Switchboard;
use super::shared::{Challenges, Shared};
use super::worker::{self, Frozen, Workers};
use crate::model::address::ListenAddr;
use crate::model::{Ingress, ListenProtocol};
use crate::net::bind::{BindError, bind};
use crate::route::Table;
use crate::sys;
use crate::sys::task::locked;
use crate::telemetry::access_log::AccessLog;
use crate::telemetry::{QuicStats, Record, Stats};
use crate::upstream::Upstreams;

/// How often a drain looks whether it is over.
const DRAIN_POLL: Duration = Duration::from_millis(10);
/// A worker holds a table for microseconds. Waiting it out keeps the freeing off its thread.
const LONGEST_BORROW: Duration = Duration::from_millis(100);

pub struct Settings {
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
        // A static binary opens /dev/urandom for its first draw, which would panic once descriptors have run out.
        let _: u8 = rand::random();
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
            challenges: settings.challenges,
            offload: settings.offload,
            quic: Switchboard::new(settings.workers.get(), settings.quic_stats),
        });
        let workers = Arc::new(Workers::spawn(pollers, shared.clone())?);
        let ports = Ports::new(workers.len(), settings.inherited_ports);
        let listeners = Arc::new(Mutex::new(Listeners::new(
            workers.clone(),
            settings.inherited,
            ports,
            settings.is_held,
        )));
        Ok(Self { shared, workers, listeners, runtime })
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
        let hears_silence = ingresses.iter().filter(|ingress| ingress.after_silence.is_some());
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
    pub fn can_listen(&self, addr: ListenAddr) -> Result<(), BindError> {
        if locked(&self.listeners).has_or_wants_none(addr) {
            return Ok(());
        }
        bind(addr, false, |_| Ok(())).map(drop).map_err(|cause| BindError { addr, cause })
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
            self.workers.count_offloaded();
        }
    }

    /// Takes in what the old process's programs last saw of the offloaded connections with these ids.
    pub fn catch_up(&self, flows: Vec<(u64, SavedFlow)>) {
        self.workers.catch_up(flows.into_iter().collect());
    }

    /// How many open connections match, and those of them with the lowest ids above `after`.
    pub fn connections(&self, filter: &Filter, after: u64, limit: usize) -> (usize, Vec<Record>) {
        self.workers.connections(filter, after, limit)
    }

    pub fn count_by_client(&self, filter: &Filter) -> HashMap<IpAddr, usize> {
        self.workers.count_by_client(filter)
    }

    /// Resets the connections that match, and says how many there were.
    pub fn cut(&self, filter: &Filter) -> usize {
        self.workers.cut(filter)
    }

    /// The latest refused connections, newest first.
    pub fn refused(&self) -> Vec<Record> {
        self.workers.refused()
    }

    /// Calls `pass_on` with every listening socket, while no reload can change them.
    pub fn with_listeners<T>(&self, pass_on: impl FnOnce(Vec<&Socket>) -> T) -> T {
        let listeners = locked(&self.listeners);
        let ports = listeners.ports.open();
        pass_on(listeners.sockets().chain(ports.iter().map(|port| &port.socket)).collect())
    }

    /// Sends every connection down `channel`, and has `conclude` decide their fate while the workers stand still.
    /// It fails unless the next process has taken over. No reload changes the listeners meanwhile.
    pub fn hand_over(
        &self,
        channel: &mut Channel,
        conclude: impl FnOnce(&mut Channel, Frozen) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut listeners = locked(&self.listeners);
        let frozen = self.workers.freeze(channel)?;
        conclude(channel, frozen).map(|()| listeners.forget())
    }

    /// Takes up the connections of the process before this one, with its list of refusals and its last id.
    pub fn adopt(
        &self,
        Arrivals { connections, sessions }: Arrivals,
        refused: Vec<SavedRecord>,
        last_id: u64,
        stats: &Stats,
        upstreams: &Upstreams,
    ) {
        let table = self.table();
        let mut adoption = Adoption::new(&self.shared, &table, stats, upstreams.by_label());
        let with_info = |arrival| {
            let info = adoption.info(&arrival);
            (arrival, info)
        };
        self.workers.adopt(connections.into_iter().map(with_info), last_id, refused);
        let with_info = |arrival| {
            let info = adoption.session_info(&arrival);
            (arrival, info)
        };
        let ports = locked(&self.listeners).ports.open();
        self.workers.adopt_sessions(sessions.into_iter().map(with_info), &ports);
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
        let cut = self.workers.stop();
        if let Some(log) = &self.shared.access_log {
            log.wait_until_written();
        }
        tracing::info!(connections_cut = cut, "stopped");
    }
}

//! The workers' part in an upgrade: they send their connections and stand still, or take those of the old process.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Instant;

use jiff::Timestamp;
use socket2::Socket;

use super::channel::Channel;
use super::format::Message;
use super::saved::{SavedConnection, SavedFlow, SavedPhase, SavedRecord};
use crate::admission::{Limits, RuleScope};
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::quic::{self, SavedSession};
use crate::dataplane::running::Dataplane;
use crate::dataplane::shared::Shared;
use crate::dataplane::tcp::Connection;
use crate::dataplane::worker::{Wakeup, Worker};
use crate::model::{self, Kind, ObjectId};
use crate::route::{CompiledIngress, Table};
use crate::sys::task::locked;
use crate::telemetry::{Record, Stats};
use crate::upstream::{EndpointGuard, EndpointsByLabel, Upstreams};

/// Workers that have sent their connections, and do nothing until this is dropped. They then go on with them.
pub struct Frozen {
    ends: Vec<mpsc::Sender<UpgradeEnd>>,
    pub connections: usize,
    pub last_id: u64,
    pub refused: Vec<SavedRecord>,
}

enum UpgradeEnd {
    /// The new process serves the connections. It is to hear how far the offloaded ones have got.
    Release(mpsc::Sender<(u64, SavedFlow)>),
    /// The new process failed after it may have read or written them, so nobody knows where they stand.
    Cut,
}

struct WorkerReport {
    connections: usize,
    last_id: u64,
    refused: Vec<Record>,
}

impl Frozen {
    /// Gives the offloaded connections, by their ids.
    pub fn release(self) -> Vec<(u64, SavedFlow)> {
        let (report, flows) = mpsc::channel();
        for end in self.ends {
            let _ = end.send(UpgradeEnd::Release(report.clone()));
        }
        drop(report);
        flows.into_iter().collect()
    }

    pub fn cut(self) {
        for end in self.ends {
            let _ = end.send(UpgradeEnd::Cut);
        }
    }
}

/// Workers that have prepared the old process's connections, and touch none until [`Self::start`].
/// If this is dropped instead, they stand still for good, and the process has to exit.
pub struct Held {
    starts: Vec<mpsc::Sender<()>>,
}

impl Held {
    pub fn start(self) {
        for start in self.starts {
            let _ = start.send(());
        }
    }
}

impl Dataplane {
    /// Sends every connection down `channel`, and has `conclude` decide their fate while the workers stand still.
    /// It fails unless the next process has taken over. No reload changes the listeners meanwhile.
    pub fn hand_over(
        &self,
        channel: &mut Channel,
        conclude: impl FnOnce(&mut Channel, Frozen) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut listeners = locked(&self.listeners);
        let frozen = self.freeze(channel)?;
        conclude(channel, frozen).map(|()| listeners.forget())
    }

    /// Prepares the connections of the process before this one, with its list of refusals and, if known, its last id.
    /// Connections are dealt out in turn, and each session goes to the worker that reads its port.
    pub fn hold(
        &self,
        Arrivals { connections, sessions }: Arrivals,
        mut refused: Vec<SavedRecord>,
        last_id: Option<u64>,
        stats: &Stats,
        upstreams: &Upstreams,
    ) -> Held {
        let table = self.table();
        let ports = locked(&self.listeners).ports.open();
        let last_id = last_id.unwrap_or_else(id_above_all);
        let mut adoption = Adoption::new(&self.shared, &table, stats, upstreams);
        let mut shares: Vec<(Vec<_>, Vec<_>)> = (0..self.workers()).map(|_| Default::default()).collect();
        for (at, arrival) in connections.into_iter().enumerate() {
            shares[at % self.workers()].0.push((adoption.info(&arrival), arrival));
        }
        for arrival in sessions {
            shares[arrival.saved.worker(&ports)].1.push((adoption.session_info(&arrival), arrival));
        }

        let (preparing, all_prepared) = mpsc::channel::<()>();
        let mut starts = Vec::new();
        for (number, (connections, sessions)) in shares.into_iter().enumerate() {
            let refused = std::mem::take(&mut refused);
            let ports = ports.clone();
            let preparing = preparing.clone();
            let (start, started) = mpsc::channel();
            starts.push(start);
            self.workers.post(number, move |worker| {
                worker.connections.log.number_after(last_id);
                for record in refused.into_iter().rev() {
                    worker.connections.log.refused.push(record.0);
                }
                let slots = worker.hold(connections);
                drop(preparing);
                while started.recv().is_err() {
                    std::thread::park();
                }
                for at in slots {
                    worker.connections.on_woken(at, Wakeup::now(&worker.poll));
                }
                for (info, Arrival { saved, sockets, .. }) in sessions {
                    worker.with_quic(|quic, cx| quic.sessions.resume(saved, sockets, info, &ports, cx));
                }
            });
        }
        drop(preparing);
        let _ = all_prepared.recv();
        Held { starts }
    }

    /// Takes new clients while the old process still has its own.
    pub fn accept_early(&self) {
        let last_id = id_above_all();
        self.workers.ask(move |worker| worker.connections.log.number_after(last_id));
        self.start_accepting();
    }

    /// Takes in what the old process's programs last saw of the offloaded connections with these ids.
    pub fn catch_up(&self, flows: Vec<(u64, SavedFlow)>) {
        let flows = Arc::new(HashMap::from_iter(flows));
        self.workers.ask(move |worker| worker.connections.catch_up(&flows, Wakeup::now(&worker.poll)));
    }

    fn freeze(&self, channel: &Channel) -> io::Result<Frozen> {
        let channel = Arc::new(Mutex::new(Ok(channel.try_clone()?)));
        let (report, reports) = mpsc::channel();
        let mut frozen = Frozen { ends: Vec::new(), connections: 0, last_id: 0, refused: Vec::new() };
        for number in 0..self.workers() {
            let channel = channel.clone();
            let report = report.clone();
            let (end, ended) = mpsc::channel();
            frozen.ends.push(end);
            self.workers.post(number, move |worker| {
                let _ = report.send(worker.send_connections(&channel));
                drop((report, channel));
                match ended.recv() {
                    Ok(UpgradeEnd::Release(report)) => worker.release(report),
                    Ok(UpgradeEnd::Cut) => drop(worker.cut_all()),
                    Err(_) => worker.connections.thaw(),
                }
            });
        }
        drop(report);
        for sent in reports {
            let sent = sent?;
            frozen.connections += sent.connections;
            frozen.last_id = frozen.last_id.max(sent.last_id);
            frozen.refused.extend(sent.refused.into_iter().map(SavedRecord));
        }
        Ok(frozen)
    }
}

impl Worker {
    fn send_connections(&mut self, channel: &SharedChannel) -> io::Result<WorkerReport> {
        self.connections.log.flush();
        self.connections.freeze();
        let mut all: Vec<&mut Connection> = self.connections.all().collect();
        for batch in all.chunks_mut(Channel::MAX_DESCRIPTORS / 2) {
            let now = Instant::now();
            let saved = batch.iter_mut().map(|connection| connection.save(now)).collect::<io::Result<_>>()?;
            let sockets: Vec<_> =
                batch.iter().flat_map(|connection| connection.sockets()).map(AsFd::as_fd).collect();
            send(channel, &Message::Connections(saved), &sockets)?;
        }
        let mut connections = all.len();
        self.with_quic(|quic, cx| {
            let mut sessions = quic.sessions.save(cx).peekable();
            while sessions.peek().is_some() {
                let batch = sessions.by_ref().take(Channel::MAX_DESCRIPTORS / quic::MAX_PATHS);
                let (saved, sockets): (Vec<_>, Vec<_>) = batch.unzip();
                connections += saved.len();
                send(channel, &Message::Sessions(saved), &sockets.concat())?;
            }
            io::Result::Ok(())
        })?;
        let log = &self.connections.log;
        Ok(WorkerReport { connections, last_id: log.last_id, refused: log.refused.newest_first() })
    }

    /// Gives the slots of the connections, which are run once they are this process's.
    fn hold(&mut self, share: Vec<(ConnectionInfo, Arrival)>) -> Vec<usize> {
        let Self { connections, poll, .. } = self;
        let hold = |(info, Arrival { saved, sockets, at }): (ConnectionInfo, Arrival)| {
            let connection = Connection::resume(saved.tcp, sockets, info, &connections.shared, at)?;
            Some(connections.hold(connection, poll.registry()))
        };
        share.into_iter().filter_map(hold).collect()
    }

    fn release(&mut self, report: mpsc::Sender<(u64, SavedFlow)>) {
        for connection in self.connections.all() {
            if let Some(offloading) = connection.phase.offloading() {
                let _ = report.send((connection.info.id, offloading.flow.save()));
            }
        }
        drop(report);
        self.acceptor.leave(self.poll.registry());
        drop(self.connections.release_all());
        self.with_quic(|quic, cx| quic.leave(cx));
    }
}

/// A connection that has been received, and is still the old process's.
pub struct Arrival<Saved = SavedConnection> {
    pub saved: Saved,
    pub sockets: Vec<Socket>,
    /// The old process read the connection's clocks at about this time.
    pub at: Instant,
}

#[derive(Default)]
pub struct Arrivals {
    pub connections: Vec<Arrival>,
    pub sessions: Vec<Arrival<SavedSession>>,
}

impl Arrivals {
    pub fn offloaded(&self) -> usize {
        self.connections.iter().filter(|arrival| arrival.saved.record.0.offloaded).count()
    }
}

impl<Saved> Arrival<Saved> {
    /// Gives each of a message's entries the sockets that it says it has.
    pub fn of(
        all: Vec<Saved>,
        sockets: Vec<OwnedFd>,
        count: impl Fn(&Saved) -> usize,
    ) -> io::Result<Vec<Self>> {
        if all.iter().map(&count).sum::<usize>() != sockets.len() {
            return Err(io::Error::other("connections came without their sockets"));
        }
        let mut sockets = sockets.into_iter().map(Socket::from);
        let at = Instant::now();
        let arrival = |saved| Self { sockets: sockets.by_ref().take(count(&saved)).collect(), saved, at };
        Ok(all.into_iter().map(arrival).collect())
    }
}

/// Gives connections from the process before this one their places in this one's table, limits and counters.
struct Adoption<'a> {
    shared: &'a Shared,
    stats: &'a Stats,
    endpoints: EndpointsByLabel<'a>,
    ingresses: HashMap<Arc<str>, Arc<CompiledIngress>>,
    routes: HashMap<&'a str, &'a RuleScope>,
}

impl<'a> Adoption<'a> {
    fn new(shared: &'a Shared, table: &'a Table, stats: &'a Stats, upstreams: &'a Upstreams) -> Self {
        let ingresses = table.ingresses.iter().map(|ingress| (ingress.stats.name.clone(), ingress.clone()));
        let actions = table.actions.by_route.iter().filter_map(|rules| rules.first());
        let routes = actions.map(|action| (&*action.route.route, &action.scope)).collect();
        Self { shared, stats, endpoints: upstreams.by_label(), ingresses: ingresses.collect(), routes }
    }

    fn info(&mut self, Arrival { saved, at, .. }: &Arrival) -> ConnectionInfo {
        let SavedConnection { record, server, tcp } = saved;
        let record = &record.0;
        let mut info = ConnectionInfo::resume(record, self.ingress(&record.ingress), *at);
        info.server = server.map(Box::new);
        let is_anonymous = matches!(&tcp.step, SavedPhase::Preread(saved) if saved.is_probe || saved.flight.awaits_proxy_header());
        info.resume_permit(self.shared.process(), is_anonymous);
        // A connection that was dialing gets its route and its endpoint when it is routed again.
        if !matches!(tcp.step, SavedPhase::Dialing(_)) {
            self.place(&mut info, record, true);
        }
        info
    }

    fn session_info(&mut self, Arrival { saved, at, .. }: &Arrival<SavedSession>) -> ConnectionInfo {
        let record = &saved.record.0;
        let mut info = ConnectionInfo::resume(record, self.ingress(&record.ingress), *at);
        if saved.is_confirmed() {
            info.resume_permit(self.shared.process(), false);
        }
        self.place(&mut info, record, saved.is_confirmed());
        info
    }

    fn place(&mut self, info: &mut ConnectionInfo, record: &Record, has_permit: bool) {
        if let Some((route, rule)) = record.route.as_deref().zip(record.rule) {
            let scope = self.routes.get(route).copied().filter(|_| has_permit);
            info.resume_route(self.stats.route([&record.ingress, &route.into()], None), rule, scope);
        }
        if let Some((backend, addr)) = record.deployment_config.as_deref().zip(record.endpoint.as_ref()) {
            info.endpoint = Some(EndpointGuard::new(self.endpoints.get(backend, addr)));
        }
    }

    /// A connection outlives its ingress, so an ingress that is gone gets a stand-in, which has no address and no route.
    fn ingress(&mut self, label: &Arc<str>) -> Arc<CompiledIngress> {
        let stand_in = || {
            let id = ObjectId::unscoped(Kind::PublicIngress, label);
            let stats = self.stats.ingress(label, None);
            let limits = Arc::new(Limits::new(self.shared.wakers.len()));
            Arc::new(CompiledIngress { settings: model::Ingress::public(id, Vec::new()), stats, limits })
        };
        self.ingresses.entry(label.clone()).or_insert_with(stand_in).clone()
    }
}

/// An id that the old process can't have given, for when it hasn't said how far it got: the time in microseconds.
fn id_above_all() -> u64 {
    Timestamp::now().as_microsecond().unsigned_abs()
}

/// The first worker that fails leaves the kind of its error here, so that the others needn't wait for it too.
type SharedChannel = Mutex<Result<Channel, io::ErrorKind>>;

fn send(channel: &SharedChannel, message: &Message, sockets: &[BorrowedFd<'_>]) -> io::Result<()> {
    let channel = &mut *locked(channel);
    let sent = channel.as_mut().map_err(|kind| *kind)?.send(message, sockets);
    sent.inspect_err(|error| *channel = Err(error.kind()))
}

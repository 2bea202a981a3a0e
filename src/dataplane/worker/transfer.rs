//! The workers' part in an upgrade: they send their connections and stand still, or take those of the old process.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Instant;

use super::connections::Wakeup;
use super::event_loop::Worker;
use super::pool::Workers;
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::handover::saved::SavedFlow;
use crate::dataplane::handover::{Arrival, Channel, Message, SavedRecord};
use crate::dataplane::quic::{self, Port, SavedSession};
use crate::dataplane::tcp::Connection;
use crate::sys::task::locked;
use crate::telemetry::Record;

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

impl Workers {
    pub fn freeze(&self, channel: &Channel) -> io::Result<Frozen> {
        let channel = Arc::new(Mutex::new(Some(channel.try_clone()?)));
        let (report, reports) = mpsc::channel();
        let mut frozen = Frozen { ends: Vec::new(), connections: 0, last_id: 0, refused: Vec::new() };
        for number in 0..self.len() {
            let channel = channel.clone();
            let report = report.clone();
            let (end, ended) = mpsc::channel();
            frozen.ends.push(end);
            self.post(number, move |worker| {
                let _ = report.send(worker.send_connections(&channel));
                drop((report, channel));
                match ended.recv() {
                    Ok(UpgradeEnd::Release(report)) => worker.release(report),
                    Ok(UpgradeEnd::Cut) => drop(worker.cut_all()),
                    Err(_) => {}
                }
            });
        }
        drop(report);
        for sent in reports {
            let sent = sent?;
            frozen.connections += sent.connections;
            frozen.last_id = frozen.last_id.max(sent.last_id);
            frozen.refused.extend(sent.refused.into_iter().map(SavedRecord::from));
        }
        Ok(frozen)
    }

    /// Deals the connections out in turn.
    pub fn adopt(
        &self,
        arrivals: impl Iterator<Item = (Arrival, ConnectionInfo)>,
        last_id: u64,
        mut refused: Vec<SavedRecord>,
    ) {
        let mut shares: Vec<Vec<_>> = (0..self.len()).map(|_| Vec::new()).collect();
        for (at, arrival) in arrivals.enumerate() {
            shares[at % self.len()].push(arrival);
        }
        self.ask(|number| {
            let share = std::mem::take(&mut shares[number]);
            let refused = std::mem::take(&mut refused);
            move |worker: &mut Worker| {
                worker.connections.log.number_after(last_id);
                for record in refused.into_iter().rev() {
                    worker.connections.log.refused.push(record.into());
                }
                for (Arrival { saved, sockets, at }, info) in share {
                    let shared = worker.connections.shared();
                    if let Some(connection) = Connection::resume(saved.tcp, sockets, info, shared, at) {
                        worker.connections.adopt(
                            connection,
                            Wakeup { registry: worker.poll.registry(), now: Instant::now() },
                        );
                    }
                }
            }
        });
    }

    /// Gives each session to the worker that reads its port.
    pub fn adopt_sessions(
        &self,
        arrivals: impl Iterator<Item = (Arrival<SavedSession>, ConnectionInfo)>,
        ports: &[Arc<Port>],
    ) {
        let mut shares: Vec<Vec<_>> = (0..self.len()).map(|_| Vec::new()).collect();
        for (arrival, info) in arrivals {
            shares[arrival.saved.worker(ports)].push((arrival, info));
        }
        self.ask(|number| {
            let share = std::mem::take(&mut shares[number]);
            let ports = ports.to_vec();
            move |worker: &mut Worker| {
                for (Arrival { saved, sockets, .. }, info) in share {
                    worker.with_quic(|quic, cx| quic.sessions.resume(saved, sockets, info, &ports, cx));
                }
            }
        });
    }

    pub fn catch_up(&self, flows: HashMap<u64, SavedFlow>) {
        let flows = Arc::new(flows);
        self.ask(|_| {
            let flows = flows.clone();
            move |worker: &mut Worker| {
                let wakeup = Wakeup { registry: worker.poll.registry(), now: Instant::now() };
                worker.connections.update(wakeup, |connection| {
                    flows.get(&connection.info.id).map(|flow| connection.catch_up(flow, wakeup.now)).is_some()
                });
            }
        });
    }
}

impl Worker {
    fn send_connections(&mut self, channel: &Mutex<Option<Channel>>) -> io::Result<WorkerReport> {
        self.connections.log.flush();
        let mut all: Vec<&mut Connection> = self.connections.all().collect();
        for batch in all.chunks_mut(Channel::MAX_DESCRIPTORS / 2) {
            let now = Instant::now();
            let saved = batch.iter_mut().map(|connection| connection.save(now)).collect::<io::Result<_>>()?;
            let sockets: Vec<_> =
                batch.iter().flat_map(|connection| connection.sockets()).map(AsFd::as_fd).collect();
            send(channel, &Message::Connections(saved), &sockets)?;
        }
        let mut connections = all.len();
        let mut sessions = self.quic.sessions.save(Instant::now()).peekable();
        while sessions.peek().is_some() {
            let batch = sessions.by_ref().take(Channel::MAX_DESCRIPTORS / quic::MAX_PATHS);
            let (saved, sockets): (Vec<_>, Vec<_>) = batch.unzip();
            connections += saved.len();
            send(channel, &Message::Sessions(saved), &sockets.concat())?;
        }
        Ok(WorkerReport {
            connections,
            last_id: self.connections.log.last_id(),
            refused: self.connections.log.refused.newest_first(),
        })
    }

    fn release(&mut self, report: mpsc::Sender<(u64, SavedFlow)>) {
        for connection in self.connections.all() {
            if let Some(flow) = connection.saved_flow() {
                let _ = report.send((connection.info.id, flow));
            }
        }
        drop(report);
        self.acceptor.leave(self.poll.registry());
        drop(self.connections.release_all());
        self.with_quic(|quic, cx| quic.leave(cx));
    }
}

/// The first worker that fails takes the channel away, so that the others needn't wait for it too.
fn send(channel: &Mutex<Option<Channel>>, message: &Message, sockets: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut held = locked(channel);
    let mut channel = held.take().ok_or(io::ErrorKind::BrokenPipe)?;
    channel.send(message, sockets)?;
    *held = Some(channel);
    Ok(())
}

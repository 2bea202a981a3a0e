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
use crate::dataplane::handover::{Arrival, Channel, Message, SavedConnection};
use crate::dataplane::offload::SavedFlow;
use crate::dataplane::quic::{self, Port, SavedSession};
use crate::dataplane::tcp::Connection;
use crate::sys::task::locked;
use crate::telemetry::{OffloadResult, Record};

/// Workers that have sent their connections, and do nothing until this is dropped. They then go on with them.
pub struct Frozen {
    orders: Vec<mpsc::Sender<Order>>,
    pub connections: usize,
    pub last_id: u64,
    pub refused: Vec<Record>,
}

enum Order {
    /// The new process serves the connections. It is to hear how far the offloaded ones have got.
    Release(mpsc::Sender<(u64, SavedFlow)>),
    /// The new process failed after it may have read or written them, so nobody knows where they stand.
    Cut,
}

struct Sent {
    connections: usize,
    last_id: u64,
    refused: Vec<Record>,
}

impl Frozen {
    /// Gives the offloaded connections, by their ids.
    pub fn release(self) -> Vec<(u64, SavedFlow)> {
        let (report, flows) = mpsc::channel();
        for orders in self.orders {
            let _ = orders.send(Order::Release(report.clone()));
        }
        drop(report);
        flows.into_iter().collect()
    }

    pub fn cut(self) {
        for orders in self.orders {
            let _ = orders.send(Order::Cut);
        }
    }
}

impl Workers {
    pub fn freeze(&self, channel: &Channel) -> io::Result<Frozen> {
        let (channel, (report, reports)) =
            (Arc::new(Mutex::new(Some(channel.try_clone()?))), mpsc::channel());
        let mut frozen = Frozen { orders: Vec::new(), connections: 0, last_id: 0, refused: Vec::new() };
        for number in 0..self.len() {
            let (channel, report, (order, orders)) = (channel.clone(), report.clone(), mpsc::channel());
            frozen.orders.push(order);
            self.post(number, move |worker| {
                let _ = report.send(worker.send_connections(&channel));
                drop((report, channel));
                match orders.recv() {
                    Ok(Order::Release(report)) => worker.release(report),
                    Ok(Order::Cut) => drop(worker.cut_all()),
                    Err(_) => {}
                }
            });
        }
        drop(report);
        for sent in reports {
            let sent = sent?;
            frozen.connections += sent.connections;
            frozen.last_id = frozen.last_id.max(sent.last_id);
            frozen.refused.extend(sent.refused);
        }
        Ok(frozen)
    }

    /// Deals the connections out in turn.
    pub fn adopt(
        &self,
        arrivals: impl Iterator<Item = (Arrival, ConnectionInfo)>,
        last_id: u64,
        refused: Vec<Record>,
    ) {
        let mut hands: Vec<Vec<_>> = (0..self.len()).map(|_| Vec::new()).collect();
        for (at, arrival) in arrivals.enumerate() {
            hands[at % self.len()].push(arrival);
        }
        let mut refused = Some(refused);
        self.ask(|number| {
            let (hand, refused) = (std::mem::take(&mut hands[number]), refused.take().unwrap_or_default());
            move |worker: &mut Worker| {
                worker.connections.log.number_after(last_id);
                for record in refused.into_iter().rev() {
                    worker.connections.log.refused.push(record);
                }
                for (Arrival { saved, sockets, at }, info) in hand {
                    let shared = worker.connections.shared();
                    if let Some(connection) =
                        Connection::resume(saved.tcp, &mut sockets.into_iter(), info, shared, at)
                    {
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
        let mut hands: Vec<Vec<_>> = (0..self.len()).map(|_| Vec::new()).collect();
        for (arrival, info) in arrivals {
            hands[arrival.saved.worker(ports)].push((arrival, info));
        }
        self.ask(|number| {
            let (hand, ports) = (std::mem::take(&mut hands[number]), ports.to_vec());
            move |worker: &mut Worker| {
                for (Arrival { saved, sockets, .. }, info) in hand {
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
    fn send_connections(&mut self, channel: &Mutex<Option<Channel>>) -> io::Result<Sent> {
        self.connections.log.flush();
        let mut all: Vec<&mut Connection> = self.connections.all().collect();
        for batch in all.chunks_mut(Channel::MAX_DESCRIPTORS / 2) {
            let now = Instant::now();
            let save = |connection: &mut &mut Connection| {
                connection.decide_offload(OffloadResult::Upgrade, now);
                let (record, server) =
                    (connection.info.record(now), connection.info.server.as_deref().copied());
                Ok(SavedConnection { record, server, tcp: connection.save(now)? })
            };
            let saved = batch.iter_mut().map(save).collect::<io::Result<_>>()?;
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
        Ok(Sent {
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

//! All the workers, as other threads reach them.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, mpsc};

use mio::{Poll, Waker};

use super::event_loop::{Worker, WorkerJob};
use crate::dataplane::filter::Filter;
use crate::dataplane::listen::Listener;
use crate::dataplane::quic::Port;
use crate::dataplane::shared::Shared;
use crate::dataplane::token::EventTarget;
use crate::telemetry::{Outcome, Record, Refusals};

pub struct Workers {
    shared: Arc<Shared>,
    mailboxes: Vec<mpsc::Sender<WorkerJob>>,
}

/// A poller for a new worker, and the waker that other threads reach it by.
pub fn poller() -> io::Result<(Poll, Waker)> {
    let poll = Poll::new()?;
    let waker = Waker::new(poll.registry(), EventTarget::Mailbox.into())?;
    Ok((poll, waker))
}

impl Workers {
    /// Starts a worker for each poller. `shared` has their wakers, in the same order.
    pub fn spawn(pollers: Vec<Poll>, shared: Arc<Shared>) -> io::Result<Self> {
        let spawn = |(number, poll)| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let (mailbox, mail) = mpsc::channel();
            let shared = shared.clone();
            let thread = std::thread::Builder::new().name(format!("worker-{number}"));
            thread.spawn(move || runtime.block_on(Worker::new(number, shared, poll, mail).run()))?;
            Ok(mailbox)
        };
        let mailboxes = pollers.into_iter().enumerate().map(spawn).collect::<io::Result<_>>()?;
        Ok(Self { shared, mailboxes })
    }

    pub fn len(&self) -> usize {
        self.mailboxes.len()
    }

    /// How many open connections match, and those of them with the lowest ids above `after`.
    pub fn connections(&self, filter: &Filter, after: u64, limit: usize) -> (usize, Vec<Record>) {
        let lists = self.ask_about(filter, move |worker, filter| worker.list(filter, after, limit));
        let total = lists.iter().map(|(total, _)| total).sum();
        let mut records: Vec<_> = lists.into_iter().flat_map(|(_, records)| records).collect();
        records.sort_by_key(|record| record.id);
        records.truncate(limit);
        (total, records)
    }

    pub fn count_offloaded(&self) {
        self.ask(|_| |worker: &mut Worker| worker.connections.count_offloaded());
    }

    pub fn count_by_client(&self, filter: &Filter) -> HashMap<IpAddr, usize> {
        let mut counts = HashMap::new();
        let clients = |worker: &mut Worker, filter: &Filter| {
            worker.matching(filter).map(|info| info.client.ip()).collect::<Vec<_>>()
        };
        for client in self.ask_about(filter, clients).concat() {
            *counts.entry(client).or_default() += 1;
        }
        counts
    }

    pub fn cut(&self, filter: &Filter) -> usize {
        self.ask_about(filter, |worker, filter| worker.cut(filter, Outcome::Cut)).into_iter().sum()
    }

    /// The latest refused connections, newest first.
    pub fn refused(&self) -> Vec<Record> {
        let mut records =
            self.ask(|_| |worker: &mut Worker| worker.connections.log.refused.newest_first()).concat();
        records.reverse();
        records.sort_by_key(|record| record.time.as_millisecond() + record.duration_ms as i64);
        let mut merged = Refusals::default();
        for record in records {
            merged.push(record);
        }
        merged.newest_first()
    }

    /// Gives each worker, by its number, all the sockets to accept on.
    pub fn listen(&self, sockets: impl Fn(usize) -> Vec<Arc<Listener>>) {
        self.ask(|number| {
            let sockets = sockets(number);
            move |worker: &mut Worker| worker.listen(sockets)
        });
    }

    pub fn read_ports(&self, ports: &[Arc<Port>]) {
        self.ask(|_| {
            let ports = ports.to_vec();
            move |worker: &mut Worker| worker.quic.listen(&ports, worker.poll.registry())
        });
    }

    /// Cuts every connection, and says how many there were.
    pub fn stop(&self) -> usize {
        self.ask(|_| Worker::stop).into_iter().sum()
    }

    fn ask_about<T: Send + 'static>(
        &self,
        filter: &Filter,
        job: impl Fn(&mut Worker, &Filter) -> T + Copy + Send + 'static,
    ) -> Vec<T> {
        self.ask(|_| {
            let filter = filter.clone();
            move |worker: &mut Worker| job(worker, &filter)
        })
    }

    pub(super) fn post(&self, number: usize, job: impl FnOnce(&mut Worker) + Send + 'static) {
        let _ = self.mailboxes[number].send(Box::new(job));
        let _ = self.shared.wakers[number].wake();
    }

    /// Runs a job on each worker, and waits for the answers.
    pub(super) fn ask<T: Send + 'static, J: FnOnce(&mut Worker) -> T + Send + 'static>(
        &self,
        mut job: impl FnMut(usize) -> J,
    ) -> Vec<T> {
        let (reply, answers) = mpsc::channel();
        for number in 0..self.len() {
            let job = job(number);
            let reply = reply.clone();
            self.post(number, move |worker| drop(reply.send(job(worker))));
        }
        drop(reply);
        answers.into_iter().collect()
    }
}

//! The workers: threads that each have a runtime, a poller and connections of their own.

mod accept;
mod connection_log;
mod connections;
mod event_loop;
mod token;
mod watcher;

use std::cmp::Reverse;
use std::io;
use std::sync::{Arc, mpsc};

use mio::{Poll, Waker};

use self::event_loop::{Job, Worker};
use self::token::EventTarget;
use super::listen::Listener;
use super::shared::Shared;
use crate::telemetry::Record;

pub struct Workers {
    shared: Arc<Shared>,
    mailboxes: Vec<mpsc::Sender<Job>>,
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

    /// The open connections with the lowest ids above `after`.
    pub fn connections(&self, after: u64, limit: usize) -> Vec<Record> {
        let mut records =
            self.ask(|_| move |worker: &mut Worker| worker.connections.list(after, limit)).concat();
        records.sort_by_key(|record| record.id);
        records.truncate(limit);
        records
    }

    /// The latest refused connections, newest first.
    pub fn refused(&self) -> Vec<Record> {
        let mut records =
            self.ask(|_| |worker: &mut Worker| Vec::from(worker.connections.log.refused.clone())).concat();
        records.sort_by_key(|record| Reverse(record.time.as_millisecond() + record.duration_ms as i64));
        records.truncate(connection_log::LATEST_REFUSED);
        records
    }

    /// Gives each worker, by its number, all the sockets to accept on.
    pub fn listen(&self, sockets: impl Fn(usize) -> Vec<Arc<Listener>>) {
        self.ask(|number| {
            let sockets = sockets(number);
            move |worker: &mut Worker| worker.listen(sockets)
        });
    }

    /// Cuts every connection, and says how many there were.
    pub fn stop(&self) -> usize {
        self.ask(|_| Worker::stop).into_iter().sum()
    }

    /// Runs a job on each worker, and waits for the answers.
    fn ask<T: Send + 'static, J: FnOnce(&mut Worker) -> T + Send + 'static>(
        &self,
        job: impl Fn(usize) -> J,
    ) -> Vec<T> {
        let (reply, answers) = mpsc::channel();
        for (number, mailbox) in self.mailboxes.iter().enumerate() {
            let (job, reply) = (job(number), reply.clone());
            let _ = mailbox.send(Box::new(move |worker| drop(reply.send(job(worker)))));
            let _ = self.shared.wakers[number].wake();
        }
        drop(reply);
        answers.into_iter().collect()
    }
}

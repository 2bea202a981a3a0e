//! The workers: threads that each have a runtime, a poller and connections of their own.

mod accept;
mod connections;
mod event_loop;
mod token;

use std::io;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, mpsc};

use mio::{Poll, Waker};

use self::event_loop::Worker;
use self::token::Source;
use super::Shared;
use super::listeners::Listener;

/// Work for a worker to do between two turns.
type Job = Box<dyn FnOnce(&mut Worker) + Send>;

struct Mailbox {
    jobs: mpsc::Sender<Job>,
    waker: Waker,
}

pub struct Workers(Vec<Mailbox>);

impl Workers {
    pub fn spawn(count: usize, shared: &Arc<Shared>) -> io::Result<Self> {
        let spawn = |number| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let poll = Poll::new()?;
            let waker = Waker::new(poll.registry(), Source::Mailbox.into())?;
            let (jobs, mail) = mpsc::channel();
            let shared = shared.clone();
            let thread = std::thread::Builder::new().name(format!("worker-{number}"));
            thread.spawn(move || {
                let work = AssertUnwindSafe(|| runtime.block_on(Worker::new(shared, poll, mail).run()));
                let _ = std::panic::catch_unwind(work);
                // Only a bug ends a worker. Its share of connections would hang, so a restart is better.
                std::process::abort();
            })?;
            Ok(Mailbox { jobs, waker })
        };
        (0..count).map(spawn).collect::<io::Result<_>>().map(Self)
    }

    pub fn len(&self) -> usize {
        self.0.len()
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
        for (number, mailbox) in self.0.iter().enumerate() {
            let (job, reply) = (job(number), reply.clone());
            let _ = mailbox.jobs.send(Box::new(move |worker| drop(reply.send(job(worker)))));
            let _ = mailbox.waker.wake();
        }
        drop(reply);
        answers.into_iter().collect()
    }
}

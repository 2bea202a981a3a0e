//! The workers: threads that each have a runtime, a poller and connections of their own.

mod accept;
mod connections;

use std::io;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use mio::event::Event;
use mio::{Events, Poll, Waker};

use self::accept::WorkerAcceptor;
use self::connections::Connections;
pub use self::connections::Wakeup;
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::filter::Filter;
use crate::dataplane::listen::ListeningSocket;
use crate::dataplane::quic::{Dispatcher, QuicContext};
use crate::dataplane::shared::Shared;
use crate::dataplane::tcp::relay::Readiness;
use crate::dataplane::token::EventTarget;
use crate::dataplane::woken::WaitingDial;
use crate::sys;
use crate::telemetry::{Outcome, Record};

const EVENTS_PER_WAKEUP: usize = 256;
/// While traffic flows the worker waits on its poller itself, since going through the runtime
/// would cost a second system call for each wake-up. After this long without any, it rests.
const QUIET: Duration = Duration::from_secs(1);

/// All the workers, as other threads reach them.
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
            thread.spawn(move || {
                let connections = Connections::new(number, shared);
                let quic = Dispatcher::new(number);
                runtime.block_on(
                    Worker { poll, mail, acceptor: WorkerAcceptor::default(), connections, quic }.run(),
                );
            })?;
            Ok(mailbox)
        };
        let mailboxes = pollers.into_iter().enumerate().map(spawn).collect::<io::Result<_>>()?;
        Ok(Self { shared, mailboxes })
    }

    pub fn len(&self) -> usize {
        self.mailboxes.len()
    }

    pub fn post(&self, number: usize, job: impl FnOnce(&mut Worker) + Send + 'static) {
        let _ = self.mailboxes[number].send(Box::new(job));
        let _ = self.shared.wakers[number].wake();
    }

    /// Runs `job` on each worker, and waits for the answers.
    pub fn ask<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Worker) -> T + Clone + Send + 'static,
    ) -> Vec<T> {
        self.ask_each(std::iter::repeat_n(job, self.len()))
    }

    /// Runs the first job on the first worker, and so on, and waits for the answers.
    pub fn ask_each<T: Send + 'static>(
        &self,
        jobs: impl Iterator<Item = impl FnOnce(&mut Worker) -> T + Send + 'static>,
    ) -> Vec<T> {
        let (reply, answers) = mpsc::channel();
        for (number, job) in jobs.enumerate() {
            let reply = reply.clone();
            self.post(number, move |worker| drop(reply.send(job(worker))));
        }
        drop(reply);
        answers.into_iter().collect()
    }
}

/// Work for a worker to do between two wake-ups.
type WorkerJob = Box<dyn FnOnce(&mut Worker) + Send>;

pub struct Worker {
    pub poll: Poll,
    mail: mpsc::Receiver<WorkerJob>,
    pub acceptor: WorkerAcceptor,
    pub connections: Connections,
    pub quic: Dispatcher,
}

impl Worker {
    async fn run(mut self) {
        let mut events = Events::with_capacity(EVENTS_PER_WAKEUP);
        let mut now = Instant::now();
        loop {
            let wait = self.due(now).map_or(QUIET, |due| due.saturating_duration_since(now).min(QUIET));
            // The only error that can come is an interruption, which leaves no events.
            let _ = self.poll.poll(&mut events, Some(wait));
            if events.is_empty() && wait == QUIET {
                self.rest().await;
            }
            now = Instant::now();
            self.on_wakeup(&events, now);
        }
    }

    pub fn listen(&mut self, sockets: Vec<Arc<ListeningSocket>>) {
        let wakeup = Wakeup::now(&self.poll);
        self.acceptor.replace(sockets, wakeup.registry, |accepted| self.connections.admit(accepted, wakeup));
    }

    pub fn cut_all(&mut self) -> usize {
        self.cut(&Filter::default(), Outcome::Drained)
    }

    /// Ends the connections that match, and says how many there were.
    pub fn cut(&mut self, filter: &Filter, outcome: Outcome) -> usize {
        self.with_quic(|quic, cx| quic.sessions.cut(filter, outcome, cx))
            + self.connections.cut(filter, outcome)
    }

    /// Brings the counts of connections and sessions up to date with what the kernel has forwarded.
    pub fn count_offloaded(&mut self) {
        self.connections.count_offloaded();
        self.with_quic(|quic, cx| quic.sessions.count_offloaded(cx));
    }

    /// How many connections match, and those of them with the lowest ids above `after`.
    pub fn list(&mut self, filter: &Filter, after: u64, limit: usize) -> (usize, Vec<Record>) {
        self.count_offloaded();
        let mut infos: Vec<&ConnectionInfo> = self.matching(filter).collect();
        let total = infos.len();
        infos.retain(|info| info.id > after);
        if infos.len() > limit {
            infos.select_nth_unstable_by_key(limit, |info| info.id);
        }
        let now = Instant::now();
        (total, infos.into_iter().take(limit).map(|info| info.record(now)).collect())
    }

    pub fn matching(&self, filter: &Filter) -> impl Iterator<Item = &ConnectionInfo> {
        self.connections.infos().chain(self.quic.sessions.infos()).filter(|info| filter.matches(info))
    }

    pub fn with_quic<T>(&mut self, job: impl FnOnce(&mut Dispatcher, &mut QuicContext<'_>) -> T) -> T {
        let wakeup = Wakeup::now(&self.poll);
        job(&mut self.quic, &mut self.connections.lend(wakeup))
    }

    fn on_wakeup(&mut self, events: &Events, now: Instant) {
        let wakeup = Wakeup { registry: self.poll.registry(), now };
        let mut has_mail = false;
        for event in events {
            match event.token().into() {
                EventTarget::Listener(slot) => self.acceptor.mark_ready(slot),
                EventTarget::Mailbox => has_mail = true,
                target @ (EventTarget::Port(_) | EventTarget::Upstream(_)) => {
                    self.quic.on_ready(target, &mut self.connections.lend(wakeup))
                }
                target => self.connections.on_ready(target, readiness(event), wakeup),
            }
        }
        self.acceptor.accept_ready(now, |accepted| self.connections.admit(accepted, wakeup));
        self.connections.take_turn(wakeup);
        self.quic.take_turn(&mut self.connections.lend(wakeup));
        self.connections.fire_timers(wakeup);
        if has_mail {
            self.quic.read_inbox(&mut self.connections.lend(wakeup));
            // Another worker wakes this one when it has the connection that must make room.
            self.connections.evict(now);
            self.connections.read_flow_news(wakeup);
            while let Some(dial) = self.connections.woken.pop() {
                match dial {
                    WaitingDial::Tcp(at) => self.connections.on_woken(at, wakeup),
                    WaitingDial::Quic(at) => {
                        self.quic.sessions.on_woken(at, &mut self.connections.lend(wakeup))
                    }
                }
            }
            while let Ok(job) = self.mail.try_recv() {
                job(self);
            }
        }
    }

    fn due(&self, now: Instant) -> Option<Instant> {
        [self.connections.due(now), self.acceptor.due(now), self.quic.due(now)].into_iter().flatten().min()
    }

    /// Sleeps in the runtime until the poller has an event or a timer is due.
    async fn rest(&mut self) {
        self.connections.rest();
        self.quic.free_buffers();
        let event = sys::has_events(&self.poll);
        match self.due(Instant::now()) {
            Some(due) => drop(tokio::time::timeout_at(due.into(), event).await),
            None => drop(event.await),
        }
    }
}

fn readiness(event: &Event) -> Readiness {
    Readiness {
        readable: event.is_readable(),
        writable: event.is_writable(),
        closing: event.is_read_closed(),
        error: event.is_error(),
        urgent: event.is_priority(),
    }
}

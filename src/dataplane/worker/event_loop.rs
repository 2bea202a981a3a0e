//! One worker's loop.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use mio::event::Event;
use mio::{Events, Poll};

use super::accept::Acceptor;
use super::connections::{Connections, Wakeup};
use super::token::EventTarget;
use crate::dataplane::listen::Listener;
use crate::dataplane::shared::Shared;
use crate::dataplane::tcp::relay::Readiness;
use crate::sys;

const EVENTS_PER_WAKEUP: usize = 256;
/// While traffic flows the worker waits on its poller itself, since going through the runtime
/// would cost a second system call for each wake-up. After this long without any, it rests.
const QUIET: Duration = Duration::from_secs(1);

/// Work for a worker to do between two wake-ups.
pub type Job = Box<dyn FnOnce(&mut Worker) + Send>;

pub struct Worker {
    poll: Poll,
    mail: mpsc::Receiver<Job>,
    acceptor: Acceptor,
    pub connections: Connections,
}

impl Worker {
    pub fn new(number: usize, shared: Arc<Shared>, poll: Poll, mail: mpsc::Receiver<Job>) -> Self {
        Self { poll, mail, acceptor: Acceptor::default(), connections: Connections::new(number, shared) }
    }

    pub async fn run(mut self) {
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

    pub fn listen(&mut self, sockets: Vec<Arc<Listener>>) {
        let wakeup = Wakeup { registry: self.poll.registry(), now: Instant::now() };
        self.acceptor.replace(sockets, wakeup.registry, |accepted| self.connections.admit(accepted, wakeup));
    }

    pub fn stop(&mut self) -> usize {
        self.listen(Vec::new());
        self.connections.cut_all()
    }

    fn on_wakeup(&mut self, events: &Events, now: Instant) {
        let wakeup = Wakeup { registry: self.poll.registry(), now };
        let mut has_mail = false;
        for event in events {
            match event.token().into() {
                EventTarget::Listener(slot) => self.acceptor.mark_ready(slot),
                EventTarget::Mailbox => has_mail = true,
                target => self.connections.on_ready(target, readiness(event), wakeup),
            }
        }
        self.acceptor.accept_ready(now, |accepted| self.connections.admit(accepted, wakeup));
        self.connections.take_turn(wakeup);
        self.connections.fire_timers(wakeup);
        if has_mail {
            // Another worker wakes this one when it has the connection that must make room.
            self.connections.evict(now);
            while let Ok(job) = self.mail.try_recv() {
                job(self);
            }
        }
    }

    fn due(&self, now: Instant) -> Option<Instant> {
        self.connections.due(now).into_iter().chain(self.acceptor.due(now)).min()
    }

    /// Sleeps in the runtime until the poller has an event or a timer is due.
    async fn rest(&mut self) {
        self.connections.rest();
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

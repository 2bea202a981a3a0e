//! The load generator: clients of one target, and the backend if it is local, in one event loop.

mod client;
mod schedule;
mod target;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use slab::Slab;

pub use self::client::Script;
use self::client::{Client, Scratch};
pub use self::schedule::Pace;
use self::schedule::{Next, Schedule};
pub use self::target::{Names, Target};
use crate::backend::Backend;
use crate::wire::reactor::{Owner, Reactor, Ready};
use crate::wire::{CHUNK, Step, tls};

/// Far beyond any queueing in a healthy run, and beyond a hiccup of a shared machine.
const STALL: Duration = Duration::from_secs(3);

/// How often stalls are looked for.
const TICK: Duration = Duration::from_millis(100);

/// epoll counts in milliseconds and may oversleep, so the last stretch of a wait is spun.
const SPIN: Duration = Duration::from_millis(2);

#[derive(Clone, Copy)]
pub enum Operation {
    /// A new connection, until it closes or rests.
    Connect(Script),
    /// A round trip on a connection that rests.
    Exchange,
}

pub struct Load<'a> {
    target: &'a mut Target,
    backend: Option<&'a mut Backend>,
    reactor: Reactor,
    scratch: Scratch,
    clients: Slab<Client>,
    resting: VecDeque<usize>,
    under_way: usize,
    latencies: Vec<Duration>,
    downloaded: u64,
    next_stall_check: Instant,
}

impl<'a> Load<'a> {
    pub fn new(target: &'a mut Target, backend: Option<&'a mut Backend>) -> Result<Self> {
        let reactor = Reactor::new()?;
        if let Some(backend) = &backend {
            backend.attach(&reactor)?;
        }
        Ok(Self {
            target,
            backend,
            reactor,
            scratch: Scratch { hello: Vec::new(), buffer: vec![0; CHUNK], tls: tls::client_config()? },
            clients: Slab::new(),
            resting: VecDeque::new(),
            under_way: 0,
            latencies: Vec::new(),
            downloaded: 0,
            next_stall_check: Instant::now() + TICK,
        })
    }

    /// Repeats an operation, at most `width` at a time, and returns how long each one took that the target times.
    pub fn run(&mut self, operation: Operation, width: usize, pace: Pace) -> Result<Vec<Duration>> {
        // Room for a usual turn, so that growing doesn't show up as latency.
        self.latencies = Vec::with_capacity(1 << 17);
        // With one message in flight we would sleep twice a round trip, and our own wake-ups
        // would be half of the latency.
        let patience = if width == 1 { Duration::ZERO } else { TICK };
        let mut schedule = Schedule::new(pace, Instant::now());
        loop {
            if self.under_way >= width {
                self.step(patience)?;
                continue;
            }
            let now = Instant::now();
            match schedule.next(now) {
                Next::Due(due) => {
                    ensure!(now - due < STALL, "fell {STALL:?} behind the fixed rate");
                    self.begin(operation, due)?;
                }
                Next::NotBefore(due) => self.step((due - now).saturating_sub(SPIN))?,
                Next::Over if self.under_way > 0 => self.step(patience)?,
                Next::Over => return Ok(std::mem::take(&mut self.latencies)),
            }
        }
    }

    /// Opens downloads, which flow beside whatever else is run until [`Self::close`].
    pub fn start_downloads(&mut self, count: usize) -> Result<()> {
        (0..count).try_for_each(|_| self.connect(Script::Download, Instant::now()))
    }

    /// The bytes of all downloads so far.
    pub fn downloaded(&self) -> u64 {
        let open = self.clients.iter().filter(|(_, client)| client.is_download());
        self.downloaded + open.map(|(_, client)| client.received()).sum::<u64>()
    }

    /// Starts nothing new for a while.
    pub fn wait(&mut self, length: Duration) -> Result<()> {
        let end = Instant::now() + length;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            self.step(left)?;
        }
        Ok(())
    }

    /// Ends every connection in order, and waits until the backend has seen that too.
    pub fn close(&mut self) -> Result<()> {
        self.resting.clear();
        for (_, client) in &mut self.clients {
            self.under_way += usize::from(client.is_resting());
            client.since = Instant::now();
            client.close().context("a client can't close")?;
        }
        while !self.clients.is_empty() {
            self.step(TICK)?;
        }
        let deadline = Instant::now() + STALL;
        while self.backend.as_ref().is_some_and(|backend| backend.open_connections() > 0) {
            ensure!(Instant::now() < deadline, "backend connections outlived their clients");
            self.step(TICK)?;
        }
        Ok(())
    }

    fn begin(&mut self, operation: Operation, due: Instant) -> Result<()> {
        self.under_way += 1;
        match operation {
            Operation::Connect(script) => self.connect(script, due),
            Operation::Exchange => {
                let key = self.resting.pop_front().context("no connection is free")?;
                self.clients[key].since = due;
                self.clients[key].ask().context("a client can't send")
            }
        }
    }

    fn connect(&mut self, script: Script, due: Instant) -> Result<()> {
        let client = Client::open(script, self.target, &self.scratch, due)
            .with_context(|| format!("can't connect to {}", self.target.address))?;
        let key = self.clients.insert(client);
        self.reactor.watch(&self.clients[key].link, Owner::Client(key))?;
        self.advance(key)
    }

    /// Handles at most one event.
    fn step(&mut self, timeout: Duration) -> Result<()> {
        match (self.reactor.next(timeout.min(TICK))?, &mut self.backend) {
            (Some(ready @ Ready { owner: Owner::Client(key), .. }), _) => {
                self.clients[key].link.note(ready);
                if !self.reactor.is_deferred(ready.owner) {
                    self.advance(key)?;
                }
            }
            (Some(ready), Some(backend)) => backend.handle(&mut self.reactor, ready)?,
            _ => {}
        }
        self.check_stalls()
    }

    fn advance(&mut self, key: usize) -> Result<()> {
        let client = &mut self.clients[key];
        let step = client
            .advance(self.target, &mut self.scratch)
            .with_context(|| format!("at a client that was {}", client.awaited()))?;
        match step {
            Step::Waiting => {}
            Step::Yielded => {
                client.since = Instant::now();
                self.reactor.defer(Owner::Client(key));
            }
            Step::Closed if client.is_download() => {
                self.downloaded += self.clients.remove(key).received();
            }
            Step::Rested | Step::Closed => {
                if self.target.is_timed(client.seed) {
                    self.latencies.push(client.since.elapsed());
                }
                self.under_way -= 1;
                if step == Step::Rested {
                    self.resting.push_back(key);
                } else {
                    self.clients.remove(key);
                }
            }
        }
        Ok(())
    }

    fn check_stalls(&mut self) -> Result<()> {
        let now = Instant::now();
        if now < self.next_stall_check {
            return Ok(());
        }
        self.next_stall_check = now + TICK;
        for (_, client) in &self.clients {
            if !client.is_resting() && now - client.since > STALL {
                bail!("a client stalled for {STALL:?} while {}", client.awaited());
            }
        }
        Ok(())
    }
}

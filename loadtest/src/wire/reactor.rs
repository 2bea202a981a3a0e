//! One event loop for the clients and the backend together.
//!
//! They share a core. As two threads they would put the scheduler's time slices into every
//! latency figure.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};

/// Whom an event is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    Listener,
    Nameserver,
    Server(usize),
    Client(usize),
}

#[derive(Clone, Copy)]
pub struct Ready {
    pub owner: Owner,
    pub readable: bool,
    pub hung_up: bool,
}

pub struct Reactor {
    poll: Poll,
    events: Events,
    batch: VecDeque<Ready>,
    in_batch: bool,
    deferred: VecDeque<Owner>,
}

impl Reactor {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            poll: Poll::new()?,
            events: Events::with_capacity(256),
            batch: VecDeque::new(),
            in_batch: false,
            deferred: VecDeque::new(),
        })
    }

    /// Watches a socket, edge-triggered, until it is closed.
    pub fn watch(&self, socket: &impl AsRawFd, owner: Owner) -> io::Result<()> {
        self.register(socket, owner, Interest::READABLE | Interest::WRITABLE)
    }

    /// The same for a datagram socket, which would report that it is writable after each send.
    pub fn watch_reads(&self, socket: &impl AsRawFd, owner: Owner) -> io::Result<()> {
        self.register(socket, owner, Interest::READABLE)
    }

    /// Gives `owner` another go without an event. Only one deferred owner runs between two
    /// polls, so a small message never waits behind more than a chunk or two.
    pub fn defer(&mut self, owner: Owner) {
        self.deferred.push_back(owner);
    }

    pub fn is_deferred(&self, owner: Owner) -> bool {
        self.deferred.contains(&owner)
    }

    /// The next thing to do, if any. Waits no longer than `timeout`, and may return early.
    pub fn next(&mut self, timeout: Duration) -> io::Result<Option<Ready>> {
        if !self.in_batch {
            self.fill(if self.deferred.is_empty() { timeout } else { Duration::ZERO })?;
        }
        let ready = self.batch.pop_front();
        self.in_batch = ready.is_some();
        Ok(ready.or_else(|| {
            let owner = self.deferred.pop_front()?;
            Some(Ready { owner, readable: false, hung_up: false })
        }))
    }

    fn register(&self, socket: &impl AsRawFd, owner: Owner, interest: Interest) -> io::Result<()> {
        self.poll.registry().register(&mut SourceFd(&socket.as_raw_fd()), owner.token(), interest)
    }

    fn fill(&mut self, timeout: Duration) -> io::Result<()> {
        match self.poll.poll(&mut self.events, Some(timeout)) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(()),
            result => result?,
        }
        self.batch.extend(self.events.iter().map(|event| Ready {
            owner: Owner::of(event.token()),
            readable: event.is_readable(),
            hung_up: event.is_read_closed() || event.is_error(),
        }));
        Ok(())
    }
}

impl Owner {
    fn token(self) -> Token {
        Token(match self {
            Self::Listener => 0,
            Self::Server(key) => key << 2 | 1,
            Self::Client(key) => key << 2 | 2,
            Self::Nameserver => 3,
        })
    }

    fn of(Token(bits): Token) -> Self {
        match bits & 3 {
            0 => Self::Listener,
            1 => Self::Server(bits >> 2),
            2 => Self::Client(bits >> 2),
            _ => Self::Nameserver,
        }
    }
}

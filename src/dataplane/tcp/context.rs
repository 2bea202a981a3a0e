//! What a worker lends a connection while it runs: a share of its time, its buffer and its pipes.

use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::dataplane::ending::Ending;
use crate::sys;

/// Holds two full TLS records. A read that fills it marks a flow as bulk.
pub const BUFFER_SIZE: usize = 32 * 1024;
/// Large turns are the cheapest per byte, but a small flow waits behind one. So they shrink while
/// a small flow has moved within the window.
const QUANTUM_ALONE: usize = 2 << 20;
const QUANTUM_IN_COMPANY: usize = 64 << 10;
const COMPANY_WINDOW: Duration = Duration::from_millis(2);
/// An unprivileged user gets only so many pages of pipes. This is 64 slots, each of which can
/// point at more than a page of a socket's data.
const PIPE_SIZE: usize = 256 * 1024;
/// A pipe is usually back within the same turn, so a few serve any number of flows.
const MAX_SPARES: usize = 4;
/// After the system refuses a pipe, flows are copied for this long before it is asked again.
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub struct TcpContext<'a> {
    pub scratch: &'a mut Scratch,
    pub cause: Cause,
    pub now: Instant,
}

/// An error is the end of the connection, be that a clean one.
pub type TcpStep<T = Next> = Result<T, Ending>;

/// Why a connection is being run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The connection is new, or one of its sockets is ready. It does only what is quick.
    Event,
    /// The connection had yielded, and its turn has come. Only now does a bulk flow move.
    Turn,
    Deadline,
}

/// What a connection that goes on needs next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// There is nothing to do until a socket is ready or the deadline comes.
    Wait,
    /// There is more to do now, after its neighbours have had a turn.
    Yield,
}

/// What all the connections of one worker share, so that an idle one holds nothing.
pub struct Scratch {
    pub buffer: Box<[u8]>,
    pub pipes: PipePool,
    pub(super) last_small_flow: Option<Instant>,
}

impl Scratch {
    /// With no pipes, everything is copied.
    pub fn new(max_pipes: usize) -> Self {
        Self { buffer: vec![0; BUFFER_SIZE].into(), pipes: PipePool::new(max_pipes), last_small_flow: None }
    }

    /// How much a bulk flow moves before its neighbours get a turn.
    pub(super) fn quantum(&self, now: Instant) -> usize {
        let has_company = self.last_small_flow.is_some_and(|last| now - last < COMPANY_WINDOW);
        if has_company { QUANTUM_IN_COMPANY } else { QUANTUM_ALONE }
    }
}

pub struct Pipe {
    pub read: OwnedFd,
    pub write: OwnedFd,
    _counted: Rc<()>,
}

impl Pipe {
    /// Reads the `len` bytes that it holds, which one call does.
    pub fn empty(&self, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        let read = rustix::io::read(&self.read, &mut bytes)?;
        if read == len { Ok(bytes) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }
}

/// A worker's pipes, lent to a flow only while bytes are in them.
pub struct PipePool {
    spares: Vec<Pipe>,
    /// Has one more owner than there are pipes, however a pipe comes to be dropped.
    count: Rc<()>,
    max: usize,
    retry_at: Option<Instant>,
}

impl PipePool {
    pub fn new(max: usize) -> Self {
        Self { spares: Vec::new(), count: Rc::default(), max, retry_at: None }
    }

    pub fn take(&mut self, now: Instant) -> Option<Pipe> {
        if let Some(pipe) = self.spares.pop() {
            return Some(pipe);
        }
        if Rc::strong_count(&self.count) > self.max || self.retry_at.is_some_and(|at| now < at) {
            return None;
        }
        let ends = sys::pipe(PIPE_SIZE).ok();
        self.retry_at = ends.is_none().then(|| now + RETRY_AFTER);
        ends.map(|(read, write)| Pipe { read, write, _counted: self.count.clone() })
    }

    /// Only for an empty pipe: one with bytes in it is dropped, or they would reach a stranger.
    pub fn put_back(&mut self, pipe: Pipe) {
        if self.spares.len() < MAX_SPARES {
            self.spares.push(pipe);
        }
    }

    pub fn close_spares(&mut self) {
        self.spares.clear();
    }
}

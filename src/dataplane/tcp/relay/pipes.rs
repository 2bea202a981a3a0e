//! A worker's pipes, lent to a flow only while bytes are in them.

use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::sys;

/// An unprivileged user gets only so many pages of pipes. This is 64 slots, each of which can
/// point at more than a page of a socket's data.
const PIPE_SIZE: usize = 256 * 1024;
/// A pipe is usually back within the same turn, so a few serve any number of flows.
const MAX_SPARES: usize = 4;
/// After the system refuses a pipe, flows are copied for this long before it is asked again.
const RETRY_AFTER: Duration = Duration::from_secs(1);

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

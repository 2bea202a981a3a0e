//! A worker's pipes, each lent to a flow only while bytes are in it.

use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::sys;

/// A pipe is usually back within the same turn, so a few of each size serve any number of flows.
const MAX_SPARES: usize = 4;
/// After the system refuses a pipe, it isn't asked for another of that size for this long.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// One splice moves a pipe's size at most, and each wakes both ends. A stalled reader keeps up to as much pinned.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PipeSize {
    Small = 256 << 10,
    /// The most that Linux gives an unprivileged user by default.
    Large = 1 << 20,
}

pub struct Pipe {
    pub read: OwnedFd,
    pub write: OwnedFd,
    size: PipeSize,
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
    small: Shelf,
    large: Shelf,
}

impl PipePool {
    /// The pool has the room of `budget` small pipes, and gives about half of that to large ones.
    /// It never has more than `budget` pipes.
    pub fn new(budget: usize) -> Self {
        let ratio = PipeSize::Large as usize / PipeSize::Small as usize;
        let large = (budget / 2).div_ceil(ratio);
        let small = budget.saturating_sub(ratio * large).max(budget.min(1));
        Self { small: Shelf::new(PipeSize::Small, small), large: Shelf::new(PipeSize::Large, large) }
    }

    /// A small pipe stands in for a large one, but not the reverse: readers that stall can't use up the large ones
    /// before they have shown that they read.
    pub fn take(&mut self, wanted: PipeSize, now: Instant) -> Option<Pipe> {
        let large = (wanted == PipeSize::Large).then(|| self.large.take(now));
        large.flatten().or_else(|| self.small.take(now))
    }

    /// Only for an empty pipe: one with bytes in it is dropped, or they would reach a stranger.
    pub fn put_back(&mut self, pipe: Pipe) {
        let shelf = if pipe.size == PipeSize::Large { &mut self.large } else { &mut self.small };
        if shelf.spares.len() < MAX_SPARES {
            shelf.spares.push(pipe);
        }
    }

    pub fn close_spares(&mut self) {
        self.small.spares.clear();
        self.large.spares.clear();
    }
}

/// The pipes of one size.
struct Shelf {
    size: PipeSize,
    spares: Vec<Pipe>,
    /// Has one more owner than there are pipes, however a pipe comes to be dropped.
    count: Rc<()>,
    max: usize,
    retry_at: Option<Instant>,
}

impl Shelf {
    fn new(size: PipeSize, max: usize) -> Self {
        Self { size, spares: Vec::new(), count: Rc::default(), max, retry_at: None }
    }

    fn take(&mut self, now: Instant) -> Option<Pipe> {
        if let Some(pipe) = self.spares.pop() {
            return Some(pipe);
        }
        if Rc::strong_count(&self.count) > self.max || self.retry_at.is_some_and(|at| now < at) {
            return None;
        }
        let ends = sys::pipe(self.size as usize).ok();
        self.retry_at = ends.is_none().then(|| now + RETRY_AFTER);
        ends.map(|(read, write)| Pipe { read, write, size: self.size, _counted: self.count.clone() })
    }
}

#[cfg(test)]
mod tests {
    use super::PipeSize::{Large, Small};
    use super::*;

    fn take_all(pool: &mut PipePool, wanted: PipeSize) -> Vec<Pipe> {
        std::iter::from_fn(|| pool.take(wanted, Instant::now())).collect()
    }

    fn sizes(pipes: &[Pipe]) -> Vec<PipeSize> {
        pipes.iter().map(|pipe| pipe.size).collect()
    }

    #[test]
    fn a_small_pipe_stands_in_for_a_large_one_and_not_the_reverse() {
        let mut pool = PipePool::new(8);
        let all = take_all(&mut pool, Large);
        assert_eq!(sizes(&all), [Large, Small, Small, Small, Small]);
        assert_eq!(rustix::pipe::fcntl_getpipe_size(&all[0].read), Ok(1 << 20));
        all.into_iter().for_each(|pipe| pool.put_back(pipe));
        let small = take_all(&mut pool, Small);
        assert_eq!(sizes(&small), [Small; 4]);
        assert_eq!(sizes(&take_all(&mut pool, Large)), [Large]);
    }

    #[test]
    fn a_pool_keeps_to_its_budget() {
        for budget in 0..=256 {
            let PipePool { small, large } = PipePool::new(budget);
            assert!(small.max + large.max <= budget, "{budget}");
            assert!(small.max + 4 * large.max <= budget.max(5), "{budget}");
            assert_eq!((small.max > 0, large.max > 0), (budget > 0, budget > 1), "{budget}");
        }
    }
}

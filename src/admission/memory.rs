//! Counts the memory of a worker's unfinished hellos, and gives it back to the system after a flood.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use crate::sys;

/// A smaller fall frees too few whole pages to be worth a walk through the heap.
const WORTH_RETURNING: usize = 256 * 1024;
/// The hellos of a flood end over some time, and one walk serves all that end within this.
const RETURN_DELAY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct HelloMemory {
    bytes: usize,
    /// The most that has been held since memory was last given back.
    peak: usize,
}

impl HelloMemory {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Notes that a hello holds `after` bytes in place of `before`. Says whether the total has fallen so far that what
    /// is free will shortly be given back.
    pub fn replace(&mut self, before: usize, after: usize) -> bool {
        self.bytes = self.bytes + after - before;
        self.peak = self.peak.max(self.bytes);
        let has_fallen = self.peak >= 2 * self.bytes + WORTH_RETURNING;
        if has_fallen {
            self.peak = self.bytes;
            return_soon();
        }
        has_fallen
    }
}

/// The walk has a thread of its own, so that no worker's poller waits for the whole of it.
fn return_soon() {
    static IS_DUE: AtomicBool = AtomicBool::new(false);
    let walk = || {
        thread::sleep(RETURN_DELAY);
        IS_DUE.store(false, Relaxed);
        sys::return_free_memory();
    };
    if !IS_DUE.swap(true, Relaxed) && thread::Builder::new().name("trim".into()).spawn(walk).is_err() {
        IS_DUE.store(false, Relaxed);
    }
}

//! Small helpers for sharing work between threads.

use std::io;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use tokio::sync::Notify;
use tokio::task::{JoinError, JoinHandle};

/// Fails with `TimedOut` unless `work` ends in time.
pub async fn within<T>(timeout: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    tokio::time::timeout(timeout, work).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
}

/// Waits until `is_done`. Whoever makes that true has to call `notify_waiters` on `changes` afterwards.
pub async fn notified_until(changes: &Notify, is_done: impl Fn() -> bool) {
    loop {
        // This hears of every change from its creation on, so none is missed between the test and the wait.
        let change = changes.notified();
        if is_done() {
            return;
        }
        change.await;
    }
}

/// A background task that ends with its owner.
pub struct Task(JoinHandle<()>);

impl From<JoinHandle<()>> for Task {
    fn from(handle: JoinHandle<()>) -> Self {
        Self(handle)
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Runs work that blocks beside the runtime. If it panics, so does the caller.
pub async fn blocking<T: Send + 'static, E: Send + 'static>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, E> {
    match tokio::task::spawn_blocking(work).await.map_err(JoinError::try_into_panic) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // Only a runtime that shuts down cancels the work, and it drops the caller too.
        Err(Err(_cancelled)) => std::future::pending().await,
    }
}

/// Locks a mutex, without passing on another thread's panic.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An instant as a number that fits an atomic: microseconds since the first call.
pub fn ticks(instant: Instant) -> u64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    instant.saturating_duration_since(*START).as_micros() as u64
}

/// The instant that was this far along the monotonic clock. BPF programs read that clock without the offset of a time
/// namespace, so in one their times come out wrong by that much.
pub fn instant_at(time: Duration) -> Option<Instant> {
    let uptime = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
    Instant::now().checked_sub(uptime.saturating_sub(time))
}

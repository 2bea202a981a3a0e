//! The accept loop of every server that runs its connections as tasks. Workers have their own.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::task::{AbortHandle, JoinSet};
use tokio::time::Instant;

use crate::sys;
use crate::sys::task::locked;
use crate::telemetry::log::throttled;

/// An accept fails when descriptors have run out, and would at once fail again.
const BACK_OFF: Duration = Duration::from_millis(50);
/// What fewer connections than this leave behind isn't worth a walk over the heap.
const WORTH_TRIMMING: usize = 16;
const TRIM_PAUSE: Duration = Duration::from_secs(1);

/// The connections that may be closed to make room, oldest first.
type Evictables = Arc<Mutex<BTreeMap<u64, AbortHandle>>>;

/// A server's open connections. At the limit a newcomer closes the oldest that is [`Evictable`], so that
/// stalled clients can't keep others out. If none is, the newcomer is closed.
///
/// The runtime must have one thread, so that no connection runs while it is admitted or evicted.
#[derive(Default)]
pub struct Acceptor {
    /// For the log.
    server: &'static str,
    limit: usize,
    tasks: JoinSet<()>,
    evictables: Evictables,
    next_id: u64,
    /// The most that were open since memory was last given back.
    peak: usize,
    /// `None` if memory is never given back.
    next_trim: Option<Instant>,
}

/// A connection may be closed to make room for as long as it holds this.
pub struct Evictable {
    id: u64,
    evictables: Evictables,
}

impl Drop for Evictable {
    fn drop(&mut self) {
        locked(&self.evictables).remove(&self.id);
    }
}

impl Acceptor {
    pub fn new(server: &'static str, limit: usize) -> Self {
        Self { server, limit, ..Self::default() }
    }

    /// Gives free memory back once half of the connections have gone. That locks the heap, so it is not for
    /// a process with workers.
    pub fn trimming_the_heap(self) -> Self {
        Self { next_trim: Some(Instant::now()), ..self }
    }

    /// Runs `handle` on each connection from `accept`, until `stop`. Gives those still open; dropping them closes them.
    pub async fn run<S, A: Future<Output = io::Result<S>>, F: Future<Output = ()> + Send + 'static>(
        mut self,
        accept: impl Fn() -> A,
        stop: impl Future,
        handle: impl Fn(S, Evictable) -> F,
    ) -> JoinSet<()> {
        let mut stop = std::pin::pin!(async { drop(stop.await) });
        loop {
            let accepted = tokio::select! {
                () = &mut stop => return self.tasks,
                () = self.tidy() => continue,
                accepted = accept() => accepted,
            };
            match accepted {
                Ok(connection) => self.admit(|evictable| handle(connection, evictable)).await,
                Err(error) => {
                    throttled!(warn, server = self.server, %error, "can't accept connections; backing off");
                    tokio::time::sleep(BACK_OFF).await;
                }
            }
        }
    }

    async fn admit<F: Future<Output = ()> + Send + 'static>(&mut self, start: impl FnOnce(Evictable) -> F) {
        while self.tasks.try_join_next().is_some() {}
        if self.tasks.len() >= self.limit {
            let Self { server, limit, .. } = *self;
            let Some((_, oldest)) = locked(&self.evictables).pop_first() else {
                throttled!(warn, server, limit, "at the limit on connections; refusing new ones");
                return;
            };
            throttled!(warn, server, limit, "at the limit on connections; closing the oldest unfinished one");
            oldest.abort();
            // The evicted connection's descriptor is free only once its task is gone.
            self.tasks.join_next().await;
        }
        let id = self.next_id;
        self.next_id += 1;
        let task = self.tasks.spawn(start(Evictable { id, evictables: self.evictables.clone() }));
        locked(&self.evictables).insert(id, task);
        self.peak = self.peak.max(self.tasks.len());
        // Lets the newcomer be read before a flood behind it can push it out.
        tokio::task::yield_now().await;
    }

    /// Waits to forget a connection that has ended, or to give memory back. It is safe to cancel.
    async fn tidy(&mut self) {
        let trim_at = self.next_trim.filter(|_| self.peak >= 2 * self.tasks.len() + WORTH_TRIMMING);
        tokio::select! {
            Some(_) = self.tasks.join_next() => {}
            () = tokio::time::sleep_until(trim_at.unwrap_or_else(Instant::now)), if trim_at.is_some() => {
                sys::return_free_memory();
                self.peak = self.tasks.len();
                self.next_trim = Some(Instant::now() + TRIM_PAUSE);
            }
            else => std::future::pending().await,
        }
    }
}

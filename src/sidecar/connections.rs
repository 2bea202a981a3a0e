//! The sidecar's open connections: how many there may be, who makes room, and the memory that they leave behind.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::task::{AbortHandle, JoinSet};
use tokio::time::Instant;

use crate::sys;
use crate::sys::task::locked;
use crate::telemetry::log::throttled;

/// For the standard streams, the runtime, the listener, the certificate's files, and a client that waits for room.
const SPARE_DESCRIPTORS: usize = 24;
/// What fewer connections than this leave behind isn't worth a walk over the heap.
const WORTH_TRIMMING: usize = 16;
const TRIM_PAUSE: Duration = Duration::from_secs(1);

/// The unfinished handshakes, oldest first.
type Handshakes = Arc<Mutex<BTreeMap<u64, AbortHandle>>>;

/// It needs a runtime with one thread, where no connection runs while it is admitted or evicted.
pub struct Connections {
    tasks: JoinSet<()>,
    handshakes: Handshakes,
    next_id: u64,
    limit: usize,
    /// The most that were open since memory was last given back.
    peak: usize,
    next_trim: Instant,
}

/// A connection can be evicted until it drops this.
pub struct Pending {
    id: u64,
    handshakes: Handshakes,
}

impl Drop for Pending {
    fn drop(&mut self) {
        locked(&self.handshakes).remove(&self.id);
    }
}

impl Connections {
    pub fn new(wanted: Option<NonZeroUsize>) -> Self {
        let files = sys::raise_file_limit();
        let possible = (files.saturating_sub(SPARE_DESCRIPTORS) / 2).max(1);
        if wanted.is_some_and(|wanted| wanted.get() > possible) {
            tracing::warn!(
                files,
                possible,
                "the limit on open files allows fewer than `--max-connections`; raise `ulimit -n`"
            );
        }
        Self {
            tasks: JoinSet::new(),
            handshakes: Handshakes::default(),
            next_id: 0,
            limit: wanted.map_or(possible, |wanted| wanted.get().min(possible)),
            peak: 0,
            next_trim: Instant::now(),
        }
    }

    /// Starts a connection, at the limit in place of the oldest unfinished handshake. If there is none, `handle` is dropped.
    pub async fn admit<F>(&mut self, handle: impl FnOnce(Pending) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        while self.tasks.try_join_next().is_some() {}
        if self.tasks.len() >= self.limit {
            let limit = self.limit;
            let Some((_, oldest)) = locked(&self.handshakes).pop_first() else {
                throttled!(warn, limit, "at the limit on connections; refusing new ones");
                return;
            };
            throttled!(warn, limit, "at the limit on connections; closing the oldest unfinished handshake");
            oldest.abort();
            // Its descriptor is free only once its task is gone.
            self.tasks.join_next().await;
        }
        let id = self.next_id;
        self.next_id += 1;
        let task = self.tasks.spawn(handle(Pending { id, handshakes: self.handshakes.clone() }));
        locked(&self.handshakes).insert(id, task);
        self.peak = self.peak.max(self.tasks.len());
    }

    /// Waits to forget a connection that has ended, or to give memory back once half of them have gone. It is safe to cancel.
    pub async fn tidy(&mut self) {
        let has_shrunk = self.peak >= 2 * self.tasks.len() + WORTH_TRIMMING;
        tokio::select! {
            Some(_) = self.tasks.join_next() => {}
            () = tokio::time::sleep_until(self.next_trim), if has_shrunk => {
                sys::return_free_memory();
                (self.peak, self.next_trim) = (self.tasks.len(), Instant::now() + TRIM_PAUSE);
            }
            else => std::future::pending().await,
        }
    }

    pub fn into_tasks(self) -> JoinSet<()> {
        self.tasks
    }
}

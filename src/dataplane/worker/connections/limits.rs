//! Keeps connections and unfinished hellos within their limits, by closing those that have waited longest.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::Connections;
use crate::dataplane::connection_info::Ending;
use crate::route::Ingress;
use crate::sys::task::ticks;
use crate::telemetry::Outcome;

impl Connections {
    /// At a limit, a newcomer takes the place of a connection that is still waiting for its hello.
    pub(super) fn find_room(
        &mut self,
        ingress: &Ingress,
        connections: usize,
        now: Instant,
    ) -> Result<(), Ending> {
        let over_process = connections.saturating_sub(self.shared.capacity.connections);
        if ingress.excess() == 0 && over_process == 0 {
            return Ok(());
        }
        if ingress.excess() > ingress.limits.waiting.load(Relaxed) {
            return Err(Ending::refused(Outcome::OverLimit, "the ingress is at maxConnections"));
        }
        let waiting = |ingress: &Arc<Ingress>| ingress.limits.waiting.load(Relaxed);
        if over_process > self.shared.table.load().ingresses.iter().map(waiting).sum() {
            return Err(Ending::refused(
                Outcome::OverLimit,
                "the limit on open files allows no more connections",
            ));
        }
        self.evict(now);
        Ok(())
    }

    /// While a limit is passed, closes the oldest waiting connection, or wakes the worker that has it.
    pub fn evict(&mut self, now: Instant) {
        let table = self.shared.table.load();
        loop {
            let process_full = self.shared.connections.load(Relaxed) > self.shared.capacity.connections;
            let full = table.ingresses.iter().filter(|ingress| process_full || ingress.excess() > 0);
            let oldest = full
                .filter_map(|ingress| Some((ingress.limits.oldest()?, &ingress.limits)))
                .min_by_key(|(oldest, _)| *oldest);
            let Some(((_, worker), limits)) = oldest else { return };
            let Some(slot) = self.pending.oldest(Some(limits)).filter(|_| worker == self.worker) else {
                return drop(self.shared.wakers[worker].wake());
            };
            self.finish(
                slot,
                Ending::refused(
                    Outcome::OverLimit,
                    "at the limit on connections, it had waited longest for its hello",
                ),
                now,
            );
        }
    }

    pub(super) fn account_hello(&mut self, at: usize, held: Option<usize>) {
        let slot = &mut self.slots[at];
        let before = std::mem::replace(&mut slot.hello_memory, held);
        let info = &slot.connection.info;
        if before != held {
            self.pending.update(&info.ingress.limits, (ticks(info.accepted), info.id, at), before, held);
        }
    }

    pub(super) fn enforce_hello_budget(&mut self, now: Instant) {
        while self.pending.memory > self.shared.capacity.hello_memory_per_worker
            && let Some(oldest) = self.pending.oldest(None)
        {
            self.finish(
                oldest,
                Ending::refused(Outcome::OverLimit, "unfinished hellos have used up their memory"),
                now,
            );
        }
    }
}

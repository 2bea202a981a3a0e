//! Bounds the descriptors and the CPU that background work takes, and shares them fairly among tenants.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::Instant;

use crate::model::ObjectId;
use crate::sys;
use crate::sys::task::locked;

/// Passing checks, failing checks, lookups, Domains' probes and racing connects each have one share.
pub const SHARES: usize = 5;
/// A quiet budget may spend this much of its time at once.
const BURST: Duration = Duration::from_millis(100);

/// How many descriptors one kind of background work may hold.
pub fn share_of(file_limit: usize) -> usize {
    (file_limit / 96).clamp(2, 1024)
}

/// Work takes a slot before it opens a socket. Tenants take turns, and so do the backends of one tenant. Neither can
/// hold all the slots, so one's dead endpoints, whose work lasts until its timeout, don't delay another's.
pub struct Budget {
    slots: Arc<Semaphore>,
    size: usize,
    /// How much of each second one unit of work uses up.
    unit: Duration,
    spent_until: Mutex<Instant>,
    groups: Mutex<HashMap<u64, Weak<BudgetQueue>>>,
    hasher: RandomState,
}

/// One tenant, or one backend.
struct BudgetQueue {
    slots: Arc<Semaphore>,
    /// Only the holder waits at the next level, which puts each group there once.
    turn: tokio::sync::Mutex<()>,
}

/// The right to hold one descriptor.
pub struct BudgetSlot {
    _permits: [OwnedSemaphorePermit; 3],
    _groups: [Arc<BudgetQueue>; 2],
}

impl Budget {
    /// One share of the process's descriptors, and this many units of work a second.
    pub fn new(per_second: u32) -> Self {
        Self::with_slots(share_of(sys::raise_file_limit()), per_second)
    }

    fn with_slots(size: usize, per_second: u32) -> Self {
        Self {
            slots: Arc::new(Semaphore::new(size)),
            size,
            unit: Duration::from_secs(1) / per_second,
            spent_until: Mutex::new(Instant::now()),
            groups: Mutex::default(),
            hasher: RandomState::new(),
        }
    }

    /// Waits for the turn of `backend`. A plain connect costs one of `units`.
    pub async fn acquire(&self, backend: &ObjectId, units: u32) -> BudgetSlot {
        self.acquire_for(backend.scope().values(), backend, units).await
    }

    async fn acquire_for(&self, tenant: impl Hash, backend: impl Hash, units: u32) -> BudgetSlot {
        let groups = [
            self.group((&tenant, Some(backend)), self.size / 2),
            self.group((&tenant, None::<()>), self.size * 3 / 4),
        ];
        let permits = {
            let of_backend = take(&groups[0].slots).await;
            let _backends_turn = groups[0].turn.lock().await;
            let of_tenant = take(&groups[1].slots).await;
            let _tenants_turn = groups[1].turn.lock().await;
            let of_all = take(&self.slots).await;
            if let Some(at) = self.spend(units) {
                tokio::time::sleep_until(at).await;
            }
            [of_backend, of_tenant, of_all]
        };
        BudgetSlot { _permits: permits, _groups: groups }
    }

    /// Gives when the work may start, unless that is now.
    fn spend(&self, units: u32) -> Option<Instant> {
        let mut spent_until = locked(&self.spent_until);
        let now = Instant::now();
        *spent_until = now.max(*spent_until) + self.unit * units;
        (*spent_until > now + BURST).then(|| *spent_until - BURST)
    }

    fn group(&self, key: impl Hash, size: usize) -> Arc<BudgetQueue> {
        let mut groups = locked(&self.groups);
        // Dead groups are dropped only when the map is about to grow, so that many calls don't each walk it.
        if groups.len() == groups.capacity() {
            groups.retain(|_, group| group.strong_count() > 0);
            let live = groups.len();
            groups.reserve(live);
        }
        let known = groups.entry(self.hasher.hash_one(key)).or_default();
        known.upgrade().unwrap_or_else(|| {
            let group =
                Arc::new(BudgetQueue { slots: Arc::new(Semaphore::new(size.max(1))), turn: ().into() });
            *known = Arc::downgrade(&group);
            group
        })
    }
}

/// One lookup's place in a budget. The backend that owns a name may change while its lookup waits.
pub struct BudgetTicket<'a> {
    budget: &'a Budget,
    owner: &'a mut watch::Receiver<ObjectId>,
    slot: Option<BudgetSlot>,
}

impl<'a> BudgetTicket<'a> {
    pub fn new(budget: &'a Budget, owner: &'a mut watch::Receiver<ObjectId>) -> Self {
        Self { budget, owner, slot: None }
    }

    /// Returns once the ticket holds a slot.
    pub async fn wait(&mut self) {
        while self.slot.is_none() {
            let backend = self.owner.borrow_and_update().clone();
            tokio::select! {
                slot = self.budget.acquire(&backend, 1) => self.slot = Some(slot),
                Ok(()) = self.owner.changed() => {}
            }
        }
    }

    pub fn release(&mut self) {
        self.slot = None;
    }
}

async fn take(slots: &Arc<Semaphore>) -> OwnedSemaphorePermit {
    match slots.clone().acquire_owned().await {
        Ok(permit) => permit,
        // Nothing closes these semaphores.
        Err(_) => std::future::pending().await,
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc::{self, UnboundedReceiver};

    use super::*;

    /// Has a thousand jobs wait, which end only when the test drops their slots.
    async fn flood(budget: &Arc<Budget>, owner: fn(u32) -> (u32, u32)) -> UnboundedReceiver<BudgetSlot> {
        let (send, held) = mpsc::unbounded_channel();
        for (tenant, backend) in (0..1000).map(owner) {
            let budget = budget.clone();
            let send = send.clone();
            tokio::spawn(async move { drop(send.send(budget.acquire_for(tenant, backend, 0).await)) });
        }
        settle().await;
        held
    }

    async fn settle() {
        for _ in 0..200 {
            tokio::task::yield_now().await;
        }
    }

    #[tokio::test]
    async fn neither_a_backend_nor_a_tenant_takes_every_slot() {
        let one_backend: fn(u32) -> _ = |_| (0, 0);
        for (owner, taken, neighbour) in [(one_backend, 8, (0, 1)), (|job| (0, job), 12, (1, 0))] {
            let budget = Arc::new(Budget::with_slots(16, 1));
            let held = flood(&budget, owner).await;
            budget.acquire_for(neighbour.0, neighbour.1, 0).await;
            assert_eq!(held.len(), taken);
        }
    }

    #[tokio::test]
    async fn a_newcomer_waits_for_one_turn_of_each_other_tenant() {
        let budget = Arc::new(Budget::with_slots(16, 1));
        let mut held = flood(&budget, |job| (job % 3, job)).await;
        assert_eq!(held.len(), 16);
        let newcomer = tokio::spawn(async move { budget.acquire_for(9, 9, 0).await });
        settle().await;
        for _ in 0..4 {
            assert!(!newcomer.is_finished());
            held.recv().await;
            settle().await;
        }
        assert!(newcomer.is_finished());
    }

    #[tokio::test]
    async fn work_beyond_a_burst_is_spread_out() {
        let budget = Budget::with_slots(16, 100);
        let now = Instant::now();
        assert_eq!(budget.spend(9), None);
        assert!(budget.spend(1001).is_some_and(|at| at >= now + Duration::from_secs(10)));
    }
}

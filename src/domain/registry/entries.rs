//! What is kept of each Domain, and how its controller is woken.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use tokio::sync::watch;

use crate::domain::controller::Assignment;
use crate::domain::status::Status;
use crate::model::ObjectName;
use crate::sys::task::Task;

pub type DomainEntries = BTreeMap<ObjectName, DomainEntry>;

pub struct DomainEntry {
    pub assignment: watch::Sender<Assignment>,
    pub status: watch::Receiver<Status>,
    /// Digests of what its controller was last woken for.
    endpoints: u64,
    stored: u64,
    _controller: Task,
}

impl DomainEntry {
    pub fn new(
        assignment: watch::Sender<Assignment>,
        status: watch::Receiver<Status>,
        controller: Task,
    ) -> Self {
        Self { assignment, status, endpoints: 0, stored: 0, _controller: controller }
    }

    /// Wakes the controller if its workload's endpoints have changed.
    pub fn notice_endpoints(&mut self) {
        let workload = self.assignment.borrow().workload.clone();
        let endpoints = workload.map(|workload| (workload.endpoints(), workload.awaits_verdict()));
        self.assignment.send_if_modified(|_| update_digest(&mut self.endpoints, endpoints));
    }

    /// Wakes the controller if these stamps of the store have changed.
    pub fn notice_stored(&mut self, stamps: impl Hash) {
        self.assignment.send_if_modified(|_| update_digest(&mut self.stored, stamps));
    }
}

/// Says whether `value` differs from the one that `known` was the digest of.
fn update_digest(known: &mut u64, value: impl Hash) -> bool {
    let mut digest = DefaultHasher::new();
    value.hash(&mut digest);
    std::mem::replace(known, digest.finish()) != *known
}

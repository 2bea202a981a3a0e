//! What is kept of each Domain, and how its controller is woken.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use tokio::sync::watch;

use crate::domain::controller::Assignment;
use crate::domain::status::Status;
use crate::model::ObjectName;
use crate::sys::task::Task;

pub type Entries = BTreeMap<ObjectName, Entry>;

pub struct Entry {
    pub assignment: watch::Sender<Assignment>,
    pub status: watch::Receiver<Status>,
    /// Digests of what its controller was last woken for.
    endpoints: u64,
    stored: u64,
    _controller: Task,
}

impl Entry {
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
        let endpoints = digest(workload.map(|workload| (workload.endpoints(), workload.awaits_verdict())));
        if std::mem::replace(&mut self.endpoints, endpoints) != endpoints {
            self.assignment.send_modify(|_| ());
        }
    }

    /// Wakes the controller if these stamps of the store have changed.
    pub fn notice_stored(&mut self, stamps: impl Hash) {
        let stored = digest(stamps);
        if std::mem::replace(&mut self.stored, stored) != stored {
            self.assignment.send_modify(|_| ());
        }
    }
}

fn digest(value: impl Hash) -> u64 {
    let mut digest = DefaultHasher::new();
    value.hash(&mut digest);
    digest.finish()
}

//! The endpoints that may have one host's traffic, where mTLS is enforced. It fails closed.

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use tokio::sync::Notify;

use crate::model::address::Address;
use crate::sys::task::notified_until;

/// An allowlist admits nothing until the first probes have ended.
#[derive(Default)]
pub struct Allowlist {
    /// Sorted.
    proven: ArcSwapOption<Vec<Address>>,
    changes: Notify,
}

impl Allowlist {
    pub fn closed() -> Self {
        Self { proven: ArcSwapOption::from_pointee(Vec::new()), changes: Notify::new() }
    }

    pub fn admit(&self, mut proven: Vec<Address>) {
        proven.sort();
        self.proven.store(Some(Arc::new(proven)));
        self.changes.notify_waiters();
    }

    pub fn proven(&self) -> Option<Vec<Address>> {
        self.proven.load().as_deref().cloned()
    }

    /// Takes the verdict of the process before this one, unless this one's probes have ended.
    pub fn inherit(&self, proven: Vec<Address>) {
        self.proven.compare_and_swap(&None::<Arc<_>>, Some(Arc::new(proven)));
        self.changes.notify_waiters();
    }

    pub fn is_undecided(&self) -> bool {
        self.proven.load().is_none()
    }

    /// Ends once [`Self::is_undecided`] is false.
    pub(super) async fn decided(self: Arc<Self>) {
        notified_until(&self.changes, || !self.is_undecided()).await;
    }

    pub fn admits(&self, endpoint: &Address) -> bool {
        self.proven.load().as_ref().is_some_and(|proven| proven.binary_search(endpoint).is_ok())
    }
}

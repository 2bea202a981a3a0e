//! The endpoints that may have one host's traffic, where mTLS is enforced. It fails closed.

use std::net::SocketAddr;
use std::sync::Arc;

use arc_swap::ArcSwapOption;

/// An allowlist admits nothing until the first probes have ended.
#[derive(Default)]
pub struct Allowlist(ArcSwapOption<Vec<SocketAddr>>);

impl Allowlist {
    pub fn closed() -> Self {
        Self(ArcSwapOption::from_pointee(Vec::new()))
    }

    pub fn admit(&self, mut proven: Vec<SocketAddr>) {
        proven.sort();
        self.0.store(Some(Arc::new(proven)));
    }

    pub fn proven(&self) -> Option<Vec<SocketAddr>> {
        self.0.load().as_deref().cloned()
    }

    /// Takes the verdict of the process before this one, unless this one's probes have ended.
    pub fn inherit(&self, proven: Vec<SocketAddr>) {
        self.0.compare_and_swap(&None::<Arc<_>>, Some(Arc::new(proven)));
    }

    pub fn is_undecided(&self) -> bool {
        self.0.load().is_none()
    }

    pub fn admits(&self, endpoint: SocketAddr) -> bool {
        self.0.load().as_ref().is_some_and(|proven| proven.binary_search(&endpoint).is_ok())
    }
}

//! Keeps a backend from getting more than the one HTTP request that was routed to it.

use std::time::{Duration, Instant};

/// nginx takes a FIN for a client that has left, and gives up an answer that it is still sending. So a backend gets
/// one only when it has sent nothing for this long.
const QUIET: Duration = Duration::from_secs(1);

/// How many more of the client's bytes the backend may have. The rest are read and dropped.
#[derive(Clone, Copy)]
pub struct Quota {
    pub left: u64,
    /// Some bytes have been dropped, so the client may be waiting for the answer to a further request.
    pub is_exceeded: bool,
    /// When the backend is due a FIN. That closes one which has ignored `Connection: close`, so the client asks anew.
    pub shut_at: Option<Instant>,
}

impl Quota {
    pub fn new(left: u64, is_exceeded: bool) -> Self {
        Self { left, is_exceeded, shut_at: None }
    }

    /// How many of `len` bytes pass.
    pub(super) fn spend(&mut self, len: usize) -> usize {
        let allowed = self.left.min(len as u64);
        self.left -= allowed;
        self.is_exceeded |= allowed < len as u64;
        allowed as usize
    }

    /// Follows a run of the relay. The answer `may_be_whole` if it has begun, and the relay holds no byte.
    pub(super) fn observe(&mut self, may_be_whole: bool, has_moved: bool, now: Instant) {
        let shut_at = self.shut_at.filter(|_| !has_moved).unwrap_or(now + QUIET);
        self.shut_at = (self.is_exceeded && may_be_whole).then_some(shut_at);
    }
}

//! What is counted of QUIC apart from its sessions.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::labels::label_enum;

label_enum! {
    /// Why a datagram went no further.
    pub enum Dropped {
        /// The datagram belongs to no session: the client has migrated, or its session has ended.
        UnknownId = "unknown_id",
        Unreadable = "unreadable",
        /// The datagram came from an address that a guard or a limit keeps out.
        Refused = "refused",
        /// The client's address is unconfirmed, and has had three times what it sent.
        Amplification = "amplification",
        SendFailed = "send_failed",
        /// There was no room to hold the datagram, or to pass it to its session's worker.
        Overflow = "overflow",
    }
}

#[derive(Default)]
pub struct QuicStats {
    /// Indexed by [`Dropped`].
    pub dropped: [AtomicU64; Dropped::ALL.len()],
    pub rebindings: AtomicU64,
}

impl QuicStats {
    pub fn add_dropped(&self, reason: Dropped, count: usize) {
        if count > 0 {
            self.dropped[reason as usize].fetch_add(count as u64, Relaxed);
        }
    }
}

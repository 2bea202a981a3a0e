//! What is counted of QUIC apart from its sessions.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

/// Why a datagram went no further.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Dropped {
    /// The datagram belongs to no session: the client has migrated, or its session has ended.
    UnknownId,
    Unreadable,
    /// The datagram came from an address that a guard or a limit keeps out.
    Refused,
    /// The client's address is unconfirmed, and has had three times what it sent.
    Amplification,
    SendFailed,
    /// There was no room to hold the datagram, or to pass it to its session's worker.
    Overflow,
}

impl Dropped {
    pub const ALL: [Self; 6] = [
        Self::UnknownId,
        Self::Unreadable,
        Self::Refused,
        Self::Amplification,
        Self::SendFailed,
        Self::Overflow,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::UnknownId => "unknown_id",
            Self::Unreadable => "unreadable",
            Self::Refused => "refused",
            Self::Amplification => "amplification",
            Self::SendFailed => "send_failed",
            Self::Overflow => "overflow",
        }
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

//! Lets the kernel forward established connections.
//!
//! A flow is armed just before its hello, or whatever else the client says first, goes to the endpoint. At the
//! endpoint's next byte, the programs in `bpf` switch it or decline it. They keep its counts in memory that this
//! process reads without a system call.

mod engine;
mod flow;
mod inbox;
#[cfg(not(feature = "offload"))]
#[path = "absent.rs"]
mod kernel;
#[cfg(feature = "offload")]
mod kernel;
mod packets;
mod quic;
mod slot;
#[cfg(all(test, feature = "offload"))]
mod tests;

pub use engine::Offload;
pub use flow::{Offer, OffloadStatus, OffloadedFlow};
pub use inbox::{FlowInbox, FlowOwner};
pub use quic::{QuicEnd, QuicFlow, QuicFlowStatus};

/// What `--offload` asks for.
pub struct OffloadSettings {
    /// Names, or `all`.
    pub interfaces: Vec<String>,
    pub flows: u32,
}

pub struct OffloadError {
    pub cause: String,
    pub help: &'static str,
}

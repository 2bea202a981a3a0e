//! Lets the kernel forward the short-header packets of QUIC sessions.
//!
//! A flow here is only a shortcut. The session's sockets get every datagram that the programs in `bpf/quic.h` leave
//! alone, so a flow can be opened and closed at any time.

mod flow;
#[cfg(not(feature = "offload"))]
#[path = "absent.rs"]
pub(super) mod maps;
#[cfg(feature = "offload")]
pub(super) mod maps;

pub use flow::{QuicEnd, QuicFlow, QuicFlowStatus, QuicTable};

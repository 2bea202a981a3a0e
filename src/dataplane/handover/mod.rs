//! Passes a running gateway's sockets and connections to the process that replaces it, and takes sockets from systemd.

mod format;
pub(super) mod saved;
mod transfer;
mod upgrade;

pub use format::{Ack, Channel, FORMAT, Message, SavedState};
pub use saved::SavedRecord;
pub use transfer::{Arrival, Arrivals, Frozen};
pub use upgrade::{Inheritance, ServedFiles, Successor, own_program};

//! Passes a running gateway's sockets and connections to the process that replaces it, and takes sockets from systemd.

mod channel;
mod format;
mod old_process;
pub(super) mod saved;
mod transfer;
mod upgrade;

pub use channel::{Channel, is_hang_up, looks_within};
pub use format::{Ack, Format, Message, SavedState};
pub use old_process::OldProcess;
pub use saved::SavedRecord;
pub use transfer::{Arrival, Arrivals, Frozen, Held};
pub use upgrade::{Inheritance, ServedFiles, Successor, own_program};

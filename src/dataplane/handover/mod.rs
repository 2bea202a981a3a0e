//! Passes a running gateway's sockets and connections to the process that replaces it, and takes sockets from systemd.

mod adoption;
mod channel;
mod format;
mod inheritance;
mod record;
pub(super) mod saved;
mod upgrade;
mod variables;

pub use adoption::{Adoption, Arrival, Arrivals};
pub use channel::Channel;
pub use format::{Ack, FORMAT, Message, SavedState};
pub use inheritance::Inheritance;
pub use record::SavedRecord;
pub use upgrade::{Successor, own_program};
pub use variables::ServedFiles;

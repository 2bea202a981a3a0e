//! Passes a running gateway's sockets and connections to the process that replaces it, and takes sockets from systemd.

mod adoption;
mod channel;
mod format;
mod inheritance;
mod upgrade;
mod variables;

pub use adoption::{Adoption, Arrival, Arrivals};
pub use channel::Channel;
pub use format::{FORMAT, Message, Reply, SavedConnection, SavedState};
pub use inheritance::Inheritance;
pub use upgrade::{Successor, own_program};
pub use variables::ServedFiles;

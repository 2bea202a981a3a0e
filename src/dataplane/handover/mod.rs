//! Passes a running gateway's sockets to the process that replaces it, and takes them from systemd.

mod inheritance;
mod upgrade;
mod variables;

pub use inheritance::Inheritance;
pub use upgrade::{Successor, own_program};
pub use variables::ServedFiles;

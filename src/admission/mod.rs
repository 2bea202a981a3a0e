//! Decides who gets in: `allow` and `deny`, the limits on connections, and who makes room at a limit.
//!
//! An admitted connection holds a [`Permit`], and counts against the limits until it drops that.
//! Nothing here does I/O or knows the transport. Only `maxConnectionsPerClient` takes a lock.

mod clients;
mod limits;
mod pending_hellos;
mod permit;
mod refusal;
#[cfg(test)]
mod tests;

pub use limits::{ConnectionCount, Limits, Process, Scope};
pub use pending_hellos::{Eviction, PendingHellos, Ticket};
pub use permit::Permit;
pub use refusal::Refusal;

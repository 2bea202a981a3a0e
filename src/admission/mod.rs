//! Decides who gets in: `allow` and `deny`, the limits on connections, and who makes room at a limit.
//!
//! An admitted connection holds a [`Permit`], and once it is routed a [`RoutePermit`]. It counts
//! against the limits until it drops them.
//! Nothing here does I/O. Only the two guards for each client take a lock.

mod clients;
mod counts;
mod limits;
mod memory;
mod permit;
mod refusal;
#[cfg(test)]
mod tests;

pub use clients::is_within_rate;
pub use counts::Transport;
pub use limits::{ConnectionCount, Eviction, IngressScope, Limits, PendingHellos, Process, Ticket};
pub use memory::HelloMemory;
pub use permit::{Permit, RouteLimits, RoutePermit, RuleScope};
pub use refusal::Refusal;

//! Decides who gets in: `allow` and `deny`, the limits on connections, and who makes room at a limit.
//!
//! An admitted connection holds a [`Permit`], and once it is routed a [`RoutePermit`]. It counts
//! against the limits until it drops them.
//! Nothing here does I/O or knows the transport. Only the two guards for each client take a lock.

mod clients;
mod limits;
mod permit;
mod refusal;
#[cfg(test)]
mod tests;

pub use limits::{ConnectionCount, Eviction, IngressScope, Limits, PendingHellos, Process, Ticket};
pub use permit::{Permit, RouteLimits, RoutePermit, RuleScope};
pub use refusal::Refusal;

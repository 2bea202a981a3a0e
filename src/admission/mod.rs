//! Decides who gets in: `allow` and `deny`, the limits on connections, and who makes room at a limit.
//!
//! An admitted connection holds a [`Permit`], and once it is routed a [`RoutePermit`]. It counts
//! against the limits until it drops them.
//! Nothing here does I/O or knows the transport. Only the two guards for each client take a lock.

mod clients;
mod limits;
mod pending_hellos;
mod permit;
mod rates;
mod refusal;
mod route;
#[cfg(test)]
mod tests;

pub use limits::{ConnectionCount, IngressScope, Limits, Process};
pub use pending_hellos::{Eviction, PendingHellos, Ticket};
pub use permit::Permit;
pub use refusal::Refusal;
pub use route::{RouteLimits, RoutePermit, RuleScope};

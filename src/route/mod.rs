//! The compiled table, and the choice of a route and a rule for a hello.

mod actions;
mod buckets;
mod by_host;
mod hosts;
mod index;
mod saved;
mod table;
#[cfg(test)]
pub mod tests;

pub use actions::CompiledAction;
pub use buckets::{Choice, Client, Miss};
pub use by_host::RulesByHost;
pub use index::{Candidates, Index};
pub use saved::SavedTable;
pub use table::{CompiledIngress, HttpRoute, Routed, Table};

//! The compiled table, and the choice of a route and a rule for a hello.

mod buckets;
mod by_host;
mod hosts;
mod index;
mod saved;
mod table;
#[cfg(test)]
pub mod tests;

pub use buckets::{Choice, Client, Miss};
pub use by_host::RulesByHost;
pub use index::{Candidates, Index};
pub use saved::SavedTable;
pub use table::{CompiledAction, CompiledIngress, HttpRoute, Routed, Table};

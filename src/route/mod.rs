//! The compiled table, and the choice of a route and a rule for a hello.

mod hosts;
mod index;
mod saved;
mod table;
#[cfg(test)]
pub mod tests;

pub use index::{Choice, Index, Miss, RulesByHost};
pub use saved::SavedTable;
pub use table::{CompiledAction, CompiledIngress, HttpRoute, Routed, Table};

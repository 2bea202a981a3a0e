//! The compiled table, the choice of a route and a rule for a hello, and the words for both: `explain` and `diff`.

mod action;
mod by_host;
mod diff;
mod explain;
mod hosts;
mod index;
mod nearest;
mod outline;
mod saved;
mod shares;
mod table;
#[cfg(test)]
mod tests;

pub use action::Action;
pub use by_host::RulesByHost;
pub use diff::{Diff, Summary};
pub use explain::{Explanation, Question, UnknownIngress, choose_ingress};
pub use index::{Choice, Index, Miss};
pub use outline::{Loaded, Outline};
pub use saved::SavedTable;
pub use table::{HttpRoute, Ingress, Routed, Table};

//! The compiled table, and the choice of a route and a rule for a hello.

mod by_host;
mod explain;
mod hosts;
mod index;
mod table;
#[cfg(test)]
mod tests;

pub use by_host::RulesByHost;
pub use explain::{Explanation, UnknownIngress, choose_ingress};
pub use index::{Index, Miss};
pub use table::{Action, Ingress, Routed, Table};

//! Chooses a route and a rule for a hello.

mod explain;
mod index;
mod table;
#[cfg(test)]
mod tests;

pub use explain::{Explanation, choose_ingress};
pub use index::{Choice, Index, Miss};
pub use table::{Action, Ingress, Routed, Table};

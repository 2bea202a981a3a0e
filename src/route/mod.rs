//! The compiled table, and the choice of a route and a rule for a hello.

mod action;
mod hosts;
mod index;
mod saved;
mod table;
#[cfg(test)]
pub mod tests;

use std::sync::Arc;

use crate::model::text::Shown;
pub use action::Action;
pub use index::{Choice, Index, Miss, RulesByHost};
pub use saved::SavedTable;
pub use table::{HttpRoute, Ingress, Routed, Table};

#[derive(Debug, thiserror::Error)]
#[error("no one ingress is named `{}`; there are: {}", Shown(.wanted), Shown(&.known.join(", ")))]
pub struct UnknownIngress {
    pub wanted: String,
    pub known: Vec<Arc<str>>,
}

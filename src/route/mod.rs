//! The compiled table, and the choice of a route and a rule for a hello.

mod action;
mod by_host;
mod hosts;
mod index;
mod saved;
mod table;
#[cfg(test)]
pub mod tests;

use std::sync::Arc;

pub use action::Action;
pub use by_host::RulesByHost;
pub use index::{Choice, Index, Miss};
pub use saved::SavedTable;
pub use table::{HttpRoute, Ingress, Routed, Table};

use crate::model::text::Shown;

#[derive(Debug, thiserror::Error)]
#[error("no one ingress is named `{}`; there are: {}", Shown(.wanted), Shown(&.known.join(", ")))]
pub struct UnknownIngress {
    pub wanted: String,
    pub known: Vec<Arc<str>>,
}

//! Reads YAML and JSON into a tree whose nodes can be traced back to their place.
//!
//! serde_yaml is used here alone. It has no spans, so a node carries only its number in document
//! order, and positions are worked out for the few documents that get a diagnostic.

mod document;
mod outline;
mod sniff;
mod tree;

pub use document::{Document, Place, documents};
pub use outline::NodeBudget;
pub use sniff::mentions_ingress;
pub use tree::{Node, Pair, Value, read_tree};

#[cfg(feature = "kubernetes")]
pub fn to_yaml(value: &serde_json::Value) -> String {
    // Any JSON value is a YAML one.
    serde_yaml::to_string(value).unwrap_or_default()
}

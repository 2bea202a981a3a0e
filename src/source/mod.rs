//! Where configuration comes from. A source reads, and says when it has changed; it never touches the table.

mod cluster_settings;
mod cluster_view;
pub mod files;
#[cfg_attr(not(feature = "kubernetes"), path = "no_kubernetes.rs")]
pub mod kubernetes;

pub use cluster_settings::{ClusterSettings, DEFAULT_CONTROLLER, DomainsMode, WebhookSettings};
pub use cluster_view::{ClusterChange, ClusterView};

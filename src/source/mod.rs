//! Where configuration comes from. A source reads, and says when it has changed; it never touches the table.

#[cfg_attr(not(feature = "kubernetes"), expect(dead_code, reason = "every build has the same flags"))]
mod cluster;
pub mod files;
#[cfg_attr(not(feature = "kubernetes"), path = "no_kubernetes.rs")]
pub mod kubernetes;

pub use cluster::{
    CanListen, ClusterChange, ClusterSettings, ClusterView, DEFAULT_CONTROLLER, DomainsMode, IngressSettings,
    WebhookSettings,
};

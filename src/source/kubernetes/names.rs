//! The names by which the cluster knows snigate and the APIs that it reads.

use crate::source::{ClusterSettings, DEFAULT_CONTROLLER};

pub const GATEWAY_GROUP: &str = "gateway.networking.k8s.io";
pub const NETWORKS_GROUP: &str = "networks.blanketops.dev";
pub const POLICY_GROUP: &str = "snigate.io";
/// Gives a Domain to the installation that serves this GatewayClass.
pub const CLASS_LABEL: &str = "snigate.io/class";

/// The name of an installation's Lease, and the start of that of its records. The chart makes the same.
pub fn installation(ClusterSettings { controller, classes, .. }: &ClusterSettings) -> String {
    match classes.iter().min() {
        Some(class) => format!("snigate-{class}"),
        None if controller == DEFAULT_CONTROLLER => "snigate".to_owned(),
        None => format!(
            "snigate-{}",
            controller.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-")
        ),
    }
}

//! The names by which the cluster knows snigate and the APIs that it reads.

pub const GATEWAY_GROUP: &str = "gateway.networking.k8s.io";
pub const NETWORKS_GROUP: &str = "networks.blanketops.dev";
pub const POLICY_GROUP: &str = "snigate.io";
/// Gives a Domain to the installation that serves this GatewayClass.
pub const CLASS_LABEL: &str = "snigate.io/class";

pub fn object_key(namespace: &str, name: &str) -> (String, String) {
    (namespace.to_owned(), name.to_owned())
}

//! The names by which the cluster knows snigate and the APIs that it reads.

pub const CONTROLLER: &str = "snigate.io/gateway";
pub const GATEWAY_GROUP: &str = "gateway.networking.k8s.io";
pub const NETWORKS_GROUP: &str = "networks.blanketops.dev";

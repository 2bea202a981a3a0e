//! What the command line says about Kubernetes.

use std::net::IpAddr;

use crate::model::ObjectName;

#[derive(Clone, Default)]
#[cfg_attr(not(feature = "kubernetes"), expect(dead_code, reason = "the flags exist in every build"))]
pub struct ClusterSettings {
    /// Where listeners are bound; `None` is every address.
    pub bind: Option<IpAddr>,
    /// Of the Lease and the gateway's own Secrets; `None` is that of the credentials.
    pub namespace: Option<String>,
    /// What Gateways' status gives as their addresses.
    pub publish_addresses: Vec<String>,
    pub publish_service: Option<ObjectName>,
}

//! How far this replica's knowledge of the cluster can be trusted, and how it changes.

use serde::Serialize;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterView {
    /// The time since every kind was last known to be current, or else since the start.
    pub age_seconds: u64,
    pub stale: bool,
    /// Why the view isn't current.
    pub error: Option<String>,
    pub lease: String,
    /// The replica that writes status and certificates, as last seen.
    pub leader: Option<String>,
    pub is_leader: bool,
}

#[derive(Clone, Copy)]
#[cfg_attr(
    not(feature = "kubernetes"),
    expect(dead_code, reason = "the controller is the same in every build")
)]
pub enum ClusterChange {
    Routing,
    /// Only EndpointSlices have changed.
    Endpoints,
}

//! What passes between the Kubernetes source and the rest of the program, in every build.

use std::net::IpAddr;

use serde::Serialize;

use crate::model::{ListenAddr, Listener, Networks, ObjectName};
use crate::net::BindError;

pub const DEFAULT_CONTROLLER: &str = "snigate.io/gateway";

/// Says why a listener's address can't be had.
pub type CanListen<'a> = &'a dyn Fn(Listener) -> Result<(), BindError>;

/// What the command line says about Kubernetes.
#[derive(Clone, Default)]
pub struct ClusterSettings {
    pub controller: String,
    /// The GatewayClasses to serve. With none, it is all those of the controller.
    pub classes: Vec<String>,
    pub domains: DomainsMode,
    /// Where listeners are bound; `None` is every address.
    pub bind: Option<IpAddr>,
    /// The namespace of the Lease and the gateway's own Secrets. Empty stands for that of the credentials.
    pub namespace: String,
    /// What Gateways' status gives as their addresses.
    pub publish_addresses: Vec<String>,
    pub publish_service: Option<ObjectName>,
    pub ingresses: Option<IngressSettings>,
    pub webhook: Option<WebhookSettings>,
    /// The address of `--acme-listen`, which no listener can have.
    pub challenges: Option<ListenAddr>,
    pub can_dial_transparently: bool,
    /// Whether an object with a warning is refused and closed.
    pub strict: bool,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum DomainsMode {
    /// Stay unready until they have been listed
    On,
    /// Read no Domain and no Secret
    Off,
    /// As `on`, but go on without them if the cluster lacks their CRD
    #[default]
    Auto,
}

/// The Ingresses to serve, and their port. A cluster without Gateway API has no ListenerPolicy to set that up.
#[derive(Clone, Default)]
pub struct IngressSettings {
    pub class: String,
    pub port: u16,
    pub proxy_peers: Networks,
    pub quic: bool,
    pub http_listen: Option<ListenAddr>,
}

#[derive(Clone)]
pub struct WebhookSettings {
    pub listen: ListenAddr,
    /// The name of the webhook's Service, and of its MutatingWebhookConfiguration.
    pub name: String,
    pub image: String,
}

/// How far this replica's knowledge of the cluster can be trusted.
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
pub enum ClusterChange {
    Routing,
    /// Only EndpointSlices have changed.
    Endpoints,
}

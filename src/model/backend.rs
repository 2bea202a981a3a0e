//! Backends, and the rules' ways to them.

use std::sync::Arc;
use std::time::Duration;

use super::Identity;
use crate::address::{HostPort, Target};
use crate::hostname::Hostname;

#[derive(Clone, Debug, PartialEq)]
pub struct Destination {
    pub backend: Arc<Backend>,
    /// Replaces the ports of the backend's endpoints.
    pub port: Option<u16>,
    pub weight: u32,
}

impl Destination {
    pub fn targets(&self) -> impl Iterator<Item = Target> {
        self.backend.endpoints.iter().map(|endpoint| Target {
            host: endpoint.host.clone(),
            port: self.port.or(endpoint.port).unwrap_or(self.backend.default_port),
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Backend {
    pub id: Identity,
    /// With none, it is broken: it keeps its share of connections, and refuses them.
    pub endpoints: Vec<HostPort>,
    pub default_port: u16,
    pub connect_timeout: Duration,
    pub balance: Balance,
    pub proxy_protocol: Option<ProxyVersion>,
    pub health_check: Option<HealthCheck>,
}

impl Backend {
    pub fn new(id: Identity, endpoints: Vec<HostPort>) -> Self {
        Self {
            id,
            endpoints,
            default_port: 443,
            connect_timeout: Duration::from_secs(5),
            balance: Balance::RoundRobin,
            proxy_protocol: None,
            health_check: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Balance {
    RoundRobin,
    LeastConnections,
    SourceHash,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ProxyVersion {
    V1,
    V2,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HealthCheck {
    pub tls: bool,
    pub server_name: Option<Hostname>,
    pub interval: Duration,
    pub timeout: Duration,
    pub healthy_threshold: u32,
    pub unhealthy_threshold: u32,
}

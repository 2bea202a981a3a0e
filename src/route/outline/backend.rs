//! A backend, with its endpoints and its check.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::words::word;
use crate::model::address::{HostPort, Target};
use crate::model::{self, Endpoints, duration};

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Backend {
    pub name: Arc<str>,
    endpoints: Vec<String>,
    drain: Vec<String>,
    /// For endpoints without a port.
    default_port: u16,
    connect_timeout: String,
    balance: String,
    proxy_protocol: Option<String>,
    health_check: Option<Box<HealthCheck>>,
    retry_hello: bool,
    transparent: bool,
    #[serde(default)]
    quic: bool,
}

impl Backend {
    pub fn new(backend: &model::Backend, endpoints: &Endpoints) -> Self {
        let model::Backend {
            id,
            default_port,
            connect_timeout,
            balance,
            proxy_protocol,
            health_check,
            retry_hello,
            drain,
            transparent,
            quic,
            ..
        } = backend;
        let as_written = |HostPort { host, port }: &HostPort| {
            port.map_or_else(|| host.to_string(), |port| Target { host: host.clone(), port }.to_string())
        };
        Self {
            name: id.label().clone(),
            endpoints: endpoints.of(id).iter().map(as_written).collect(),
            drain: drain.iter().map(as_written).collect(),
            default_port: *default_port,
            connect_timeout: duration::format(*connect_timeout),
            balance: word(balance),
            proxy_protocol: proxy_protocol.as_ref().map(word),
            health_check: health_check.as_ref().map(HealthCheck::new).map(Box::new),
            retry_hello: *retry_hello,
            transparent: *transparent,
            quic: *quic,
        }
    }
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct HealthCheck {
    protocol: String,
    port: Option<u16>,
    path: Box<str>,
    server_name: Option<String>,
    interval: String,
    timeout: String,
    healthy_threshold: u32,
    unhealthy_threshold: u32,
}

impl HealthCheck {
    fn new(check: &model::HealthCheck) -> Self {
        let model::HealthCheck {
            protocol,
            port,
            path,
            server_name,
            interval,
            timeout,
            healthy_threshold,
            unhealthy_threshold,
        } = check;
        Self {
            protocol: word(protocol),
            port: *port,
            path: path.clone(),
            server_name: server_name.as_ref().map(ToString::to_string),
            interval: duration::format(*interval),
            timeout: duration::format(*timeout),
            healthy_threshold: *healthy_threshold,
            unhealthy_threshold: *unhealthy_threshold,
        }
    }
}

//! The `DeploymentConfig` manifest, which names a backend.

use std::sync::Arc;
use std::time::Duration;

use super::field::{Field, Map};
use super::metadata::Metadata;
use super::yaml::{Place, Value};
use crate::manifest::diagnostic::Diagnostic;
use crate::model::address::{HostPort, parse_port};
use crate::model::hostname::Hostname;
use crate::model::text::Shown;
use crate::model::{Backend, Balance, HealthCheck, ProxyVersion};

pub const FIELDS: &[&str] =
    &["endpoints", "ports", "balance", "connectTimeout", "proxyProtocol", "healthCheck"];
pub const HEALTH_CHECK_FIELDS: &[&str] =
    &["protocol", "serverName", "interval", "timeout", "healthyThreshold", "unhealthyThreshold"];

const BALANCES: [(&str, Balance); 3] = [
    ("roundRobin", Balance::RoundRobin),
    ("leastConnections", Balance::LeastConnections),
    ("sourceHash", Balance::SourceHash),
];
const PROXY_VERSIONS: [(&str, Option<ProxyVersion>); 3] =
    [("v1", Some(ProxyVersion::V1)), ("v2", Some(ProxyVersion::V2)), ("none", None)];

pub struct DeploymentConfig {
    pub metadata: Metadata,
    pub backend: Arc<Backend>,
    pub endpoints: Arc<[HostPort]>,
    /// The ports that a destination may name; any, if there are none.
    pub ports: Vec<u16>,
    /// Where each of the backend's endpoints is written.
    pub endpoint_places: Vec<Place>,
    /// It lists no endpoints, and its name can't be looked up in their place.
    pub lacks_address: bool,
}

impl DeploymentConfig {
    pub fn read(metadata: Metadata, spec: Option<Map<'_>>) -> Self {
        let get = |key| spec.and_then(|spec| spec.get(key));
        let listed = spec.and_then(|spec| spec.written("endpoints"));
        let (endpoints, endpoint_places): (Vec<HostPort>, Vec<Place>) = match listed {
            Some(field) => field
                .non_empty_items(
                    "list an address, or remove `endpoints` to look the manifest's name up in DNS",
                )
                .filter_map(|item| Some((item.parse("an endpoint", str::parse::<HostPort>)?, item.place())))
                .unzip(),
            None => metadata
                .name
                .value
                .parse::<HostPort>()
                .into_iter()
                .map(|name| (name, metadata.name.place.clone()))
                .unzip(),
        };
        let lacks_address = listed.is_none() && endpoints.is_empty();
        let ports = get("ports").map(read_ports).unwrap_or_default();

        let mut backend = Backend::new(metadata.id.clone());
        backend.default_port = ports.first().copied().unwrap_or(backend.default_port);
        backend.connect_timeout =
            get("connectTimeout").and_then(Field::positive_duration).unwrap_or(backend.connect_timeout);
        backend.balance = get("balance").and_then(|field| field.one_of(&BALANCES)).unwrap_or(backend.balance);
        backend.proxy_protocol = get("proxyProtocol").and_then(|field| field.one_of(&PROXY_VERSIONS)?);
        backend.health_check = get("healthCheck").and_then(Field::map).map(read_health_check);
        Self {
            metadata,
            backend: Arc::new(backend),
            endpoints: endpoints.into(),
            ports,
            endpoint_places,
            lacks_address,
        }
    }
}

fn read_health_check(map: Map<'_>) -> HealthCheck {
    map.only(HEALTH_CHECK_FIELDS, &[]);
    let duration = |key, seconds| {
        map.get(key).and_then(Field::positive_duration).unwrap_or(Duration::from_secs(seconds))
    };
    let threshold = |key, default| map.get(key).and_then(|field| field.integer(1..=1000)).unwrap_or(default);
    let tls = map.get("protocol").map_or(Some(false), |field| field.one_of(&[("tcp", false), ("tls", true)]));
    if let (Some(false), Some(field)) = (tls, map.get("serverName")) {
        field.report_key(Diagnostic::warning(
            "a `tcp` check sends no `serverName`",
            "add `protocol: tls`, or remove it",
        ));
    }
    HealthCheck {
        tls: tls.unwrap_or(false),
        server_name: map.get("serverName").and_then(|field| field.parse("a host name", Hostname::parse)),
        interval: duration("interval", 5),
        timeout: duration("timeout", 2),
        healthy_threshold: threshold("healthyThreshold", 2),
        unhealthy_threshold: threshold("unhealthyThreshold", 3),
    }
}

fn read_ports(field: Field<'_>) -> Vec<u16> {
    let help = "write each port as a key with a label, as in `ports: {8443: tls}`";
    if !matches!(field.value(), Value::Map(_)) {
        field.error("`ports` must be a map of port to label", help);
        return Vec::new();
    }
    let read = |entry: Field<'_>| {
        let report = |_| {
            entry.report_key(Diagnostic::error(
                format!("`{}` is not a port from 1 to 65535", Shown(entry.key)),
                help,
            ))
        };
        parse_port(entry.key).map_err(report).ok()
    };
    field.map().into_iter().flat_map(Map::fields).filter_map(read).collect()
}

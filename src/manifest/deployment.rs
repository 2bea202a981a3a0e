//! The `DeploymentConfig` manifest, which names a backend.

use std::sync::Arc;

use super::Diagnostic;
use super::field::{Field, Map};
use super::metadata::Metadata;
use super::yaml::{Place, Value};
use crate::address::{HostPort, parse_port};
use crate::model::Backend;
use crate::text::Shown;

pub const FIELDS: &[&str] = &["endpoints", "ports", "connectTimeout"];

pub const UNSUPPORTED: &[&str] = &["balance", "proxyProtocol", "healthCheck"];

pub struct DeploymentConfig {
    pub metadata: Metadata,
    pub backend: Arc<Backend>,
    /// The ports that a destination may name; any, if there are none.
    pub ports: Vec<u16>,
    /// Where each of the backend's endpoints is written.
    pub endpoint_places: Vec<Place>,
    /// It lists no endpoints, and its name can't be looked up in their place.
    pub lacks_address: bool,
}

impl DeploymentConfig {
    pub fn read(metadata: Metadata, spec: Option<Map<'_>>) -> Self {
        spec.inspect(|spec| spec.refuse_unsupported(UNSUPPORTED));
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

        let mut backend = Backend::new(metadata.id.clone(), endpoints);
        backend.default_port = ports.first().copied().unwrap_or(backend.default_port);
        backend.connect_timeout =
            get("connectTimeout").and_then(Field::positive_duration).unwrap_or(backend.connect_timeout);
        Self { metadata, backend: Arc::new(backend), ports, endpoint_places, lacks_address }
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

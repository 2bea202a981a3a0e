//! The `DeploymentConfig` manifest, which names a backend.

use std::sync::Arc;
use std::time::Duration;

use hyper::http::uri::PathAndQuery;

use super::field::{Field, Map};
use super::metadata::{ENVELOPE, Metadata};
use super::platform::{self, PLATFORM_FIELDS};
use super::shape::Length::{Any, NonEmpty};
use super::shape::{Boolean, Choice, Integer, List, Object, PortLabels, PositiveDuration, Text};
use super::table::{Slot, Table, fields};
use super::yaml::Place;
use crate::manifest::diagnostic::Diagnostic;
use crate::model::address::HostPort;
use crate::model::hostname::Hostname;
use crate::model::{Backend, Balance, CheckProtocol, HealthCheck, ProxyVersion};

const ENDPOINTS_HELP: &str = "list an address, or remove `endpoints` to look the manifest's name up in DNS";

/// Faster checks would only use up the budget that all backends share.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);

const BALANCES: [(&str, Balance); 3] = [
    ("roundRobin", Balance::RoundRobin),
    ("leastConnections", Balance::LeastConnections),
    ("sourceHash", Balance::SourceHash),
];
const CHECK_PROTOCOLS: [(&str, CheckProtocol); 4] = [
    ("tcp", CheckProtocol::Tcp),
    ("tls", CheckProtocol::Tls),
    ("http", CheckProtocol::Http),
    ("https", CheckProtocol::Https),
];
const PROXY_VERSIONS: [(&str, Option<ProxyVersion>); 3] =
    [("v1", Some(ProxyVersion::V1)), ("v2", Some(ProxyVersion::V2)), ("none", None)];

fields! {
    pub static MANIFEST = Table::new("deploymentConfigManifest", PLATFORM_FIELDS).including(&[&ENVELOPE]);
    struct ManifestFields {
        spec "spec": Object(&SPEC),
    }
}

fields! {
    pub static SPEC = Table::new("deploymentConfig", PLATFORM_FIELDS);
    struct SpecFields {
        /// IP addresses or DNS names, with or without a port. Default: the manifest's name.
        endpoints "endpoints": List(&Text, NonEmpty(ENDPOINTS_HELP)).not_null().synonyms(&[
            "server", "servers", "backend", "backends", "upstream", "upstreams", "targets", "host", "hosts",
            "address", "addresses", "members", "ip", "ips", "url", "urls", "proxyPass"
        ]),
        /// Port to label. The first is the default.
        ports "ports": PortLabels.synonyms(&["targetPort", "containerPort"]),
        /// How an endpoint is picked. Default: roundRobin.
        balance "balance": Choice<Balance>(&BALANCES).synonyms(&[
            "algorithm", "lbPolicy", "loadBalancing", "loadBalancer", "balancing", "strategy", "leastConn",
            "ipHash", "sticky", "sessionAffinity"
        ]),
        /// For one attempt. Default: 5s.
        connect_timeout "connectTimeout": PositiveDuration
            .synonyms(&["timeout", "timeoutConnect", "dialTimeout", "connectionTimeout", "proxyConnectTimeout"]),
        /// Sends the client's address first. Default: none.
        proxy_protocol "proxyProtocol": Choice<Option<ProxyVersion>>(&PROXY_VERSIONS)
            .synonyms(&["sendProxy", "sendProxyV2", "sendProxyProtocol", "proxyProtocolVersion"]),
        /// An active check of each endpoint. {} takes the defaults.
        health_check "healthCheck": Object(&HEALTH_CHECK)
            .synonyms(&["check", "checks", "probe", "readinessProbe", "livenessProbe"]),
        /// Tries a hello at other endpoints if one closes without a byte. Default: true.
        retry_hello "retryHello": Boolean.added_later().synonyms(&["proxyNextUpstream", "redispatch", "retries"]),
        /// Endpoints, as written or as resolved, that get no new connection.
        drain "drain": List(&Text, Any).added_later().synonyms(&["down", "disabled", "maintenance", "draining"]),
        /// Dials from the client's own address. Default: false.
        transparent "transparent": Boolean.added_later().synonyms(&["tproxy", "usesrc", "proxyBind", "preserveClientIP"]),
        /// The endpoints take QUIC at the same port numbers. Default: false.
        quic "quic": Boolean.added_later().synonyms(&["http3", "h3", "udp"]),
    }
}

fields! {
    static HEALTH_CHECK = Table::strict("healthCheck", &MANIFEST);
    struct HealthCheckFields {
        /// Default: tcp.
        protocol "protocol": Choice<CheckProtocol>(&CHECK_PROTOCOLS),
        /// Default: the endpoint's.
        port "port": Integer(1, 65535),
        /// What an http or https check asks for. Default: /.
        path "path": Text.synonyms(&["uri", "url"]),
        /// The SNI of a tls or https check, and the Host of an http or https one.
        server_name "serverName": Text,
        /// Default: 5s.
        interval "interval": PositiveDuration.synonyms(&["inter"]),
        /// Default: 2s.
        timeout "timeout": PositiveDuration,
        /// Default: 2.
        healthy_threshold "healthyThreshold": Integer(1, 1000).synonyms(&["rise"]),
        /// Default: 3.
        unhealthy_threshold "unhealthyThreshold": Integer(1, 1000).synonyms(&["fall", "maxFails"]),
    }
}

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
    /// Where `drain` is written wrongly.
    pub drain_mistake: Option<Place>,
}

impl DeploymentConfig {
    pub fn read(manifest: Map<'_>, metadata: Option<Metadata>) -> Option<Self> {
        let spec = SpecFields::read(platform::spec(manifest, &ManifestFields::read(manifest).spec));
        let metadata = metadata?;
        let is_listed = spec.endpoints.field().is_some();
        let (endpoints, endpoint_places): (Vec<HostPort>, Vec<Place>) = if is_listed {
            let items = spec.endpoints.items();
            items
                .filter_map(|item| Some((item.parse("an endpoint", str::parse::<HostPort>)?, item.place())))
                .unzip()
        } else {
            let name = metadata.name.value.parse::<HostPort>();
            name.into_iter().map(|name| (name, metadata.name.place.clone())).unzip()
        };
        let lacks_address = !is_listed && endpoints.is_empty();
        let ports = spec.ports.value().unwrap_or_default();

        let mut backend = Backend::new(metadata.id.clone());
        backend.default_port = ports.first().copied().unwrap_or(backend.default_port);
        backend.connect_timeout = spec.connect_timeout.value().unwrap_or(backend.connect_timeout);
        backend.balance = spec.balance.value().unwrap_or(backend.balance);
        backend.proxy_protocol = spec.proxy_protocol.value().flatten();
        backend.health_check = spec.health_check.map().map(read_health_check);
        backend.retry_hello = spec.retry_hello.value().unwrap_or(backend.retry_hello);
        backend.transparent = spec.transparent.value().unwrap_or(backend.transparent);
        backend.quic = spec.quic.value().unwrap_or(backend.quic);
        if let Some(field) = spec.quic.field().filter(|_| backend.quic && backend.proxy_protocol.is_some()) {
            field.report(Diagnostic::warning(
                "`proxyProtocol` doesn't apply to QUIC, so the backend sees the gateway's address for those clients",
                "use `transparent: true`, or remove `quic` if the backend needs its clients' addresses",
            ));
        }
        let drain_mistake;
        (backend.drain, drain_mistake) = read_drain(&spec.drain, &endpoints, &ports);
        Some(Self {
            metadata,
            backend: Arc::new(backend),
            endpoints: endpoints.into(),
            ports,
            endpoint_places,
            lacks_address,
            drain_mistake,
        })
    }
}

/// Also gives the place of a mistake, which may have been meant as another entry.
fn read_drain(
    slot: &Slot<'_, List>,
    endpoints: &[HostPort],
    ports: &[u16],
) -> (Vec<HostPort>, Option<Place>) {
    if slot.written().is_none() {
        return (Vec::new(), slot.attempt(&SPEC));
    }
    let (mut drain, mut mistake) = (Vec::new(), None);
    for item in slot.items() {
        let entry = item.parse("an endpoint", str::parse::<HostPort>);
        match &entry {
            Some(entry) if endpoints.iter().any(|endpoint| may_name(entry, endpoint, ports)) => {}
            Some(_) => {
                let help = "write an endpoint as `endpoints` has it, or one of its addresses; without a port it means every port";
                item.report(Diagnostic::warning("this entry of `drain` names no endpoint", help));
                mistake = Some(item.place());
            }
            None => mistake = Some(item.place()),
        }
        drain.extend(entry);
    }
    (drain, mistake)
}

/// Where neither the endpoint nor `ports` gives a port, a destination may give any.
fn may_name(entry: &HostPort, endpoint: &HostPort, ports: &[u16]) -> bool {
    let has_port =
        |port| ports.contains(&port) || endpoint.port.map_or(ports.is_empty(), |written| written == port);
    endpoint.may_be(&entry.host) && entry.port.is_none_or(has_port)
}

fn read_path(field: Field<'_>) -> Option<Box<str>> {
    match field.text()?.trim() {
        path if path.starts_with('/') && path.parse::<PathAndQuery>().is_ok_and(|parsed| parsed == path) => {
            Some(path.into())
        }
        _ => field.invalid("a path", "write it as in `/readyz`, without a host, a space or a `#`"),
    }
}

fn read_health_check(map: Map<'_>) -> HealthCheck {
    let fields = HealthCheckFields::read(map);
    let protocol =
        if fields.protocol.field().is_some() { fields.protocol.value() } else { Some(CheckProtocol::Tcp) };
    let server_name = fields.server_name.field();
    if let (Some(CheckProtocol::Tcp | CheckProtocol::Tls), Some(field)) = (protocol, fields.path.field()) {
        field.report_key(Diagnostic::error(
            "only an `http` or `https` check asks for a `path`",
            "set `protocol` to one of those, or remove it",
        ));
    }
    if let (Some(CheckProtocol::Tcp), Some(field)) = (protocol, server_name) {
        field.report_key(Diagnostic::warning(
            "a `tcp` check sends no `serverName`",
            "add `protocol: tls`, or remove it",
        ));
    }
    let interval = fields.interval.value().unwrap_or(Duration::from_secs(5));
    if let (true, Some(field)) = (interval < SHORTEST_INTERVAL, fields.interval.field()) {
        field.report(Diagnostic::warning("an `interval` under 50ms counts as 50ms", "write `50ms` or more"));
    }
    HealthCheck {
        protocol: protocol.unwrap_or(CheckProtocol::Tcp),
        port: fields.port.value().map(|port| port as u16),
        path: fields.path.field().and_then(read_path).unwrap_or("/".into()),
        server_name: server_name.and_then(|field| field.parse("a host name", Hostname::parse)),
        interval: interval.max(SHORTEST_INTERVAL),
        timeout: fields.timeout.value().unwrap_or(Duration::from_secs(2)),
        healthy_threshold: fields.healthy_threshold.value().unwrap_or(2),
        unhealthy_threshold: fields.unhealthy_threshold.value().unwrap_or(3),
    }
}

//! The `DeploymentConfig` manifest, which names a backend.

use std::sync::Arc;
use std::time::Duration;

use super::field::Map;
use super::metadata::{ENVELOPE, Metadata};
use super::platform::{self, PLATFORM_FIELDS};
use super::shape::Length::NonEmpty;
use super::shape::{Boolean, Choice, Integer, List, Object, PortLabels, PositiveDuration, Text};
use super::table::{Table, fields};
use super::yaml::Place;
use crate::manifest::diagnostic::Diagnostic;
use crate::model::address::HostPort;
use crate::model::hostname::Hostname;
use crate::model::{Backend, Balance, HealthCheck, ProxyVersion};

const ENDPOINTS_HELP: &str = "list an address, or remove `endpoints` to look the manifest's name up in DNS";

/// Faster checks would only use up the budget that all backends share.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);

const BALANCES: [(&str, Balance); 3] = [
    ("roundRobin", Balance::RoundRobin),
    ("leastConnections", Balance::LeastConnections),
    ("sourceHash", Balance::SourceHash),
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
    static SPEC = Table::new("deploymentConfig", PLATFORM_FIELDS);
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
    }
}

fields! {
    static HEALTH_CHECK = Table::strict("healthCheck", &MANIFEST);
    struct HealthCheckFields {
        /// Default: tcp.
        is_tls "protocol": Choice<bool>(&[("tcp", false), ("tls", true)]),
        /// The SNI of a tls check.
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
        Some(Self {
            metadata,
            backend: Arc::new(backend),
            endpoints: endpoints.into(),
            ports,
            endpoint_places,
            lacks_address,
        })
    }
}

fn read_health_check(map: Map<'_>) -> HealthCheck {
    let fields = HealthCheckFields::read(map);
    let tls = if fields.is_tls.field().is_some() { fields.is_tls.value() } else { Some(false) };
    let server_name = fields.server_name.field();
    if let (Some(false), Some(field)) = (tls, server_name) {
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
        tls: tls.unwrap_or(false),
        server_name: server_name.and_then(|field| field.parse("a host name", Hostname::parse)),
        interval: interval.max(SHORTEST_INTERVAL),
        timeout: fields.timeout.value().unwrap_or(Duration::from_secs(2)),
        healthy_threshold: fields.healthy_threshold.value().unwrap_or(2),
        unhealthy_threshold: fields.unhealthy_threshold.value().unwrap_or(3),
    }
}

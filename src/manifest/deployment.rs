//! The `DeploymentConfig` manifest, which names a backend.

use std::cell::LazyCell;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use hyper::http::uri::PathAndQuery;
use smallvec::SmallVec;

use super::field::{Field, Map, Placed};
use super::limits::{MAX_NAMESERVERS, MAX_TEMPLATES};
use super::metadata::{Metadata, PLATFORM_FIELDS};
use super::shape::Length::{Any, AtMost, NonEmpty};
use super::shape::{Boolean, Integer, List, Object, OneOf, Port, PortLabels, PositiveDuration, Text};
use super::table::{FieldTable, fields};
use super::yaml::Place;
use crate::model::{
    Backend, Balance, ByName, CheckProtocol, DnsSettings, Family, HealthCheck, Host, HostPort, Hostname,
    ObjectId, ProxyVersion, Reach, Template, parse_nameserver,
};

const ENDPOINTS_HELP: &str = "list an address, or remove `endpoints` to look the manifest's name up in DNS";
const REACH_HELP: &str = "list `public`, `private` or a CIDR, or remove `reach` for `public`";

/// A check reads this much of a body.
const MAX_EXPECTED: usize = 16 * 1024;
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
const FAMILIES: [(&str, Family); 2] = [("ipv4", Family::Ipv4), ("ipv6", Family::Ipv6)];
pub(super) const PROXY_VERSIONS: [(&str, Option<ProxyVersion>); 3] =
    [("v1", Some(ProxyVersion::V1)), ("v2", Some(ProxyVersion::V2)), ("none", None)];

fields! {
    pub static SPEC = FieldTable { ignores: PLATFORM_FIELDS, ..FieldTable::new("deploymentConfig") };
    struct BackendFields {
        /// IP addresses or DNS names, with or without a port, or unix:/path. A name may hold $sni, or $1 to $9. Default: the manifest's name.
        endpoints "endpoints": List(&Text, NonEmpty(ENDPOINTS_HELP)).not_null().synonyms(&[
            "server", "servers", "backend", "backends", "upstream", "upstreams", "targets", "host", "hosts",
            "address", "addresses", "members", "ip", "ips", "url", "urls", "proxyPass"
        ]),
        /// What a name with $sni or a group may resolve to: CIDRs, public and private. Default: public.
        reach "reach": List(&Text, NonEmpty(REACH_HELP)).not_null(),
        /// Dials only addresses of this family. Default: both.
        family "family": OneOf<Family>(&FAMILIES).synonyms(&["ipv6", "ipv4", "resolvePrefer", "dnsLookupFamily"]),
        /// Where its names are looked up. Default: the gateway's nameservers.
        nameservers "nameservers": List(&Text, AtMost(MAX_NAMESERVERS, "they are asked in turn, so list fewer"))
            .synonyms(&["resolver", "resolvers", "dns"]),
        /// Port to label. The first is the default, and a group may give any of them.
        ports "ports": PortLabels.synonyms(&["targetPort", "containerPort"]),
        /// How an endpoint is picked. Default: roundRobin.
        balance "balance": OneOf<Balance>(&BALANCES).synonyms(&[
            "algorithm", "lbPolicy", "loadBalancing", "loadBalancer", "balancing", "strategy", "leastConn",
            "ipHash", "sticky", "sessionAffinity"
        ]),
        /// For one attempt. Default: 5s.
        connect_timeout "connectTimeout": PositiveDuration
            .synonyms(&["timeout", "timeoutConnect", "dialTimeout", "connectionTimeout", "proxyConnectTimeout"]),
        /// Sends the client's address first. Default: none.
        proxy_protocol "proxyProtocol": OneOf<Option<ProxyVersion>>(&PROXY_VERSIONS)
            .synonyms(&["sendProxy", "sendProxyV2", "sendProxyProtocol", "proxyProtocolVersion"]),
        /// An active check of each endpoint. {} takes the defaults.
        health_check "healthCheck": Object(&HEALTH_CHECK)
            .synonyms(&["check", "checks", "probe", "readinessProbe", "livenessProbe"]),
        /// Tries a hello at other endpoints if one closes without a byte. Default: true.
        retry_hello "retryHello": Boolean.synonyms(&["proxyNextUpstream", "redispatch", "retries"]),
        /// Endpoints, as written or as resolved, that get no new connection.
        drain "drain": List(&Text, Any).synonyms(&["down", "disabled", "maintenance", "draining"]),
        /// Dials from the client's own address. Default: false.
        transparent "transparent": Boolean.synonyms(&["tproxy", "usesrc", "proxyBind", "preserveClientIP"]),
        /// The endpoints take QUIC at the same port numbers. Default: false.
        quic "quic": Boolean.synonyms(&["http3", "h3", "udp"]),
        /// The backend does without clients' addresses over QUIC, which can't carry proxyProtocol's header.
        quic_without_proxy_protocol "quicWithoutProxyProtocol": Boolean,
        /// The backend refuses a request whose Host isn't its SNI, so guarded and open names may share it.
        checks_host "checksHost": Boolean,
        /// The backend judges clients itself, so any way in may share it with a guarded name.
        checks_client "checksClient": Boolean,
    }

    static HEALTH_CHECK = FieldTable::new("healthCheck");
    struct HealthCheckFields {
        /// Default: tcp.
        protocol "protocol": OneOf<CheckProtocol>(&CHECK_PROTOCOLS),
        /// Default: the endpoint's.
        port "port": Port,
        /// What an http or https check asks for. Default: /.
        path "path": Text.synonyms(&["uri", "url"]),
        /// Text that the first 16 KiB of the body of an http or https check's answer must hold.
        expect "expect": Text.not_null().synonyms(&["expectBody", "expectString", "body", "contains", "match"]),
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
        /// false leaves the backend's PROXY header out of the check. Default: true.
        proxy_protocol "proxyProtocol": Boolean.synonyms(&["checkSendProxy", "sendProxy"]),
        /// Endpoints that fail the check get clients when no other is left. Default: false.
        last_resort "lastResort": Boolean.synonyms(&["failOpen", "panicMode", "panicThreshold"]),
    }
}

pub struct DeploymentConfig {
    pub metadata: Metadata,
    pub backend: Arc<Backend>,
    pub endpoints: Arc<[HostPort]>,
    /// The ports that a destination may name; any, if there are none.
    pub ports: Vec<u16>,
    /// Where each of the backend's endpoints is written.
    pub endpoint_places: SmallVec<[Place; 1]>,
    /// It lists no endpoints, and its name can't be looked up in their place.
    pub lacks_address: bool,
}

impl DeploymentConfig {
    /// With every default.
    pub fn new(metadata: Metadata, endpoints: Vec<Placed<HostPort>>) -> Self {
        let (endpoints, endpoint_places): (Vec<_>, _) =
            endpoints.into_iter().map(|endpoint| (endpoint.value, endpoint.place)).unzip();
        let templates = || endpoints.iter().filter_map(|endpoint| endpoint.host.template());
        let groups = templates().map(Template::highest_group).max();
        let ends_in_group = templates().any(Template::ends_in_group);
        let by_name = groups.map(|groups| {
            let endpoint_ports = endpoints.iter().map(|endpoint| endpoint.port).collect();
            ByName { groups, ends_in_group, endpoint_ports, ..ByName::default() }.into()
        });
        Self {
            backend: Backend { by_name, ..Backend::new(metadata.id.clone()) }.into(),
            metadata,
            endpoints: endpoints.into(),
            ports: Vec::new(),
            endpoint_places,
            lacks_address: false,
        }
    }

    /// From a field that holds endpoints alone.
    pub fn read_endpoints(field: Field<'_>, metadata: Metadata) -> Self {
        Self::new(metadata, field.items().filter_map(|item| item.read_placed(read_endpoint)).collect())
    }

    pub fn names_no_port(&self) -> bool {
        self.ports.is_empty() && self.endpoints.iter().all(|each| each.port.is_none() && each.host.is_on_ip())
    }

    /// What is wrong with its endpoints as templates, with the place and the help for each fault.
    pub fn template_faults(&self) -> Vec<(&Place, String, &'static str)> {
        let mut faults = Vec::new();
        let all = self.endpoints.iter().zip(&self.endpoint_places).filter(|_| self.backend.by_name.is_some());
        for (at, (endpoint, place)) in all.enumerate().take(MAX_TEMPLATES + 1) {
            let (message, help) = match endpoint.host.template() {
                _ if at == MAX_TEMPLATES => (
                    format!("a backend by name has more than the limit of {MAX_TEMPLATES} endpoints"),
                    "give it one name that has all their addresses",
                ),
                None => (
                    format!(
                        "`{}` stands among endpoints that are made from the client's name",
                        endpoint.host
                    ),
                    "give it a DeploymentConfig of its own, and list both as destinations",
                ),
                Some(template) if template.has_group_as_port() && self.ports.is_empty() => (
                    format!("`{template}` lets the client choose the port, and `ports` allows none"),
                    "list those that it may choose, as in `ports: {9093: tls, 9094: tls}`",
                ),
                Some(_) => continue,
            };
            faults.push((place, message, help));
        }
        faults
    }

    pub fn read(map: Map<'_>, metadata: Metadata) -> Self {
        let spec = BackendFields::read(map);
        let is_listed = spec.endpoints.field().is_some();
        let endpoints: Vec<_> = if is_listed {
            spec.endpoints.items().filter_map(|item| item.read_placed(read_endpoint)).collect()
        } else {
            metadata.id.name().parse().into_iter().map(|name| metadata.place.hold(name)).collect()
        };
        let ports = spec.ports.value().unwrap_or_default();
        let hosts = || endpoints.iter().map(|endpoint| &endpoint.value.host);
        let written = LazyCell::new(|| hosts().collect::<HashSet<_>>());
        // A name may resolve to any address.
        let has_name = hosts().any(Host::is_looked_up);
        let templates = || hosts().filter_map(Host::template);
        let is_endpoint = move |entry: &HostPort| {
            let is_given = |template: &Template| match &entry.host {
                Host::Ip(ip) => template.fixed_address().is_none_or(|fixed| *ip == fixed),
                Host::Name(name) => template.may_give(name),
                _ => false,
            };
            (has_name && matches!(entry.host, Host::Ip(_)))
                || written.contains(&entry.host)
                || templates().any(is_given)
        };
        let mut backend = read_backend(map, metadata.id.clone(), is_endpoint);
        backend.default_port = ports.first().copied().unwrap_or(backend.default_port);
        if endpoints.iter().any(|endpoint| !endpoint.value.host.is_on_ip()) {
            refuse_what_needs_ip(&spec, &backend);
        }
        refuse_other_family(&spec, &backend, hosts());
        let lacks_address = !is_listed && endpoints.is_empty();
        let is_whole =
            !is_listed || spec.endpoints.field().is_some_and(|all| all.items().count() == endpoints.len());
        let defaults = Self::new(metadata, endpoints);
        match (&defaults.backend.by_name, spec.reach.field()) {
            (Some(by_name), _) => backend.by_name = Some(read_by_name(&spec, by_name, &ports).into()),
            (None, Some(field)) if is_whole => field.at_key().error(
                "`reach` bounds only endpoints that are made from the client's name, and this backend has none",
                "remove it, or write an endpoint with `$sni` or `$1`",
            ),
            (None, _) => {}
        }
        Self { backend: backend.into(), ports, lacks_address, ..defaults }
    }
}

/// Every field but `endpoints` and `ports`. `is_endpoint` says whether an entry of `drain` can name an endpoint.
pub fn read_backend(map: Map<'_>, id: ObjectId, is_endpoint: impl Fn(&HostPort) -> bool) -> Backend {
    let spec = BackendFields::read(map);
    let drained = |item: Field<'_>| {
        let entry = read_endpoint(item)?;
        if !is_endpoint(&entry) {
            let help = "write an endpoint as `endpoints` has it, or one of its addresses; without a port it means every port";
            return item.refuse("this entry of `drain` names no endpoint", help);
        }
        Some(entry)
    };
    let defaults = Backend::new(id);
    let proxy_protocol = spec.proxy_protocol.value().flatten();
    let backend = Backend {
        connect_timeout: spec.connect_timeout.value().unwrap_or(defaults.connect_timeout),
        balance: spec.balance.value().unwrap_or(defaults.balance),
        proxy_protocol,
        health_check: spec
            .health_check
            .map()
            .map(|check| read_health_check(check, proxy_protocol.is_some()).into()),
        retry_hello: spec.retry_hello.value().unwrap_or(defaults.retry_hello),
        drain: spec.drain.items().filter_map(drained).collect(),
        transparent: spec.transparent.value().unwrap_or(defaults.transparent),
        quic: spec.quic.value().unwrap_or(defaults.quic),
        checks_host: spec.checks_host.value().unwrap_or(defaults.checks_host),
        checks_client: spec.checks_client.value().unwrap_or(defaults.checks_client),
        dns: DnsSettings {
            family: spec.family.value(),
            nameservers: spec
                .nameservers
                .items()
                .filter_map(|it| it.parse("a nameserver", parse_nameserver))
                .collect(),
        },
        ..defaults
    };
    let needs_header =
        spec.quic_without_proxy_protocol.value() != Some(true) && backend.proxy_protocol.is_some();
    if let Some(field) = spec.quic.field().filter(|_| backend.quic && needs_header) {
        field.error(
            "`proxyProtocol` can't be sent over QUIC, so the backend would see the gateway's address for those clients",
            "remove `quic`, or add `quicWithoutProxyProtocol: true` if the backend does without their addresses",
        );
    }
    backend
}

fn read_by_name(spec: &BackendFields<'_>, defaults: &ByName, ports: &[u16]) -> ByName {
    if let Some(field) = spec.health_check.written() {
        field.at_key().error(
            "a backend that is dialled by the client's name has no endpoints to check",
            "remove `healthCheck`; an address that fails is passed over for the name's others",
        );
    }
    let entries =
        || spec.reach.items().filter_map(|item| item.parse("a part of `reach`", str::parse)).collect();
    let reach = spec.reach.field().map_or_else(Reach::default, |_| Reach(entries()));
    ByName { reach, ports: ports.into(), ..defaults.clone() }
}

fn refuse_other_family<'a>(
    spec: &BackendFields<'_>,
    backend: &Backend,
    mut hosts: impl Iterator<Item = &'a Host>,
) {
    let is_other = |host: &&Host| match host {
        Host::Ip(ip) => !backend.dns.takes(*ip),
        Host::Scoped(scoped) => !backend.dns.takes(scoped.ip.into()),
        _ => false,
    };
    if let Some((field, host)) = spec.family.field().and_then(|field| Some((field, hosts.find(is_other)?))) {
        field.error(
            format!("the endpoint `{host}` is of the other family"),
            "remove that endpoint, or `family`",
        );
    }
}

/// For a backend with a Unix socket among its endpoints.
fn refuse_what_needs_ip(spec: &BackendFields<'_>, backend: &Backend) {
    let has_check_port = backend.health_check.as_ref().is_some_and(|check| check.port.is_some());
    for (what, field) in [
        ("`transparent`", spec.transparent.field().filter(|_| backend.transparent)),
        ("`quic`", spec.quic.field().filter(|_| backend.quic)),
        ("a check's `port`", spec.health_check.field().filter(|_| has_check_port)),
    ] {
        let Some(field) = field else { continue };
        field.error(
            format!("{what} can't apply to a Unix socket"),
            "remove it, or list only IP addresses and names",
        );
    }
}

fn read_endpoint(field: Field<'_>) -> Option<HostPort> {
    field.parse("an endpoint", HostPort::parse_endpoint)
}

fn read_path(field: Field<'_>) -> Option<Box<str>> {
    let is_path = |path: &str| path.parse::<PathAndQuery>().is_ok_and(|parsed| parsed == path);
    match field.text()?.trim() {
        path if path.starts_with('/') && is_path(path) => Some(path.into()),
        _ => field.invalid("a path", "write it as in `/readyz`, without a host, a space or a `#`"),
    }
}

fn read_expected(field: Field<'_>) -> Option<Box<str>> {
    match field.text()? {
        text if (1..=MAX_EXPECTED).contains(&text.len()) => Some(text.into()),
        _ => {
            field.refuse("`expect` must have from 1 byte to 16 KiB", "write a short text that the body holds")
        }
    }
}

/// `has_header` says whether the backend has a `proxyProtocol`.
fn read_health_check(map: Map<'_>, has_header: bool) -> HealthCheck {
    let fields = HealthCheckFields::read(map);
    let protocol =
        if fields.protocol.field().is_some() { fields.protocol.value() } else { Some(CheckProtocol::Tcp) };
    let server_name = fields.server_name.field();
    for (field, what) in [
        (fields.path.field(), "asks for a `path`"),
        (fields.expect.field(), "has a body to `expect` text in"),
    ] {
        if let (Some(CheckProtocol::Tcp | CheckProtocol::Tls), Some(field)) = (protocol, field) {
            let help = "set `protocol` to one of those, or remove it";
            field.at_key().error(format!("only an `http` or `https` check {what}"), help);
        }
    }
    if let (Some(CheckProtocol::Tcp), Some(field)) = (protocol, server_name) {
        field.at_key().warn("a `tcp` check sends no `serverName`", "add `protocol: tls`, or remove it");
    }
    let interval = fields.interval.value().unwrap_or(Duration::from_secs(5));
    if let (true, Some(field)) = (interval < SHORTEST_INTERVAL, fields.interval.field()) {
        field.warn("an `interval` under 50ms counts as 50ms", "write `50ms` or more");
    }
    let sends_header = fields.proxy_protocol.value();
    if let (Some(true), false, Some(field)) = (sends_header, has_header, fields.proxy_protocol.field()) {
        field.error(
            "a check sends the backend's PROXY header, and this backend has none",
            "add `proxyProtocol: v1` or `v2` beside `healthCheck`, or remove this field",
        );
    }
    HealthCheck {
        protocol: protocol.unwrap_or(CheckProtocol::Tcp),
        port: fields.port.value(),
        path: fields.path.field().and_then(read_path).unwrap_or("/".into()),
        expect: fields.expect.field().and_then(read_expected),
        server_name: server_name.and_then(|field| field.parse("a host name", Hostname::parse)),
        interval: interval.max(SHORTEST_INTERVAL),
        timeout: fields.timeout.value().unwrap_or(Duration::from_secs(2)),
        healthy_threshold: fields.healthy_threshold.value().unwrap_or(2),
        unhealthy_threshold: fields.unhealthy_threshold.value().unwrap_or(3),
        proxy_protocol: sends_header.unwrap_or(true),
        last_resort: fields.last_resort.value().unwrap_or(false),
    }
}

//! Backends, and the rules' ways to them.

use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::address::{Host, HostPort, Target};
use super::hostname::Hostname;
use super::id::ObjectId;
use super::reach::Reach;
use super::template::{AskedName, ExpansionError, Template};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Destination {
    pub backend: Arc<Backend>,
    /// Replaces the ports of the backend's endpoints.
    pub port: Option<u16>,
    /// Takes plain HTTP to the same hosts at this port. Their health and their drain are those of the TLS port.
    pub http_port: Option<u16>,
    pub weight: u32,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Primary,
    /// It gets connections only while no primary has an endpoint that works.
    Standby,
    /// It gets no new connection.
    Drained,
}

impl Destination {
    pub fn new(backend: Arc<Backend>, port: Option<u16>, weight: u32) -> Self {
        Self { backend, port, http_port: None, weight, role: Role::Primary }
    }

    /// Where it dials, given its backend's endpoints.
    pub fn targets(&self, endpoints: &[HostPort]) -> impl Iterator<Item = Target> {
        endpoints.iter().map(|endpoint| {
            let has_group = endpoint.host.template().is_some_and(Template::has_group_as_port);
            let default = if has_group { 0 } else { self.backend.default_port };
            Target::new(endpoint.host.clone(), self.port.or(endpoint.port).unwrap_or(default))
        })
    }

    /// Every port that it may dial for a client's name. It is empty for a declared backend.
    pub fn ports_by_name(&self) -> Vec<u16> {
        let Some(by_name) = &self.backend.by_name else { return Vec::new() };
        let ports_of = |written: &Option<u16>| match self.port.or(*written) {
            Some(port) => vec![port],
            None => [&by_name.ports[..], &[self.backend.default_port]].concat(),
        };
        by_name.endpoint_ports.iter().flat_map(ports_of).collect()
    }

    /// Where a backend by name dials for this client. It is empty for any other backend.
    pub fn targets_for(
        &self,
        endpoints: &[HostPort],
        asked: &AskedName<'_>,
    ) -> Result<Vec<Target>, ExpansionError> {
        let Some(by_name) = &self.backend.by_name else { return Ok(Vec::new()) };
        let templates =
            endpoints.iter().filter_map(|endpoint| Some((endpoint.host.template()?, endpoint.port)));
        let expand = |(template, written): (&Template, Option<u16>)| {
            let name = template.host_for(asked)?;
            let host = template.fixed_address().map_or(Host::Name(name.into()), |ip| Host::Ip(ip.into()));
            let port = match self.port.or(written) {
                Some(port) => port,
                None => template.port_for(asked, &by_name.ports)?.unwrap_or(self.backend.default_port),
            };
            Ok(Target::new(host, port))
        };
        templates.map(expand).collect()
    }
}

/// The endpoints of each backend. They are kept apart from the routes, because they change without a new table.
///
/// A backend with none is broken: it keeps its share of connections, and refuses them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Endpoints {
    dialled: HashMap<ObjectId, Arc<[HostPort]>>,
    /// For a Service, every address that leads to its Pods, dialled or not. A dial by name is judged against these too.
    pub aliases: HashMap<ObjectId, Arc<[SocketAddr]>>,
}

impl Endpoints {
    pub fn of(&self, backend: &ObjectId) -> Arc<[HostPort]> {
        self.dialled.get(backend).cloned().unwrap_or_default()
    }

    #[cfg(feature = "kubernetes")]
    pub fn insert(&mut self, backend: ObjectId, endpoints: Arc<[HostPort]>) {
        self.dialled.insert(backend, endpoints);
    }

    #[cfg(feature = "kubernetes")]
    pub fn extend(&mut self, others: Self) {
        self.dialled.extend(others.dialled);
        self.aliases.extend(others.aliases);
    }
}

impl FromIterator<(ObjectId, Arc<[HostPort]>)> for Endpoints {
    fn from_iter<I: IntoIterator<Item = (ObjectId, Arc<[HostPort]>)>>(backends: I) -> Self {
        Self { dialled: backends.into_iter().collect(), aliases: HashMap::default() }
    }
}

/// How a backend's endpoints are dialled, balanced and checked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backend {
    pub id: ObjectId,
    /// What logs, metrics and `/status` call the backend.
    pub label: Arc<str>,
    /// For endpoints without a port. That of a Service is its `targetPort`, or 0 where that is a name.
    pub default_port: u16,
    pub connect_timeout: Duration,
    pub balance: Balance,
    pub proxy_protocol: Option<ProxyVersion>,
    pub health_check: Option<Box<HealthCheck>>,
    /// Whether a hello that an endpoint closes on is tried at others.
    pub retry_hello: bool,
    /// Endpoints that get no new connection, as written or as resolved.
    pub drain: DrainList,
    /// Whether it is dialled from the client's own address.
    pub transparent: bool,
    /// Whether its endpoints take QUIC at the same port numbers.
    pub quic: bool,
    /// It refuses a request whose Host isn't the SNI of its connection.
    pub checks_host: bool,
    /// It judges clients itself, so it needs no guard of ours.
    pub checks_client: bool,
    pub dns: DnsSettings,
    /// Set if its endpoints are made from each client's name. Then all of them are.
    pub by_name: Option<Box<ByName>>,
}

/// How a backend's names are looked up.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct DnsSettings {
    /// `None` is both.
    pub family: Option<Family>,
    /// They replace the gateway's, if there are any.
    pub nameservers: Box<[SocketAddr]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Family {
    Ipv4,
    Ipv6,
}

impl DnsSettings {
    pub fn takes(&self, ip: IpAddr) -> bool {
        self.family.is_none_or(|family| (family == Family::Ipv4) == ip.to_canonical().is_ipv4())
    }
}

/// What bounds the choice that a client makes by its name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ByName {
    pub reach: Reach,
    /// The ports that a group may give.
    pub ports: Vec<u16>,
    /// The port of each endpoint, or `None` where it has a group or no port.
    pub endpoint_ports: Vec<Option<u16>>,
    /// The highest group that an endpoint has, or zero.
    pub groups: usize,
    /// An endpoint's host ends in a group, so the client chooses its domain whatever the rule matches.
    pub ends_in_group: bool,
}

impl Backend {
    pub fn new(id: ObjectId) -> Self {
        Self {
            label: id.full_name().clone(),
            id,
            default_port: 443,
            connect_timeout: Duration::from_secs(5),
            balance: Balance::RoundRobin,
            proxy_protocol: None,
            health_check: None,
            retry_hello: true,
            drain: DrainList::default(),
            transparent: false,
            quic: false,
            checks_host: false,
            checks_client: false,
            dns: DnsSettings::default(),
            by_name: None,
        }
    }

    /// Whether `drain` names the endpoint that is written as `written`, and is dialled at `port` of `resolved`.
    pub fn drains(&self, written: &HostPort, resolved: Option<IpAddr>, port: u16) -> bool {
        let has =
            |host: &Host| [None, Some(port), written.port].into_iter().any(|port| self.drain.has(host, port));
        has(&written.host) || resolved.is_some_and(|ip| has(&Host::Ip(ip)))
    }
}

/// The entries of a `drain`. They are sorted, since each endpoint is looked for among them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DrainList(Box<[HostPort]>);

impl DrainList {
    fn has(&self, host: &Host, port: Option<u16>) -> bool {
        self.binary_search_by(|entry| (&entry.host, entry.port).cmp(&(host, port))).is_ok()
    }
}

impl FromIterator<HostPort> for DrainList {
    fn from_iter<I: IntoIterator<Item = HostPort>>(entries: I) -> Self {
        let mut entries = Box::<[_]>::from_iter(entries);
        entries.sort_unstable();
        Self(entries)
    }
}

impl Deref for DrainList {
    type Target = [HostPort];

    fn deref(&self) -> &[HostPort] {
        &self.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CheckProtocol {
    Tcp,
    Tls,
    Http,
    Https,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HealthCheck {
    pub protocol: CheckProtocol,
    /// Replaces the endpoint's.
    pub port: Option<u16>,
    /// What an HTTP check asks for.
    pub path: Box<str>,
    /// What the body of its answer has to hold.
    pub expect: Option<Box<str>>,
    pub server_name: Option<Hostname>,
    pub interval: Duration,
    pub timeout: Duration,
    pub healthy_threshold: u32,
    pub unhealthy_threshold: u32,
    /// Whether the check starts with the backend's PROXY header, if the backend has one.
    pub proxy_protocol: bool,
    /// Whether an endpoint that fails the check still gets clients when no other is left.
    pub last_resort: bool,
}

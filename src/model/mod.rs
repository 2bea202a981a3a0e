//! The plain model that every source of configuration lowers its objects to.
//!
//! Nothing here can be wrong any more: references are resolved, defaults are filled in, and
//! weights are final.

mod domain;

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;

pub use self::domain::{Domain, Enforcement, Mapping, ObjectName, Owner, Strategy, parse_fqdn};
use crate::address::{HostPort, ListenAddr, Target};
use crate::hostname::{Hostname, NamePattern};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Model {
    pub ingresses: Vec<Ingress>,
    /// In the order that breaks ties: of two equally specific routes, the earlier wins.
    pub routes: Vec<Route>,
    /// As sources give them. Settling their claims turns them into routes and mappings.
    pub domains: Vec<Domain>,
    pub mappings: Vec<Mapping>,
}

impl Model {
    pub fn listen_addrs(&self) -> Vec<ListenAddr> {
        self.ingresses.iter().flat_map(|ingress| ingress.listen.iter().copied()).collect()
    }

    pub fn destinations(&self) -> impl Iterator<Item = &Destination> {
        self.routes.iter().flat_map(|route| &route.rules).flat_map(|rule| &rule.destinations)
    }
}

/// Names an object for people, and tells it from others across reloads.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Identity {
    /// The full name, as logs and metrics show it.
    pub name: Arc<str>,
    /// Tells apart objects whose full names read the same, such as those of two kinds.
    pub variant: u8,
}

impl Identity {
    pub fn named(name: &str) -> Self {
        Self { name: name.into(), variant: 0 }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ingress {
    pub id: Identity,
    pub listen: Vec<ListenAddr>,
    pub hello_timeout: Duration,
    /// For rules that set none. Zero is never.
    pub idle_timeout: Duration,
    pub on_no_match: OnNoMatch,
    /// `None` admits everyone.
    pub allow: Option<Networks>,
    pub deny: Networks,
    /// Peers that must send a PROXY header, and are believed.
    pub proxy_peers: Networks,
    pub max_connections: Option<usize>,
    pub max_connections_per_client: Option<usize>,
    pub postgres: bool,
    /// Names that no less specific route may take, even where no route has them: a Gateway's listeners.
    pub fences: HashSet<NamePattern>,
}

impl Ingress {
    pub fn public(id: Identity, listen: Vec<ListenAddr>) -> Self {
        Self {
            id,
            listen,
            hello_timeout: Duration::from_secs(10),
            idle_timeout: Duration::from_secs(3600),
            on_no_match: OnNoMatch::Alert,
            allow: None,
            deny: Networks::default(),
            proxy_peers: Networks::default(),
            max_connections: None,
            max_connections_per_client: None,
            postgres: false,
            fences: HashSet::new(),
        }
    }

    pub fn admits(&self, client: IpAddr) -> bool {
        !self.deny.contains(client) && self.allow.as_ref().is_none_or(|allow| allow.contains(client))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnNoMatch {
    Alert,
    Close,
}

/// A set of networks, merged and sorted so that a long list costs a binary search.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Networks(Vec<IpNet>);

impl Networks {
    pub fn new(networks: Vec<IpNet>) -> Self {
        let mut merged = IpNet::aggregate(&networks);
        merged.sort();
        Self(merged)
    }

    /// Loopback, RFC 1918 and unique local addresses.
    pub fn private() -> Self {
        let ranges = ["127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "::1/128", "fc00::/7"];
        Self::new(ranges.iter().filter_map(|range| range.parse().ok()).collect())
    }

    pub fn contains(&self, ip: IpAddr) -> bool {
        let after = self.0.partition_point(|network| network.network() <= ip);
        self.0[..after].last().is_some_and(|network| network.contains(&ip))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub id: Identity,
    pub namespace: Arc<str>,
    /// Its place in [`Model::ingresses`].
    pub ingress: usize,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    /// The rule holds if any of these does.
    pub matches: Vec<Match>,
    pub destinations: Vec<Destination>,
    /// Zero is never.
    pub idle_timeout: Duration,
}

impl Rule {
    /// Whether it holds for the host, with some ALPN id or other.
    pub fn names(&self, host: &Hostname) -> bool {
        self.matches.iter().flat_map(|condition| &condition.names).any(|pattern| pattern.matches(Some(host)))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Match {
    pub names: Vec<NamePattern>,
    /// The client must offer one of these, unless there are none.
    pub alpn: Vec<Arc<str>>,
}

impl Match {
    /// In words, for one of its names.
    pub fn describe(&self, name: &NamePattern) -> String {
        if self.alpn.is_empty() {
            name.to_string()
        } else {
            format!("{name} with ALPN {}", self.alpn.join(" or "))
        }
    }
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn private_networks_end_at_their_borders() {
        let private = Networks::private();
        for ip in ["127.9.9.9", "10.0.0.0", "172.31.255.255", "192.168.1.1", "::1", "fd12::1"] {
            assert!(private.contains(ip.parse().unwrap()), "{ip}");
        }
        for ip in
            ["9.255.255.255", "11.0.0.0", "172.32.0.0", "203.0.113.1", "::", "::2", "2001:db8::1", "fe80::1"]
        {
            assert!(!private.contains(ip.parse().unwrap()), "{ip}");
        }
    }
}

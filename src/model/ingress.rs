//! Listeners, and whom they admit.

use std::collections::HashSet;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;

use super::address::ListenAddr;
use super::hostname::NamePattern;
use super::id::ObjectId;

#[derive(Clone, Debug, PartialEq)]
pub struct Ingress {
    pub id: ObjectId,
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
    pub fn public(id: ObjectId, listen: Vec<ListenAddr>) -> Self {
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

    /// Whether some clients may not use it. A private ingress always has an `allow`.
    pub fn is_restricted(&self) -> bool {
        self.allow.is_some() || self.deny != Networks::default()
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

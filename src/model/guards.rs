//! Which clients may connect, and how much. An ingress has these, and so may a rule.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;


/// A list may have thousands, and is shown to people.
const NETWORKS_SHOWN: usize = 20;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]

pub struct Guards {
    /// `None` admits everyone.
    pub allow: Option<Networks>,
    pub deny: Networks,
    pub max_connections: Option<usize>,
    pub max_connections_per_client: Option<usize>,
    /// New connections a second.
    pub max_rate_per_client: Option<u32>,
}

impl Guards {
    /// Guards that admit nobody.
    pub fn closed() -> Self {
        Self { allow: Some(Networks::default()), ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The guards as a rule holds them, which takes no memory where there are none.
    pub fn shared(self) -> Option<Arc<Self>> {
        (!self.is_empty()).then(|| self.into())
    }

    /// Whether some clients may never connect.
    pub fn is_restricted(&self) -> bool {
        self.allow.is_some() || !self.deny.is_empty()
    }

    /// Admits only those whom `other` admits too.
    pub fn restricted_by(self, other: &Self) -> Self {
        let allow = match (self.allow, &other.allow) {
            (Some(own), Some(other)) => Some(own.intersection(other)),
            (own, other) => own.or(other.clone()),
        };
        Self { allow, deny: Networks::new([self.deny.0, other.deny.0.clone()].concat()), ..self }
    }

    pub fn admits(&self, client: IpAddr) -> bool {
        !self.deny.contains(client) && self.allow.as_ref().is_none_or(|allow| allow.contains(client))
    }
}

impl fmt::Display for Guards {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fields = [
            self.allow.as_ref().map(|allow| format!("allow {allow}")),
            (!self.deny.is_empty()).then(|| format!("deny {}", self.deny)),
            self.max_connections.map(|limit| format!("maxConnections {limit}")),
            self.max_connections_per_client.map(|limit| format!("maxConnectionsPerClient {limit}")),
            self.max_rate_per_client.map(|limit| format!("maxRatePerClient {limit}")),
        ];
        let fields: Vec<_> = fields.into_iter().flatten().collect();
        if fields.is_empty() { f.write_str("none") } else { f.write_str(&fields.join("; ")) }
    }
}

/// A set of networks, merged and sorted so that a long list costs a binary search.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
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

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn as_slice(&self) -> &[IpNet] {
        &self.0
    }

    /// Two networks that overlap lie one within the other.
    fn intersection(&self, other: &Self) -> Self {
        let within = |inner: &Self, outer: &Self| -> Vec<IpNet> {
            inner
                .0
                .iter()
                .filter(|inner| outer.0.iter().any(|outer| outer.contains(*inner)))
                .copied()
                .collect()
        };
        Self::new([within(self, other), within(other, self)].concat())
    }

    /// The first few, and then how many more there are.
    fn abridged(&self) -> Vec<String> {
        let more = self.0.get(NETWORKS_SHOWN..).filter(|rest| !rest.is_empty());
        let shown = self.0.iter().take(NETWORKS_SHOWN).map(IpNet::to_string);
        shown.chain(more.map(|rest| format!("and {} more", rest.len()))).collect()
    }

    pub fn contains(&self, ip: IpAddr) -> bool {
        let after = self.0.partition_point(|network| network.network() <= ip);
        self.0[..after].last().is_some_and(|network| network.contains(&ip))
    }
}

impl fmt::Display for Networks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.abridged().join(", "))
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

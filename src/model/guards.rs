//! Guards: which clients may connect, and how much. An ingress has them, and so may a rule.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::nat64;
use super::rate::Rate;

/// A list may have thousands, and is shown to people.
const NETWORKS_SHOWN: usize = 20;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Guards {
    /// `None` admits everyone.
    pub allow: Option<Networks>,
    pub deny: Networks,
    pub max_connections: Option<usize>,
    pub max_connections_per_client: Option<usize>,
    pub max_rate_per_client: Option<Rate>,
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

    /// A client behind NAT64 is matched by both of its addresses.
    pub fn admits(&self, client: IpAddr) -> bool {
        let own = nat64::untranslated(client);
        let is_denied = self.deny.contains(client) || (own != client && self.deny.contains(own));
        !is_denied && self.allow.as_ref().is_none_or(|allow| allow.allows(client))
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

    /// The `allow` list that admits the clients whom both lists admit.
    fn intersection(&self, other: &Self) -> Self {
        // Two networks that overlap lie one within the other.
        let within = |inner: &Self, outer: &Self| -> Vec<IpNet> {
            let is_within = |inner: &IpNet| outer.0.iter().any(|outer| outer.contains(inner));
            inner.0.iter().copied().filter(is_within).collect()
        };
        let shared = |one: &Self, other: &Self| [within(one, other), within(other, one)].concat();
        // One list may admit a client behind NAT64 by its IPv4 address, and the other by its IPv6 one.
        let across = |one: &Self, other: &Self| shared(&one.allowed_by_nat64(), other);
        Self::new([shared(self, other), across(self, other), across(other, self)].concat())
    }

    /// The addresses under NAT64's prefix that the IPv4 networks of an `allow` list admit.
    pub(super) fn allowed_by_nat64(&self) -> Self {
        Self(self.0.iter().copied().flat_map(nat64::translated_public).collect())
    }

    /// The addresses under NAT64's prefix that the IPv4 networks of a `deny` list refuse.
    pub(super) fn denied_by_nat64(&self) -> Self {
        Self(self.0.iter().copied().filter_map(nat64::translated).collect())
    }

    /// The first few, and then how many more there are.
    fn abridged(&self) -> Vec<String> {
        let more = self.0.get(NETWORKS_SHOWN..).filter(|rest| !rest.is_empty());
        let shown = self.0.iter().take(NETWORKS_SHOWN).map(IpNet::to_string);
        shown.chain(more.map(|rest| format!("and {} more", rest.len()))).collect()
    }

    /// Whether an `allow` or a `client` with these networks takes the client. Behind NAT64, only a public IPv4 address
    /// counts, so that nobody passes for an insider by writing a private one under the prefix.
    pub fn allows(&self, client: IpAddr) -> bool {
        self.contains(client) || nat64::public_ipv4(client).is_some_and(|ip| self.contains(ip))
    }

    /// Whether all of `other` lies within these networks.
    pub fn covers(&self, other: &Self) -> bool {
        other.0.iter().all(|inner| {
            let after = self.0.partition_point(|network| network.network() <= inner.network());
            self.0[..after].last().is_some_and(|network| network.contains(inner))
        })
    }

    /// Takes the address as it is, so an IPv4 network holds no client behind NAT64.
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

impl Serialize for Networks {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(IpNet::to_string))
    }
}

impl<'de> Deserialize<'de> for Networks {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let texts = Vec::<String>::deserialize(deserializer)?;
        texts
            .iter()
            .map(|text| text.parse())
            .collect::<Result<_, _>>()
            .map(Self::new)
            .map_err(D::Error::custom)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum NetworkError {
    #[error("write an IP address or a CIDR, as in 192.0.2.7, 10.0.0.0/8 or 2001:db8::/32")]
    Invalid,
    #[error("it means all of {}; write that, or {} for the one address", .0.trunc(), .0.addr())]
    HostBits(IpNet),
}

/// Reads a network as people type it.
pub fn parse_network(text: &str) -> Result<IpNet, NetworkError> {
    let text = text.trim();
    let network = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    let network = network.map_err(|_| NetworkError::Invalid)?;
    if network != network.trunc() {
        return Err(NetworkError::HostBits(network));
    }
    // Peers are unmapped before they are judged, so a mapped network has to be too.
    match (network.addr().to_canonical(), network.prefix_len().checked_sub(96)) {
        (ip @ IpAddr::V4(_), Some(prefix)) => IpNet::new(ip, prefix).map_err(|_| NetworkError::Invalid),
        _ => Ok(network),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ClientSet;
    use rand::rngs::StdRng;
    use rand::seq::IndexedRandom;
    use rand::{RngExt, SeedableRng};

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

    const NETWORKS: [&str; 11] = [
        "0.0.0.0/0",
        "0.0.0.0/1",
        "128.0.0.0/1",
        "10.0.0.0/8",
        "10.0.0.0/9",
        "255.255.255.255/32",
        "::/0",
        "::/128",
        "64:ff9b::/96",
        "64:ff9b::a00:0/105",
        "64:ff9b::8000:0/97",
    ];
    /// One in each part that those networks cut the addresses into.
    const CLIENTS: [&str; 14] = [
        "9.0.0.1",
        "10.0.0.1",
        "10.200.0.1",
        "200.0.0.1",
        "255.255.255.255",
        "::",
        "::1",
        "64:ff9b::9.0.0.1",
        "64:ff9b::10.0.0.1",
        "64:ff9b::10.200.0.1",
        "64:ff9b::127.0.0.1",
        "64:ff9b::200.0.0.1",
        "64:ff9b::192.168.0.1",
        "64:ff9b::255.255.255.255",
    ];

    #[test]
    fn a_client_behind_nat64_is_matched_by_both_addresses_and_is_no_insider() {
        let list = |text: &str| Networks::new(vec![text.parse().unwrap()]);
        for (network, client, is_allowed, is_denied) in [
            ("198.51.100.0/24", "64:ff9b::198.51.100.7", true, true),
            ("198.51.100.0/24", "64:ff9b::203.0.113.8", false, false),
            ("198.51.100.0/24", "64:ff9b:1::198.51.100.7", false, false),
            ("64:ff9b::/96", "64:ff9b::198.51.100.7", true, true),
            ("64:ff9b::/96", "198.51.100.7", false, false),
            ("::/0", "64:ff9b::198.51.100.7", true, true),
            ("10.0.0.0/8", "64:ff9b::10.0.0.1", false, true),
            ("0.0.0.0/0", "64:ff9b::127.0.0.1", false, true),
        ] {
            let allowing = Guards { allow: Some(list(network)), ..Guards::default() };
            let denying = Guards { deny: list(network), ..Guards::default() };
            let ip = client.parse().unwrap();
            assert_eq!(
                [allowing.admits(ip), !denying.admits(ip)],
                [is_allowed, is_denied],
                "{network} {client}"
            );
        }
    }

    #[test]
    fn sets_compare_as_their_guards_judge() {
        let rng = &mut StdRng::seed_from_u64(1);
        let networks = |rng: &mut StdRng, most| {
            let count = rng.random_range(0..=most);
            Networks::new(NETWORKS.sample(rng, count).map(|text| text.parse().unwrap()).collect())
        };
        for _ in 0..2000 {
            let [a, b, c] = [(); 3].map(|()| Guards {
                allow: rng.random_bool(0.7).then(|| networks(rng, 3)),
                deny: networks(rng, 1),
                ..Guards::default()
            });
            let is_outside = |client| a.admits(client) && !b.admits(client) && !c.admits(client);
            let others = ClientSet::admitted_by([&b]).union(&ClientSet::admitted_by([&c]));
            let found = ClientSet::admitted_by([&a]).first_outside(&others);
            assert_eq!(found.is_some(), CLIENTS.iter().any(|client| is_outside(client.parse().unwrap())));
            assert!(found.is_none_or(is_outside), "{a} / {b} / {c}");
            let both = a.clone().restricted_by(&b);
            assert_eq!(ClientSet::admitted_by([&both]), ClientSet::admitted_by([&a, &b]), "{a} / {b}");
        }
    }
}

//! Sets of client addresses, for asking whether one set of guards lets in somebody whom another keeps out.

use std::net::IpAddr;

use ipnet::IpNet;

use super::guards::{Guards, Networks};

/// An address as a number. IPv4 sorts first.
type Point = (bool, u128);

/// Sorted ranges, first and last address, of which no two touch. So equal sets are equal values.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ClientSet(Vec<(Point, Point)>);

impl ClientSet {
    pub fn everyone() -> Self {
        Self(vec![((false, 0), (false, u32::MAX.into())), ((true, 0), (true, u128::MAX))])
    }

    /// Those whom the `allow` and `deny` of all these guards admit.
    pub fn admitted_by<'a>(guards: impl IntoIterator<Item = &'a Guards>) -> Self {
        guards.into_iter().fold(Self::everyone(), |clients, Guards { allow, deny, .. }| {
            let refused = allow.as_ref().map(|allow| Self::everyone().without(&Self::of(allow)));
            clients.without(&refused.unwrap_or_default()).without(&Self::of(deny))
        })
    }

    pub fn union(&self, other: &Self) -> Self {
        Self::merged([&self.0[..], &other.0].concat())
    }

    /// A client that is in this set and not in `other`, if there is any.
    pub fn first_outside(&self, other: &Self) -> Option<IpAddr> {
        let &((is_ipv6, number), _) = self.without(other).0.first()?;
        Some(if is_ipv6 { IpAddr::V6(number.into()) } else { IpAddr::V4((number as u32).into()) })
    }

    fn of(networks: &Networks) -> Self {
        let point = |ip| match ip {
            IpAddr::V4(ip) => (false, ip.to_bits().into()),
            IpAddr::V6(ip) => (true, ip.to_bits()),
        };
        let range = |network: &IpNet| (point(network.network()), point(network.broadcast()));
        Self::merged(networks.as_slice().iter().map(range).collect())
    }

    fn merged(mut ranges: Vec<(Point, Point)>) -> Self {
        ranges.sort_unstable();
        ranges.dedup_by(|(first, last), (_, end)| {
            let touches = *first <= (end.0, end.1.saturating_add(1));
            if touches {
                *end = *last.max(end);
            }
            touches
        });
        Self(ranges)
    }

    pub fn without(&self, other: &Self) -> Self {
        let mut left = Vec::new();
        for &(first, last) in &self.0 {
            let overlapping = other.0[other.0.partition_point(|(_, end)| *end < first)..].iter();
            let mut rest = Some(first);
            for &(start, end) in overlapping.take_while(|(start, _)| *start <= last) {
                left.extend(rest.filter(|from| *from < start).map(|from| (from, (start.0, start.1 - 1))));
                rest = (end < last).then(|| (end.0, end.1 + 1));
            }
            left.extend(rest.map(|from| (from, last)));
        }
        Self(left)
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::seq::IndexedRandom;
    use rand::{RngExt, SeedableRng};

    use super::*;

    const NETWORKS: [&str; 8] = [
        "0.0.0.0/0",
        "0.0.0.0/1",
        "128.0.0.0/1",
        "10.0.0.0/8",
        "10.0.0.0/9",
        "255.255.255.255/32",
        "::/0",
        "::/128",
    ];
    /// One in each part that those networks cut the addresses into.
    const CLIENTS: [&str; 7] =
        ["9.0.0.1", "10.0.0.1", "10.200.0.1", "200.0.0.1", "255.255.255.255", "::", "::1"];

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
        }
    }
}

//! Sets of clients, for asking who can reach what.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use ipnet::IpNet;

use super::guards::{Guards, Networks};

/// An address as a number. IPv4 sorts first.
type Point = (bool, u128);

/// Client addresses, for asking whether one set of guards lets in somebody whom another keeps out.
///
/// It holds sorted ranges, first and last address, of which no two touch. So equal sets are equal values.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ClientSet(Vec<(Point, Point)>);

impl ClientSet {
    pub fn everyone() -> Self {
        Self(vec![((false, 0), (false, u32::MAX.into())), ((true, 0), (true, u128::MAX))])
    }

    /// The clients whom the `allow` and `deny` of all these guards admit.
    pub fn admitted_by<'a>(guards: impl IntoIterator<Item = &'a Guards>) -> Self {
        guards.into_iter().fold(Self::everyone(), |clients, Guards { allow, deny, .. }| {
            let refused = allow.as_ref().map(|allow| Self::everyone().without(&Self::allowed_by(allow)));
            let denied = Self::of(deny).union(&Self::of(&deny.denied_by_nat64()));
            clients.without(&refused.unwrap_or_default()).without(&denied)
        })
    }

    /// The clients that an `allow` or a `client` with these networks takes.
    pub fn allowed_by(networks: &Networks) -> Self {
        Self::of(networks).union(&Self::of(&networks.allowed_by_nat64()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, client: IpAddr) -> bool {
        let client = point(client);
        self.0
            .get(self.0.partition_point(|(_, last)| *last < client))
            .is_some_and(|(first, _)| *first <= client)
    }

    pub fn intersection(&self, other: &Self) -> Self {
        self.without(&self.without(other))
    }

    pub fn union(&self, other: &Self) -> Self {
        Self::merged([&self.0[..], &other.0].concat())
    }

    /// A client that is in this set and not in `other`, if there is any.
    pub fn first_outside(&self, other: &Self) -> Option<IpAddr> {
        self.without(other).first()
    }

    pub fn first(&self) -> Option<IpAddr> {
        self.ranges().next().map(|(first, _)| first)
    }

    /// The first and the last address of each range, in ascending order.
    pub fn ranges(&self) -> impl ExactSizeIterator<Item = (IpAddr, IpAddr)> {
        let address = |(is_ipv6, number): Point| {
            if is_ipv6 { IpAddr::V6(number.into()) } else { IpAddr::V4((number as u32).into()) }
        };
        self.0.iter().map(move |&(first, last)| (address(first), address(last)))
    }

    /// The very addresses of these networks.
    pub fn of(networks: &Networks) -> Self {
        let range = |network: &IpNet| (point(network.network()), point(network.broadcast()));
        Self::merged(networks.as_slice().iter().map(range).collect())
    }

    /// Splits all clients into classes, whose members lie in the same ones of `sets`. Each comes with the places of those.
    fn classes(sets: &[Self]) -> BTreeMap<Vec<usize>, Self> {
        let after = |(is_ipv6, number): Point| match is_ipv6 {
            false if number == u32::MAX.into() => None,
            _ => Some((is_ipv6, number.checked_add(1)?)),
        };
        let ranges = sets.iter().flat_map(|set| &set.0);
        let cuts = ranges.flat_map(|&(first, last)| [Some(first), after(last)]).flatten();
        let mut cuts: Vec<_> = cuts.chain([(false, 0), (true, 0)]).collect();
        cuts.sort_unstable();
        cuts.dedup();

        let mut holders = vec![Vec::new(); cuts.len()];
        for (at, set) in sets.iter().enumerate() {
            for (first, last) in &set.0 {
                let within = cuts.partition_point(|cut| cut < first)..cuts.partition_point(|cut| cut <= last);
                holders[within].iter_mut().for_each(|holders| holders.push(at));
            }
        }
        let mut classes = BTreeMap::<_, Self>::new();
        for (at, holders) in holders.into_iter().enumerate() {
            let (is_ipv6, _) = cuts[at];
            let end_of_family = if is_ipv6 { u128::MAX } else { u32::MAX.into() };
            let last =
                cuts.get(at + 1).filter(|next| next.0 == is_ipv6).map_or(end_of_family, |next| next.1 - 1);
            classes.entry(holders).or_default().0.push((cuts[at], (is_ipv6, last)));
        }
        classes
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

fn point(ip: IpAddr) -> Point {
    match ip {
        IpAddr::V4(ip) => (false, ip.to_bits().into()),
        IpAddr::V6(ip) => (true, ip.to_bits()),
    }
}

/// Clients that the `client` conditions of a name can't tell apart.
pub struct ClientClass {
    pub clients: ClientSet,
    /// One of them, or `None` for the clients that no condition takes.
    pub example: Option<IpAddr>,
}

/// Remembers its answers, since many names meet the same conditions, and those may be long.
#[derive(Default)]
pub struct ClientClasses(RefCell<HashMap<Vec<*const Networks>, Rc<[ClientClass]>>>);

impl ClientClasses {
    /// The class of the clients that no condition takes comes first. The conditions must outlive `self`.
    pub fn of<'a>(&self, conditions: impl Iterator<Item = &'a Arc<Networks>>) -> Rc<[ClientClass]> {
        let mut conditions: Vec<_> = conditions.collect();
        conditions.sort_by_key(|networks| Arc::as_ptr(networks));
        conditions.dedup_by_key(|networks| Arc::as_ptr(networks));
        let split = || {
            let sets: Vec<_> = conditions.iter().map(|networks| ClientSet::allowed_by(networks)).collect();
            let class = |(holders, clients): (Vec<usize>, ClientSet)| ClientClass {
                example: clients.first().filter(|_| !holders.is_empty()),
                clients,
            };
            let mut classes: Vec<_> = ClientSet::classes(&sets).into_iter().map(class).collect();
            classes.sort_by_key(|class| class.example);
            classes.into()
        };
        let key = conditions.iter().map(|networks| Arc::as_ptr(networks)).collect();
        self.0.borrow_mut().entry(key).or_insert_with(split).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_hold_every_client_once_and_follow_the_conditions() {
        let lists = ["10.0.0.0/8 ::/0", "10.1.0.0/16 255.0.0.0/8", "10.1.0.0/16", "0.0.0.0/8"];
        let networks =
            |list: &str| Networks::new(list.split(' ').map(|text| text.parse().unwrap()).collect());
        let conditions = lists.map(networks).map(Arc::new);
        let classes = ClientClasses::default().of(conditions.iter());
        assert_eq!((classes.len(), classes[0].example), (5, None));
        for client in
            ["0.0.0.0", "9.0.0.0", "10.0.0.0", "10.1.0.0", "10.2.0.0", "255.255.255.255", "::", "ffff::1"]
        {
            let client = client.parse().unwrap();
            let holding: Vec<_> = classes.iter().filter(|class| class.clients.contains(client)).collect();
            let [class] = holding[..] else { panic!("{client} is in {} classes", holding.len()) };
            for condition in &conditions {
                assert_eq!(
                    class.example.is_some_and(|ip| condition.allows(ip)),
                    condition.allows(client),
                    "{client}"
                );
            }
        }
    }
}

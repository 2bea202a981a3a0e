//! Writes a set of clients as few networks.

use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Subnets, Ipv6Subnets};

use super::yaml::{Fields, scalars};
use crate::model::ClientSet;

pub fn networks(clients: &ClientSet) -> String {
    listed(&subnets_of(clients))
}

/// `allow` and `deny`, whichever say it with fewer entries. There is none for everyone.
pub fn guard(admitted: &ClientSet) -> Fields {
    let refused = ClientSet::everyone().without(admitted);
    // Ranges are joined across a gap where denying the gap takes fewer entries.
    let mut allow: Vec<(IpAddr, IpAddr)> = Vec::new();
    for (first, last) in admitted.ranges() {
        let count = |first, last| subnets(first, last).len();
        match allow.last_mut() {
            Some((start, end))
                if start.is_ipv4() == last.is_ipv4()
                    && count(*start, last) + count(*end, first)
                        < count(*start, *end) + count(first, last) =>
            {
                *end = last
            }
            _ => allow.push((first, last)),
        }
    }
    let joined: Vec<_> = allow.into_iter().flat_map(|(first, last)| subnets(first, last)).collect();
    let gaps =
        subnets_of(&refused.intersection(&ClientSet::of(&crate::model::Networks::new(joined.clone()))));
    let choices = [(subnets_of(admitted), Vec::new()), (joined, gaps), (Vec::new(), subnets_of(&refused))];
    let shortest = choices
        .into_iter()
        .filter(|(allow, deny)| !allow.is_empty() || !deny.is_empty() || refused.is_empty());
    let (allow, deny) = shortest.min_by_key(|(allow, deny)| allow.len() + deny.len()).unwrap_or_default();
    let fields = [("allow", allow), ("deny", deny)].into_iter().filter(|(_, all)| !all.is_empty());
    fields.map(|(key, all)| (key, listed(&all))).collect()
}

fn listed(networks: &[IpNet]) -> String {
    scalars(networks.iter().map(|it| {
        if it.prefix_len() == it.max_prefix_len() { it.addr().to_string() } else { it.to_string() }
    }))
}

fn subnets_of(clients: &ClientSet) -> Vec<IpNet> {
    clients.ranges().flat_map(|(first, last)| subnets(first, last)).collect()
}

fn subnets(first: IpAddr, last: IpAddr) -> Vec<IpNet> {
    match (first, last) {
        (IpAddr::V4(first), IpAddr::V4(last)) => Ipv4Subnets::new(first, last, 0).map(IpNet::V4).collect(),
        (IpAddr::V6(first), IpAddr::V6(last)) => Ipv6Subnets::new(first, last, 0).map(IpNet::V6).collect(),
        _ => Vec::new(),
    }
}

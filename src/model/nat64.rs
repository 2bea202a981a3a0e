//! IPv4 clients that a translator presents under NAT64's well-known prefix, 64:ff9b::/96 (RFC 6052).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::LazyLock;

use ipnet::{IpNet, Ipv4Net, Ipv4Subnets, Ipv6Net};

const PREFIX: u128 = 0x0064_ff9b << 96;
const PREFIX_LEN: u8 = 96;

/// The addresses that mean something only within one network, in order. RFC 6052 section 3.1 forbids them under the
/// prefix, so one that is seen there was made up, or is of somebody else's network.
const LOCAL: [Ipv4Net; 10] = [
    Ipv4Net::new_assert(Ipv4Addr::new(0, 0, 0, 0), 8),
    Ipv4Net::new_assert(Ipv4Addr::new(10, 0, 0, 0), 8),
    Ipv4Net::new_assert(Ipv4Addr::new(100, 64, 0, 0), 10),
    Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 8),
    Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 0, 0), 16),
    Ipv4Net::new_assert(Ipv4Addr::new(172, 16, 0, 0), 12),
    Ipv4Net::new_assert(Ipv4Addr::new(192, 0, 0, 0), 24),
    Ipv4Net::new_assert(Ipv4Addr::new(192, 168, 0, 0), 16),
    Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 0), 15),
    Ipv4Net::new_assert(Ipv4Addr::new(224, 0, 0, 0), 3),
];

/// All that lies between the local networks.
static PUBLIC: LazyLock<Vec<Ipv4Net>> = LazyLock::new(|| {
    let gap = |pair: &[Ipv4Net]| {
        let first = pair[0].broadcast().to_bits() + 1;
        let last = pair[1].network().to_bits() - 1;
        Ipv4Subnets::new(first.into(), last.into(), 0)
    };
    LOCAL.windows(2).flat_map(gap).collect()
});

/// The IPv4 address of a client behind NAT64. Any other address stays as it is.
pub fn untranslated(client: IpAddr) -> IpAddr {
    match client {
        IpAddr::V6(ip) if ip.to_bits() >> 32 == PREFIX >> 32 => Ipv4Addr::from(ip.to_bits() as u32).into(),
        _ => client,
    }
}

/// The IPv4 address of a client behind NAT64, if it is one that a translator may present.
pub(super) fn public_ipv4(client: IpAddr) -> Option<IpAddr> {
    match untranslated(client) {
        IpAddr::V4(ip) if client.is_ipv6() && !LOCAL.iter().any(|local| local.contains(&ip)) => {
            Some(ip.into())
        }
        _ => None,
    }
}

/// How an IPv4 network looks under the prefix.
pub(super) fn translated(network: IpNet) -> Option<IpNet> {
    let IpNet::V4(network) = network else { return None };
    let first = Ipv6Addr::from(PREFIX | u128::from(network.network().to_bits()));
    Ipv6Net::new(first, PREFIX_LEN + network.prefix_len()).ok().map(IpNet::V6)
}

/// How the public parts of an IPv4 network look under the prefix.
pub(super) fn translated_public(network: IpNet) -> impl Iterator<Item = IpNet> {
    let shared = move |public: IpNet| match public.contains(&network) {
        true => Some(network),
        false => network.contains(&public).then_some(public),
    };
    PUBLIC.iter().filter_map(move |public| translated(shared(IpNet::V4(*public))?))
}

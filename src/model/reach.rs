//! Where a name that a client has chosen may lead. Addresses are judged by IANA's special-purpose registries, and by
//! what the machine has on its own interfaces.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;
use std::sync::LazyLock;

use ipnet::{IpAdd, IpNet};

use super::guards::{NetworkError, parse_network};
use super::nat64::untranslated;

/// The most specific range that holds an address gives its kind. An IPv4 address in none of them is public.
const RANGES: [(&str, RangeKind); 38] = {
    use RangeKind::*;
    [
        ("10.0.0.0/8", Private),
        ("172.16.0.0/12", Private),
        ("192.168.0.0/16", Private),
        ("fc00::/7", Private),
        ("127.0.0.0/8", Sensitive(Barred::Loopback)),
        ("::1/128", Sensitive(Barred::Loopback)),
        ("169.254.0.0/16", Sensitive(Barred::LinkLocal)),
        ("fe80::/10", Sensitive(Barred::LinkLocal)),
        ("100.64.0.0/10", Sensitive(Barred::Shared)),
        // Azure's wire server, and the instance services of AWS and of Google Cloud.
        ("168.63.129.16/32", Sensitive(Barred::CloudService)),
        ("fd00:ec2::/64", Sensitive(Barred::CloudService)),
        ("fd20:ce::254/128", Sensitive(Barred::CloudService)),
        // Each of these stands for an IPv4 address that can't be told with certainty: IPv4-compatible and
        // IPv4-translated addresses, local NAT64, and Teredo.
        ("::/96", Sensitive(Barred::Tunnel)),
        ("::ffff:0:0:0/96", Sensitive(Barred::Tunnel)),
        ("64:ff9b:1::/48", Sensitive(Barred::Tunnel)),
        ("2001::/32", Sensitive(Barred::Tunnel)),
        // A connect to the unspecified address arrives at loopback.
        ("0.0.0.0/8", NoHost),
        ("::/128", NoHost),
        ("224.0.0.0/4", NoHost),
        ("255.255.255.255/32", NoHost),
        ("ff00::/8", NoHost),
        // The few anycast addresses among the IETF's assignments lead to a server on the local network or near it.
        ("192.0.0.0/24", Reserved),
        ("192.0.2.0/24", Reserved),
        ("192.88.99.0/24", Reserved),
        ("198.18.0.0/15", Reserved),
        ("198.51.100.0/24", Reserved),
        ("203.0.113.0/24", Reserved),
        ("240.0.0.0/4", Reserved),
        // Only 2000::/3 has been given out for global unicast.
        ("::/0", Reserved),
        ("2000::/3", Public),
        ("2001::/23", Reserved),
        ("2001:3::/32", Public),
        ("2001:4:112::/48", Public),
        ("2001:db8::/32", Reserved),
        ("3ffe::/16", Reserved),
        ("3fff::/20", Reserved),
        ("fec0::/10", Reserved),
        ("0.0.0.0/0", Public),
    ]
};

static NETWORKS: LazyLock<Vec<(IpNet, RangeKind)>> =
    LazyLock::new(|| RANGES.iter().filter_map(|(text, kind)| Some((text.parse().ok()?, *kind))).collect());

#[derive(Clone, Copy, PartialEq)]
enum RangeKind {
    Public,
    Private,
    /// Any CIDR that holds such an address reaches it.
    Reserved,
    /// Only a CIDR that lies within the range reaches it.
    Sensitive(Barred),
    NoHost,
}

/// Why an address isn't dialled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Barred {
    Public,
    Private,
    Reserved,
    Loopback,
    LinkLocal,
    Shared,
    CloudService,
    Tunnel,
    NoHost,
    OwnAddress,
    OnLink,
    OwnListener,
    Guarded,
    MaybeGuarded,
}

impl Barred {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Public => "the name leads to a public address, which is outside `reach`",
            Self::Private => "the name leads to a private address, which is outside `reach`",
            Self::Reserved => "the name leads to a reserved address, which is outside `reach`",
            Self::Loopback => "the name leads to a loopback address, which is outside `reach`",
            Self::LinkLocal => "the name leads to a link-local address, which is outside `reach`",
            Self::Shared => "the name leads to a shared address (100.64.0.0/10), which is outside `reach`",
            Self::CloudService => "the name leads to a cloud's own service address, which is outside `reach`",
            Self::Tunnel => "the name leads to a translated or tunnelled address, which is outside `reach`",
            Self::NoHost => {
                "the name leads to an unspecified, multicast or broadcast address, which no `reach` covers"
            }
            Self::OwnAddress => "the name leads to an address of this machine, which is outside `reach`",
            Self::OnLink => {
                "the name leads to an address on this machine's own network, which is outside `reach`"
            }
            Self::OwnListener => "the name leads to the gateway's own listener or admin address",
            Self::Guarded => "the name leads to a declared endpoint that this client is kept from",
            Self::MaybeGuarded => {
                "this client is kept from a declared endpoint at this port whose lookup has had no answer, so the name may lead there"
            }
        }
    }
}

/// The entries of a `reach`. They aren't merged, since a narrow CIDR reaches what a wider one doesn't.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reach(pub Vec<ReachEntry>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReachEntry {
    Public,
    Private,
    Network(IpNet),
}

/// The addresses on the machine's interfaces, each with the length of its prefix.
#[derive(Clone, Debug, Default)]
pub struct OwnAddresses(pub Vec<IpNet>);

impl OwnAddresses {
    pub fn has(&self, ip: IpAddr) -> bool {
        self.0.iter().any(|own| own.addr() == ip)
    }

    /// DHCPv6 gives an address a prefix of 128 bits, although its neighbours share the first 64.
    fn is_on_link(&self, ip: IpAddr) -> bool {
        let link = |own: &IpNet| IpNet::new(own.addr(), own.prefix_len().min(64));
        self.0.iter().filter_map(|own| link(own).ok()).any(|link| link.contains(&ip))
    }
}

impl Default for Reach {
    fn default() -> Self {
        Self(vec![ReachEntry::Public])
    }
}

impl Reach {
    pub fn judge(&self, address: IpAddr, own: &OwnAddresses) -> Result<(), Barred> {
        let address = address.to_canonical();
        let ip = inner_ipv4(address);
        let holding = NETWORKS.iter().filter(|(range, _)| range.contains(&ip));
        let &(range, kind) = holding.max_by_key(|(range, _)| range.prefix_len()).ok_or(Barred::Reserved)?;
        let mut networks = self.0.iter().filter_map(|entry| match entry {
            ReachEntry::Network(network) if network.contains(&ip) => Some(network),
            _ => None,
        });
        let is_own = own.has(ip) || own.has(address);
        let (is_reached, why_not) = match kind {
            RangeKind::NoHost => (false, Barred::NoHost),
            _ if is_own && !ip.is_loopback() => {
                (networks.any(|it| *it == IpNet::from(ip)), Barred::OwnAddress)
            }
            RangeKind::Sensitive(barred) => (networks.any(|network| range.contains(network)), barred),
            _ if networks.next().is_some() => return Ok(()),
            RangeKind::Reserved => (false, Barred::Reserved),
            RangeKind::Private => (self.0.contains(&ReachEntry::Private), Barred::Private),
            RangeKind::Public if own.is_on_link(ip) || own.is_on_link(address) => (false, Barred::OnLink),
            RangeKind::Public => (self.0.contains(&ReachEntry::Public), Barred::Public),
        };
        if is_reached { Ok(()) } else { Err(why_not) }
    }

    /// An entry that reaches an address which `other` doesn't, leaving the machine's own networks aside.
    pub fn entry_beyond(&self, other: &Self) -> Option<ReachEntry> {
        let written = self.0.iter().chain(&other.0).filter_map(|entry| match entry {
            ReachEntry::Network(network) => Some(*network),
            _ => None,
        });
        // A verdict can change only where a network begins, or just after it ends.
        let networks = written.chain(NETWORKS.iter().map(|(range, _)| *range));
        let borders = networks.flat_map(|network| [network.network(), successor(network.broadcast())]);
        let own = OwnAddresses::default();
        let barred: Vec<_> = borders.filter(|ip| other.judge(*ip, &own).is_err()).collect();
        self.0.iter().copied().filter(|entry| !other.0.contains(entry)).find(|entry| {
            let alone = Self(vec![*entry]);
            barred.iter().any(|ip| alone.judge(*ip, &own).is_ok())
        })
    }
}

fn successor(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V4(ip) => ip.saturating_add(1u32).into(),
        IpAddr::V6(ip) => ip.saturating_add(1u128).into(),
    }
}

/// The IPv4 address inside a mapped, a NAT64 or a 6to4 one. Any other address stays as it is.
pub fn inner_ipv4(address: IpAddr) -> IpAddr {
    match untranslated(address.to_canonical()) {
        IpAddr::V6(ip) if ip.segments()[0] == 0x2002 => Ipv4Addr::from((ip.to_bits() >> 80) as u32).into(),
        other => other,
    }
}

impl FromStr for ReachEntry {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (text, parse_network(text)) {
            ("public", _) => Ok(Self::Public),
            ("private", _) => Ok(Self::Private),
            (_, Ok(network)) => Ok(Self::Network(network)),
            (_, Err(NetworkError::Invalid)) => {
                Err("write `public`, `private`, or a CIDR such as 10.0.0.0/8".into())
            }
            (_, Err(other)) => Err(other.to_string()),
        }
    }
}

impl fmt::Display for ReachEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Public => f.write_str("public"),
            Self::Private => f.write_str("private"),
            Self::Network(network) => network.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OWN: [&str; 6] =
        ["127.0.0.1/8", "10.1.0.5/24", "93.184.216.5/28", "2606:4700:1:2::5/128", "100.64.0.9/32", "::1/128"];

    fn judge(reach: &str, address: &str) -> Result<(), Barred> {
        let own = OwnAddresses(OWN.map(|text| text.parse().unwrap()).into());
        Reach(reach.split(' ').map(|entry| entry.parse().unwrap()).collect())
            .judge(address.parse().unwrap(), &own)
    }

    #[test]
    fn an_entry_is_beyond_a_reach_only_if_it_leads_somewhere_new() {
        let reach = |text: &str| Reach(text.split(' ').map(|entry| entry.parse().unwrap()).collect());
        for (old, new, beyond) in [
            ("10.0.0.0/8", "10.1.0.0/16", None),
            ("private", "10.1.0.0/16 fd12::/16", None),
            ("public", "8.8.8.0/24", None),
            ("0.0.0.0/0 ::/0", "public private", None),
            ("10.0.0.0/9 10.128.0.0/9", "10.0.0.0/8", None),
            ("10.0.0.0/9", "10.0.0.0/16 10.0.0.0/8", Some("10.0.0.0/8")),
            ("0.0.0.0/0", "public", Some("public")),
            ("0.0.0.0/0", "127.0.0.0/8", Some("127.0.0.0/8")),
            ("private", "fd00:ec2::254", Some("fd00:ec2::254/128")),
        ] {
            let found = reach(new).entry_beyond(&reach(old)).map(|entry| entry.to_string());
            assert_eq!(found.as_deref(), beyond, "{old} to {new}");
        }
    }

    #[test]
    fn every_range_is_well_formed() {
        assert_eq!(NETWORKS.len(), RANGES.len());
        assert!(NETWORKS.iter().all(|(network, _)| *network == network.trunc()));
    }

    /// The first and the last address of each block that the registries don't call globally reachable, and their neighbours.
    #[test]
    fn public_ends_at_the_borders_of_the_special_purpose_blocks() {
        let special = "0.0.0.0 0.255.255.255 10.0.0.0 10.255.255.255 100.64.0.0 100.127.255.255 127.0.0.0 127.255.255.255 \
            169.254.0.0 169.254.169.254 169.254.255.255 172.16.0.0 172.31.255.255 192.0.0.0 192.0.0.170 192.0.0.255 \
            192.0.2.0 192.0.2.255 192.88.99.1 192.168.0.0 192.168.255.255 198.18.0.0 198.19.255.255 198.51.100.0 \
            198.51.100.255 203.0.113.0 203.0.113.255 224.0.0.0 239.255.255.255 240.0.0.0 255.255.255.255 168.63.129.16 \
            :: ::1 ::2 ::8.8.8.8 ::ffff:0:8.8.8.8 64:ff9b:1::808:808 100:: 100:0:0:1::1 1fff:ffff:: 2001:: 2001:2::1 \
            2001:10::1 2001:1ff:ffff:: 2001:db8::1 3fff::1 3fff:fff:ffff:: 4000:: 5f00::1 fc00:: fd00:ec2::254 \
            fdff:ffff:: fe80::1 febf:ffff:: fec0::1 ff02::1 ff0e::1";
        for address in special.split_whitespace() {
            assert!(judge("public", address).is_err(), "{address}");
        }
        let public = "1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 126.255.255.255 128.0.0.0 \
            168.63.129.15 169.253.255.255 169.255.0.0 172.15.255.255 172.32.0.0 192.0.1.0 192.0.3.0 192.31.196.1 \
            192.167.255.255 192.169.0.0 198.17.255.255 198.20.0.0 203.0.114.0 223.255.255.255 2001:200:: 2001:db9:: \
            2001:4:112::1 2620:4f:8000::1 2a00:1450::1";
        for address in public.split_whitespace() {
            assert_eq!(judge("public", address), Ok(()), "{address}");
            assert_eq!(judge("private", address), Err(Barred::Public), "{address}");
        }
    }

    #[test]
    fn an_ipv4_address_inside_an_ipv6_one_is_judged_as_itself() {
        for reach in
            ["public", "private", "10.0.0.0/8", "0.0.0.0/0", "::/0", "127.0.0.0/8", "64:ff9b::/96 2002::/16"]
        {
            for ip in
                ["8.8.8.8", "10.0.0.1", "127.0.0.1", "169.254.169.254", "10.1.0.5", "0.0.0.0", "93.184.216.6"]
            {
                let bits = ip.parse::<Ipv4Addr>().unwrap().to_bits();
                let six_to_four = format!("2002:{:x}:{:x}::1", bits >> 16, bits & 0xffff);
                for outer in [format!("::ffff:{ip}"), format!("64:ff9b::{ip}"), six_to_four] {
                    assert_eq!(judge(reach, &outer), judge(reach, ip), "{reach}: {outer}");
                }
            }
        }
    }

    #[test]
    fn what_is_near_the_machine_needs_a_cidr_that_means_it() {
        let everything = "public private 0.0.0.0/0 ::/0";
        for (address, barred, too_wide, meant) in [
            ("127.0.0.1", Barred::Loopback, "126.0.0.0/7", "127.0.0.0/8"),
            ("127.0.0.2", Barred::Loopback, "127.0.0.1", "127.0.0.0/30"),
            ("::1", Barred::Loopback, "::/127", "::1"),
            ("169.254.169.254", Barred::LinkLocal, "169.0.0.0/8", "169.254.0.0/16"),
            ("fe80::1", Barred::LinkLocal, "fe00::/8", "fe80::/64"),
            ("100.100.100.200", Barred::Shared, "100.0.0.0/8", "100.64.0.0/10"),
            ("168.63.129.16", Barred::CloudService, "168.63.0.0/16", "168.63.129.16"),
            ("fd00:ec2::254", Barred::CloudService, "fd00::/8", "fd00:ec2::254"),
            ("64:ff9b:1::a00:1", Barred::Tunnel, "64:ff9b::/32", "64:ff9b:1::/96"),
            ("10.1.0.5", Barred::OwnAddress, "10.1.0.4/31", "10.1.0.5"),
            ("100.64.0.9", Barred::OwnAddress, "100.64.0.0/10", "100.64.0.9/32"),
            ("93.184.216.5", Barred::OwnAddress, "93.184.216.0/28", "93.184.216.5"),
            ("2606:4700:1:2::5", Barred::OwnAddress, "2606:4700:1:2::/64", "2606:4700:1:2::5"),
        ] {
            assert_eq!(judge(&format!("{everything} {too_wide}"), address), Err(barred), "{address}");
            assert_eq!(judge(&format!("{everything} {meant}"), address), Ok(()), "{address}");
        }
        for address in ["0.0.0.0", "::", "224.0.0.1", "255.255.255.255", "ff02::1"] {
            assert_eq!(judge(address, address), Err(Barred::NoHost));
        }
    }

    #[test]
    fn public_leaves_out_the_machines_own_networks() {
        for address in ["93.184.216.6", "2606:4700:1:2::6"] {
            assert_eq!(judge("public private", address), Err(Barred::OnLink));
            assert_eq!(judge("93.184.0.0/16 2606:4700::/32", address), Ok(()));
        }
        assert_eq!(judge("public", "93.184.216.16"), Ok(()));
        assert_eq!(judge("public", "2606:4700:1:3::6"), Ok(()));
        assert_eq!(judge("private", "10.1.0.6"), Ok(()));
        assert_eq!(judge("192.0.2.0/24", "192.0.2.1"), Ok(()));
    }
}

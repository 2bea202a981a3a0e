//! Addresses to listen on and to dial, as people write them.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::model::hostname::{Hostname, NameError};
use crate::model::template::{Template, TemplateError};
use crate::model::text::{Shown, is_invisible};

/// What `sun_path` holds, less its closing NUL.
const MAX_UNIX_PATH: usize = 107;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum AddressError {
    #[error("`{}` is not a port; use a number from 1 to 65535", Shown(.0))]
    Port(String),
    #[error("`{}` is not an IP address", Shown(.0))]
    Ip(String),
    #[error(
        "`{}` is not a link-local IPv6 address with an interface's name or number, as in `[fe80::1%eth0]:443`",
        Shown(.0)
    )]
    Zone(String),
    #[error(
        "write an IP address and a port, as in `127.0.0.1:8443` or `[::1]:8443`, or `:8443` for every address"
    )]
    NotListenable,
    #[error("it is a URL; write a host and a port alone, as in `shop.internal:8443`")]
    Url,
    #[error(
        "write `unix:` and an absolute path of at most {MAX_UNIX_PATH} bytes, without `..`, `$` or a port, as in `unix:/run/shop.sock`"
    )]
    UnixPath,
    #[error("for the name that the client asks for, write `$sni`, as in `$sni:443`")]
    Star,
    #[error(transparent)]
    Name(#[from] NameError),
    #[error(transparent)]
    Template(#[from] TemplateError),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ListenAddr {
    /// `:PORT`: every address, IPv4 and IPv6.
    Every(u16),
    /// One address, or with `0.0.0.0` or `[::]` all of one family.
    One(SocketAddr),
}

impl ListenAddr {
    pub fn port(self) -> u16 {
        match self {
            Self::Every(port) => port,
            Self::One(addr) => addr.port(),
        }
    }

    /// `None` for every address, of one family or both.
    pub fn ip(self) -> Option<IpAddr> {
        let Self::One(addr) = self else { return None };
        Some(addr.ip()).filter(|ip| !ip.is_unspecified())
    }

    /// Whether every connection to `other` is also one to this address.
    pub fn covers(self, other: Self) -> bool {
        self.port() == other.port()
            && match (self, other) {
                (Self::Every(_), _) => true,
                (Self::One(_), Self::Every(_)) => false,
                (Self::One(a), Self::One(b)) => {
                    a == b || (a.ip().is_unspecified() && a.is_ipv4() == b.is_ipv4())
                }
            }
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.covers(other) || other.covers(self)
    }

    /// This address, and then the wildcards that cover it.
    pub fn with_wider(self) -> impl Iterator<Item = Self> {
        let of_family = self.ip().map(|ip| Self::One((any_like((ip, 0).into()).ip(), self.port()).into()));
        let wider = of_family.into_iter().chain([Self::Every(self.port())]);
        [self].into_iter().chain(wider.filter(move |wider| *wider != self))
    }

    /// Whether dialling `target` from this machine would arrive here.
    pub fn is_reached_by(self, target: SocketAddr, locality: &mut Locality) -> bool {
        let mut target = unmapped(target);
        if target.ip().is_unspecified() {
            target.set_ip(loopback_like(target.ip()));
        }
        self == Self::One(target) || (self.covers(Self::One(target)) && locality.is_local(target))
    }

    /// Where a client on this machine connects to.
    pub fn local_target(self) -> SocketAddr {
        match self {
            Self::Every(port) => (Ipv4Addr::LOCALHOST, port).into(),
            Self::One(addr) if addr.ip().is_unspecified() => (loopback_like(addr.ip()), addr.port()).into(),
            Self::One(addr) => addr,
        }
    }
}

impl FromStr for ListenAddr {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let (host, port) = text.rsplit_once(':').ok_or(AddressError::NotListenable)?;
        let port = parse_port(port)?;
        match host {
            "" | "*" => Ok(Self::Every(port)),
            "localhost" => Ok(Self::One((Ipv4Addr::LOCALHOST, port).into())),
            _ => text.parse().map(unmapped).map(Self::One).map_err(|_| AddressError::NotListenable),
        }
    }
}

impl fmt::Display for ListenAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Every(port) => write!(f, ":{port}"),
            Self::One(addr) => addr.fmt(f),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Host {
    Ip(IpAddr),
    /// As it is looked up: with a trailing dot, search domains don't apply.
    Name(Box<str>),
    Scoped(Box<ScopedIp>),
    /// It has no ports.
    Unix(UnixPath),
    /// It is made from each client's name.
    Template(Arc<Template>),
}

impl Host {
    /// Whether it is reached over IP. Only such a host takes a rule's ports, QUIC or a transparent dial.
    pub fn is_on_ip(&self) -> bool {
        !matches!(self, Self::Unix(_))
    }

    pub fn template(&self) -> Option<&Template> {
        if let Self::Template(template) = self { Some(template) } else { None }
    }

    /// Whether its addresses come from DNS or from the machine, and may change.
    pub fn is_looked_up(&self) -> bool {
        matches!(self, Self::Name(_) | Self::Scoped(_))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(ip) => ip.fmt(f),
            Self::Name(name) => name.fmt(f),
            Self::Scoped(scoped) => write!(f, "{}%{}", scoped.ip, scoped.zone),
            Self::Unix(path) => path.fmt(f),
            Self::Template(template) => template.fmt(f),
        }
    }
}

/// A link-local address, as in `fe80::1%eth0`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ScopedIp {
    pub ip: Ipv6Addr,
    /// An interface's name or index. The interface need not exist yet.
    pub zone: Box<str>,
}

impl ScopedIp {
    /// The kernel would ignore the zone of any other kind of address.
    fn new(ip: &str, zone: &str) -> Option<Self> {
        let ip = ip.parse().ok().filter(Ipv6Addr::is_unicast_link_local)?;
        let is_zone = (1..libc::IFNAMSIZ).contains(&zone.len())
            && zone.bytes().all(|byte| byte.is_ascii_graphic() && !b":[]%".contains(&byte))
            && zone.parse() != Ok(0u32);
        is_zone.then(|| Self { ip, zone: zone.into() })
    }
}

/// The absolute path of a Unix socket, written as `unix:/path`. It has no `.` or doubled slash, so that spellings compare.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct UnixPath(Arc<str>);

impl UnixPath {
    /// `None` if `text` is of another kind, as `unix:443` is: a host called `unix`.
    fn parse(text: &str) -> Option<Result<Self, AddressError>> {
        let written = text.strip_prefix("unix:").filter(|rest| parse_port(rest).is_err())?;
        let parts: Vec<_> = written.split('/').filter(|part| !["", "."].contains(part)).collect();
        let path = format!("/{}", parts.join("/"));
        let is_valid = written.starts_with('/')
            && (2..=MAX_UNIX_PATH).contains(&path.len())
            && !parts.contains(&"..")
            && !path.contains(['$', ':'])
            // Logs and pages show the path as it is.
            && !path.contains(is_invisible);
        Some(if is_valid { Ok(Self(path.into())) } else { Err(AddressError::UnixPath) })
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for UnixPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "unix:{}", self.0)
    }
}

/// An endpoint as written: a host, with or without a port.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostPort {
    pub host: Host,
    pub port: Option<u16>,
}

impl HostPort {
    /// Also takes `$sni` and groups, which only a manifest's endpoint may have.
    pub fn parse_endpoint(text: &str) -> Result<Self, AddressError> {
        if text == "*" || text.starts_with("*:") {
            return Err(AddressError::Star);
        }
        if !text.contains('$') || text.contains('/') || text.starts_with("unix:") {
            return text.parse();
        }
        let (template, port) = Template::parse(text)?;
        Ok(Self { host: Host::Template(template.into()), port })
    }
}

impl FromStr for HostPort {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        if let Some(path) = UnixPath::parse(text) {
            return Ok(Self { host: Host::Unix(path?), port: None });
        }
        if text.contains('/') {
            return Err(if text.starts_with('/') { AddressError::UnixPath } else { AddressError::Url });
        }
        let is_bare_ipv6 = text.split_once('%').map_or(text, |(ip, _)| ip).parse::<Ipv6Addr>().is_ok();
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if !text.ends_with(']') && !is_bare_ipv6 => (host, Some(parse_port(port)?)),
            _ => (text, None),
        };
        let bare = host.trim_start_matches('[').trim_end_matches(']');
        if let Some((ip, zone)) = bare.split_once('%').filter(|(ip, _)| is_numeric(ip)) {
            let scoped = ScopedIp::new(ip, zone).ok_or_else(|| AddressError::Zone(host.to_owned()))?;
            return Ok(Self { host: Host::Scoped(scoped.into()), port });
        }
        let host = match bare.parse::<IpAddr>() {
            Ok(ip) => Host::Ip(ip.to_canonical()),
            Err(_) if host.contains([':', '[']) => return Err(AddressError::Ip(host.to_owned())),
            Err(_) => {
                // A mistyped address must not turn into a name that never resolves. Unicode may hide one.
                let name = Hostname::parse(host);
                if is_numeric(name.as_ref().map_or(host, Hostname::as_str)) {
                    return Err(AddressError::Ip(host.to_owned()));
                }
                let root = if host.ends_with('.') { "." } else { "" };
                Host::Name(format!("{}{root}", name?).into())
            }
        };
        Ok(Self { host, port })
    }
}

/// A host with the port to dial it at, which is 0 for a host that has no ports, or gets its port from a group.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub host: Host,
    pub port: u16,
}

impl Target {
    pub fn new(host: Host, port: u16) -> Self {
        Self { port: if host.is_on_ip() { port } else { 0 }, host }
    }

    /// `None` if the host has to be looked up.
    pub fn address(&self) -> Option<Address> {
        match &self.host {
            Host::Ip(ip) => Some(Address::Ip((ip.to_canonical(), self.port).into())),
            Host::Unix(path) => Some(Address::Unix(path.clone())),
            Host::Name(_) | Host::Scoped(_) | Host::Template(_) => None,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Ip(ip) => SocketAddr::new(*ip, self.port).fmt(f),
            Host::Name(name) => write!(f, "{name}:{}", self.port),
            Host::Scoped(_) => write!(f, "[{}]:{}", self.host, self.port),
            Host::Unix(path) => path.fmt(f),
            Host::Template(template) => f.write_str(&template.at_port(self.port)),
        }
    }
}

/// Where an endpoint is dialled. `upstream::connect` opens a socket to each kind.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Address {
    Ip(SocketAddr),
    Unix(UnixPath),
}

impl Address {
    /// Only an endpoint that has such an address can be offloaded, dialled transparently, or sent QUIC.
    pub fn as_ip(&self) -> Option<SocketAddr> {
        match self {
            Self::Ip(addr) => Some(*addr),
            Self::Unix(_) => None,
        }
    }

    /// The host and the port that this address is written with.
    pub fn target(&self) -> Target {
        match self {
            Self::Ip(addr) => Target::new(Host::Ip(addr.ip()), addr.port()),
            Self::Unix(path) => Target::new(Host::Unix(path.clone()), 0),
        }
    }

    pub fn is_ipv4(&self) -> bool {
        self.as_ip().is_some_and(|addr| addr.is_ipv4())
    }

    /// Whether a transparent dial from `source` can reach this address.
    pub fn can_be_dialled_from(&self, source: IpAddr) -> bool {
        self.as_ip().is_some_and(|addr| addr.is_ipv4() == source.is_ipv4())
    }

    /// The same machine at `port`, if one is given. `None` if this kind of address has no ports.
    pub fn at_port(&self, port: Option<u16>) -> Option<Self> {
        let Some(port) = port else { return Some(self.clone()) };
        let mut addr = self.as_ip()?;
        addr.set_port(port);
        Some(Self::Ip(addr))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(addr) => addr.fmt(f),
            Self::Unix(path) => path.fmt(f),
        }
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        match UnixPath::parse(text) {
            Some(path) => path.map(Self::Unix),
            None => text.parse().map(Self::Ip).map_err(|_| AddressError::Ip(text.to_owned())),
        }
    }
}

impl Serialize for Address {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Address {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

/// Turns `[::ffff:192.0.2.1]:1` into `192.0.2.1:1`.
pub fn unmapped(mut addr: SocketAddr) -> SocketAddr {
    addr.set_ip(addr.ip().to_canonical());
    addr
}

pub fn parse_nameserver(text: &str) -> Result<SocketAddr, AddressError> {
    match text.parse()? {
        HostPort { host: Host::Ip(ip), port } => Ok((ip, port.unwrap_or(53)).into()),
        _ => Err(AddressError::Ip(text.to_owned())),
    }
}

pub fn parse_port(text: &str) -> Result<u16, AddressError> {
    text.parse().ok().filter(|&port| port != 0).ok_or_else(|| AddressError::Port(text.to_owned()))
}

fn is_numeric(host: &str) -> bool {
    host.contains(':') || (!host.is_empty() && host.bytes().all(|byte| byte == b'.' || byte.is_ascii_digit()))
}

fn loopback_like(ip: IpAddr) -> IpAddr {
    if ip.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
}

/// What to bind a socket to, for the kernel to choose the address and port that it reaches `target` from.
pub fn any_like(target: SocketAddr) -> SocketAddr {
    if target.is_ipv4() { (Ipv4Addr::UNSPECIFIED, 0).into() } else { (Ipv6Addr::UNSPECIFIED, 0).into() }
}

/// The address that this machine would reach `target` from. Connecting a UDP socket sends nothing.
pub fn source_for(target: SocketAddr) -> std::io::Result<IpAddr> {
    Locality::default().source_for(target)
}

/// Asks the kernel which addresses are this machine's. To open a socket costs several times as much as to ask, so it
/// keeps one for each family until it is dropped.
#[derive(Default)]
pub struct Locality([Option<UdpSocket>; 2]);

impl Locality {
    fn is_local(&mut self, target: SocketAddr) -> bool {
        target.ip().is_loopback() || self.source_for(target).is_ok_and(|source| source == target.ip())
    }

    fn source_for(&mut self, target: SocketAddr) -> std::io::Result<IpAddr> {
        let spare = &mut self.0[usize::from(target.is_ipv6())];
        let socket = spare.take().map_or_else(|| UdpSocket::bind(any_like(target)), Ok)?;
        let source = socket.connect(target).and_then(|()| socket.local_addr());
        // A socket keeps its first source address until it is disconnected.
        *spare = rustix::net::connect_unspec(&socket).is_ok().then_some(socket);
        Ok(source?.ip())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listen(text: &str) -> ListenAddr {
        text.parse().unwrap()
    }

    #[test]
    fn overlap_follows_families_and_ports() {
        for (a, b, overlap) in [
            (":1", "127.0.0.1:1", true),
            (":1", "[::]:1", true),
            ("0.0.0.0:1", "127.0.0.1:1", true),
            ("[::ffff:127.0.0.1]:1", "localhost:1", true),
            ("0.0.0.0:1", "[::]:1", false),
            ("127.0.0.1:1", "127.0.0.2:1", false),
            (":1", ":2", false),
        ] {
            assert_eq!(listen(a).overlaps(listen(b)), overlap, "{a} {b}");
            assert_eq!(listen(b).overlaps(listen(a)), overlap, "{b} {a}");
        }
    }

    #[test]
    fn an_answer_on_locality_has_no_bearing_on_the_next() {
        let own =
            if_addrs::get_if_addrs().unwrap().into_iter().map(|interface| SocketAddr::new(interface.ip(), 1));
        let own = Vec::from_iter(own);
        let mut locality = Locality::default();
        for target in own.iter().chain(own.iter().rev()) {
            assert_eq!(locality.source_for(*target).ok(), source_for(*target).ok(), "{target}");
        }
        assert!(locality.0[0].as_ref().unwrap().local_addr().unwrap().ip().is_unspecified());
    }

    #[test]
    fn a_listener_is_reached_by_its_other_spellings() {
        let reached = |listener, target: &str| {
            listen(listener).is_reached_by(target.parse().unwrap(), &mut Locality::default())
        };
        assert!(
            reached(":1", "127.0.0.9:1") && reached(":1", "[::1]:1") && reached("127.0.0.1:1", "0.0.0.0:1")
        );
        assert!(!reached("127.0.0.1:1", "127.0.0.2:1") && !reached(":1", "127.0.0.1:2"));
    }

    #[test]
    fn an_address_is_serialised_as_it_is_shown() {
        for text in ["10.0.0.5:8443", "[fe80::1%2]:443", "unix:/run/shop.sock"] {
            let address: Address = serde_json::from_value(text.into()).unwrap();
            assert_eq!(address.to_string(), text);
            assert_eq!(serde_json::to_value(address).unwrap(), text);
        }
    }

    #[test]
    fn a_unix_path_is_absolute_and_has_one_spelling() {
        let target = |text: &str, port| text.parse().map(|HostPort { host, .. }| Target::new(host, port));
        assert_eq!(target("unix:///run/./a.sock", 80), target("unix:/run/a.sock", 443));
        assert_eq!(target("unix:443", 1).unwrap().host, Host::Name("unix".into()));
        let longest = format!("unix:/{}", "a".repeat(MAX_UNIX_PATH - 1));
        assert_eq!(target(&longest, 1).unwrap().to_string(), longest);
        for text in [
            "unix:",
            "unix:/",
            "unix:a.sock",
            "unix:@a",
            "unix:/a/../b",
            "unix:/$sni",
            "unix:/a:80",
            "unix:/a\nb",
            "unix:/a\0",
            &(longest + "a"),
        ] {
            assert_eq!(target(text, 1), Err(AddressError::UnixPath), "{text:?}");
        }
    }

    #[test]
    fn endpoints_are_read_with_and_without_ports() {
        let ip = |text: &str| Host::Ip(text.parse().unwrap());
        for (text, host, port) in [
            ("10.0.0.5:8443", ip("10.0.0.5"), Some(8443)),
            ("::1", ip("::1"), None),
            ("[::1]", ip("::1"), None),
            ("[::1]:443", ip("::1"), Some(443)),
            ("[::ffff:10.0.0.5]:1", ip("10.0.0.5"), Some(1)),
            ("Shop.internal.:1", Host::Name("shop.internal.".into()), Some(1)),
        ] {
            assert_eq!(text.parse(), Ok(HostPort { host, port }), "{text}");
        }
        for text in [
            "10.0.0.256:1",
            "8443",
            "a:0",
            "a:65536",
            "a:",
            ":1",
            "https://a",
            "[a]:1",
            "6\u{34f}",
            "１０.0.0.5",
            "：：1",
        ] {
            assert!(text.parse::<HostPort>().is_err(), "{text}");
        }
    }
}

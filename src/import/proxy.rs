//! The neutral description of a proxy, which each reader gives and the writer takes.

use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use super::logic::{Clients, Decision, Part, Text};
use super::report::{Place, Report};
use crate::model::{Balance, CheckProtocol, Family, HostPort, ListenAddr, NameRegex, ProxyVersion, Role};

/// Stands for the peer of a Unix socket in sets of clients. No TCP client has this address.
pub const UNIX_PEER: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

/// What to do about a server that snigate doesn't take over.
pub const BEHIND_HELP: &str = "keep the old proxy running for it. To put it behind snigate, if no rule leads there yet, let it listen on a loopback port, and give its names a HostMap line to that port, with `httpPort` for plain HTTP and `proxyProtocol` for the client's address";

#[derive(Clone)]
pub struct Listener {
    pub name: String,
    pub place: Place,
    pub sockets: Vec<Socket>,
    pub proxy_header: Option<ProxyHeader>,
    pub hello_timeout: Option<Duration>,
    pub limits: Limits,
    /// What becomes of a connection, by how it opens. One that opens in no listed way is refused.
    pub ways: Vec<(Opening, Decision<Outcome>)>,
    /// For an HTTP server, its directives. It may stay in the old proxy, whereas all other listeners must come over.
    pub http_server: Option<Vec<Place>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Socket {
    Tcp(ListenAddr),
    /// `unix:/path` or `abns@name`, as an endpoint would name it.
    Local(String),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ProxyHeader {
    /// The peers that must send one.
    pub senders: Clients,
    /// Those of them whose header gives the client's address.
    pub believed: Clients,
    /// Whether rules judge the header's address even for a sender that isn't believed.
    pub is_always_judged: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Limits {
    pub connections: Option<u32>,
    pub per_client: Option<u32>,
    /// How many connections a client may open in how long.
    pub rate: Option<(u32, Duration)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Opening {
    /// The listener reads nothing, and has no other way.
    Unread,
    Tls,
    /// Not TLS, and with no longer start that is listed too.
    StartsWith(Vec<u8>),
    /// HTTP on a port that is meant for TLS.
    Http,
    /// Anything else that isn't TLS.
    Other,
    Silence(Duration),
    /// On a port for plain HTTP, a request below this path and below no longer one. The empty path is always listed.
    Request(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    Refuse,
    Pass(Rc<Backend>),
    /// To HTTPS, for the same host and path.
    Redirect,
    /// Something that can't be carried, with the reason. It fails the import only if a connection can come to it.
    Gap(Place, &'static str),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Backend {
    /// An upstream's or a backend's name in the source.
    pub name: Option<Rc<str>>,
    pub origin: Origin,
    pub servers: Vec<Server>,
    pub balance: Balance,
    pub connect_timeout: Option<Duration>,
    /// Zero is never.
    pub idle_timeout: Duration,
    /// The pattern whose groups its endpoints have.
    pub groups_of: Option<NameRegex>,
}

/// Where a backend is written. Two lines that give one address give one backend, so all origins are equal.
#[derive(Clone, Copy, Debug)]
pub struct Origin(pub Place);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Server {
    /// As a manifest writes it, always with its port; or `abns@name`.
    pub endpoint: String,
    pub weight: u32,
    pub role: Role,
    pub dialling: Dialling,
}

/// The settings that a source gives each server, and a manifest gives a whole DeploymentConfig.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Dialling {
    pub proxy_protocol: Option<ProxyVersion>,
    pub transparent: bool,
    pub check: Option<Rc<Check>>,
    pub dns: Dns,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Dns {
    pub nameservers: Vec<SocketAddr>,
    pub family: Option<Family>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Check {
    pub protocol: CheckProtocol,
    pub port: Option<u16>,
    pub path: Option<String>,
    pub expect: Option<String>,
    pub server_name: Option<String>,
    pub interval: Duration,
    pub timeout: Option<Duration>,
    pub rise: u32,
    pub fall: u32,
    pub sends_proxy_header: bool,
}

impl Listener {
    pub fn new(name: String, place: Place, sockets: Vec<Socket>) -> Self {
        let limits = Limits::default();
        let ways = Vec::new();
        Self {
            name,
            place,
            sockets,
            proxy_header: None,
            hello_timeout: None,
            limits,
            ways,
            http_server: None,
        }
    }

    /// What becomes of a connection that opens so, whether or not that way is listed.
    pub fn way(&self, opening: &Opening) -> Decision<Outcome> {
        let closeness = |listed: &Opening| match (listed, opening) {
            (Opening::Silence(_), Opening::Silence(_)) => Some(0),
            (Opening::StartsWith(start), Opening::StartsWith(all)) => {
                all.starts_with(start).then_some(start.len())
            }
            (Opening::Unread, _) | (Opening::Other, Opening::StartsWith(_) | Opening::Http) => Some(0),
            _ => (listed == opening).then_some(usize::MAX),
        };
        let ways = self.ways.iter().filter_map(|(listed, way)| Some((closeness(listed)?, way)));
        let closest = ways.max_by_key(|(closeness, _)| *closeness);
        closest.map_or_else(|| Decision::always(Outcome::Refuse), |(_, way)| way.clone())
    }

    pub fn is_for_http(&self) -> bool {
        self.ways.iter().any(|(opening, _)| matches!(opening, Opening::Request(_)))
    }

    pub fn backends(&self) -> impl Iterator<Item = &Rc<Backend>> {
        self.ways.iter().flat_map(|(_, way)| way.values()).filter_map(Outcome::backend)
    }

    /// Whether one ingress can stand for both.
    pub fn is_like(&self, other: &Self) -> bool {
        let is_same = |((a, own), (b, theirs)): (&(Opening, Decision<_>), &(Opening, Decision<_>))| {
            a == b && own.is_like(theirs)
        };
        (self.place, self.proxy_header, self.ways.len())
            == (other.place, other.proxy_header, other.ways.len())
            && self.ways.iter().zip(&other.ways).all(is_same)
    }

    /// Reports that an HTTP server stays in the old proxy.
    pub fn leave(&self, reason: &str, report: &Report) {
        report.leave(self.place, format!("this HTTP server stays in the old proxy: {reason}"), BEHIND_HELP);
        report.leave_all(self.http_server.iter().flatten().copied());
    }
}

impl Socket {
    pub fn port(&self) -> u16 {
        self.tcp().map_or(0, ListenAddr::port)
    }

    pub fn tcp(&self) -> Option<ListenAddr> {
        if let Self::Tcp(address) = self { Some(*address) } else { None }
    }
}

impl Outcome {
    pub fn backend(&self) -> Option<&Rc<Backend>> {
        if let Self::Pass(backend) = self { Some(backend) } else { None }
    }
}

impl Backend {
    pub fn new(place: Place, servers: Vec<Server>) -> Self {
        Self {
            name: None,
            origin: Origin(place),
            servers,
            balance: Balance::RoundRobin,
            connect_timeout: None,
            idle_timeout: Duration::ZERO,
            groups_of: None,
        }
    }

    /// A backend with no server that can answer is the sources' way to refuse.
    pub fn into_outcome(self, report: &Report) -> Outcome {
        let mut live = self.servers.iter().filter(|server| server.role != Role::Drained).peekable();
        if live.peek().is_none() {
            return Outcome::Refuse;
        }
        if live.all(Server::is_dead_end) {
            let reason = "this leads to port 1 or 9 of loopback, which the import reads as a way to refuse";
            report.note(
                self.origin.0,
                reason,
                "if a server does listen there, add its names to the manifests",
            );
            return Outcome::Refuse;
        }
        Outcome::Pass(self.into())
    }

    pub fn is_by_name(&self) -> bool {
        self.servers.iter().any(|server| server.endpoint.contains('$'))
    }
}

impl Server {
    pub fn new(endpoint: String, dialling: Dialling) -> Self {
        Self { endpoint, weight: 1, role: Role::Primary, dialling }
    }

    /// Its address, if that is one of this machine's by loopback.
    pub fn loopback(&self) -> Option<SocketAddr> {
        let address: SocketAddr = self.endpoint.replacen("localhost:", "127.0.0.1:", 1).parse().ok()?;
        (address.ip().is_loopback() || address.ip().is_unspecified()).then_some(address)
    }

    /// Whether it is looked up in DNS.
    pub fn is_named(&self) -> bool {
        self.endpoint.parse::<SocketAddr>().is_err() && !self.endpoint.contains(['/', '@', '%'])
    }

    /// These are the ports of `tcpmux` and `discard`, which authors choose because nothing listens there.
    fn is_dead_end(&self) -> bool {
        self.loopback().is_some_and(|address| [1, 9].contains(&address.port()))
            || self.endpoint == "unix:/dev/null"
    }
}

impl PartialEq for Origin {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Origin {}

impl Hash for Origin {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

/// A host and a port as a manifest's endpoint. `None` if the host is neither an address nor a name.
pub fn endpoint(host: &str, port: u16) -> Option<String> {
    let host = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host);
    let text = if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
    (host.is_ascii() && !host.contains(['$', '/', ' ']) && text.parse::<HostPort>().is_ok()).then_some(text)
}

pub fn unix_endpoint(path: &str) -> Option<String> {
    Some(format!("unix:{path}")).filter(|text| path.starts_with('/') && text.parse::<HostPort>().is_ok())
}

/// An endpoint that is made from the client's name, with the pattern whose groups it has.
pub fn endpoint_by_name(text: &Text) -> Option<(String, Option<NameRegex>)> {
    let mut written = String::new();
    let mut groups_of = None;
    for (at, part) in text.parts().iter().enumerate() {
        let word = match part {
            Part::Literal(text) if !text.contains(['$', '/']) => {
                written += text;
                continue;
            }
            Part::Name { .. } => "sni".to_owned(),
            Part::Group(regex, number) if groups_of.get_or_insert(regex) == &regex => number.to_string(),
            _ => return None,
        };
        let is_clear =
            matches!(text.parts().get(at + 1), Some(Part::Literal(it)) if it.starts_with([':', '.', '-']));
        written += &if is_clear { format!("${word}") } else { format!("${{{word}}}") };
    }
    HostPort::parse_endpoint(&written).ok()?.port?;
    // The gateway dials no IP address that a client's name has given.
    written.replace(['$', '{', '}'], "").parse::<SocketAddr>().err()?;
    Some((written, groups_of.cloned()))
}

/// Splits `host:port`, `[v6]:port` and a host alone. The port is still text.
pub fn split_port(address: &str) -> (&str, Option<&str>) {
    match address.rsplit_once(':') {
        Some((host, port)) if !port.contains(']') && (host.ends_with(']') || !host.contains(':')) => {
            (host, Some(port))
        }
        _ => (address, None),
    }
}

/// The address of a listener. An IPv6 wildcard takes IPv4 too if `is_dual`.
pub fn listen_address(host: &str, port: u16, is_dual: bool) -> Option<Socket> {
    let ip: IpAddr = match host.trim_start_matches('[').trim_end_matches(']') {
        "" | "*" => [0, 0, 0, 0].into(),
        "localhost" => [127, 0, 0, 1].into(),
        ip => ip.parse().ok()?,
    };
    let is_every = is_dual && ip == Ipv6Addr::UNSPECIFIED;
    (port != 0).then_some(Socket::Tcp(if is_every {
        ListenAddr::Every(port)
    } else {
        ListenAddr::One((ip, port).into())
    }))
}

/// The ports of `80` or `8000-8010`. Each becomes a listener, so a range has a limit.
pub fn port_range(text: &str) -> Option<std::ops::RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.parse().ok()?..=last.parse().ok()?).filter(|range| (1..=1024).contains(&range.len()))
}

//! What is sent to both proxies, and from where.

use std::net::{Ipv4Addr, SocketAddr};

use super::stage::Listener;
use crate::harness::Hello;

/// The names that the files are about, and their near misses.
const NAMES: [&str; 22] = [
    "example.com",
    "www.example.com",
    "admin.example.com",
    "a.example.com",
    "b.example.com",
    "a.b.example.com",
    "xexample.com",
    "examplexcom",
    "wwwxexample.com",
    "example.com.evil.test",
    "a.example.com.evil.test",
    "example.org",
    "www.example.org",
    "api.example.org",
    "api-12.example.org",
    "api-d.example.org",
    "shop.test",
    "www.shop.test",
    "my-shop.test",
    "shop.testing",
    "example",
    "other.invalid",
];
const MIXED_CASE_NAMES: [&str; 4] =
    ["WWW.Example.COM", "Admin.example.com", "API-12.example.org", "SHOP.TEST"];
const OFFERS: [&[&str]; 4] = [&[], &["http/1.1", "h2"], &["http/1.1"], &["acme-tls/1"]];
const PATHS: [&str; 3] = ["/", "/.well-known/acme-challenge/token", "/.well-known/other"];

/// All lie beyond the addresses of listeners and backends.
const CLIENTS: [Ipv4Addr; 5] = [
    Ipv4Addr::new(127, 200, 1, 5),
    Ipv4Addr::new(127, 200, 1, 6),
    Ipv4Addr::new(127, 200, 2, 5),
    Ipv4Addr::new(127, 201, 0, 9),
    Ipv4Addr::new(127, 203, 0, 1),
];
const BALANCER: Ipv4Addr = Ipv4Addr::new(127, 210, 0, 1);

/// What a listener is probed with.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Hellos for every name, and other protocols.
    Tls,
    /// The same, from a balancer that names the client in a PROXY header.
    Proxied,
    /// Requests for every name.
    Http,
    /// One opening of each protocol, and silence.
    Tcp,
}

impl Kind {
    pub fn named(word: &str) -> Option<Self> {
        match word {
            "tls" => Some(Self::Tls),
            "proxied" => Some(Self::Proxied),
            "http" => Some(Self::Http),
            "tcp" => Some(Self::Tcp),
            _ => None,
        }
    }
}

/// The ways in which probes vary, beyond name and protocol. Each multiplies their number or their time.
#[derive(Clone, Copy, Default)]
pub struct Variety {
    pub clients: bool,
    pub offers: bool,
    pub paths: bool,
    pub mixed_case: bool,
    pub silence: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Opening {
    Tls { name: Option<&'static str>, offer: &'static [&'static str] },
    Http { host: Option<&'static str>, path: &'static str },
    Ssh,
    Xmpp,
    Binary,
    Silence,
}

/// How the client gets to the listener.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Direct,
    HeaderV1,
    HeaderV2,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Probe {
    pub listener: SocketAddr,
    pub client: Ipv4Addr,
    pub way: Way,
    pub opening: Opening,
}

impl Probe {
    pub fn all(listeners: &[Listener], variety: Variety) -> Vec<Self> {
        let mut probes = Vec::new();
        for &Listener { kind, address: listener, .. } in listeners {
            let openings = openings(kind, variety);
            let ways: &[_] =
                if kind == Kind::Proxied { &[Way::HeaderV1, Way::HeaderV2] } else { &[Way::Direct] };
            for &client in all_or_first(&CLIENTS, variety.clients) {
                let pairs = openings.iter().zip(ways.iter().cycle());
                probes.extend(pairs.map(|(&opening, &way)| Self { listener, client, way, opening }));
            }
            if kind == Kind::Proxied {
                // The balancer leaves out its header.
                probes.push(Self { listener, client: BALANCER, way: Way::Direct, opening: openings[0] });
            }
        }
        // So that they wait out a timeout together.
        probes.sort_by_key(|probe| probe.opening == Opening::Silence);
        probes
    }

    /// The address that connects.
    pub fn peer(&self) -> Ipv4Addr {
        if self.way == Way::Direct { self.client } else { BALANCER }
    }

    pub fn bytes(&self) -> Vec<u8> {
        [self.header(), self.opening.bytes()].concat()
    }

    fn header(&self) -> Vec<u8> {
        const CLIENT_PORT: u16 = 40_000;
        let SocketAddr::V4(server) = self.listener else { unreachable!("listeners are on IPv4") };
        match self.way {
            Way::Direct => Vec::new(),
            Way::HeaderV1 => {
                format!("PROXY TCP4 {} {} {CLIENT_PORT} {}\r\n", self.client, server.ip(), server.port())
                    .into()
            }
            Way::HeaderV2 => [
                &b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c"[..],
                &self.client.octets(),
                &server.ip().octets(),
                &CLIENT_PORT.to_be_bytes(),
                &server.port().to_be_bytes(),
            ]
            .concat(),
        }
    }
}

impl Opening {
    /// At least 16 bytes, since with fewer the proxies wait for more.
    pub fn bytes(self) -> Vec<u8> {
        match self {
            Self::Tls { name, offer } => {
                let hello = name.map_or_else(Hello::nameless, Hello::to);
                let mut bytes = if offer.is_empty() { hello } else { hello.alpn(offer) }.bytes();
                // A backend by name takes two hellos with the same random bytes for a loop.
                bytes[11..19].copy_from_slice(&rand::random::<u64>().to_be_bytes());
                bytes
            }
            Self::Http { host: Some(host), path } => {
                format!("GET {path} HTTP/1.1\r\nHost: {host}\r\n\r\n").into()
            }
            Self::Http { host: None, path } => format!("GET {path} HTTP/1.0\r\nAccept: */*\r\n\r\n").into(),
            Self::Ssh => b"SSH-2.0-OpenSSH_9.2p1\r\n".into(),
            Self::Xmpp => b"<stream:stream to='example.com'>\r\n".into(),
            Self::Binary => b"\x01\x02\x03\x04 no known protocol\r\n".into(),
            Self::Silence => Vec::new(),
        }
    }
}

fn openings(kind: Kind, variety: Variety) -> Vec<Opening> {
    let mixed_case = MIXED_CASE_NAMES.into_iter().filter(|_| variety.mixed_case);
    let names = NAMES.into_iter().chain(mixed_case).map(Some).chain([None]);
    let request = Opening::Http { host: Some("www.example.com"), path: "/" };
    let others = [request, Opening::Ssh, Opening::Xmpp, Opening::Binary];
    match kind {
        Kind::Tls | Kind::Proxied => {
            let offers = all_or_first(&OFFERS, variety.offers);
            let hellos = names.flat_map(|name| offers.iter().map(move |offer| Opening::Tls { name, offer }));
            hellos.chain(others).chain(variety.silence.then_some(Opening::Silence)).collect()
        }
        Kind::Http => {
            let paths = all_or_first(&PATHS, variety.paths);
            names.flat_map(|host| paths.iter().map(move |path| Opening::Http { host, path })).collect()
        }
        Kind::Tcp => {
            let hello = Opening::Tls { name: Some("www.example.com"), offer: &[] };
            others.into_iter().chain([hello, Opening::Silence]).collect()
        }
    }
}

fn all_or_first<T>(values: &[T], all: bool) -> &[T] {
    if all { values } else { &values[..1] }
}

//! Datagrams that look like QUIC from outside, which is all that the gateway sees of it.

use std::fmt::Display;
use std::net::{SocketAddr, UdpSocket};

use snigate::internals::{QuicVersion, client_initial};

use crate::harness::*;

pub const HOST: &str = "shop.test";
pub const DROPPED: &str = "snigate_quic_dropped_datagrams_total";

pub fn ingress() -> Manifest {
    Manifest::ingress("default").spec("quic", true)
}

pub fn deployment(name: &str, endpoints: impl IntoIterator<Item: Display>) -> Manifest {
    Manifest::deployment(name, endpoints).spec("quic", true)
}

pub fn route(name: &str, host: &str, endpoint: SocketAddr) -> String {
    format!("{}{}", Manifest::route(name, [Rule::host(host).to(name)]), deployment(name, [endpoint]))
}

pub fn shop(ingress: Manifest, endpoint: SocketAddr) -> String {
    format!("{ingress}{}", route("shop", HOST, endpoint))
}

pub fn crypto(offset: usize, data: &[u8]) -> Vec<u8> {
    let varint = |value: usize| (0x4000 | value as u16).to_be_bytes();
    [&[6][..], &varint(offset), &varint(data.len()), data].concat()
}

pub fn sealed(id: &[u8], number: u8, frames: &[u8]) -> Vec<u8> {
    client_initial(QuicVersion::V1, id, number, frames).unwrap()
}

pub fn hello(host: &str) -> Vec<u8> {
    Hello::to(host).alpn(&["h3"]).message()
}

pub fn initial(id: &[u8], host: &str) -> Vec<u8> {
    sealed(id, 0, &crypto(0, &hello(host)))
}

/// `kind` is 1 for 0-RTT, 2 for Handshake and 3 for Retry.
pub fn long(kind: u8, destination: &[u8], source: &[u8], len: usize) -> Vec<u8> {
    let start = [0xc0 | kind << 4, 0, 0, 0, 1, destination.len() as u8];
    let length = (0x4000 | len as u16).to_be_bytes();
    [&start[..], destination, &[source.len() as u8], source, &length, &vec![7; len]].concat()
}

pub fn short(id: &[u8], text: &str) -> Vec<u8> {
    [&[0x40][..], id, text.as_bytes()].concat()
}

pub struct Udp(pub UdpSocket);

impl Udp {
    pub fn at(address: SocketAddr) -> Self {
        let socket = UdpSocket::bind(address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(socket)
    }

    pub fn backend() -> Self {
        Self::at(free_address())
    }

    /// A client at 127.0.0.`host`.
    pub fn client(host: u8, gateway: SocketAddr) -> Self {
        let client = Self::at(([127, 0, 0, host], 0).into());
        client.0.connect(gateway).unwrap();
        client
    }

    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }

    pub fn send(&self, datagram: &[u8]) {
        self.0.send(datagram).unwrap();
    }

    pub fn send_to(&self, to: SocketAddr, datagram: &[u8]) {
        self.0.send_to(datagram, to).unwrap();
    }

    #[track_caller]
    pub fn receive(&self) -> (Vec<u8>, SocketAddr) {
        let mut buffer = vec![0; 65_536];
        let (len, from) = self.0.recv_from(&mut buffer).expect("a datagram");
        buffer.truncate(len);
        (buffer, from)
    }

    /// Asserts that the next datagram is this one, and gives its sender.
    #[track_caller]
    pub fn expect(&self, datagram: &[u8]) -> SocketAddr {
        let (bytes, from) = self.receive();
        assert_eq!(bytes, datagram);
        from
    }

    /// Reads the datagrams that wait, and gives their bytes.
    pub fn drain(&self) -> usize {
        self.0.set_nonblocking(true).unwrap();
        let bytes = std::iter::from_fn(|| self.0.recv(&mut [0; 2000]).ok()).sum();
        self.0.set_nonblocking(false).unwrap();
        bytes
    }

    /// Sends one datagram to the backend and one back. Gives the address that the backend sees.
    #[track_caller]
    pub fn chat(&self, id: &[u8], backend: &Self) -> SocketAddr {
        self.send(&short(id, "from the client"));
        let seen = backend.expect(&short(id, "from the client"));
        backend.send_to(seen, &short(b"", "from the backend"));
        self.expect(&short(b"", "from the backend"));
        seen
    }

    /// Plays a handshake up to the backend's answer, which names `id`.
    #[track_caller]
    pub fn begin(&self, host: &str, id: &[u8], backend: &Self) -> SocketAddr {
        let opening = initial(&[b"opening:", id].concat(), host);
        self.send(&opening);
        let seen = backend.expect(&opening);
        backend.send_to(seen, &long(2, b"", id, 30));
        self.expect(&long(2, b"", id, 30));
        seen
    }

    #[track_caller]
    pub fn establish(&self, host: &str, id: &[u8], backend: &Self) -> SocketAddr {
        let seen = self.begin(host, id, backend);
        assert_eq!(self.chat(id, backend), seen);
        seen
    }

    /// The next datagram is a small Initial, as only the gateway sends.
    #[track_caller]
    pub fn expect_close(&self) {
        let (bytes, _) = self.receive();
        assert!(bytes[0] & 0xb0 == 0x80 && bytes[1..5] == [0, 0, 0, 1] && bytes.len() < 100, "{bytes:?}");
    }
}

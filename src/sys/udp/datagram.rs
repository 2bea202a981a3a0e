//! A datagram, and where it comes from or goes.

use std::net::{IpAddr, SocketAddr};

#[derive(Clone, Copy)]
pub struct Datagram<'a> {
    pub bytes: &'a [u8],
    /// The two bits of explicit congestion notification.
    pub ecn: u8,
}

pub struct OwnedDatagram {
    pub bytes: Box<[u8]>,
    pub ecn: u8,
}

impl From<Datagram<'_>> for OwnedDatagram {
    fn from(Datagram { bytes, ecn }: Datagram<'_>) -> Self {
        Self { bytes: bytes.into(), ecn }
    }
}

impl OwnedDatagram {
    pub fn as_datagram(&self) -> Datagram<'_> {
        Datagram { bytes: &self.bytes, ecn: self.ecn }
    }
}

#[derive(Clone, Copy)]
pub enum Recipient {
    /// The peer that the socket is connected to.
    Connected { is_ipv4: bool },
    /// Datagrams leave from `local`, which a socket with a wildcard address would otherwise choose itself.
    At { remote: SocketAddr, local: IpAddr, is_ipv6_socket: bool },
}

/// Datagrams that came together from one sender.
#[derive(Clone, Copy)]
pub struct Arrived<'a> {
    pub remote: Option<SocketAddr>,
    /// The address that they were sent to, on a socket that has asked for it.
    pub local: Option<IpAddr>,
    pub(super) bytes: &'a [u8],
    /// The size of each datagram but the last.
    pub(super) size: usize,
    pub(super) ecn: u8,
}

impl<'a> Arrived<'a> {
    pub fn datagrams(self) -> impl Iterator<Item = Datagram<'a>> {
        self.bytes.chunks(self.size.max(1)).map(move |bytes| Datagram { bytes, ecn: self.ecn })
    }
}

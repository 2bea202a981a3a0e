//! A datagram, and where it comes from or goes.

use std::net::{IpAddr, SocketAddr};

#[derive(Clone, Copy)]
pub struct Datagram<'a> {
    pub bytes: &'a [u8],
    /// The two bits of explicit congestion notification.
    pub ecn: u8,
}

#[derive(Clone, Copy)]
pub enum Peer {
    /// The one that the socket is connected to.
    Connected { is_ipv4: bool },
    /// Datagrams leave from `local`, which a socket with a wildcard address would otherwise choose itself.
    At { remote: SocketAddr, local: IpAddr, is_ipv6_socket: bool },
}

/// Datagrams that came together from one sender.
#[derive(Clone, Copy)]
pub struct Arrived<'a> {
    pub remote: Option<SocketAddr>,
    /// Known on a socket that has asked for it.
    pub local: Option<IpAddr>,
    pub(super) bytes: &'a [u8],
    /// The size of each but the last.
    pub(super) size: usize,
    pub(super) ecn: u8,
}

impl<'a> Arrived<'a> {
    pub fn datagrams(self) -> impl Iterator<Item = Datagram<'a>> {
        self.bytes.chunks(self.size.max(1)).map(move |bytes| Datagram { bytes, ecn: self.ecn })
    }
}

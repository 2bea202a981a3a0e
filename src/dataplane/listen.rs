//! The addresses of the sockets that workers accept on, whether bound here or inherited.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use socket2::Socket;

use crate::model::{ListenAddr, unmapped};

/// A listening socket, and the address that it was bound for.
pub struct ListeningSocket {
    pub addr: ListenAddr,
    pub socket: Socket,
}

/// The address of a listening socket that somebody else opened, which is made ready for use.
pub fn address_of(socket: &Socket) -> io::Result<ListenAddr> {
    let is_known = [socket2::Type::STREAM, socket2::Type::DGRAM].contains(&socket.r#type()?);
    let local = socket.local_addr()?.as_socket().filter(|_| is_known && socket.peer_addr().is_err());
    let local = local.ok_or_else(|| io::Error::other("it is not a listening TCP or UDP socket"))?;
    socket.set_nonblocking(true)?;
    let every = local.ip() == Ipv6Addr::UNSPECIFIED && !socket.only_v6()?;
    Ok(if every { ListenAddr::Every(local.port()) } else { ListenAddr::One(local) })
}

/// What the client of an accepted socket connected to.
pub fn local_addr(socket: &Socket) -> Option<SocketAddr> {
    socket.local_addr().ok()?.as_socket().map(unmapped)
}

/// Whether binding for `wanted` gives a socket with this address, as [`address_of`] reads it.
pub fn is_socket_for(socket: ListenAddr, wanted: ListenAddr) -> bool {
    let lacks_ipv6 = || std::net::UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).is_err();
    let ipv4_only = ListenAddr::One((Ipv4Addr::UNSPECIFIED, wanted.port()).into());
    socket == wanted || (matches!(wanted, ListenAddr::Every(_)) && socket == ipv4_only && lacks_ipv6())
}

/// Rewords "address in use" where the port is held by a socket that this process was handed for an overlapping address.
pub fn blame_overlap(
    error: io::Error,
    wanted: ListenAddr,
    mut held: impl Iterator<Item = ListenAddr>,
) -> io::Error {
    match held.find(|held| held.overlaps(wanted)) {
        Some(held) if error.kind() == io::ErrorKind::AddrInUse => io::Error::new(
            io::ErrorKind::ResourceBusy,
            format!("the gateway was handed a socket for {held}, which overlaps it"),
        ),
        _ => error,
    }
}

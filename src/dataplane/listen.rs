//! Opens a listening socket, and says what to do when that fails.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use socket2::Socket;

use crate::manifest::diagnostic::Diagnostic;
use crate::model::address::{ListenAddr, unmapped};
use crate::sys;

/// The kernel lowers this to its own limit, `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;

/// A listening socket, and the address that it was bound for.
pub struct Listener {
    pub addr: ListenAddr,
    pub socket: Socket,
}

/// `share` sets `SO_REUSEPORT`, and `tune` runs before the first connection can come.
pub fn bind(addr: ListenAddr, share: bool, tune: impl Fn(&Socket) -> io::Result<()>) -> io::Result<Socket> {
    at(addr, |local| {
        let socket = sys::tcp_socket(local)?;
        if local.is_ipv6() {
            socket.set_only_v6(matches!(addr, ListenAddr::One(_)))?;
        }
        socket.set_reuse_address(true)?;
        socket.set_reuse_port(share)?;
        tune(&socket)?;
        socket.bind(&local.into())?;
        socket.listen(BACKLOG)?;
        Ok(socket)
    })
}

/// Has `open` bind the address. Every address of a machine without IPv6 is every one of IPv4.
pub fn at(addr: ListenAddr, open: impl Fn(SocketAddr) -> io::Result<Socket>) -> io::Result<Socket> {
    match addr {
        ListenAddr::One(local) => open(local),
        ListenAddr::Every(port) => open((Ipv6Addr::UNSPECIFIED, port).into()).or_else(|error: io::Error| {
            let no_ipv6 = matches!(error.raw_os_error(), Some(libc::EAFNOSUPPORT | libc::EADDRNOTAVAIL));
            if no_ipv6 { open((Ipv4Addr::UNSPECIFIED, port).into()) } else { Err(error) }
        }),
    }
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

/// Whether [`bind`] for `wanted` gives a socket with this address, as [`address_of`] reads it.
pub fn is_socket_for(socket: ListenAddr, wanted: ListenAddr) -> bool {
    let lacks_ipv6 = || std::net::UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).is_err();
    let ipv4_only = ListenAddr::One((Ipv4Addr::UNSPECIFIED, wanted.port()).into());
    socket == wanted || (matches!(wanted, ListenAddr::Every(_)) && socket == ipv4_only && lacks_ipv6())
}

/// Tells a port that is in use from one that we were handed ourselves, for other addresses than those `wanted`.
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

#[derive(Debug, thiserror::Error)]
#[error("can't listen on {addr}: {cause}")]
pub struct BindError {
    pub addr: ListenAddr,
    pub cause: io::Error,
}

impl From<BindError> for Diagnostic {
    fn from(error: BindError) -> Self {
        let help = match error.cause.kind() {
            io::ErrorKind::AddrInUse => {
                "choose another port, or stop the program that has this one (a running gateway then needs a SIGHUP)"
            }
            io::ErrorKind::ResourceBusy => {
                "give the same address here and in systemd's `ListenStream`, whose bare port is `:PORT`"
            }
            io::ErrorKind::PermissionDenied => "a port below 1024 needs the capability CAP_NET_BIND_SERVICE",
            io::ErrorKind::AddrNotAvailable => "use an address of this machine, or `:PORT` for all of them",
            _ => "check the address and the limit on open files",
        };
        Self::error(error.to_string(), help)
    }
}

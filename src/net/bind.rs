//! Opens a listening socket, and says what to do when that fails.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use socket2::Socket;
use tokio::net::TcpListener;

use crate::manifest::diagnostic::Diagnostic;
use crate::model::ListenAddr;
use crate::sys;

/// The kernel lowers this to its own limit, `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;

/// A listener on the current runtime.
pub fn listener(addr: ListenAddr) -> Result<TcpListener, BindError> {
    bind(addr, false, |_| Ok(()))
        .and_then(|socket| TcpListener::from_std(socket.into()))
        .map_err(|cause| BindError { addr, cause })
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

/// Has `open` bind the address. On a machine without IPv6, `:PORT` falls back on `0.0.0.0:PORT`.
pub fn at(addr: ListenAddr, open: impl Fn(SocketAddr) -> io::Result<Socket>) -> io::Result<Socket> {
    match addr {
        ListenAddr::One(local) => open(local),
        ListenAddr::Every(port) => open((Ipv6Addr::UNSPECIFIED, port).into()).or_else(|error: io::Error| {
            let no_ipv6 = matches!(error.raw_os_error(), Some(libc::EAFNOSUPPORT | libc::EADDRNOTAVAIL));
            if no_ipv6 { open((Ipv4Addr::UNSPECIFIED, port).into()) } else { Err(error) }
        }),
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

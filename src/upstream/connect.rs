//! Opens a stream to an endpoint, for a client or for the gateway itself.

use std::io;
use std::net::{IpAddr, SocketAddr};

use socket2::{Domain, SockAddr, Socket, Type};

use crate::model::{Address, UnixPath};
use crate::sys;

#[derive(Clone, Copy, Default)]
pub struct ConnectOptions {
    /// The client's address, for a transparent dial.
    pub source: Option<IpAddr>,
    /// Bytes are ready to be sent, and can carry the last packet of TCP's handshake. Without any, that would be held back.
    pub speaks_first: bool,
}

/// Starts to connect without blocking. Only a TCP socket is given to `before_tcp`, ahead of its first packet.
pub fn start(
    address: &Address,
    options: ConnectOptions,
    before_tcp: impl FnOnce(&Socket, SocketAddr),
) -> io::Result<Socket> {
    let addr = match address {
        Address::Ip(addr) => *addr,
        Address::Unix(_) if options.source.is_some() => return Err(io::ErrorKind::Unsupported.into()),
        Address::Unix(path) => return connect_unix(path),
    };
    let socket = sys::tcp_socket(addr)?;
    before_tcp(&socket, addr);
    socket.set_tcp_nodelay(true)?;
    sys::search_ports_in_order(&socket);
    if options.speaks_first {
        sys::delay_acks(&socket)?;
    }
    if let Some(source) = options.source {
        sys::bind_transparently(&socket, source)?;
    }
    match socket.connect(&addr.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

/// The connect succeeds or fails at once, even if the listener's queue is full.
fn connect_unix(path: &UnixPath) -> io::Result<Socket> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    socket.connect(&SockAddr::unix(path.as_str())?)?;
    // Whoever can write to the socket's folder can link it to the control socket at any time, so no test of the path would do.
    if sys::own_socket::is_connected_to_gateway(&socket)? {
        let reason = "it is the gateway's own control socket";
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, reason));
    }
    Ok(socket)
}

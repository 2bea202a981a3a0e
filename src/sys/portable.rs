//! What [`linux`](super) provides, for other Unix systems: the copy path, without the tuning.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use mio::Interest;
use socket2::{Domain, SockAddr, Socket, Type};

pub const REUSEPORT_BALANCES: bool = false;
pub const EPIPE_FOLLOWS_FIN: bool = false;
pub const SHORT_READ_DRAINS: bool = false;
pub const CLOSE_RECEIVED_ON_EXEC: rustix::net::RecvFlags = rustix::net::RecvFlags::empty();
pub const READ_INTEREST: Interest = Interest::READABLE;

pub fn tcp_socket(addr: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(addr), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

pub fn accept(listener: &Socket) -> io::Result<(Socket, SockAddr)> {
    let (socket, peer) = listener.accept()?;
    socket.set_nonblocking(true)?;
    socket.set_tcp_nodelay(true)?;
    Ok((socket, peer))
}

pub fn accept_queue_len(_: &Socket) -> Option<usize> {
    None
}

pub fn defer_accept(_: &Socket, _: bool) -> io::Result<()> {
    Ok(())
}

pub fn search_ports_in_order(_: &Socket) {}

pub fn bind_transparently(_: &Socket, _: IpAddr) -> io::Result<()> {
    check_transparency()
}

pub fn check_transparency() -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn limit_unsent(_: &Socket, _: u32) {}

pub fn least_round_trip(_: &Socket) -> Option<Duration> {
    None
}

pub fn largest_window() -> u32 {
    0
}

pub fn fix_window(_: &Socket, _: Option<u32>) {}

pub fn delay_acks(_: &Socket) -> io::Result<()> {
    Ok(())
}

pub fn recv(mut socket: &Socket, buffer: &mut [u8]) -> io::Result<usize> {
    socket.read(buffer)
}

pub fn send(socket: &Socket, bytes: &[u8], _more: bool) -> io::Result<usize> {
    socket.send(bytes)
}

pub fn pipe(_: usize) -> io::Result<(OwnedFd, OwnedFd)> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn splice(_: impl AsFd, _: impl AsFd, _: usize) -> io::Result<usize> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn unacknowledged(_: &Socket) -> Option<usize> {
    None
}

pub fn since_last_send(_: &Socket) -> Option<Duration> {
    None
}

pub fn hold_off_writers(_: &Path) -> io::Result<std::fs::File> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn return_free_memory() {}

//! Other systems open no socket for QUIC, so nothing else here is ever reached.

use std::io;

use socket2::Socket;

use super::datagram::{Arrived, Datagram, Peer};

#[derive(Default)]
pub struct Batch;

impl Batch {
    pub fn receive(&mut self, _: &Socket) -> io::Result<bool> {
        Err(unsupported())
    }

    pub fn rest(&mut self) {}

    pub fn arrived(&self) -> impl Iterator<Item = Arrived<'_>> {
        std::iter::empty()
    }
}

pub fn open(_: std::net::SocketAddr) -> io::Result<Socket> {
    Err(unsupported())
}

pub fn tune(_: &Socket, _is_ipv6: bool) -> io::Result<()> {
    Err(unsupported())
}

pub fn ask_for_destination(_: &Socket, _is_ipv6: bool) -> io::Result<()> {
    Err(unsupported())
}

pub fn send(_: &Socket, _: Peer, _: &[Datagram<'_>]) -> io::Result<usize> {
    Err(unsupported())
}

fn unsupported() -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, "`quic` needs Linux")
}

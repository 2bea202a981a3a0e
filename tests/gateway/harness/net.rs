//! Addresses, and just enough HTTP for the admin address.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::process;
use std::sync::atomic::{AtomicU32, Ordering};

use socket2::{Domain, Socket, Type};

use super::PATIENCE;

/// Below the ephemeral range, so that the kernel gives none of these ports to another socket.
const FIRST_PORT: u32 = 10_000;
const PORTS: u32 = 20_000;

/// An address where nothing listens, and that no other test will be given.
///
/// Each test process has a loopback IP of its own, made from its id, and counts through ports.
pub fn free_address() -> SocketAddr {
    static TAKEN: AtomicU32 = AtomicU32::new(0);

    let pid = process::id();
    let [_, high, middle, low] = pid.to_be_bytes();
    let ip = Ipv4Addr::new(127, high + 1, middle, low);
    // A wildcard listener takes its port on every IP, so processes also start far apart.
    let start = pid % 20 * 1000;
    (0..PORTS)
        .map(|_| FIRST_PORT + (start + TAKEN.fetch_add(1, Ordering::Relaxed)) % PORTS)
        .map(|port| SocketAddr::from((ip, port as u16)))
        .find(|&address| can_bind(address))
        .expect("a free port")
}

/// The probe never listens: a child that another test is spawning holds a copy of it for a moment,
/// and a listening copy would keep the gateway from binding.
fn can_bind(address: SocketAddr) -> bool {
    let probe = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    probe.set_reuse_address(true).unwrap();
    probe.bind(&address.into()).is_ok()
}

pub fn is_listening(address: SocketAddr) -> bool {
    TcpStream::connect(address).is_ok()
}

pub struct Response {
    pub status: u16,
    pub body: String,
}

pub fn http(address: SocketAddr, method: &str, path: &str) -> io::Result<Response> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(format!("{method} {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes())?;
    let mut text = String::new();
    stream.read_to_string(&mut text)?;
    parse_response(&text).ok_or_else(|| io::Error::other(format!("not HTTP: {text:?}")))
}

fn parse_response(text: &str) -> Option<Response> {
    let (head, body) = text.split_once("\r\n\r\n")?;
    Some(Response { status: head.split(' ').nth(1)?.parse().ok()?, body: body.to_owned() })
}

//! A nameserver that leads every name to the backend, and counts the lookups.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};

use crate::names::{Answers, STEADY};
use crate::wire::dns::{Query, ResponseCode};
use crate::wire::link::unless_blocked;
use crate::wire::reactor::{Owner, Reactor};

/// Longer than a run, so that a proxy's own bound decides how long it keeps an answer.
const TTL: u32 = 3600;
/// More than snigate keeps of a name. With the longest name they still fit a datagram of 512 bytes.
pub const MOST_ADDRESSES: usize = 10;
/// The addresses of 127.0.0.0/8, less the first and the last.
const LOOPBACK_HOSTS: u32 = (1 << 24) - 2;

pub struct Nameserver {
    socket: UdpSocket,
    answers: Answers,
    /// How many different addresses it has given out.
    given: u32,
    pub lookups: Lookups,
}

/// The queries for IPv4 addresses so far.
#[derive(Clone, Copy, Default)]
pub struct Lookups {
    pub all: usize,
    /// Those for each of [`STEADY`].
    pub steady: [usize; STEADY.len()],
}

impl Nameserver {
    pub fn bind(address: SocketAddr, answers: Answers) -> io::Result<Self> {
        let socket = UdpSocket::bind(address)?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket, answers, given: 0, lookups: Lookups::default() })
    }

    pub fn attach(&self, reactor: &Reactor) -> io::Result<()> {
        reactor.watch_reads(&self.socket, Owner::Nameserver)
    }

    /// Answers every query that has come.
    pub fn answer(&mut self) -> io::Result<()> {
        let mut datagram = [0; 512];
        while let Some((length, peer)) = unless_blocked(self.socket.recv_from(&mut datagram))? {
            let Some(query) = Query::read(&datagram[..length]) else { continue };
            let addresses = if query.wants_ipv4() { self.look_up(&query) } else { Vec::new() };
            self.socket.send_to(&query.reply(ResponseCode::NoError, TTL, &addresses), peer)?;
        }
        Ok(())
    }

    fn look_up(&mut self, query: &Query) -> Vec<Ipv4Addr> {
        self.lookups.all += 1;
        for (count, steady) in self.lookups.steady.iter_mut().zip(STEADY) {
            *count += usize::from(query.begins_like(steady.name));
        }
        match self.answers {
            Answers::Usual => vec![Ipv4Addr::LOCALHOST],
            Answers::Worst => (0..MOST_ADDRESSES).map(|_| self.new_address()).collect(),
        }
    }

    fn new_address(&mut self) -> Ipv4Addr {
        self.given = (self.given + 1) % LOOPBACK_HOSTS;
        Ipv4Addr::from_bits(Ipv4Addr::LOCALHOST.to_bits() + self.given)
    }
}

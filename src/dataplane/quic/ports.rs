//! The UDP sockets that clients send to. Each stays open while its address is served, or a session answers from it.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Weak};

use socket2::Socket;

use crate::dataplane::listen;
use crate::model::ListenAddr;
use crate::net::bind::{self, BindError};
use crate::sys::udp::{self, Datagram, Recipient, SendReport};

/// All of a worker's clients share one queue. The kernel lowers this to `net.core.rmem_max`.
const BUFFER_BYTES: usize = 4 << 20;

/// A client's address, and the one of ours that it sends to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FourTuple {
    pub client: SocketAddr,
    pub server: SocketAddr,
}

pub struct UdpListener {
    pub addr: ListenAddr,
    pub socket: Socket,
    /// The worker that reads the socket. Any worker may send from it.
    pub worker: usize,
    is_ipv6: bool,
}

impl UdpListener {
    fn new(addr: ListenAddr, socket: Socket, worker: usize) -> Arc<Self> {
        let is_ipv6 = socket.local_addr().is_ok_and(|local| local.is_ipv6());
        Arc::new(Self { addr, socket, worker, is_ipv6 })
    }

    pub fn send(&self, FourTuple { client, server }: FourTuple, datagrams: &[Datagram<'_>]) -> SendReport {
        let recipient = Recipient::At { remote: client, local: server.ip(), is_ipv6_socket: self.is_ipv6 };
        udp::send(&self.socket, recipient, datagrams)
    }

    /// Sends a packet of the gateway's own.
    pub fn reply(&self, tuple: FourTuple, bytes: &[u8]) {
        self.send(tuple, &[Datagram { bytes, ecn: 0 }]);
    }
}

pub struct UdpListeners {
    workers: usize,
    served: Vec<Arc<UdpListener>>,
    retired: Vec<Weak<UdpListener>>,
}

impl UdpListeners {
    pub fn new(workers: usize, mut inherited: Vec<(ListenAddr, Socket)>) -> Self {
        inherited.sort_by_key(|(_, socket)| socket.as_raw_fd());
        let mut served: Vec<Arc<UdpListener>> = Vec::new();
        for (addr, socket) in inherited {
            // A socket from systemd lacks the options.
            if let Err(error) = socket.local_addr().and_then(|local| tune(&socket, local.is_ipv6())) {
                tracing::warn!(address = %addr, %error, "can't set the options of an inherited socket");
            }
            let worker = served.iter().filter(|port| port.addr == addr).count() % workers;
            served.push(UdpListener::new(addr, socket, worker));
        }
        Self { workers, served, retired: Vec::new() }
    }

    pub fn open(&self) -> Vec<Arc<UdpListener>> {
        self.served.iter().cloned().chain(self.retired.iter().filter_map(Weak::upgrade)).collect()
    }

    /// The sockets for these addresses, of which those that are new are bound now.
    pub fn prepare(&self, wanted: &[ListenAddr]) -> Result<Vec<Arc<UdpListener>>, BindError> {
        let open = self.open();
        let mut ports = Vec::new();
        for &addr in wanted {
            let is_for_it = |port: &&Arc<UdpListener>| listen::is_socket_for(port.addr, addr);
            let had: Vec<_> = open.iter().filter(is_for_it).cloned().collect();
            // A served address gets no more sockets, since the kernel would then spread its clients anew.
            if self.served.iter().find(is_for_it).is_none() {
                ports.extend(self.bind(addr, &had, &open).map_err(|cause| BindError {
                    addr,
                    cause: io::Error::new(cause.kind(), format!("{cause}; this is UDP, for `quic`")),
                })?);
            }
            ports.extend(had);
        }
        Ok(ports)
    }

    /// Says whether the workers have new sockets to read.
    pub fn commit(&mut self, ports: Vec<Arc<UdpListener>>) -> bool {
        let old = std::mem::replace(&mut self.served, ports);
        let is_in = |ports: &[Arc<UdpListener>], port: &Arc<UdpListener>| {
            ports.iter().any(|other| Arc::ptr_eq(other, port))
        };
        self.retired.extend(old.iter().map(Arc::downgrade));
        self.retired.retain(|port| port.upgrade().is_some_and(|port| !is_in(&self.served, &port)));
        self.served.iter().any(|port| !is_in(&old, port))
    }

    /// Binds a socket for each worker that has none in `had`.
    fn bind(
        &self,
        addr: ListenAddr,
        had: &[Arc<UdpListener>],
        open: &[Arc<UdpListener>],
    ) -> io::Result<Vec<Arc<UdpListener>>> {
        let mut added: Vec<Arc<UdpListener>> = Vec::new();
        for worker in (0..self.workers).filter(|worker| had.iter().all(|port| port.worker != *worker)) {
            // The first socket is bound without SO_REUSEPORT, so that a second gateway gets an error.
            let mut share = false;
            for port in open.iter().chain(&added).filter(|port| port.addr.overlaps(addr)) {
                port.socket.set_reuse_port(true)?;
                share = true;
            }
            let socket = bind::at(addr, |local: SocketAddr| {
                let socket = udp::open(local)?;
                if local.is_ipv6() {
                    socket.set_only_v6(matches!(addr, ListenAddr::One(_)))?;
                }
                socket.set_reuse_port(share)?;
                tune(&socket, local.is_ipv6())?;
                socket.bind(&local.into()).map(|()| socket)
            })?;
            added.push(UdpListener::new(addr, socket, worker));
        }
        Ok(added)
    }
}

fn tune(socket: &Socket, is_ipv6: bool) -> io::Result<()> {
    udp::tune(socket, is_ipv6)?;
    udp::ask_for_destination(socket, is_ipv6)?;
    socket.set_recv_buffer_size(BUFFER_BYTES)?;
    socket.set_send_buffer_size(BUFFER_BYTES)
}

//! The server behind the proxy. The hello tells it what each connection wants.

mod nameserver;
mod server;

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::ServerConfig;
use slab::Slab;
use socket2::{Domain, Socket, Type};

use self::nameserver::Nameserver;
pub use self::nameserver::{Lookups, MOST_ADDRESSES};
use self::server::Server;
use crate::host::namespace;
use crate::names::Answers;
use crate::wire::link::{Link, unless_blocked};
use crate::wire::reactor::{Owner, Reactor, Ready};
use crate::wire::{CHUNK, Step, tls};

/// An overflowing accept queue costs a second's wait for a retransmission.
pub const BACKLOG: i32 = 4096;

pub struct Backend {
    listener: Socket,
    address: SocketAddr,
    servers: Slab<Server>,
    tls: Arc<ServerConfig>,
    buffer: Vec<u8>,
    nameserver: Option<Nameserver>,
}

impl Backend {
    pub fn bind(address: SocketAddr) -> Result<Self> {
        let listener = listen(address).with_context(|| format!("can't listen on {address}"))?;
        Ok(Self {
            address: listener.local_addr()?.as_socket().context("not an IP socket")?,
            listener,
            servers: Slab::new(),
            tls: tls::server_config()?,
            buffer: vec![0; CHUNK],
            nameserver: None,
        })
    }

    pub fn beside_the_clients() -> Result<Self> {
        Self::bind((namespace::load_ip(), 0).into())
    }

    /// A backend on loopback that is also, over UDP at the same address, the nameserver that leads to it.
    pub fn with_nameserver(answers: Answers) -> Result<Self> {
        let ip = match answers {
            Answers::Usual => Ipv4Addr::LOCALHOST,
            Answers::Worst => {
                ensure!(
                    namespace::is_inside(),
                    "its backend listens on every address, which needs a network namespace"
                );
                Ipv4Addr::UNSPECIFIED
            }
        };
        let backend = Self::bind((ip, 0).into())?;
        let address = (Ipv4Addr::LOCALHOST, backend.address.port()).into();
        let nameserver = Nameserver::bind(address, answers).context("can't start the nameserver")?;
        Ok(Self { address, nameserver: Some(nameserver), ..backend })
    }

    /// `None` if it has no nameserver.
    pub fn lookups(&self) -> Option<Lookups> {
        self.nameserver.as_ref().map(|nameserver| nameserver.lookups)
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn open_connections(&self) -> usize {
        self.servers.len()
    }

    /// The backend runs only while this reactor's events are passed to [`Self::handle`].
    pub fn attach(&self, reactor: &Reactor) -> io::Result<()> {
        if let Some(nameserver) = &self.nameserver {
            nameserver.attach(reactor)?;
        }
        reactor.watch(&self.listener, Owner::Listener)
    }

    /// A connection that fails is dropped, and the backend can go on.
    pub fn handle(&mut self, reactor: &mut Reactor, ready: Ready) -> Result<()> {
        let key = match (ready.owner, &mut self.nameserver) {
            (Owner::Server(key), _) => key,
            (Owner::Nameserver, Some(nameserver)) => return nameserver.answer().context("at the nameserver"),
            _ => return self.accept(reactor).context("the backend can't accept"),
        };
        let server = &mut self.servers[key];
        server.link.note(ready);
        if reactor.is_deferred(ready.owner) {
            return Ok(());
        }
        let step = server.advance(&self.tls, &mut self.buffer);
        match step {
            Ok(Step::Waiting | Step::Rested) => {}
            Ok(Step::Yielded) => reactor.defer(ready.owner),
            Ok(Step::Closed) | Err(_) => drop(self.servers.remove(key)),
        }
        step.map(drop).context("at the backend")
    }

    fn accept(&mut self, reactor: &Reactor) -> io::Result<()> {
        let flags = libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;
        while let Some((socket, _)) = unless_blocked(self.listener.accept4(flags))? {
            reactor.watch(&socket, Owner::Server(self.servers.vacant_key()))?;
            self.servers.insert(Server::new(Link::new(socket)));
        }
        Ok(())
    }
}

fn listen(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    // Accepted sockets inherit this.
    socket.set_tcp_nodelay(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}

//! The listening sockets, by address. One is never closed while its address is served, because
//! that would reset the connections queued on it.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::Socket;

use super::listen::{self, ListeningSocket};
use super::quic::{UdpListener, UdpListeners};
use super::worker::{Worker, Workers};
use crate::model::{ListenAddr, ListenProtocol, Listener};
use crate::net::bind::{BindError, bind};
use crate::sys;

/// How long a socket outlives a move to a narrower address: the handshakes begun on it, which
/// `TCP_DEFER_ACCEPT` holds for a second, still arrive there.
pub const GRACE: Duration = Duration::from_millis(1200);

/// The sockets of one address: one for each worker, over which the kernel spreads connections.
struct SocketGroup {
    addr: ListenAddr,
    sockets: Vec<Arc<ListeningSocket>>,
    retired: Option<Instant>,
    /// Whether a client is accepted before it has sent anything.
    is_eager: bool,
}

pub struct Listeners {
    workers: Arc<Workers>,
    groups: Vec<SocketGroup>,
    pub ports: UdpListeners,
    /// The workers don't have `groups` as they are now.
    changed: bool,
    closed: bool,
    /// The process before this one still does the accepting.
    is_held: bool,
    /// Kept open until the hand-over, since QUIC sessions of the old process may answer from them.
    inherited_ports: Vec<Arc<UdpListener>>,
}

/// A change whose sockets are bound. Dropping it undoes that.
pub struct Plan {
    wanted: Vec<ListenAddr>,
    /// The addresses where a silent client has to be noticed at once.
    eager: Vec<ListenAddr>,
    added: Vec<SocketGroup>,
    ports: Vec<Arc<UdpListener>>,
}

impl Listeners {
    /// Inherited sockets are treated as those of an earlier configuration: the first one keeps
    /// the addresses that it serves, with all their sockets.
    pub fn new(
        workers: Arc<Workers>,
        inherited: Vec<(ListenAddr, Socket)>,
        ports: UdpListeners,
        is_held: bool,
    ) -> Self {
        let mut groups: Vec<SocketGroup> = Vec::new();
        for (addr, socket) in inherited {
            if let Err(error) = tune(&socket) {
                tracing::warn!(address = %addr, %error, "can't set the options of an inherited socket");
            }
            let listener = Arc::new(ListeningSocket { addr, socket });
            match groups.iter_mut().find(|group| group.addr == addr) {
                Some(group) => group.sockets.push(listener),
                None => {
                    groups.push(SocketGroup { addr, sockets: vec![listener], retired: None, is_eager: false })
                }
            }
        }
        let inherited_ports = if is_held { ports.open() } else { Vec::new() };
        let changed = !groups.is_empty() || !ports.open().is_empty();
        Self { workers, changed, groups, ports, closed: false, is_held, inherited_ports }
    }

    pub fn sockets(&self) -> impl Iterator<Item = &Socket> {
        self.groups.iter().flat_map(|group| &group.sockets).map(|listener| &listener.socket)
    }

    /// Binds the address for a moment, unless we have it or are closed.
    pub fn can_listen(&self, Listener { addr, protocol }: Listener) -> Result<(), BindError> {
        match protocol {
            _ if self.closed => Ok(()),
            ListenProtocol::Quic => self.ports.prepare(&[addr]).map(drop),
            _ if self.groups.iter().any(|group| group.addr.overlaps(addr)) => Ok(()),
            _ => bind(addr, false, |_| Ok(())).map(drop).map_err(|cause| BindError { addr, cause }),
        }
    }

    pub fn prepare(
        &self,
        wanted: Vec<ListenAddr>,
        eager: Vec<ListenAddr>,
        quic: &[ListenAddr],
    ) -> Result<Plan, BindError> {
        let new = wanted.iter().filter(|addr| {
            !self.closed && self.groups.iter().all(|group| !listen::is_socket_for(group.addr, **addr))
        });
        let added = new
            .map(|&addr| self.bind(addr).map_err(|cause| BindError { addr, cause }))
            .collect::<Result<_, _>>()?;
        Ok(Plan { wanted, eager, added, ports: self.ports.prepare(if self.closed { &[] } else { quic })? })
    }

    /// Says whether [`Self::close_retired`] is due after [`GRACE`].
    pub fn commit(&mut self, Plan { wanted, eager, added, ports }: Plan) -> bool {
        // A drain may have begun since the plan was made.
        if self.closed {
            return false;
        }
        for unwanted in
            self.groups.extract_if(.., |group| !wanted.iter().any(|addr| addr.overlaps(group.addr)))
        {
            tracing::info!(address = %unwanted.addr, "no longer listening: no ingress has this address");
            self.changed = true;
        }
        for group in &mut self.groups {
            let served = wanted.iter().any(|addr| addr.covers(group.addr));
            group.retired = (!served).then(|| group.retired.unwrap_or_else(Instant::now));
        }
        self.changed |= self.ports.commit(ports);
        if std::mem::take(&mut self.changed) || !added.is_empty() {
            for group in &added {
                tracing::info!(address = %group.addr, "listening");
            }
            self.groups.extend(added);
            self.hand_out();
        }
        for group in &mut self.groups {
            group.is_eager = eager.iter().any(|addr| addr.overlaps(group.addr));
        }
        self.defer_accepts();
        self.groups.iter().any(|group| group.retired.is_some())
    }

    pub fn close_retired(&mut self) {
        self.groups.retain(|group| group.retired.is_none_or(|since| since.elapsed() < GRACE));
        self.hand_out();
    }

    pub fn release(&mut self) {
        self.is_held = false;
        self.defer_accepts();
        self.hand_out();
        self.inherited_ports.clear();
    }

    /// Drops the sockets without telling the workers, which have given theirs up to the next process.
    pub fn forget(&mut self) {
        self.closed = true;
        self.groups.clear();
        self.ports.commit(Vec::new());
    }

    /// Stops accepting for good.
    pub fn close(&mut self) {
        self.forget();
        self.hand_out();
    }

    /// Sockets that the process before this one still accepts on keep its setting, since the upgrade may fail.
    fn defer_accepts(&self) {
        for group in self.groups.iter().filter(|_| !self.is_held) {
            for listener in &group.sockets {
                // At worst a silent client is noticed a second late.
                let _ = sys::defer_accept(&listener.socket, !group.is_eager);
            }
        }
    }

    /// Every socket gets a worker, and every worker a socket of each address.
    fn hand_out(&self) {
        if self.is_held {
            return;
        }
        let ports = self.ports.open();
        self.workers.ask(move |worker| worker.quic.listen(&ports, worker.poll.registry()));
        let workers = self.workers.len();
        self.workers.ask_each((0..workers).map(|number| {
            let groups = self.groups.iter().map(|group| &group.sockets);
            let share =
                groups.flat_map(|sockets| sockets.iter().skip(number % sockets.len()).step_by(workers));
            let share = share.cloned().collect();
            move |worker: &mut Worker| worker.listen(share)
        }));
    }

    fn bind(&self, addr: ListenAddr) -> io::Result<SocketGroup> {
        let overlapped =
            self.groups.iter().filter(|group| group.addr.overlaps(addr)).flat_map(|group| &group.sockets);
        let mut share = false;
        for listener in overlapped {
            listener.socket.set_reuse_port(true)?;
            share = true;
        }
        // The first socket is bound without SO_REUSEPORT, so that a second gateway gets an error
        // and not half of our traffic.
        let first = bind(addr, share, tune);
        let mut sockets = vec![first.map_err(|error| {
            listen::blame_overlap(error, addr, self.groups.iter().map(|group| group.addr))
        })?];
        while sockets.len() < self.workers.len() {
            sockets[0].set_reuse_port(true)?;
            sockets.push(bind(addr, true, tune)?);
        }
        let sockets = sockets.into_iter().map(|socket| Arc::new(ListeningSocket { addr, socket })).collect();
        Ok(SocketGroup { addr, sockets, retired: None, is_eager: false })
    }
}

/// Accepted sockets inherit this option, which saves setting it on each.
fn tune(socket: &Socket) -> io::Result<()> {
    socket.set_tcp_nodelay(true)
}

//! Reads a worker's UDP sockets, and takes each datagram to its session.

use std::collections::VecDeque;
use std::io;
use std::ops::ControlFlow::Continue;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Weak};
use std::time::Instant;

use mio::unix::SourceFd;
use mio::{Interest, Registry};
use slab::Slab;
use smallvec::SmallVec;

use super::context::Context;
use super::demux::Demux;
use super::directory::FourTuple;
use super::ports::Port;
use super::sessions::Sessions;
use super::switchboard::{Inbound, OwnedInbound};
use crate::dataplane::token::{EventTarget, SocketKey};
use crate::sys::udp::RecvBatch;

pub struct Dispatcher {
    pub sessions: Sessions,
    ports: Slab<Weak<Port>>,
    batch: RecvBatch,
    /// The sockets whose last batch was full. Each is read once in a turn, so that none starves the rest.
    unread: Vec<EventTarget>,
    demux: Demux,
}

impl Dispatcher {
    pub fn new(worker: usize) -> Self {
        Self {
            sessions: Sessions::new(worker),
            ports: Slab::new(),
            batch: RecvBatch::default(),
            unread: Vec::new(),
            demux: Demux::default(),
        }
    }

    /// Reads those of the ports that are this worker's, for as long as they are open.
    pub fn listen(&mut self, ports: &[Arc<Port>], registry: &Registry) {
        self.ports.retain(|_, port| port.strong_count() > 0);
        for port in ports.iter().filter(|port| port.worker == self.sessions.worker) {
            if self.ports.iter().all(|(_, known)| known.as_ptr() != Arc::as_ptr(port)) {
                let token = EventTarget::Port(self.ports.insert(Arc::downgrade(port))).into();
                if let Err(error) =
                    registry.register(&mut SourceFd(&port.socket.as_raw_fd()), token, Interest::READABLE)
                {
                    tracing::error!(address = %port.addr, %error, "can't watch a listening socket");
                }
            }
        }
    }

    /// Leaves the ports, with what is queued on them, and the sessions to the process that has taken over.
    pub fn leave(&mut self, cx: &Context<'_>) {
        for port in self.ports.drain().filter_map(|port| port.upgrade()) {
            let _ = cx.registry.deregister(&mut SourceFd(&port.socket.as_raw_fd()));
        }
        self.sessions.release_all(cx);
    }

    pub fn due(&self, now: Instant) -> Option<Instant> {
        if self.unread.is_empty() { self.sessions.due() } else { Some(now) }
    }

    pub fn on_ready(&mut self, target: EventTarget, cx: &mut Context<'_>) {
        let has_more = match target {
            EventTarget::Port(slot) => self.read_port(slot, cx),
            EventTarget::Upstream(key) => self.read_upstream(key, cx),
            _ => false,
        };
        if has_more && !self.unread.contains(&target) {
            self.unread.push(target);
        }
    }

    pub fn take_turn(&mut self, cx: &mut Context<'_>) {
        for target in std::mem::take(&mut self.unread) {
            self.on_ready(target, cx);
        }
        self.sessions.fire_timers(cx);
    }

    /// Takes the datagrams that other workers have read for this one's sessions.
    pub fn read_mail(&mut self, cx: &mut Context<'_>) {
        let datagrams = cx.shared.quic.collect(self.sessions.worker);
        self.demux.deliver(datagrams.iter().map(OwnedInbound::inbound), false, &mut self.sessions, cx);
    }

    /// Frees the buffers of a worker that has gone idle.
    pub fn rest(&mut self) {
        self.batch.rest();
        self.demux.early = VecDeque::new();
        self.sessions.rest();
    }

    fn read_port(&mut self, slot: usize, cx: &mut Context<'_>) -> bool {
        let Some(port) = &self.ports.get(slot).and_then(Weak::upgrade) else { return false };
        let has_more = self.batch.receive(&port.socket).unwrap_or(false);
        let inbound = self.batch.arrived().filter_map(|arrived| {
            let tuple =
                FourTuple { client: arrived.remote?, server: (arrived.local?, port.addr.port()).into() };
            Some(arrived.datagrams().map(move |datagram| Inbound { port, tuple, datagram }))
        });
        self.demux.deliver(inbound.flatten(), true, &mut self.sessions, cx);
        has_more
    }

    fn read_upstream(&mut self, key: SocketKey, cx: &mut Context<'_>) -> bool {
        let mut has_more = false;
        self.sessions.run(key.slot, cx, |session, cx| {
            let mut backends = session
                .state
                .paths
                .iter()
                .enumerate()
                .filter_map(|(at, path)| Some((at, path.sockets.backend.as_ref()?)));
            let Some((at, backend)) = backends.find(|(_, backend)| backend.serial == Some(key.serial)) else {
                return Continue(());
            };
            match self.batch.receive(&backend.socket) {
                Ok(is_full) => {
                    has_more = is_full;
                    let datagrams: SmallVec<[_; 64]> =
                        self.batch.arrived().flat_map(|arrived| arrived.datagrams()).collect();
                    session.on_backend(at, &datagrams, cx);
                    Continue(())
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => Continue(()),
                Err(error) => {
                    // A read reports an error first, so datagrams may wait behind it.
                    has_more = true;
                    session.on_backend_error(&error, cx)
                }
            }
        });
        has_more
    }
}

//! A worker's listening sockets.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Interest, Registry};
use slab::Slab;
use socket2::Socket;

use crate::dataplane::listen::ListeningSocket;
use crate::dataplane::token::EventTarget;
use crate::model::{ListenAddr, unmapped};
use crate::sys;
use crate::telemetry::log::throttled;

/// A flood of new connections gets this many accepts for each turn of the established ones.
const BATCH: usize = 32;
/// How long to leave the queue alone when there is no descriptor to accept with.
const BACK_OFF: Duration = Duration::from_millis(50);

pub struct Accepted {
    pub socket: Socket,
    pub peer: SocketAddr,
    pub listener: ListenAddr,
}

#[derive(Default)]
pub struct WorkerAcceptor {
    listeners: Slab<Arc<ListeningSocket>>,
    /// The slots of listeners that may have connections queued.
    ready: Vec<usize>,
    paused_until: Option<Instant>,
}

impl WorkerAcceptor {
    /// Connections still queued on a socket that is given up are accepted first.
    pub fn replace(
        &mut self,
        wanted: Vec<Arc<ListeningSocket>>,
        registry: &Registry,
        mut each: impl FnMut(Accepted),
    ) {
        self.listeners.retain(|_, listener| {
            let stays = wanted.iter().any(|wanted| Arc::ptr_eq(wanted, listener));
            if !stays {
                let _ = registry.deregister(&mut SourceFd(&listener.socket.as_raw_fd()));
                let _ = accept(listener, usize::from(u16::MAX), &mut each);
            }
            stays
        });
        self.ready.retain(|&slot| self.listeners.contains(slot));
        for listener in wanted {
            if self.listeners.iter().all(|(_, known)| !Arc::ptr_eq(known, &listener)) {
                let fd = listener.socket.as_raw_fd();
                let address = listener.addr;
                let token = EventTarget::Listener(self.listeners.insert(listener)).into();
                if let Err(error) = registry.register(&mut SourceFd(&fd), token, Interest::READABLE) {
                    tracing::error!(%address, %error, "can't watch a listening socket");
                }
            }
        }
    }

    /// Gives up all its sockets, and leaves what is queued on them to the process that has taken over.
    pub fn leave(&mut self, registry: &Registry) {
        for listener in std::mem::take(self).listeners.drain() {
            let _ = registry.deregister(&mut SourceFd(&listener.socket.as_raw_fd()));
        }
    }

    pub fn mark_ready(&mut self, slot: usize) {
        if self.listeners.contains(slot) && !self.ready.contains(&slot) {
            self.ready.push(slot);
        }
    }

    /// When there is more to accept without a further event.
    pub fn due(&self, now: Instant) -> Option<Instant> {
        (!self.ready.is_empty()).then(|| self.paused_until.unwrap_or(now))
    }

    pub fn accept_ready(&mut self, now: Instant, mut each: impl FnMut(Accepted)) {
        if self.due(now).is_none_or(|due| now < due) {
            return;
        }
        self.paused_until = None;
        self.ready.retain(|&slot| {
            accept(&self.listeners[slot], BATCH, &mut each).unwrap_or_else(|error| {
                throttled!(warn, %error, "can't accept connections; backing off");
                self.paused_until = Some(now + BACK_OFF);
                true
            })
        });
    }
}

/// Accepts up to `most` connections, and says whether more may be queued.
fn accept(listener: &ListeningSocket, most: usize, each: &mut impl FnMut(Accepted)) -> io::Result<bool> {
    // A connection that comes after this count brings an event of its own.
    let queued = sys::accept_queue_len(&listener.socket).unwrap_or(usize::MAX);
    for _ in 0..queued.min(most) {
        match sys::accept(&listener.socket) {
            Ok((socket, peer)) => {
                if let Some(peer) = peer.as_socket().map(unmapped) {
                    each(Accepted { socket, peer, listener: listener.addr });
                }
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(queued > most)
}

//! Puts connections' sockets on the poller, each under a token of its own.

use std::io;
use std::os::fd::AsRawFd;

use mio::unix::SourceFd;
use mio::{Interest, Registry};

use crate::dataplane::tcp::Connection;
use crate::dataplane::tcp::relay::{Peer, Watch};
use crate::dataplane::token::{EventTarget, SocketKey};

/// Priority events report urgent bytes, which stall `splice`.
const READS: Interest = Interest::READABLE.add(Interest::PRIORITY);

#[derive(Default)]
pub struct SocketWatcher {
    last_serial: u32,
}

impl SocketWatcher {
    /// Has the poller report what the connection's sockets now need. Closing a socket takes it off the poller.
    pub fn update(
        &mut self,
        connection: &mut Connection,
        slot: usize,
        registry: &Registry,
    ) -> io::Result<()> {
        self.watch(&mut connection.client, EventTarget::Client, slot, registry)?;
        for backend in connection.backends() {
            self.watch(backend, EventTarget::Backend, slot, registry)?;
        }
        Ok(())
    }

    fn watch(
        &mut self,
        peer: &mut Peer,
        target: fn(SocketKey) -> EventTarget,
        slot: usize,
        registry: &Registry,
    ) -> io::Result<()> {
        let watch = peer.watch();
        let interest = match watch {
            Watch::Reads => READS,
            Watch::Writes => Interest::WRITABLE,
            Watch::Both => READS | Interest::WRITABLE,
        };
        let fd = &mut SourceFd(&peer.socket().as_raw_fd());
        match peer.watched.replace(watch) {
            Some(before) if before == watch => Ok(()),
            Some(_) => registry.reregister(fd, target(SocketKey::new(peer.serial, slot)).into(), interest),
            None => {
                self.last_serial = self.last_serial.wrapping_add(1);
                peer.serial = self.last_serial;
                registry.register(fd, target(SocketKey::new(peer.serial, slot)).into(), interest)
            }
        }
    }
}

/// The connection's socket that an event is about. `None` if that socket has been closed.
pub fn socket_of(connection: &mut Connection, target: EventTarget) -> Option<&mut Peer> {
    let has =
        |peer: &Peer, key: SocketKey| peer.watched.is_some() && SocketKey::new(peer.serial, key.slot) == key;
    match target {
        EventTarget::Client(key) => Some(&mut connection.client).filter(|peer| has(peer, key)),
        EventTarget::Backend(key) => connection.backends().find(|peer| has(peer, key)),
        _ => None,
    }
}

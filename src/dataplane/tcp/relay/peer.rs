//! One socket of a connection: makes the system calls, and tells its [`SocketState`] how they went.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::time::Duration;

use mio::Interest;
use rustix::io::ioctl_fionread;
use socket2::Socket;

use super::state::{Received, SocketState};
use crate::sys;

pub struct RelaySocket {
    pub socket: Socket,
    pub state: SocketState,
    /// What the poller has been asked to report. `None` until the socket is registered.
    pub watched: Option<Interest>,
    /// Given at registration, to tell this socket's events from those of earlier ones.
    pub serial: u32,
    /// Whether this process has set the socket to be reset when it closes.
    resets: Cell<bool>,
}

impl RelaySocket {
    pub fn new(socket: Socket) -> Self {
        Self::resume(socket, SocketState::default())
    }

    pub fn resume(socket: Socket, state: SocketState) -> Self {
        Self { socket, state, watched: None, serial: 0, resets: Cell::new(false) }
    }

    /// Whether its FIN or its reset is all that is left to read. Unlike a read, this leaves the socket's error in place.
    pub fn has_only_its_end(&self) -> bool {
        self.state.is_closing() && ioctl_fionread(&self.socket).is_ok_and(|queued| queued == 0)
    }

    /// Whether it has nothing to read, not even bytes that the poller has yet to report.
    pub fn is_quiet(&self) -> bool {
        !self.state.is_readable() && ioctl_fionread(&self.socket) == Ok(0)
    }

    /// Whether it has bytes or an end to read. An event may be about bytes that have been read since.
    pub fn has_input(&mut self) -> bool {
        if self.state.is_readable() && !self.state.is_closing() && ioctl_fionread(&self.socket) == Ok(0) {
            self.state.on_drained();
        }
        self.state.is_readable()
    }

    pub fn recv(&mut self, buffer: &mut [u8]) -> Received {
        if !self.state.is_readable() {
            return Received::Nothing;
        }
        let result = sys::recv(&self.socket, buffer).map_err(|error| error.kind());
        self.state.on_recv(result, buffer.len())
    }

    /// Sends what the socket takes now, which may be nothing.
    pub fn send(&mut self, bytes: &[u8], more: bool) -> io::Result<usize> {
        if !self.state.is_writable() {
            return Ok(0);
        }
        match sys::send(&self.socket, bytes, more) {
            Ok(len) if len == bytes.len() => Ok(len),
            Ok(len) => Ok(self.blocked(len)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(self.blocked(0)),
            Err(error) => {
                // `EPIPE` says that the peer's FIN came before its reset.
                self.state.on_failure(error.kind() == ErrorKind::BrokenPipe);
                Err(error)
            }
        }
    }

    /// Fills an empty pipe. `None` leaves it to `recv`, which alone can be believed about an end.
    pub(super) fn splice_to(&mut self, pipe: impl AsFd, len: usize) -> Option<usize> {
        match sys::splice(&self.socket, pipe, len) {
            Ok(0) => None,
            Ok(len) => Some(len),
            Err(error) if error.kind() == ErrorKind::WouldBlock && !self.state.is_closing() => {
                self.state.on_drained();
                Some(0)
            }
            Err(error) => {
                if is_connection_error(&error) {
                    self.state.on_failure(false);
                }
                None
            }
        }
    }

    /// Sends up to `len` bytes from a pipe, and says how many.
    pub(super) fn splice_from(&mut self, pipe: impl AsFd, len: usize) -> usize {
        let mut sent = 0;
        // A short splice may have met an error and swallowed it, so only the next call tells.
        while sent < len && self.state.is_writable() && !self.state.is_broken() {
            match sys::splice(&pipe, &self.socket, len - sent) {
                Ok(more @ 1..) => sent += more,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return self.blocked(sent),
                Err(error) => self.state.on_failure(sent == 0 && error.kind() == ErrorKind::BrokenPipe),
                Ok(0) => self.state.on_failure(false),
            }
        }
        sent
    }

    /// Whether the peer has all that was sent to it, or never will. `None` where a sandbox doesn't tell.
    pub(super) fn is_flushed(&self) -> Option<bool> {
        if self.state.is_broken() { Some(true) } else { Some(sys::unacknowledged(&self.socket)? == 0) }
    }

    /// Sends a FIN, once. If that fails the socket is broken, which the poller reports.
    pub fn shut(&mut self) {
        if self.state.shut() {
            self.finish_on_close();
            let _ = self.socket.shutdown(Shutdown::Write);
        }
    }

    pub fn reset_on_close(&self) {
        if !self.resets.replace(true) {
            let _ = self.socket.set_linger(Some(Duration::ZERO));
        }
    }

    /// Until the socket is sent its FIN, the death of the process resets it, so that a cut stream never looks whole.
    pub fn reset_if_killed(&self) {
        if !self.state.is_shut() {
            self.reset_on_close();
        }
    }

    /// Has a close send all that is queued, and then a FIN.
    pub fn finish_on_close(&self) {
        if self.resets.replace(false) {
            let _ = self.socket.set_linger(None);
        }
    }

    fn blocked(&mut self, sent: usize) -> usize {
        self.state.on_blocked();
        sent
    }
}

/// False where `splice` itself was refused, as under some sandboxes.
fn is_connection_error(error: &io::Error) -> bool {
    let refusals = [libc::EAGAIN, libc::EINVAL, libc::ENOSYS, libc::EPERM, libc::ENOMEM];
    error.raw_os_error().is_none_or(|code| !refusals.contains(&code))
}

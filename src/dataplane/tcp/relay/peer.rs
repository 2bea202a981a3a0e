//! One socket of a connection, with what is known of its state.

use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::time::Duration;

use socket2::{Socket, TcpKeepalive};

use crate::sys;

/// Under the idle limits of common NATs and load balancers; a dead peer is found in two minutes.
pub const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(60))
    .with_interval(Duration::from_secs(10))
    .with_retries(6);

/// What the poller has said of a socket.
#[derive(Clone, Copy, Debug, Default)]
pub struct Readiness {
    pub readable: bool,
    pub writable: bool,
    /// A FIN or a reset has come.
    pub closing: bool,
    pub error: bool,
    pub urgent: bool,
}

/// The events that a socket needs.
#[derive(Clone, Copy, PartialEq)]
pub enum Watch {
    /// Most sockets never fill up, and are spared the wake-ups for being writable.
    Reads,
    Writes,
    Both,
}

pub enum Received {
    Bytes(usize),
    Nothing,
    Fin,
    Reset,
}

pub struct Peer {
    socket: Socket,
    readable: bool,
    writable: bool,
    /// Its end is in the queue, so reading goes on until that is met.
    closing: bool,
    /// An urgent byte stalls `splice` and cuts a read short, so it is copied until the socket is empty.
    urgent: bool,
    /// Nothing more can be sent to it.
    broken: bool,
    /// A call other than `recv` took the socket's error, so its clean end will be a false one.
    error_taken: bool,
    shut: bool,
    has_blocked: bool,
    /// It has bytes that we can't take yet, so news of more would only wake us for nothing.
    backlogged: bool,
    /// What the poller has been asked to report.
    watched: Option<Watch>,
}

impl Peer {
    pub fn new(socket: Socket) -> Self {
        Self {
            socket,
            readable: false,
            writable: true,
            closing: false,
            urgent: false,
            broken: false,
            error_taken: false,
            shut: false,
            has_blocked: false,
            backlogged: false,
            watched: None,
        }
    }

    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    pub fn mark(&mut self, ready: Readiness) {
        self.readable |= ready.readable || ready.closing || ready.error || ready.urgent;
        self.writable |= ready.writable || ready.error;
        self.closing |= ready.closing || ready.error;
        self.broken |= ready.error;
        self.urgent |= ready.urgent;
    }

    /// If the driver has to change what it watches for: what it was, and what it must be.
    pub fn take_watch(&mut self) -> Option<(Option<Watch>, Watch)> {
        self.backlogged &= self.readable;
        let wanted = match (self.backlogged, self.has_blocked) {
            (true, _) => Watch::Writes,
            (false, true) => Watch::Both,
            (false, false) => Watch::Reads,
        };
        let before = self.watched.replace(wanted);
        (before != self.watched).then_some((before, wanted))
    }

    /// Stops read events until what is queued has been read.
    pub(super) fn note_backlog(&mut self) {
        self.backlogged = true;
    }

    pub fn recv(&mut self, buffer: &mut [u8]) -> Received {
        if !self.readable {
            return Received::Nothing;
        }
        match sys::recv(&self.socket, buffer) {
            Ok(0) if self.error_taken => Received::Reset,
            Ok(0) => Received::Fin,
            Ok(len) => {
                self.readable = len == buffer.len() || self.closing || self.urgent || !sys::SHORT_READ_DRAINS;
                Received::Bytes(len)
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                (self.readable, self.urgent) = (false, false);
                Received::Nothing
            }
            Err(_) => {
                self.broken = true;
                Received::Reset
            }
        }
    }

    /// Sends what the socket takes now, which may be nothing.
    pub fn send(&mut self, bytes: &[u8], more: bool) -> io::Result<usize> {
        if !self.writable {
            return Ok(0);
        }
        match sys::send(&self.socket, bytes, more) {
            Ok(len) if len == bytes.len() => Ok(len),
            Ok(len) => Ok(self.blocked(len)),
            // Some systems say this while a connection is still being made.
            Err(error) if error.kind() == ErrorKind::NotConnected && !self.broken => Ok(self.blocked(0)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(self.blocked(0)),
            Err(error) => {
                self.fail(sys::EPIPE_FOLLOWS_FIN && error.kind() == ErrorKind::BrokenPipe);
                Err(error)
            }
        }
    }

    /// Fills an empty pipe. `None` leaves it to `recv`, which alone can be believed about an end.
    pub(super) fn splice_to(&mut self, pipe: impl AsFd, len: usize) -> Option<usize> {
        match sys::splice(&self.socket, pipe, len) {
            Ok(0) => None,
            Ok(len) => Some(len),
            Err(error) if error.kind() == ErrorKind::WouldBlock && !self.closing => {
                self.readable = false;
                Some(0)
            }
            Err(error) => {
                if is_connection_error(&error) {
                    self.fail(false);
                }
                None
            }
        }
    }

    /// Sends up to `len` bytes from a pipe, and says how many.
    pub(super) fn splice_from(&mut self, pipe: impl AsFd, len: usize) -> usize {
        let mut sent = 0;
        // A short splice may have met an error and swallowed it, so only the next call tells.
        while sent < len && self.writable && !self.broken {
            match sys::splice(&pipe, &self.socket, len - sent) {
                Ok(more @ 1..) => sent += more,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return self.blocked(sent),
                Err(error) => self.fail(sent == 0 && error.kind() == ErrorKind::BrokenPipe),
                Ok(0) => self.fail(false),
            }
        }
        sent
    }

    pub(super) fn is_readable(&self) -> bool {
        self.readable
    }

    pub(super) fn is_closing(&self) -> bool {
        self.closing
    }

    pub(super) fn can_splice(&self) -> bool {
        !self.urgent
    }

    pub(super) fn is_broken(&self) -> bool {
        self.broken
    }

    /// Whether the peer has all that was sent to it, or never will. `None` where the system doesn't tell.
    pub(super) fn is_flushed(&self) -> Option<bool> {
        if self.broken { Some(true) } else { sys::unacknowledged(&self.socket).map(|queued| queued == 0) }
    }

    pub(super) fn since_last_send(&self) -> Option<Duration> {
        sys::since_last_send(&self.socket)
    }

    /// Sends a FIN, once. If that fails the socket is broken, which the poller reports.
    pub(super) fn shut(&mut self) {
        if !std::mem::replace(&mut self.shut, true) {
            let _ = self.socket.shutdown(Shutdown::Write);
        }
    }

    pub(super) fn start_keepalive(&self) {
        let _ = self.socket.set_tcp_keepalive(&KEEPALIVE);
    }

    pub fn reset_on_close(&self) {
        let _ = self.socket.set_linger(Some(Duration::ZERO));
    }

    fn blocked(&mut self, sent: usize) -> usize {
        (self.writable, self.has_blocked) = (false, true);
        sent
    }

    fn fail(&mut self, after_fin: bool) {
        self.error_taken |= !after_fin;
        self.mark(Readiness { error: true, ..Readiness::default() });
    }
}

/// As opposed to `splice` itself being refused, as under some sandboxes.
fn is_connection_error(error: &io::Error) -> bool {
    !matches!(
        error.raw_os_error(),
        Some(libc::EAGAIN | libc::EINVAL | libc::ENOSYS | libc::EPERM | libc::ENOMEM)
    )
}

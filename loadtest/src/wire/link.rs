//! A non-blocking socket that spends no system call on a read that would block.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::{AsRawFd, RawFd};

use anyhow::Result;
use socket2::{Domain, Socket, Type};

use super::pattern::Cursor;
use super::reactor::Ready;

pub struct Link {
    stream: TcpStream,
    readable: bool,
    hung_up: bool,
}

/// What one read brought.
pub enum Arrival {
    Nothing,
    Bytes,
    End,
}

impl Link {
    pub fn new(socket: Socket) -> Self {
        Self { stream: socket.into(), readable: false, hung_up: false }
    }

    /// Starts to connect. Until that is done, writes would block.
    pub fn connect(address: SocketAddr) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_tcp_nodelay(true)?;
        match socket.connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(Self::new(socket)),
        }
    }

    pub fn note(&mut self, ready: Ready) {
        self.readable |= ready.readable;
        self.hung_up |= ready.hung_up;
    }

    /// Sends a FIN.
    pub fn finish(&self) -> io::Result<()> {
        self.stream.shutdown(Shutdown::Write)
    }

    /// Writes at most a chunk of the pattern, up to offset `until`. False if the socket is full.
    pub fn send(&mut self, cursor: &mut Cursor, until: u64) -> io::Result<bool> {
        if cursor.passed() >= until {
            return Ok(true);
        }
        let bytes = cursor.peek(until - cursor.passed());
        let sent = unless_blocked(self.write(bytes))?.unwrap_or(0);
        cursor.advance(sent);
        Ok(sent == bytes.len())
    }

    /// Reads once, and checks what came against the pattern.
    pub fn receive(&mut self, cursor: &mut Cursor, buffer: &mut [u8]) -> Result<Arrival> {
        match unless_blocked(self.read(buffer))? {
            None => Ok(Arrival::Nothing),
            Some(0) => Ok(Arrival::End),
            Some(count) => cursor.check(&buffer[..count]).map(|()| Arrival::Bytes),
        }
    }
}

impl Read for Link {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.readable && !self.hung_up {
            return Err(ErrorKind::WouldBlock.into());
        }
        let result = self.stream.read(buffer);
        // A short read emptied the socket, and whatever comes next raises a new event.
        self.readable = matches!(result, Ok(count) if count == buffer.len());
        result
    }
}

impl Write for Link {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.write(bytes)
    }

    // rustls hands over a flight as several records, which real servers send as one segment.
    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.stream.write_vectored(parts)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl AsRawFd for Link {
    fn as_raw_fd(&self) -> RawFd {
        self.stream.as_raw_fd()
    }
}

pub fn unless_blocked<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        other => other.map(Some),
    }
}

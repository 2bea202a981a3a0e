//! What the two ends of a connection say after the hello and the backend's name.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::STALL;
use super::ledger::Ledger;
use crate::wire::pattern::{Cursor, Direction};
use crate::wire::{GREETING, MESSAGE};

const HALF_CLOSED_BYTES: u64 = 70_001;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Short,
    /// A short exchange whose hello pauses half way.
    LateHello,
    Stream,
    Bulk,
    ClientEndsFirst,
    BackendEndsFirst,
    SlowClient,
    SlowBackend,
}

impl Kind {
    pub const ALL: [Self; 8] = [
        Self::Short,
        Self::LateHello,
        Self::Stream,
        Self::Bulk,
        Self::ClientEndsFirst,
        Self::BackendEndsFirst,
        Self::SlowClient,
        Self::SlowBackend,
    ];

    /// A seed that tells the backend the kind.
    pub fn seed(self, serial: u64) -> u64 {
        serial * Self::ALL.len() as u64 + self as u64
    }

    pub fn of(seed: u64) -> Self {
        Self::ALL[seed as usize % Self::ALL.len()]
    }
}

pub fn prepare(socket: &TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(STALL))?;
    socket.set_write_timeout(Some(STALL))
}

/// One end of a connection.
pub struct Talk<'a> {
    pub socket: &'a TcpStream,
    pub seed: u64,
    /// How much a bulk flow carries.
    pub bulk: u64,
    pub ledger: &'a Ledger,
}

impl Talk<'_> {
    /// A stream lasts while `goes_on`.
    pub fn as_client(&self, goes_on: impl Fn() -> bool) -> Result<()> {
        let mut out = self.cursor(Direction::ToBackend);
        let mut back = self.cursor(Direction::ToClient);
        match Kind::of(self.seed) {
            Kind::Short | Kind::LateHello | Kind::Stream => {
                loop {
                    self.send(&mut out, MESSAGE)?;
                    ensure!(self.receive(&mut back, GREETING)? == GREETING, "a reply was cut short");
                    if Kind::of(self.seed) != Kind::Stream || !goes_on() {
                        break;
                    }
                    thread::sleep(Duration::from_millis(100));
                }
                self.send_all(out, 0).and_then(|()| self.receive_all(back, 0))
            }
            Kind::Bulk => self.both_ways(out, back),
            Kind::ClientEndsFirst => self.speak_first(out, back, HALF_CLOSED_BYTES),
            Kind::BackendEndsFirst => self.listen_first(out, back, HALF_CLOSED_BYTES),
            Kind::SlowClient => self.listen_first(out, back, self.bulk),
            Kind::SlowBackend => self.speak_first(out, back, self.bulk),
        }
    }

    pub fn as_backend(&self) -> Result<()> {
        let mut out = self.cursor(Direction::ToClient);
        let mut back = self.cursor(Direction::ToBackend);
        match Kind::of(self.seed) {
            Kind::Short | Kind::LateHello | Kind::Stream => loop {
                match self.receive(&mut back, MESSAGE)? {
                    0 => return self.send_all(out, 0),
                    count => ensure!(count == MESSAGE, "a request was cut short"),
                }
                self.send(&mut out, GREETING)?;
            },
            Kind::Bulk => self.both_ways(out, back),
            Kind::ClientEndsFirst => self.listen_first(out, back, HALF_CLOSED_BYTES),
            Kind::BackendEndsFirst => self.speak_first(out, back, HALF_CLOSED_BYTES),
            Kind::SlowClient => self.speak_first(out, back, self.bulk),
            Kind::SlowBackend => self.listen_first(out, back, self.bulk),
        }
    }

    fn cursor(&self, direction: Direction) -> Cursor {
        Cursor::new(self.seed, direction)
    }

    fn speak_first(&self, out: Cursor, back: Cursor, length: u64) -> Result<()> {
        self.send_all(out, length)?;
        self.receive_all(back, HALF_CLOSED_BYTES)
    }

    fn listen_first(&self, out: Cursor, back: Cursor, length: u64) -> Result<()> {
        self.receive_all(back, length)?;
        self.send_all(out, HALF_CLOSED_BYTES)
    }

    fn both_ways(&self, out: Cursor, back: Cursor) -> Result<()> {
        thread::scope(|scope| {
            let sender = scope.spawn(|| self.send_all(out, self.bulk));
            self.receive_all(back, self.bulk).and(sender.join().expect("the sender panicked"))
        })
    }

    fn send_all(&self, mut cursor: Cursor, length: u64) -> Result<()> {
        self.send(&mut cursor, length)?;
        self.socket.shutdown(Shutdown::Write).context("ending")
    }

    fn send(&self, cursor: &mut Cursor, length: u64) -> Result<()> {
        let mut socket = self.socket;
        let end = cursor.passed() + length;
        while cursor.passed() < end {
            let chunk = cursor.peek(end - cursor.passed());
            socket.write_all(chunk).with_context(|| format!("sending byte {}", cursor.passed()))?;
            cursor.advance(chunk.len());
        }
        Ok(())
    }

    /// Expects `length` bytes and then a FIN.
    fn receive_all(&self, mut cursor: Cursor, length: u64) -> Result<()> {
        let is_slow = matches!(Kind::of(self.seed), Kind::SlowClient | Kind::SlowBackend);
        let mut count = 0;
        if is_slow && length == self.bulk {
            // The first pause fills every buffer on the way, and the others keep them full.
            for pause in [500, 100, 100, 100] {
                thread::sleep(Duration::from_millis(pause));
                count += self.receive(&mut cursor, length / 16)?;
            }
        }
        count += self.receive(&mut cursor, length - count + 1)?;
        ensure!(count == length, "{count} bytes came in place of {length}");
        Ok(())
    }

    /// Checks `length` bytes, or fewer if a FIN comes first, and returns how many.
    fn receive(&self, cursor: &mut Cursor, length: u64) -> Result<u64> {
        let mut source = self.socket.take(length);
        let mut buffer = vec![0; length.min(64 * 1024) as usize];
        loop {
            let count = match source.read(&mut buffer) {
                Ok(0) => return Ok(length - source.limit()),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result.with_context(|| format!("receiving byte {}", cursor.passed()))?,
            };
            // Booked here, because no fault excuses a wrong byte.
            cursor.check(&buffer[..count]).inspect_err(|error| {
                self.ledger.lock().violations.push(format!("seed {}: {error}", self.seed));
            })?;
            self.ledger.lock().bytes += count as u64;
        }
    }
}

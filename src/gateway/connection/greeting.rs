//! The wait for a whole hello, under one deadline.

use std::time::Instant;

use bytes::Bytes;

use super::Ending;
use crate::address::ListenAddr;
use crate::hello::{Hello, HelloReader};
use crate::relay::{Peer, Received};
use crate::telemetry::Outcome;

pub struct Greeting {
    pub local: ListenAddr,
    pub deadline: Instant,
    received: Vec<u8>,
    reader: HelloReader,
}

impl Greeting {
    pub fn new(local: ListenAddr, deadline: Instant) -> Self {
        Self { local, deadline, received: Vec::new(), reader: HelloReader::default() }
    }

    /// Gives the hello with all the bytes read, which may go on past it.
    pub fn read(
        &mut self,
        client: &mut Peer,
        buffer: &mut [u8],
        now: Instant,
    ) -> Result<Option<(Hello, Bytes)>, Ending> {
        loop {
            match client.recv(buffer) {
                Received::Bytes(len) => self.received.extend_from_slice(&buffer[..len]),
                Received::Nothing if now < self.deadline => return Ok(None),
                Received::Nothing => {
                    return Err(Ending::new(
                        Outcome::HelloTimeout,
                        "no whole hello came within helloTimeout",
                    ));
                }
                _ if self.received.is_empty() => return Err(Ending::new(Outcome::NoHello, "")),
                _ => {
                    return Err(Ending::new(
                        Outcome::BadHello,
                        "the client closed in the middle of its hello",
                    ));
                }
            }
            if let Some(hello) = self.reader.read(&self.received)? {
                return Ok(Some((hello, std::mem::take(&mut self.received).into())));
            }
        }
    }

    pub fn held(&self) -> usize {
        self.received.capacity() + self.reader.held()
    }
}

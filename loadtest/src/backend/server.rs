//! The backend's end of one connection.

use std::io::Read;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use rustls::ServerConfig;

use crate::wire::hello::{self, Opening, Request};
use crate::wire::link::{Arrival, Link, unless_blocked};
use crate::wire::pattern::{Cursor, Direction};
use crate::wire::tls::Session;
use crate::wire::{BLOCK, GREETING, MESSAGE, Step};

pub struct Server {
    pub link: Link,
    state: State,
}

enum State {
    /// Holds the start of a hello that came in pieces.
    Opening(Vec<u8>),
    Replying(Streams),
    Streaming(Streams),
    Tls(Box<Session>),
}

struct Streams {
    inbound: Cursor,
    outbound: Cursor,
}

impl Server {
    pub fn new(link: Link) -> Self {
        Self { link, state: State::Opening(Vec::new()) }
    }

    pub fn advance(&mut self, tls: &Arc<ServerConfig>, buffer: &mut [u8]) -> Result<Step> {
        loop {
            let earlier = match &mut self.state {
                State::Replying(streams) => return streams.reply(&mut self.link, buffer),
                State::Streaming(streams) => return streams.stream(&mut self.link, buffer),
                State::Tls(session) => return session.advance(&mut self.link, buffer),
                State::Opening(earlier) => earlier,
            };
            let arrived = match unless_blocked(self.link.read(buffer))? {
                None => return Ok(Step::Waiting),
                // A health check.
                Some(0) if earlier.is_empty() => return Ok(Step::Closed),
                Some(0) => bail!("the connection ended inside the hello"),
                Some(count) if earlier.is_empty() => &buffer[..count],
                Some(count) => {
                    earlier.extend(&buffer[..count]);
                    &earlier[..]
                }
            };
            self.state = match hello::read(arrived)? {
                Opening::Incomplete => State::Opening(arrived.to_vec()),
                Opening::Foreign => State::Tls(Session::server(tls.clone(), arrived)?),
                Opening::Ours(Request { seed, download: false }) => State::Replying(Streams::new(seed)),
                Opening::Ours(Request { seed, download: true }) => State::Streaming(Streams::new(seed)),
            };
        }
    }
}

impl Streams {
    fn new(seed: u64) -> Self {
        Self {
            inbound: Cursor::new(seed, Direction::ToBackend),
            outbound: Cursor::new(seed, Direction::ToClient),
        }
    }

    /// Greets, then answers each whole message with one, until the client closes.
    fn reply(&mut self, link: &mut Link, buffer: &mut [u8]) -> Result<Step> {
        loop {
            let received = self.inbound.passed();
            link.send(&mut self.outbound, GREETING + received / MESSAGE * MESSAGE)?;
            match link.receive(&mut self.inbound, buffer)? {
                Arrival::Nothing => return Ok(Step::Waiting),
                Arrival::Bytes => {}
                Arrival::End => {
                    ensure!(received.is_multiple_of(MESSAGE), "the connection ended inside a message");
                    return Ok(Step::Closed);
                }
            }
        }
    }

    /// Sends until the client's one message arrives, then completes the block and closes.
    fn stream(&mut self, link: &mut Link, buffer: &mut [u8]) -> Result<Step> {
        if let Arrival::End = link.receive(&mut self.inbound, buffer)? {
            bail!("the connection ended inside a download");
        }
        let end = if self.inbound.passed() < MESSAGE {
            u64::MAX
        } else {
            self.outbound.passed().next_multiple_of(BLOCK)
        };
        let has_room = link.send(&mut self.outbound, end)?;
        Ok(if self.outbound.passed() == end {
            Step::Closed
        } else if has_room {
            Step::Yielded
        } else {
            Step::Waiting
        })
    }
}

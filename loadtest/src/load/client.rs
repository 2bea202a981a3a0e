//! The client's end of one connection.

use std::io::Write;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use rustls::ClientConfig;

use super::Target;
use crate::wire::hello::{self, Request};
use crate::wire::link::{Arrival, Link, unless_blocked};
use crate::wire::pattern::{Cursor, Direction};
use crate::wire::tls::Session;
use crate::wire::{BLOCK, GREETING, MESSAGE, Step};

/// What a connection does by itself once opened.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Script {
    /// The hello, the greeting, one exchange, and close.
    Visit,
    /// The same, but stays open.
    Stay,
    /// Receives until told to close.
    Download,
    /// A visit over real TLS.
    Handshake,
}

pub struct Client {
    pub link: Link,
    /// When the operation under way was meant to start; for a download, when bytes last came.
    pub since: Instant,
    script: Script,
    stage: Stage,
    pub seed: u64,
    inbound: Cursor,
    outbound: Cursor,
    /// The bytes of all messages that were begun. Replies add up to the same.
    asked: u64,
}

enum Stage {
    Hello { sent: usize },
    Greeting,
    Reply,
    Resting,
    Downloading,
    Closing,
    Tls(Box<Session>),
}

/// What all clients share, so that none allocates.
pub struct Scratch {
    pub hello: Vec<u8>,
    pub buffer: Vec<u8>,
    pub tls: Arc<ClientConfig>,
}

impl Client {
    pub fn open(script: Script, target: &mut Target, scratch: &Scratch, since: Instant) -> Result<Self> {
        let seed = target.next_seed();
        let stage = match script {
            Script::Handshake => Stage::Tls(Session::client(scratch.tls.clone(), &target.name(seed))?),
            _ => Stage::Hello { sent: 0 },
        };
        Ok(Self {
            link: Link::connect(target.address)?,
            since,
            script,
            stage,
            seed,
            inbound: Cursor::new(seed, Direction::ToClient),
            outbound: Cursor::new(seed, Direction::ToBackend),
            asked: 0,
        })
    }

    pub fn is_download(&self) -> bool {
        self.script == Script::Download
    }

    pub fn is_resting(&self) -> bool {
        matches!(self.stage, Stage::Resting)
    }

    pub fn received(&self) -> u64 {
        self.inbound.passed()
    }

    /// What the connection waits for, to explain a failure.
    pub fn awaited(&self) -> &'static str {
        match self.stage {
            Stage::Hello { .. } => "connecting",
            Stage::Greeting => "waiting for the answer to its hello",
            Stage::Reply => "waiting for a reply",
            Stage::Resting => "idle",
            Stage::Downloading => "downloading",
            Stage::Closing => "waiting for the FIN",
            Stage::Tls(_) => "speaking TLS",
        }
    }

    /// Sends a message and expects its reply.
    pub fn ask(&mut self) -> Result<()> {
        self.stage = Stage::Reply;
        self.send_message()
    }

    /// Begins an orderly end. The connection is over when the other side's FIN has come.
    pub fn close(&mut self) -> Result<()> {
        if self.is_download() {
            // Not a FIN, since some proxies take that for the end of both directions.
            return self.send_message();
        }
        self.stage = Stage::Closing;
        Ok(self.link.finish()?)
    }

    pub fn advance(&mut self, target: &Target, scratch: &mut Scratch) -> Result<Step> {
        match &mut self.stage {
            Stage::Hello { sent } => {
                let request = Request { seed: self.seed, download: self.script == Script::Download };
                hello::write(&mut scratch.hello, &target.name(self.seed), request);
                *sent += unless_blocked(self.link.write(&scratch.hello[*sent..]))?.unwrap_or(0);
                if *sent < hello::LENGTH {
                    return Ok(Step::Waiting);
                }
                self.stage = if request.download { Stage::Downloading } else { Stage::Greeting };
            }
            Stage::Tls(session) => match session.advance(&mut self.link, &mut scratch.buffer)? {
                Step::Closed => self.stage = Stage::Closing,
                step => return Ok(step),
            },
            _ => {}
        }
        self.link.send(&mut self.outbound, self.asked)?;
        loop {
            match self.link.receive(&mut self.inbound, &mut scratch.buffer)? {
                Arrival::Nothing => return Ok(Step::Waiting),
                Arrival::End => return self.ended(),
                Arrival::Bytes if self.is_download() => return Ok(Step::Yielded),
                Arrival::Bytes => self.received_more()?,
            }
            if self.is_resting() {
                return Ok(Step::Rested);
            }
        }
    }

    fn send_message(&mut self) -> Result<()> {
        self.asked += MESSAGE;
        if !matches!(self.stage, Stage::Hello { .. }) {
            self.link.send(&mut self.outbound, self.asked)?;
        }
        Ok(())
    }

    fn received_more(&mut self) -> Result<()> {
        let expected = GREETING + self.asked;
        ensure!(self.received() <= expected, "more bytes came than the backend sent");
        match self.stage {
            _ if self.received() < expected => Ok(()),
            Stage::Greeting => self.ask(),
            _ if self.script == Script::Visit => self.close(),
            _ => {
                self.stage = Stage::Resting;
                Ok(())
            }
        }
    }

    fn ended(&self) -> Result<Step> {
        let whole_blocks = self.received() > 0 && self.received().is_multiple_of(BLOCK);
        match self.stage {
            Stage::Closing => Ok(Step::Closed),
            Stage::Downloading if self.asked > 0 && whole_blocks => Ok(Step::Closed),
            _ => bail!("the connection ended early, after {} bytes", self.received()),
        }
    }
}

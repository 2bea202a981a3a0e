//! One direction of a connection: copied through the shared buffer, or spliced once it is bulk.

use std::io;
use std::time::Instant;

use bytes::{Buf, Bytes};
use serde::{Deserialize, Serialize};

use super::buffers::Buffers;
use super::closing::{Direction, Sink, SourceEnd};
use super::pace::Pace;
use super::peer::Peer;
use super::pipes::Pipe;
use super::scratch::Scratch;
use super::state::Received;
use crate::dataplane::tcp::turn::Cause;

/// Far more than socket buffers hold, so a source that is only blocked gets free. One that
/// streams on and never reads is then left to the idle clock, at no cost.
const MAX_DISCARDED: u32 = 32 << 20;

/// What has been read and the sink hasn't taken. Nothing more is read until it is gone.
enum Held {
    Nothing,
    Bytes(Bytes),
    Pipe(Pipe, usize),
}

pub struct Flow {
    held: Held,
    end: Option<SourceEnd>,
    pace: Pace,
    buffers: Buffers,
    /// Bytes thrown away because the sink was broken.
    lost: u32,
    pub delivered: u64,
}

/// A flow as it passes to the next process in an upgrade.
#[derive(Serialize, Deserialize)]
pub struct SavedFlow {
    #[serde(with = "crate::model::base64")]
    held: Bytes,
    end: Option<SourceEnd>,
    lost: u32,
    delivered: u64,
}

impl From<SavedFlow> for Flow {
    fn from(SavedFlow { held, end, lost, delivered }: SavedFlow) -> Self {
        Self { end, lost, ..Self::new(held, delivered) }
    }
}

impl Flow {
    pub fn new(unsent: Bytes, delivered: u64) -> Self {
        let held = if unsent.is_empty() { Held::Nothing } else { Held::Bytes(unsent) };
        Self { held, end: None, pace: Pace::Small, buffers: Buffers::Untouched, lost: 0, delivered }
    }

    /// What a pipe holds moves into memory, from where this flow can go on as well as its copy.
    pub fn save(&mut self) -> io::Result<SavedFlow> {
        if let Held::Pipe(pipe, len) = &self.held {
            self.held = Held::Bytes(pipe.empty(*len)?.into());
        }
        let held = if let Held::Bytes(bytes) = &self.held { bytes.clone() } else { Bytes::new() };
        Ok(SavedFlow { held, end: self.end, lost: self.lost, delivered: self.delivered })
    }

    pub fn direction(&self, sink: &Peer) -> Direction {
        let sink = match self.lost {
            1.. => Sink::Truncated,
            0 if sink.state.is_broken() => Sink::Broken,
            0 => Sink::Working,
        };
        Direction { end: self.end, sink, delivered: self.delivered }
    }

    /// How many bytes it has had from its source.
    pub fn taken(&self) -> u64 {
        let held = match &self.held {
            Held::Nothing => 0,
            Held::Bytes(bytes) => bytes.len(),
            Held::Pipe(_, len) => *len,
        };
        self.delivered + u64::from(self.lost) + held as u64
    }

    pub fn has_ended(&self) -> bool {
        self.end.is_some()
    }

    pub fn is_bulk(&self) -> bool {
        self.pace.is_bulk()
    }

    /// Whether it could go on without a further event.
    pub fn has_work(&self, source: &Peer, sink: &Peer) -> bool {
        self.can_read(source) || (self.is_holding() && (sink.state.is_writable() || sink.state.is_broken()))
    }

    /// Moves up to a quantum. A bulk flow moves only in its turn.
    pub fn pump(
        &mut self,
        source: &mut Peer,
        sink: &mut Peer,
        scratch: &mut Scratch,
        cause: Cause,
        now: Instant,
    ) {
        self.observe_pace(source, now);
        let mut moved = 0;
        while cause == Cause::Turn || !self.is_bulk() {
            if self.is_bulk() {
                self.buffers.fit(source.socket(), sink.socket(), self.delivered);
            }
            self.send_held(sink, scratch);
            if !self.can_read(source) || moved >= scratch.quantum(now) {
                break;
            }
            let spliced = (self.is_bulk() && source.state.can_splice() && !sink.state.is_broken())
                .then(|| self.splice(source, scratch, now));
            moved += spliced.flatten().unwrap_or_else(|| self.copy(source, sink, &mut scratch.buffer));
        }
        if self.is_holding() && !sink.state.is_writable() {
            source.state.on_backlog();
        }
        self.observe_pace(source, now);
    }

    fn observe_pace(&mut self, source: &Peer, now: Instant) {
        self.pace.observe(self.is_holding() || source.state.is_readable(), now);
    }

    fn is_holding(&self) -> bool {
        !matches!(self.held, Held::Nothing)
    }

    fn can_read(&self, source: &Peer) -> bool {
        self.end.is_none() && !self.is_holding() && source.state.is_readable() && self.lost < MAX_DISCARDED
    }

    fn send_held(&mut self, sink: &mut Peer, scratch: &mut Scratch) {
        let (sent, left) = match &mut self.held {
            Held::Nothing => return,
            Held::Bytes(bytes) => {
                let sent = if sink.state.is_broken() { 0 } else { sink.send(bytes, false).unwrap_or(0) };
                bytes.advance(sent);
                (sent, bytes.len())
            }
            Held::Pipe(pipe, len) => {
                let sent = sink.splice_from(&pipe.read, *len);
                *len -= sent;
                (sent, *len)
            }
        };
        self.delivered += sent as u64;
        if left > 0 && sink.state.is_broken() {
            self.held = Held::Nothing;
            self.lost += left as u32;
        } else if left == 0
            && let Held::Pipe(pipe, _) = std::mem::replace(&mut self.held, Held::Nothing)
        {
            scratch.pipes.put_back(pipe);
        }
    }

    /// `None` where this round has to be copied.
    fn splice(&mut self, source: &mut Peer, scratch: &mut Scratch, now: Instant) -> Option<usize> {
        let pipe = scratch.pipes.take(now)?;
        let filled = source.splice_to(&pipe.write, scratch.quantum(now));
        match filled {
            Some(len @ 1..) => {
                self.pace.on_splice(len);
                self.held = Held::Pipe(pipe, len);
            }
            _ => scratch.pipes.put_back(pipe),
        }
        filled
    }

    fn copy(&mut self, source: &mut Peer, sink: &mut Peer, buffer: &mut [u8]) -> usize {
        let len = match source.recv(buffer) {
            Received::Bytes(len) => len,
            Received::Nothing => return 0,
            Received::Fin => return self.end_with(SourceEnd::Fin),
            Received::Reset => return self.end_with(SourceEnd::Reset),
        };
        self.pace.on_copy(len);
        // What a broken sink can't take is still read and dropped: its last reply may be waiting
        // for a source that reads only once it has written everything.
        let sent = if sink.state.is_broken() {
            0
        } else {
            sink.send(&buffer[..len], source.state.is_closing()).unwrap_or(0)
        };
        self.delivered += sent as u64;
        if sent < len {
            self.held = Held::Bytes(Bytes::copy_from_slice(&buffer[sent..len]));
        }
        len
    }

    fn end_with(&mut self, end: SourceEnd) -> usize {
        (self.end, self.pace) = (Some(end), Pace::Small);
        0
    }
}

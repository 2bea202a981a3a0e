//! One direction of a connection: copied through the shared buffer, or spliced once it is bulk.

use std::io;
use std::time::Instant;

use bytes::{Buf, Bytes};

use super::buffers::Buffers;
use super::closing::{Direction, Sink, SourceEnd};
use super::pace::Pace;
use super::peer::Peer;
use super::pipes::Pipe;
use super::scratch::Scratch;
use super::state::Received;
use crate::dataplane::handover::saved::{SavedDirection, SavedEnd};
use crate::dataplane::tcp::turn::Cause;

/// Far more than socket buffers hold, so a source that is only blocked gets free. A source that
/// streams on and never reads is then left to the idle clock, at no cost.
const MAX_DISCARDED: u32 = 32 << 20;

/// What has been read and the sink hasn't taken. Nothing more is read until it is gone.
enum Unsent {
    Nothing,
    Bytes(Bytes),
    Pipe(Pipe, usize),
}

pub struct RelayFlow {
    held: Unsent,
    end: Option<SourceEnd>,
    pace: Pace,
    buffers: Buffers,
    /// Bytes thrown away because the sink was broken.
    lost: u32,
    pub delivered: u64,
}

impl From<SavedDirection> for RelayFlow {
    fn from(SavedDirection { held, end, lost, delivered }: SavedDirection) -> Self {
        let end = end.map(|end| match end {
            SavedEnd::Fin => SourceEnd::Fin,
            SavedEnd::Reset => SourceEnd::Reset,
        });
        Self { end, lost, ..Self::new(held, delivered) }
    }
}

impl RelayFlow {
    pub fn new(unsent: Bytes, delivered: u64) -> Self {
        let held = if unsent.is_empty() { Unsent::Nothing } else { Unsent::Bytes(unsent) };
        Self { held, end: None, pace: Pace::Small, buffers: Buffers::Untouched, lost: 0, delivered }
    }

    /// What a pipe holds moves into memory, so that this flow can still go on if the upgrade fails.
    pub fn save(&mut self) -> io::Result<SavedDirection> {
        if let Unsent::Pipe(pipe, len) = &self.held {
            self.held = Unsent::Bytes(pipe.empty(*len)?.into());
        }
        let held = if let Unsent::Bytes(bytes) = &self.held { bytes.clone() } else { Bytes::new() };
        let end = self.end.map(|end| match end {
            SourceEnd::Fin => SavedEnd::Fin,
            SourceEnd::Reset => SavedEnd::Reset,
        });
        Ok(SavedDirection { held, end, lost: self.lost, delivered: self.delivered })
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
            Unsent::Nothing => 0,
            Unsent::Bytes(bytes) => bytes.len(),
            Unsent::Pipe(_, len) => *len,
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
        !matches!(self.held, Unsent::Nothing)
    }

    fn can_read(&self, source: &Peer) -> bool {
        self.end.is_none() && !self.is_holding() && source.state.is_readable() && self.lost < MAX_DISCARDED
    }

    fn send_held(&mut self, sink: &mut Peer, scratch: &mut Scratch) {
        let (sent, left) = match &mut self.held {
            Unsent::Nothing => return,
            Unsent::Bytes(bytes) => {
                let sent = if sink.state.is_broken() { 0 } else { sink.send(bytes, false).unwrap_or(0) };
                bytes.advance(sent);
                (sent, bytes.len())
            }
            Unsent::Pipe(pipe, len) => {
                let sent = sink.splice_from(&pipe.read, *len);
                *len -= sent;
                (sent, *len)
            }
        };
        self.delivered += sent as u64;
        if left > 0 && sink.state.is_broken() {
            self.held = Unsent::Nothing;
            self.lost += left as u32;
        } else if left == 0
            && let Unsent::Pipe(pipe, _) = std::mem::replace(&mut self.held, Unsent::Nothing)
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
                self.held = Unsent::Pipe(pipe, len);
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
            self.held = Unsent::Bytes(Bytes::copy_from_slice(&buffer[sent..len]));
        }
        len
    }

    fn end_with(&mut self, end: SourceEnd) -> usize {
        self.end = Some(end);
        self.pace = Pace::Small;
        0
    }
}

//! One direction of a connection: copied through the shared buffer, or spliced once it is bulk.

use std::time::Instant;

use bytes::{Buf, Bytes};

use super::peer::{Peer, Received};
use super::pipes::Pipe;
use super::{BUFFER_SIZE, Scratch};

/// Below this, copying is cheaper than a pipe.
const WORTH_SPLICING: usize = BUFFER_SIZE / 4;
/// A bulk flow has the odd small read, and going back to copying for it would cost more.
const BULK_PATIENCE: u8 = 3;

/// Far more than socket buffers hold, so a source that is only blocked gets free. One that
/// streams on and never reads is then left to the idle clock, at no cost.
const MAX_DISCARDED: usize = 32 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SourceEnd {
    Fin,
    Reset,
}

#[derive(PartialEq)]
pub enum Progress {
    Stopped,
    More,
}

/// What has been read and the sink hasn't taken. Nothing more is read until it is gone.
enum Held {
    Nothing,
    Bytes(Bytes),
    Pipe(Pipe, usize),
}

pub struct Flow {
    held: Held,
    end: Option<SourceEnd>,
    /// How many more small reads it takes to go back to copying.
    bulk_left: u8,
    /// Bytes thrown away because the sink was broken.
    pub lost: usize,
    pub delivered: u64,
}

impl Flow {
    pub fn new(unsent: Bytes, delivered: u64) -> Self {
        let held = if unsent.is_empty() { Held::Nothing } else { Held::Bytes(unsent) };
        Self { held, end: None, bulk_left: 0, lost: 0, delivered }
    }

    /// How the source ended, once all its bytes have been passed on.
    pub fn finished(&self) -> Option<SourceEnd> {
        self.end
    }

    pub fn is_bulk(&self) -> bool {
        self.bulk_left > 0
    }

    pub fn can_read(&self, source: &Peer) -> bool {
        self.end.is_none()
            && matches!(self.held, Held::Nothing)
            && source.is_readable()
            && self.lost < MAX_DISCARDED
    }

    pub fn pump(
        &mut self,
        source: &mut Peer,
        sink: &mut Peer,
        scratch: &mut Scratch,
        now: Instant,
    ) -> Progress {
        let mut moved = 0;
        loop {
            self.send_held(sink, scratch);
            if !matches!(self.held, Held::Nothing) {
                source.note_backlog();
            }
            if !self.can_read(source) {
                return Progress::Stopped;
            }
            if moved >= scratch.quantum(now) {
                return Progress::More;
            }
            let spliced = (self.is_bulk() && source.can_splice() && !sink.is_broken())
                .then(|| self.splice(source, scratch, now));
            moved += spliced.flatten().unwrap_or_else(|| self.copy(source, sink, &mut scratch.buffer));
        }
    }

    fn send_held(&mut self, sink: &mut Peer, scratch: &mut Scratch) {
        let (sent, left) = match &mut self.held {
            Held::Nothing => return,
            Held::Bytes(bytes) => {
                let sent = if sink.is_broken() { 0 } else { sink.send(bytes, false).unwrap_or(0) };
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
        if left > 0 && sink.is_broken() {
            self.held = Held::Nothing;
            self.lost += left;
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
                self.bulk_left = if len >= WORTH_SPLICING { BULK_PATIENCE } else { self.bulk_left - 1 };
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
        self.bulk_left = if len == buffer.len() { BULK_PATIENCE } else { 0 };
        // What a broken sink can't take is still read and dropped: its last reply may be waiting
        // for a source that reads only once it has written everything.
        let sent =
            if sink.is_broken() { 0 } else { sink.send(&buffer[..len], source.is_closing()).unwrap_or(0) };
        self.delivered += sent as u64;
        if sent < len {
            self.held = Held::Bytes(Bytes::copy_from_slice(&buffer[sent..len]));
        }
        len
    }

    fn end_with(&mut self, end: SourceEnd) -> usize {
        (self.end, self.bulk_left) = (Some(end), 0);
        0
    }
}

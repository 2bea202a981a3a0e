//! One direction of a connection: copied through the shared buffer, or spliced once it is bulk.

use std::io;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use socket2::Socket;

use super::closing::{Direction, Sink, SourceEnd};
use super::peer::RelaySocket;
use super::quota::Quota;
use super::state::Received;
use crate::dataplane::handover::saved::{SavedDirection, SavedEnd};
use crate::dataplane::tcp::context::{BUFFER_SIZE, Cause, Scratch, TcpContext};
use crate::dataplane::tcp::pipes::{Pipe, PipeSize};
use crate::sys;
use crate::sys::task::ticks;

/// Far more than socket buffers hold, so a source that is only blocked gets free. A source that
/// streams on and never reads is then left to the idle clock, at no cost.
const MAX_DISCARDED: u32 = 32 << 20;
/// Below this, copying is cheaper than a pipe.
const WORTH_SPLICING: usize = BUFFER_SIZE / 4;
/// A bulk flow has the odd small read, and going back to copying for it would cost more.
const PATIENCE: u8 = 3;
/// A transfer outruns its sender for moments. After a longer pause, what comes next is a new message.
const LONGEST_PAUSE_MILLIS: u32 = 10;
/// Far more than the buffers of a peer that doesn't read can take.
const PROVEN_AFTER: u64 = 4 << 20;
/// A source that needs more than this is far away, and the kernel knows best.
const MOST_WINDOW: u32 = 2 << 20;
/// A window must let one flow reach 10 Gbit/s.
const BYTES_PER_MICROSECOND: u32 = 1250;

/// What has been read and the sink hasn't taken. Nothing more is read until it is gone.
enum Unsent {
    Nothing,
    Bytes(Bytes),
    Pipe(Pipe, usize),
}

pub struct RelayFlow {
    held: Unsent,
    pub end: Option<SourceEnd>,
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

    pub fn direction(&self, sink: &RelaySocket) -> Direction {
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

    pub fn is_bulk(&self) -> bool {
        self.pace.is_bulk()
    }

    /// Whether it could go on without a further event.
    pub fn has_work(&self, source: &RelaySocket, sink: &RelaySocket) -> bool {
        self.can_read(source) || (self.is_holding() && (sink.state.is_writable() || sink.state.is_broken()))
    }

    /// Moves up to a quantum. A bulk flow moves only in its turn.
    pub fn pump(
        &mut self,
        source: &mut RelaySocket,
        sink: &mut RelaySocket,
        mut quota: Option<&mut Quota>,
        cx: &mut TcpContext<'_>,
    ) {
        self.observe_pace(source, cx.now);
        let mut moved = 0;
        while cx.cause == Cause::Turn || !self.is_bulk() {
            if self.is_bulk() {
                self.buffers.fit(&source.socket, &sink.socket, self.delivered);
            }
            self.send_held(sink, cx.scratch);
            if !self.can_read(source) || moved >= cx.scratch.quantum(cx.now) {
                break;
            }
            let spliced =
                (self.is_bulk() && quota.is_none() && !source.state.has_urgent && !sink.state.is_broken())
                    .then(|| self.splice(source, cx));
            moved += spliced
                .flatten()
                .unwrap_or_else(|| self.copy(source, sink, quota.as_deref_mut(), &mut cx.scratch.buffer));
        }
        if self.is_holding() && !sink.state.is_writable() {
            source.state.on_backlog();
        }
        self.observe_pace(source, cx.now);
    }

    /// Reads once, and holds what has come until the next [`Self::pump`] or [`Self::send_held`].
    pub fn read_and_hold(&mut self, source: &mut RelaySocket, buffer: &mut [u8]) -> Option<Bytes> {
        let len = self.can_read(source).then(|| self.read(source, buffer)).filter(|len| *len > 0)?;
        let bytes = Bytes::copy_from_slice(&buffer[..len]);
        self.held = Unsent::Bytes(bytes.clone());
        Some(bytes)
    }

    fn observe_pace(&mut self, source: &RelaySocket, now: Instant) {
        self.pace.observe(self.is_holding() || source.state.is_readable(), now);
    }

    pub fn is_holding(&self) -> bool {
        !matches!(self.held, Unsent::Nothing)
    }

    fn can_read(&self, source: &RelaySocket) -> bool {
        self.end.is_none() && !self.is_holding() && source.state.is_readable() && self.lost < MAX_DISCARDED
    }

    pub fn send_held(&mut self, sink: &mut RelaySocket, scratch: &mut Scratch) {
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
    fn splice(&mut self, source: &mut RelaySocket, cx: &mut TcpContext<'_>) -> Option<usize> {
        let pipe = cx.scratch.pipes.take(self.buffers.pipe_size(), cx.now)?;
        let filled = source.splice_to(&pipe.write, cx.scratch.quantum(cx.now));
        match filled {
            Some(len @ 1..) => {
                self.pace.on_splice(len);
                self.held = Unsent::Pipe(pipe, len);
            }
            _ => cx.scratch.pipes.put_back(pipe),
        }
        filled
    }

    fn copy(
        &mut self,
        source: &mut RelaySocket,
        sink: &mut RelaySocket,
        quota: Option<&mut Quota>,
        buffer: &mut [u8],
    ) -> usize {
        let read = self.read(source, buffer);
        if read == 0 {
            return 0;
        }
        self.pace.on_copy(read);
        let len = quota.map_or(read, |quota| quota.spend(read));
        // What a broken sink can't take is still read and dropped: its last reply may be waiting
        // for a source that reads only once it has written everything.
        let more = source.state.is_closing();
        let sent =
            if sink.state.is_broken() || len == 0 { 0 } else { sink.send(&buffer[..len], more).unwrap_or(0) };
        self.delivered += sent as u64;
        if sent < len {
            self.held = Unsent::Bytes(Bytes::copy_from_slice(&buffer[sent..len]));
        }
        read
    }

    /// Gives how many bytes have come, and takes note of an end.
    fn read(&mut self, source: &mut RelaySocket, buffer: &mut [u8]) -> usize {
        match source.recv(buffer) {
            Received::Bytes(len) => len,
            Received::Nothing => 0,
            Received::Fin => self.end_with(SourceEnd::Fin),
            Received::Reset => self.end_with(SourceEnd::Reset),
        }
    }

    fn end_with(&mut self, end: SourceEnd) -> usize {
        self.end = Some(end);
        self.pace = Pace::Small;
        0
    }
}

/// Whether a direction is bulk, which is spliced and waits for its turn.
///
/// `patience` is how many more small reads end that. A paused flow has had nothing to move `since` that time in [`millis`].
#[derive(Clone, Copy)]
enum Pace {
    Small,
    Bulk { patience: u8 },
    Paused { patience: u8, since: u32 },
}

impl Pace {
    fn is_bulk(self) -> bool {
        !matches!(self, Self::Small)
    }

    fn on_copy(&mut self, len: usize) {
        *self = if len == BUFFER_SIZE { Self::Bulk { patience: PATIENCE } } else { Self::Small };
    }

    fn on_splice(&mut self, len: usize) {
        *self = match *self {
            _ if len >= WORTH_SPLICING => Self::Bulk { patience: PATIENCE },
            Self::Bulk { patience: left @ 2.. } => Self::Bulk { patience: left - 1 },
            _ => Self::Small,
        };
    }

    /// Follows the pauses of a bulk flow. It `is_busy` while it has bytes to read or to send.
    fn observe(&mut self, is_busy: bool, now: Instant) {
        *self = match *self {
            Self::Paused { since, .. } if millis(now).wrapping_sub(since) > LONGEST_PAUSE_MILLIS => {
                Self::Small
            }
            Self::Paused { patience, .. } if is_busy => Self::Bulk { patience },
            Self::Bulk { patience } if !is_busy => Self::Paused { patience, since: millis(now) },
            unchanged => unchanged,
        };
    }
}

/// Bounds the kernel memory that a bulk flow pins when its reader stalls.
///
/// The kernel grows a receive buffer by how fast it is read, to many megabytes for a relay that splices. If the sink then
/// stops, all of that fills up. Small buffers cost wake-ups, so a flow gets larger ones once its reader has shown that it reads.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Buffers {
    /// The flow has never been bulk, and saves the system calls.
    Untouched,
    Tight,
    Roomy,
}

impl Buffers {
    fn pipe_size(self) -> PipeSize {
        if self == Self::Roomy { PipeSize::Large } else { PipeSize::Small }
    }

    /// For a bulk flow whose sink has taken `delivered` bytes.
    fn fit(&mut self, source: &Socket, sink: &Socket, delivered: u64) {
        let (wanted, least_window, unsent) = match delivered {
            ..PROVEN_AFTER => (Self::Tight, 384 << 10, 256 << 10),
            _ => (Self::Roomy, 1280 << 10, 1 << 20),
        };
        if std::mem::replace(self, wanted) != wanted {
            sys::limit_unsent(sink, unsent);
            let window = |round_trip| window_for(round_trip, least_window, sys::largest_window());
            sys::fix_window(source, sys::least_round_trip(source).and_then(window));
        }
    }
}

/// A clock small enough to cost a connection no memory. Where it wraps, a flow waits for one turn too many.
fn millis(now: Instant) -> u32 {
    (ticks(now) / 1000) as u32
}

/// `None` where a window of at most `allowed` would slow the flow down.
fn window_for(round_trip: Duration, least: u32, allowed: u32) -> Option<u32> {
    let needed = u32::try_from(round_trip.as_micros()).ok()?.checked_mul(BYTES_PER_MICROSECOND)?;
    (needed <= allowed.min(MOST_WINDOW) && allowed >= least / 2).then(|| needed.max(least).min(allowed))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    fn bulk() -> Pace {
        let mut pace = Pace::Small;
        pace.on_copy(BUFFER_SIZE);
        pace
    }

    #[test]
    fn small_reads_in_a_row_end_bulk() {
        let mut pace = bulk();
        let is_bulk = [50, 50, WORTH_SPLICING, 50, 50, 50].map(|len| {
            pace.on_splice(len);
            pace.is_bulk()
        });
        assert_eq!(is_bulk, [true, true, true, true, true, false]);
    }

    #[test]
    fn a_pause_ends_bulk_and_a_slow_reader_does_not() {
        let start = Instant::now() + Duration::from_secs(3600);
        for (was_busy, millis, is_bulk) in [(false, 2, true), (false, 50, false), (true, 5000, true)] {
            let mut pace = bulk();
            pace.observe(was_busy, start);
            pace.observe(true, start + Duration::from_millis(millis));
            assert_eq!(pace.is_bulk(), is_bulk, "{was_busy} {millis}");
        }
    }

    #[test]
    fn a_window_is_fixed_only_where_it_slows_nothing() {
        for (micros, allowed, window) in [
            (20, 4 << 20, Some(400_000)),
            (20, 212_992, Some(212_992)),
            (20, 100_000, None),
            (1000, 4 << 20, Some(1_250_000)),
            (1000, 212_992, None),
            (30_000, u32::MAX, None),
            (u64::MAX, u32::MAX, None),
        ] {
            let round_trip = Duration::from_micros(micros);
            assert_eq!(window_for(round_trip, 400_000, allowed), window, "{micros} {allowed}");
        }
    }
}

//! Reads the frames of Initial packets, and joins the CRYPTO ones, which come in any order and may overlap, into the hello.

use std::ops::Range;

use super::packet::Cursor;
use crate::protocol::hello::HelloError::{self, Malformed};
use crate::protocol::hello::{Hello, parse_body};
use crate::protocol::records::{MAX_RECORDS, MESSAGE_HEADER, message_len};

/// Chromium cuts its hello into some twenty frames.
const MAX_RANGES: usize = 256;
const PADDING: u64 = 0x00;
const PING: u64 = 0x01;
const ACK: u64 = 0x02;
const ACK_WITH_ECN: u64 = 0x03;
const CRYPTO: u64 = 0x06;
pub(super) const CONNECTION_CLOSE: u64 = 0x1c;

#[derive(Default)]
pub struct CryptoStream {
    bytes: Vec<u8>,
    /// The parts of `bytes` that have come, in order. No two touch.
    ranges: Vec<Range<usize>>,
}

impl CryptoStream {
    /// `None` if the parts aren't ones that [`Self::as_parts`] could have given.
    pub fn from_parts(bytes: &[u8], ranges: &[Range<usize>]) -> Option<Self> {
        let mut stream = Self::default();
        for range in ranges {
            stream.insert(range.start as u64, bytes.get(range.clone())?).ok()?;
        }
        Some(stream)
    }

    /// The bytes, and the ranges of them that have come.
    pub fn as_parts(&self) -> (&[u8], &[Range<usize>]) {
        (&self.bytes, &self.ranges)
    }

    pub fn add(&mut self, frames: &Frames) -> Result<(), HelloError> {
        frames.crypto()?.into_iter().try_for_each(|(offset, data)| self.insert(offset, data))
    }

    /// `None` asks for more frames.
    pub fn hello(&self) -> Result<Option<Hello>, HelloError> {
        let joined = self.ranges.first().filter(|first| first.start == 0);
        let joined = joined.and_then(|first| self.bytes.get(first.clone())).unwrap_or_default();
        let body = message_len(joined.iter().copied())?.and_then(|len| joined.get(MESSAGE_HEADER..len));
        body.map(|body| Ok(parse_body(body)?.0)).transpose()
    }

    pub fn memory(&self) -> usize {
        self.bytes.capacity() + self.ranges.capacity() * size_of::<Range<usize>>()
    }

    fn insert(&mut self, offset: u64, data: &[u8]) -> Result<(), HelloError> {
        if offset + data.len() as u64 > MAX_RECORDS as u64 {
            return Err(HelloError::TooLarge);
        }
        if data.is_empty() {
            return Ok(());
        }
        let new = offset as usize..offset as usize + data.len();
        let touched = self.ranges.partition_point(|old| old.end < new.start)
            ..self.ranges.partition_point(|old| old.start <= new.end);
        let mut merged = new.clone();
        for old in &self.ranges[touched.clone()] {
            // Were two copies to differ, a backend might read another name than the one that was routed.
            let start = old.start.max(new.start);
            let end = old.end.min(new.end);
            if self.bytes[start..end] != data[start - new.start..end - new.start] {
                return Err(Malformed("two frames give different bytes for one part of the hello"));
            }
            merged = merged.start.min(old.start)..merged.end.max(old.end);
        }
        if touched.is_empty() && self.ranges.len() == MAX_RANGES {
            return Err(Malformed("the hello comes in over 256 separate parts"));
        }
        self.bytes.resize(self.bytes.len().max(new.end), 0);
        self.bytes[new].copy_from_slice(data);
        self.ranges.splice(touched, [merged]);
        Ok(())
    }
}

/// The decrypted payloads of a datagram's Initials.
pub struct Frames(pub(super) Vec<Vec<u8>>);

impl Frames {
    /// The CRYPTO frames, each with its offset.
    pub fn crypto(&self) -> Result<Vec<(u64, &[u8])>, HelloError> {
        let mut found = Vec::new();
        for payload in &self.0 {
            let mut rest = Cursor(payload);
            while !rest.0.is_empty() {
                read_frame(&mut rest, &mut found)
                    .ok_or(Malformed("an Initial holds a frame that is cut short or not allowed"))?;
            }
        }
        Ok(found)
    }
}

/// RFC 9000 section 17.2.2 allows an Initial these frames alone.
fn read_frame<'a>(rest: &mut Cursor<'a>, crypto: &mut Vec<(u64, &'a [u8])>) -> Option<()> {
    let skip = |rest: &mut Cursor<'_>, varints: u64| (0..varints).try_for_each(|_| rest.varint().map(drop));
    match rest.varint()? {
        PADDING | PING => {}
        kind @ (ACK | ACK_WITH_ECN) => {
            skip(rest, 2)?;
            let ranges = rest.varint()?;
            skip(rest, 1 + 2 * ranges + if kind == ACK_WITH_ECN { 3 } else { 0 })?;
        }
        CRYPTO => crypto.push((rest.varint()?, rest.counted()?)),
        CONNECTION_CLOSE => {
            skip(rest, 2)?;
            let _phrase = rest.counted()?;
        }
        _ => return None,
    }
    Some(())
}

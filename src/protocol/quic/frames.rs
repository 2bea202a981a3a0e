//! The frames of Initial packets.

use super::packet::Cursor;
use crate::protocol::hello::HelloError;

const PADDING: u64 = 0x00;
const PING: u64 = 0x01;
const ACK: u64 = 0x02;
const ACK_WITH_ECN: u64 = 0x03;
const CRYPTO: u64 = 0x06;
pub(super) const CONNECTION_CLOSE: u64 = 0x1c;

/// The decrypted payloads of a datagram's Initials.
pub struct Frames(pub(super) Vec<Vec<u8>>);

impl Frames {
    /// The CRYPTO frames, each with its offset.
    pub fn crypto(&self) -> Result<Vec<(u64, &[u8])>, HelloError> {
        let mut found = Vec::new();
        for payload in &self.0 {
            let mut rest = Cursor(payload);
            while !rest.0.is_empty() {
                read_frame(&mut rest, &mut found).ok_or(HelloError::Malformed(
                    "an Initial holds a frame that is cut short or not allowed",
                ))?;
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

//! A well-formed ClientHello that costs no cryptography.
//!
//! Its random field tells the backend what the client wants, and holds a checksum of the rest.
//! A proxy can't tell it from the hello of a browser with a post-quantum key share.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::pattern::{Cursor, Direction};

/// The whole record, whatever the name.
pub const LENGTH: usize = 1800;

// The parts of the 32 random bytes.
const MARK: Range<usize> = 11..23;
const DOWNLOAD: usize = 23;
const SEED: Range<usize> = 24..32;
const CHECKSUM: Range<usize> = 32..40;

const MARK_TEXT: &[u8; 12] = b"snigate-load";

/// What a client asks of the backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// Picks the connection's place in the pattern.
    pub seed: u64,
    /// Bytes without end, in place of a greeting and replies.
    pub download: bool,
}

/// What the first bytes of a connection turned out to be.
#[derive(Debug, PartialEq, Eq)]
pub enum Opening {
    Incomplete,
    Ours(Request),
    /// Left to a real TLS server.
    Foreign,
}

/// Replaces the contents of `out` with a hello for `name`.
pub fn write(out: &mut Vec<u8>, name: &str, request: Request) {
    let filler = Cursor::new(request.seed, Direction::ToBackend);
    out.clear();
    out.extend([22, 3, 1]);
    sized(out, |out| {
        // A client_hello, and the top byte of its 24-bit length.
        out.extend([1, 0]);
        sized(out, |out| {
            out.extend([3, 3]);
            out.extend([0; 32]);
            // A session id, the three suites of TLS 1.3, and no compression.
            out.push(32);
            out.extend(filler.peek(32));
            out.extend([0, 6, 0x13, 1, 0x13, 2, 0x13, 3]);
            out.extend([1, 0]);
            sized(out, |out| extensions(out, name, &filler));
        });
    });
    out[MARK].copy_from_slice(MARK_TEXT);
    out[DOWNLOAD] = request.download.into();
    out[SEED].copy_from_slice(&request.seed.to_le_bytes());
    let sum = checksum(out);
    out[CHECKSUM].copy_from_slice(&sum);
}

/// Reads all that a connection has sent so far. Fails if a hello of ours was changed on the way.
pub fn read(bytes: &[u8]) -> Result<Opening> {
    match bytes.get(MARK) {
        Some(mark) if mark != MARK_TEXT => return Ok(Opening::Foreign),
        _ if bytes.len() < LENGTH => return Ok(Opening::Incomplete),
        _ => {}
    }
    ensure!(bytes.len() == LENGTH && bytes[CHECKSUM] == checksum(bytes), "the hello was changed on its way");
    Ok(Opening::Ours(Request {
        seed: u64::from_le_bytes(bytes[SEED].try_into()?),
        download: bytes[DOWNLOAD] != 0,
    }))
}

fn extensions(out: &mut Vec<u8>, name: &str, filler: &Cursor) {
    const SERVER_NAME: u16 = 0;
    const GROUPS: u16 = 10;
    const SIGNATURES: u16 = 13;
    const ALPN: u16 = 16;
    const PADDING: u16 = 21;
    const VERSIONS: u16 = 43;
    const KEY_SHARE: u16 = 51;
    const X25519_MLKEM768: u16 = 0x11ec;
    const X25519: u16 = 0x1d;

    tagged(out, GROUPS, |out| out.extend([0, 4, 0x11, 0xec, 0, 0x1d]));
    tagged(out, SIGNATURES, |out| out.extend([0, 6, 4, 3, 8, 4, 4, 1]));
    tagged(out, VERSIONS, |out| out.extend([2, 3, 4]));
    tagged(out, KEY_SHARE, |out| {
        sized(out, |out| {
            tagged(out, X25519_MLKEM768, |out| out.extend(filler.peek(1216)));
            tagged(out, X25519, |out| out.extend(filler.peek(32)));
        });
    });
    // After the key shares, so that no proxy gets by on the first segment alone.
    tagged(out, SERVER_NAME, |out| {
        sized(out, |out| {
            out.push(0);
            sized(out, |out| out.extend(name.as_bytes()));
        });
    });
    tagged(out, ALPN, |out| out.extend(b"\x00\x0c\x02h2\x08http/1.1"));
    tagged(out, PADDING, |out| out.resize(LENGTH, 0));
}

fn tagged(out: &mut Vec<u8>, tag: u16, body: impl FnOnce(&mut Vec<u8>)) {
    out.extend(tag.to_be_bytes());
    sized(out, body);
}

/// Writes `body` behind its 16-bit length.
fn sized(out: &mut Vec<u8>, body: impl FnOnce(&mut Vec<u8>)) {
    out.extend([0, 0]);
    let start = out.len();
    body(out);
    let length = (out.len() - start) as u16;
    out[start - 2..start].copy_from_slice(&length.to_be_bytes());
}

/// Covers every byte but its own. Each step is reversible, so any one changed word shows.
fn checksum(hello: &[u8]) -> [u8; 8] {
    let (before, _) = hello[..CHECKSUM.start].as_chunks();
    let (after, _) = hello[CHECKSUM.end..].as_chunks();
    let words = before.iter().chain(after).map(|word| u64::from_le_bytes(*word));
    words.fold(0u64, |sum, word| sum.rotate_left(7).wrapping_add(word)).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    const REQUEST: Request = Request { seed: 99, download: true };

    fn hello(name: &str) -> Vec<u8> {
        let mut bytes = Vec::new();
        write(&mut bytes, name, REQUEST);
        bytes
    }

    #[test]
    fn a_tls_library_reads_the_name_and_protocols() {
        let longest = vec!["x".repeat(62); 4].join(".") + ".y";
        for name in ["a.test", &longest] {
            let bytes = hello(name);
            assert_eq!(bytes.len(), LENGTH);
            let mut acceptor = rustls::server::Acceptor::default();
            acceptor.read_tls(&mut &bytes[..]).unwrap();
            let accepted = acceptor.accept().unwrap().unwrap();
            assert_eq!(accepted.client_hello().server_name(), Some(name));
            assert_eq!(accepted.client_hello().alpn().unwrap().count(), 2);
        }
    }

    #[test]
    fn the_request_is_read_only_from_a_whole_hello() {
        let bytes = hello("a.test");
        for cut in 0..LENGTH {
            assert_eq!(read(&bytes[..cut]).unwrap(), Opening::Incomplete);
        }
        assert_eq!(read(&bytes).unwrap(), Opening::Ours(REQUEST));
    }

    #[test]
    fn no_changed_byte_passes() {
        for offset in 0..LENGTH {
            let mut bytes = hello("a.test");
            bytes[offset] ^= 0x80;
            assert!(!matches!(read(&bytes), Ok(Opening::Ours(_))), "offset {offset}");
        }
    }
}

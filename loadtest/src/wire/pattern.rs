//! The bytes that every stream carries. Both ends know them, so checking is one `memcmp`.

use std::sync::LazyLock;

use anyhow::{Result, bail};

use super::CHUNK;

/// Prime, so that a lost or repeated buffer shifts the pattern; small, so that it stays in cache.
const PERIOD: usize = 65_521;

/// One period and a chunk more, which makes a chunk from any position a plain slice.
static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let period = (0..PERIOD as u64).map(|index| scramble(index) as u8);
    period.cycle().take(PERIOD + CHUNK).collect()
});

#[derive(Clone, Copy)]
pub enum Direction {
    ToBackend,
    ToClient,
}

/// A place in one direction of one connection.
pub struct Cursor {
    start: usize,
    passed: u64,
}

impl Cursor {
    /// Each seed and direction starts elsewhere, so bytes of another stream don't pass.
    pub fn new(seed: u64, direction: Direction) -> Self {
        let stream = seed << 1 | direction as u64;
        Self { start: scramble(stream) as usize % PERIOD, passed: 0 }
    }

    pub fn passed(&self) -> u64 {
        self.passed
    }

    /// The next `wanted` bytes, or a chunk if that is less.
    pub fn peek(&self, wanted: u64) -> &'static [u8] {
        let position = (self.start + (self.passed % PERIOD as u64) as usize) % PERIOD;
        &PATTERN[position..][..wanted.min(CHUNK as u64) as usize]
    }

    pub fn advance(&mut self, count: usize) {
        self.passed += count as u64;
    }

    /// Moves past `arrived` if those are the bytes that come next.
    pub fn check(&mut self, arrived: &[u8]) -> Result<()> {
        for chunk in arrived.chunks(CHUNK) {
            let expected = self.peek(chunk.len() as u64);
            if chunk != expected {
                let good = chunk.iter().zip(expected).take_while(|(a, b)| a == b).count();
                bail!(
                    "wrong byte at offset {}: got {:#04x}, expected {:#04x}",
                    self.passed + good as u64,
                    chunk[good],
                    expected[good]
                );
            }
            self.advance(chunk.len());
        }
        Ok(())
    }
}

/// Maps neighbouring numbers to unrelated ones, the same way on every machine.
pub fn scramble(value: u64) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let once = value.wrapping_add(1).wrapping_mul(ODD);
    let twice = (once ^ once >> 32).wrapping_mul(ODD);
    twice ^ twice >> 32
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cursor(seed: u64) -> Cursor {
        Cursor::new(seed, Direction::ToClient)
    }

    fn stream(seed: u64) -> Vec<u8> {
        let mut sender = cursor(seed);
        let mut bytes = Vec::new();
        while bytes.len() < 400_000 {
            bytes.extend(sender.peek(50_000));
            sender.advance(50_000);
        }
        bytes
    }

    #[test]
    fn a_stream_passes_however_it_is_cut() {
        for size in [1, 1000, PERIOD, CHUNK + 1] {
            let mut receiver = cursor(7);
            for piece in stream(7).chunks(size) {
                receiver.check(piece).unwrap();
            }
            assert_eq!(receiver.passed(), 400_000);
        }
    }

    #[test]
    fn one_wrong_bit_is_found_and_located() {
        let mut bytes = stream(7);
        bytes[300_123] ^= 1;
        let error = cursor(7).check(&bytes).unwrap_err().to_string();
        assert!(error.contains("offset 300123"), "{error}");
    }

    #[test]
    fn a_lost_buffer_is_found() {
        let mut bytes = stream(7);
        bytes.drain(65_536..131_072);
        assert!(cursor(7).check(&bytes).is_err());
    }

    #[test]
    fn bytes_of_another_stream_are_refused() {
        assert!(cursor(8).check(&stream(7)[..256]).is_err());
        assert!(Cursor::new(7, Direction::ToBackend).check(&stream(7)[..256]).is_err());
    }
}

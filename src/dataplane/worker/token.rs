//! What an event of the poller is about, packed into its token.

use mio::Token;

const KIND_BITS: u32 = 2;
/// Sixteen million connections for each worker.
const SLOT_BITS: u32 = 24;

/// Names a connection. The serial tells it from earlier ones in the same slot, whose events may still come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    pub serial: usize,
    pub slot: usize,
}

impl Key {
    pub fn new(serial: usize, slot: usize) -> Self {
        Self { serial: serial & (usize::MAX >> (KIND_BITS + SLOT_BITS)), slot }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Client(Key),
    Backend(Key),
    Listener(usize),
    Mailbox,
}

impl From<Source> for Token {
    fn from(source: Source) -> Self {
        let (kind, Key { serial, slot }) = match source {
            Source::Client(key) => (0, key),
            Source::Backend(key) => (1, key),
            Source::Listener(slot) => (2, Key::new(0, slot)),
            Source::Mailbox => (3, Key::new(0, 0)),
        };
        Self((serial << SLOT_BITS | slot) << KIND_BITS | kind)
    }
}

impl From<Token> for Source {
    fn from(Token(bits): Token) -> Self {
        let key =
            Key { serial: bits >> (KIND_BITS + SLOT_BITS), slot: (bits >> KIND_BITS) % (1 << SLOT_BITS) };
        match bits % (1 << KIND_BITS) {
            0 => Self::Client(key),
            1 => Self::Backend(key),
            2 => Self::Listener(key.slot),
            _ => Self::Mailbox,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sources_survive_packing() {
        let last = Key::new(usize::MAX, (1 << SLOT_BITS) - 1);
        for source in
            [Source::Client(Key::new(0, 0)), Source::Backend(last), Source::Listener(7), Source::Mailbox]
        {
            assert_eq!(Source::from(Token::from(source)), source);
        }
    }
}

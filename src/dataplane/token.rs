//! What an event of the poller is about, packed into its token.

use mio::Token;

const KIND_BITS: u32 = 3;
/// Sixteen million connections for each worker.
const SLOT_BITS: u32 = 24;

/// Names one socket. A batch of events may still hold some for a socket that has been closed, and
/// the serial tells it from a later one, of the same connection or of the next in its slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SocketKey {
    pub serial: u32,
    /// The slot of its connection.
    pub slot: usize,
}

impl SocketKey {
    /// Keeps as much of the serial as a token has room for.
    pub fn new(serial: u32, slot: usize) -> Self {
        Self { serial: (serial as usize & (usize::MAX >> (KIND_BITS + SLOT_BITS))) as u32, slot }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EventTarget {
    Client(SocketKey),
    Backend(SocketKey),
    Listener(usize),
    Mailbox,
    /// A UDP socket that clients send to.
    Port(usize),
    /// A QUIC session's socket to its backend.
    Upstream(SocketKey),
}

impl From<EventTarget> for Token {
    fn from(target: EventTarget) -> Self {
        let (kind, SocketKey { serial, slot }) = match target {
            EventTarget::Client(key) => (0, key),
            EventTarget::Backend(key) => (1, key),
            EventTarget::Listener(slot) => (2, SocketKey::new(0, slot)),
            EventTarget::Mailbox => (3, SocketKey::new(0, 0)),
            EventTarget::Port(slot) => (4, SocketKey::new(0, slot)),
            EventTarget::Upstream(key) => (5, key),
        };
        Self(((serial as usize) << SLOT_BITS | slot) << KIND_BITS | kind)
    }
}

impl From<Token> for EventTarget {
    fn from(Token(bits): Token) -> Self {
        let key = SocketKey {
            serial: (bits >> (KIND_BITS + SLOT_BITS)) as u32,
            slot: (bits >> KIND_BITS) % (1 << SLOT_BITS),
        };
        match bits % (1 << KIND_BITS) {
            0 => Self::Client(key),
            1 => Self::Backend(key),
            2 => Self::Listener(key.slot),
            4 => Self::Port(key.slot),
            5 => Self::Upstream(key),
            _ => Self::Mailbox,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::EventTarget::*;
    use super::*;

    #[test]
    fn targets_survive_packing() {
        let last = SocketKey::new(u32::MAX, (1 << SLOT_BITS) - 1);
        for target in
            [Client(SocketKey::new(0, 0)), Backend(last), Listener(7), Mailbox, Port(3), Upstream(last)]
        {
            assert_eq!(EventTarget::from(Token::from(target)), target);
        }
    }
}

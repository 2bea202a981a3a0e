//! What a session holds until its client is past the Initial packets.

use serde::{Deserialize, Serialize};

use crate::protocol::Hello;
use crate::protocol::quic::{ConnectionId, CryptoStream, Kind, Version, packets};
use crate::sys::udp::Datagram;

const MAX_HELD: usize = 128;
const MAX_HELD_BYTES: usize = 128 * 1024;
/// A backend answers each datagram of a hello with a Retry of its own, and the client follows one of them.
const MAX_RETRY_IDS: usize = 8;

#[derive(Clone, Serialize, Deserialize)]
pub struct Handshake {
    pub version: Version,
    /// The id that the client wants in its packets.
    pub client_id: ConnectionId,
    /// It stays after the hello has been routed, since what is sent again has to say the same.
    pub stream: CryptoStream,
    /// The one that was routed.
    pub hello: Option<Hello>,
    /// Nothing is forwarded while the hello under the current keys is unread.
    pub is_reading: bool,
    pub retry_ids: Vec<ConnectionId>,
    pub held: Held,
}

impl Handshake {
    pub fn new(version: Version, client_id: ConnectionId) -> Box<Self> {
        let (stream, retry_ids, held) = Default::default();
        Box::new(Self { version, client_id, stream, hello: None, is_reading: true, retry_ids, held })
    }

    pub fn note_retry(&mut self, id: ConnectionId) {
        if self.retry_ids.len() < MAX_RETRY_IDS && !self.retry_ids.contains(&id) {
            self.retry_ids.push(id);
        }
    }

    pub fn memory(&self) -> usize {
        size_of::<Self>() + self.stream.held() + self.held.bytes()
    }
}

/// The client's datagrams, with their ECN bits, until an endpoint has answered them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Held(Vec<(Box<[u8]>, u8)>);

impl Held {
    /// False if there is no room.
    pub fn push(&mut self, Datagram { bytes, ecn }: Datagram<'_>) -> bool {
        let has_room = self.0.len() < MAX_HELD && self.bytes() + bytes.len() <= MAX_HELD_BYTES;
        if has_room {
            self.0.push((bytes.into(), ecn));
        }
        has_room
    }

    pub fn datagrams(&self) -> Vec<Datagram<'_>> {
        self.0.iter().map(|(bytes, ecn)| Datagram { bytes, ecn: *ecn }).collect()
    }

    /// A full store may have turned some away.
    pub fn may_have_early_data(&self) -> bool {
        self.0.len() == MAX_HELD
            || self.bytes() > MAX_HELD_BYTES - usize::from(u16::MAX)
            || self.0.iter().flat_map(|(bytes, _)| packets(bytes)).any(|packet| packet.kind == Kind::ZeroRtt)
    }

    fn bytes(&self) -> usize {
        self.0.iter().map(|(bytes, _)| bytes.len()).sum()
    }
}

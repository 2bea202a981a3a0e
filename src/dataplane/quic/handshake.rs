//! A session's stages until its client is past the Initial packets. It does no I/O.

use std::mem;

use self::HandshakeStage::{Dialing, Forwarding, Reading, Rereading};
use crate::protocol::quic::{ConnectionId, CryptoStream, QuicVersion};
use crate::protocol::{Hello, HelloError};
use crate::sys::udp::{Datagram, OwnedDatagram};

const MAX_HELD: usize = 128;
const MAX_HELD_BYTES: usize = 128 * 1024;
/// A backend answers each datagram of a hello with a Retry of its own, and the client follows one of them.
const MAX_RETRY_IDS: usize = 8;

/// `D` is the dial, which the handshake owns and never uses.
pub struct QuicHandshake<D> {
    pub version: QuicVersion,
    /// The id that the client wants in the packets that it is sent.
    pub client_id: ConnectionId,
    /// The hello's bytes stay after it has been routed, since any that are sent again have to be the same.
    pub stream: CryptoStream,
    pub stage: HandshakeStage<D>,
}

/// `hello` is the one that was routed, and `retry_ids` are those that the backend's Retry packets gave.
pub enum HandshakeStage<D> {
    /// The first hello isn't whole yet.
    Reading { held: HeldDatagrams },
    /// No endpoint has answered, so the client's datagrams are kept for the next one.
    Dialing { hello: Hello, held: HeldDatagrams, dial: Box<D> },
    /// The endpoint is settled, and datagrams pass both ways.
    Forwarding { hello: Hello, retry_ids: Vec<ConnectionId> },
    /// The client has followed a Retry. Nothing is forwarded until its new hello has proved to be the same.
    Rereading { hello: Hello, retry_ids: Vec<ConnectionId>, held: HeldDatagrams },
}

pub enum HelloProgress {
    /// No hello has just become whole.
    Unchanged,
    /// The first hello is whole, and has to be routed.
    Route(Hello),
    /// The hello after a Retry is the one that was routed, so these datagrams go to the backend.
    Release(HeldDatagrams),
}

impl<D> QuicHandshake<D> {
    pub fn is_reading(&self) -> bool {
        matches!(self.stage, Reading { .. } | Rereading { .. })
    }

    pub fn hello(&self) -> Option<&Hello> {
        match &self.stage {
            Reading { .. } => None,
            Dialing { hello, .. } | Forwarding { hello, .. } | Rereading { hello, .. } => Some(hello),
        }
    }

    pub fn retry_ids(&self) -> &[ConnectionId] {
        match &self.stage {
            Reading { .. } | Dialing { .. } => &[],
            Forwarding { retry_ids, .. } | Rereading { retry_ids, .. } => retry_ids,
        }
    }

    pub fn held(&self) -> Option<&HeldDatagrams> {
        match &self.stage {
            Reading { held } | Dialing { held, .. } | Rereading { held, .. } => Some(held),
            Forwarding { .. } => None,
        }
    }

    pub fn memory(&self) -> usize {
        size_of::<Self>() + self.stream.memory() + self.held().map_or(0, HeldDatagrams::bytes)
    }

    pub fn read_hello(&mut self) -> Result<HelloProgress, HelloError> {
        let whole = if self.is_reading() { self.stream.hello()? } else { None };
        let Some(read) = whole else { return Ok(HelloProgress::Unchanged) };
        let Rereading { hello, retry_ids, held } = &mut self.stage else {
            return Ok(HelloProgress::Route(read));
        };
        if *hello != read {
            return Err(HelloError::Malformed("after a Retry, the hello names another host or ALPN id"));
        }
        let held = mem::take(held);
        self.stage = Forwarding { hello: read, retry_ids: mem::take(retry_ids) };
        Ok(HelloProgress::Release(held))
    }

    pub fn start_dial(&mut self, hello: Hello, dial: Box<D>) {
        if let Reading { held } = &mut self.stage {
            self.stage = Dialing { hello, held: mem::take(held), dial };
        }
    }

    /// The backend has sent a datagram. If that was the first, gives the dial and the datagrams that were kept for it.
    pub fn on_answer(&mut self) -> Option<(Box<D>, HeldDatagrams)> {
        match mem::replace(&mut self.stage, Reading { held: HeldDatagrams::default() }) {
            Dialing { hello, dial, held } => {
                self.stage = Forwarding { hello, retry_ids: Vec::new() };
                Some((dial, held))
            }
            other => {
                self.stage = other;
                None
            }
        }
    }

    pub fn on_retry(&mut self, id: ConnectionId) {
        if let Forwarding { retry_ids, .. } | Rereading { retry_ids, .. } = &mut self.stage
            && retry_ids.len() < MAX_RETRY_IDS
            && !retry_ids.contains(&id)
        {
            retry_ids.push(id);
        }
    }

    /// The client begins its hello again, under the keys of a Retry's id.
    pub fn restart(&mut self) {
        self.stream = CryptoStream::default();
        if let Forwarding { hello, .. } = &mut self.stage {
            self.stage =
                Rereading { hello: mem::take(hello), retry_ids: Vec::new(), held: HeldDatagrams::default() };
        } else if let Rereading { retry_ids, .. } = &mut self.stage {
            retry_ids.clear();
        }
    }
}

/// Datagrams that can't be sent on yet, or may have to be sent again, in bounded memory.
#[derive(Default)]
pub struct HeldDatagrams(pub Vec<OwnedDatagram>);

impl HeldDatagrams {
    /// False if there is no room.
    pub fn push(&mut self, datagram: Datagram<'_>) -> bool {
        let has_room = self.0.len() < MAX_HELD && self.bytes() + datagram.bytes.len() <= MAX_HELD_BYTES;
        if has_room {
            self.0.push(datagram.into());
        }
        has_room
    }

    pub fn datagrams(&self) -> Vec<Datagram<'_>> {
        self.0.iter().map(OwnedDatagram::as_datagram).collect()
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|held| held.bytes.len()).sum()
    }
}

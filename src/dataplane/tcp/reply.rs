//! An HTTP response of the gateway's own, and the close after it.

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};

use super::relay::{Peer, Received};
use super::turn::Next;
use crate::dataplane::ending::Ending;

/// To close with a request's body unread would send a reset, which can overtake the response. So the client gets this
/// long to close first.
const LINGER: Duration = Duration::from_secs(2);

pub struct LocalReply {
    pub unsent: Bytes,
    /// How the connection is recorded, whatever the client does from here on.
    pub ending: Ending,
    pub deadline: Instant,
}

impl LocalReply {
    pub fn new(response: Vec<u8>, ending: Ending, now: Instant) -> Self {
        Self { unsent: response.into(), ending, deadline: now + LINGER }
    }

    pub fn advance(
        &mut self,
        client: &mut Peer,
        buffer: &mut [u8],
        now: Instant,
    ) -> ControlFlow<Ending, Next> {
        if !self.unsent.is_empty() {
            let Ok(sent) = client.send(&self.unsent, true) else { return Break(self.ending) };
            self.unsent.advance(sent);
        }
        if self.unsent.is_empty() {
            self.unsent = Bytes::new();
            client.shut();
        }
        match client.recv(buffer) {
            _ if now >= self.deadline => Break(self.ending),
            Received::Bytes(_) => Continue(Next::Yield),
            Received::Nothing => Continue(Next::Wait),
            Received::Fin if !self.unsent.is_empty() => Continue(Next::Wait),
            Received::Fin | Received::Reset => Break(self.ending),
        }
    }

    /// The memory that the reply holds.
    pub fn held(&self) -> usize {
        self.unsent.len()
    }
}

//! The addresses that a session's client has sent from, and how much each may be sent. It does no I/O.

use std::time::{Duration, Instant};

use super::directory::FourTuple;
use crate::sys::udp::Datagram;

pub const MAX_PATHS: usize = 4;
/// RFC 9000 section 8: an address that may be forged is sent no more than this many times what came from it.
const AMPLIFICATION: usize = 3;

/// `S` is the path's sockets, which it owns and never uses.
pub struct ClientPath<S> {
    pub tuple: FourTuple,
    /// When the client last sent on this path.
    pub heard: Instant,
    /// When the client or the backend last did.
    pub active: Instant,
    /// How many more bytes the client may be sent. `None` once its address is confirmed.
    pub credit: Option<u32>,
    /// Whether the backend has sent on this path.
    pub is_answered: bool,
    /// Whether the session began on this path.
    pub is_origin: bool,
    pub sockets: S,
}

#[derive(Clone, Copy)]
pub struct SessionTimeouts {
    pub accepted: Instant,
    pub hello: Duration,
    pub idle: Duration,
}

impl<S> ClientPath<S> {
    pub fn new(tuple: FourTuple, sockets: S, now: Instant) -> Self {
        Self {
            tuple,
            heard: now,
            active: now,
            credit: Some(0),
            is_answered: false,
            is_origin: false,
            sockets,
        }
    }

    pub fn is_confirmed(&self) -> bool {
        self.credit.is_none()
    }

    pub fn on_client(&mut self, bytes: usize, now: Instant) {
        self.heard = now;
        self.active = now;
        self.credit = self.credit.map(|credit| credit.saturating_add((AMPLIFICATION * bytes) as u32));
    }

    /// Says how many of the backend's datagrams, from the first on, the client may be sent.
    pub fn on_backend(&mut self, datagrams: &[Datagram<'_>], now: Instant) -> usize {
        self.active = now;
        self.is_answered = true;
        let Some(credit) = &mut self.credit else { return datagrams.len() };
        let spend = |datagram: &Datagram<'_>| {
            credit.checked_sub(datagram.bytes.len() as u32).map(|left| *credit = left)
        };
        datagrams.iter().map_while(spend).count()
    }

    /// A path that the backend has answered on lasts longer, as it may be where a quiet client now is.
    pub fn expiry(&self, timeouts: SessionTimeouts) -> Instant {
        self.active + if self.is_answered { timeouts.idle } else { timeouts.hello }
    }
}

//! The decisions of one session, from the datagrams and the time that it is given. It does no I/O.

use std::mem;
use std::time::{Duration, Instant};

use smallvec::{SmallVec, smallvec};

use super::context::{SessionEnd, SessionStep};
use super::handshake::{HandshakeStage, HeldDatagrams, QuicHandshake};
use super::ports::FourTuple;
use super::shared::LookupKey;
use crate::dataplane::ending::Ending;
use crate::protocol::quic::{
    ConnectionId, CryptoStream, Frames, Header, InitialKeys, LongHeader, PacketKind, has_packet, packets,
};
use crate::protocol::{Hello, HelloError};
use crate::sys::udp::Datagram;
use crate::telemetry::{Dropped, Outcome};
use crate::upstream::DialError;

/// A session keeps the first id that the backend gave, and the latest two that the client has used.
const MAX_IDS: usize = 3;
pub const MAX_PATHS: usize = 4;
/// RFC 9000 section 8: an address that may be forged is sent no more than this many times what came from it.
const AMPLIFICATION: usize = 3;

/// `D` is the dial and `S` a path's sockets. The state never uses them: it owns them, so that each is
/// dropped with the stage or the path that it belongs to.
pub struct SessionState<D, S> {
    pub phase: SessionPhase<D>,
    /// The first is where the client was last known to be.
    pub paths: SmallVec<[ClientPath<S>; 1]>,
    pub keys: InitialKeys,
    /// The backend's connection ids.
    pub ids: SmallVec<[ConnectionId; 1]>,
    /// Whether the lookup keys, the sockets or the deadline may have changed since the worker last looked.
    pub is_changed: bool,
}

pub enum SessionPhase<D> {
    /// Each datagram is looked at. The box keeps an established session small.
    Handshaking(Box<QuicHandshake<D>>),
    /// The client is confirmed, and datagrams pass in batches.
    Established,
}

/// What becomes of a client's datagram during the handshake.
#[derive(Debug, PartialEq)]
pub enum DatagramFate {
    Forward,
    /// It goes to the endpoints that the dial waits for, and has been kept for the next ones if there was room.
    Dial,
    Hold,
    Drop(Dropped),
}

impl<D, S> SessionState<D, S> {
    pub fn new(path: ClientPath<S>, initial: &LongHeader<'_>, keys: InitialKeys) -> Self {
        let handshake = QuicHandshake {
            version: initial.version,
            client_id: initial.source,
            stream: CryptoStream::default(),
            stage: HandshakeStage::Reading { held: HeldDatagrams::default() },
        };
        Self {
            phase: SessionPhase::Handshaking(Box::new(handshake)),
            paths: smallvec![ClientPath { is_origin: true, ..path }],
            keys,
            ids: SmallVec::new(),
            is_changed: true,
        }
    }

    pub fn handshake(&self) -> Option<&QuicHandshake<D>> {
        if let SessionPhase::Handshaking(handshake) = &self.phase { Some(handshake) } else { None }
    }

    pub fn dial(&self) -> Option<&D> {
        if let HandshakeStage::Dialing { dial, .. } = &self.handshake()?.stage { Some(dial) } else { None }
    }

    /// The dial, with the datagrams that it sends.
    pub fn dialing(&mut self) -> Option<(&mut D, &HeldDatagrams)> {
        let SessionPhase::Handshaking(handshake) = &mut self.phase else { return None };
        let HandshakeStage::Dialing { dial, held, .. } = &mut handshake.stage else { return None };
        Some((dial, held))
    }

    pub fn is_confirmed(&self) -> bool {
        self.paths[0].is_confirmed()
    }

    pub fn path_at(&self, tuple: FourTuple) -> Option<usize> {
        self.paths.iter().position(|path| path.tuple == tuple)
    }

    /// Whether the bytes begin with one of the backend's ids.
    pub fn knows(&self, bytes: &[u8]) -> bool {
        self.ids.iter().any(|id| bytes.starts_with(id))
    }

    /// Notes the id that the bytes begin with. New ids are agreed in secret, and a rebinding is followed by its id.
    pub fn learn(&mut self, bytes: &[u8]) {
        let id = self.ids.first().and_then(|first| ConnectionId::new(bytes.get(..first.len())?));
        if let Some(id) = id.filter(|_| self.is_confirmed()) {
            self.add_id(id);
        }
    }

    pub fn lookup_keys(&self) -> SmallVec<[LookupKey; 8]> {
        let mut keys: SmallVec<_> =
            self.ids.iter().filter(|id| !id.is_empty()).map(|id| LookupKey::Id(*id)).collect();
        for path in &self.paths {
            keys.push(LookupKey::Path(path.tuple));
            keys.extend(path.is_origin.then_some(LookupKey::Origin(path.tuple)));
        }
        if let Some(handshake) = self.handshake() {
            let ids = handshake.retry_ids().iter().chain([&self.keys.id]);
            keys.extend(ids.map(|id| LookupKey::Opening(self.paths[0].tuple, *id)));
        }
        keys
    }

    /// The frames of the datagram's Initials, if those are this session's.
    pub fn decrypt(&mut self, initial: &LongHeader<'_>, datagram: &[u8]) -> Option<Frames> {
        // A client that has heard no Initial changes its version only to begin anew, though it may keep its id.
        if self.ids.is_empty()
            && self.handshake().is_some_and(|handshake| handshake.version != initial.version)
        {
            return None;
        }
        if let Some(frames) = self.keys.open(datagram) {
            return Some(frames);
        }
        let SessionPhase::Handshaking(handshake) = &mut self.phase else { return None };
        let retry_id = handshake.retry_ids().iter().find(|id| **id == initial.destination)?;
        let mut keys = InitialKeys::new(*retry_id);
        let frames = keys.open(datagram)?;
        handshake.restart();
        self.keys = keys;
        self.is_changed = true;
        Some(frames)
    }

    /// Says whether the frames agree with the hello. A fault in a hello that is still being read is an error.
    pub fn add_frames(&mut self, frames: &Frames) -> Result<bool, HelloError> {
        match &mut self.phase {
            SessionPhase::Handshaking(handshake) => match handshake.stream.add(frames) {
                Err(error) if handshake.is_reading() => Err(error),
                added => Ok(added.is_ok()),
            },
            // The hello is gone, so no part of one can be compared with it.
            SessionPhase::Established => Ok(frames.crypto().is_ok_and(|crypto| crypto.is_empty())),
        }
    }

    /// Notes bytes from the client on the path `at`, and says whether an established session moves there: the
    /// backend has answered on that path, and the client has sent on it twice while silent on the first.
    pub fn on_client(&mut self, at: usize, bytes: usize, now: Instant) -> bool {
        let has_moved = at > 0 && self.paths[at].is_answered && self.paths[0].heard <= self.paths[at].heard;
        self.paths[at].on_client(bytes, now);
        has_moved
    }

    /// The hello to take permits for, if this datagram is the first to show that the client hears the backend.
    pub fn confirmed_by(&self, datagram: &[u8]) -> Option<&Hello> {
        let hello = self.handshake().filter(|_| !self.is_confirmed())?.hello()?;
        let echoes_id = match Header::of(datagram) {
            Header::Short(bytes) => self.knows(bytes),
            // Some backends keep the id that the client chose, which it could repeat without having heard them.
            Header::Long(LongHeader { destination, .. }) => {
                self.ids.contains(&destination) && (destination != self.keys.id || is_past_initials(datagram))
            }
            _ => false,
        };
        echoes_id.then_some(hello)
    }

    /// Makes the path `at` the client's own, and says whether it was unconfirmed until now.
    pub fn confirm(&mut self, at: usize) -> bool {
        self.paths.swap(0, at);
        self.is_changed = true;
        self.paths[0].credit.take().is_some()
    }

    pub fn on_client_datagram(&mut self, datagram: Datagram<'_>) -> Result<DatagramFate, HelloError> {
        let SessionPhase::Handshaking(handshake) = &mut self.phase else { return Ok(DatagramFate::Forward) };
        self.is_changed = true;
        let is_past_initials = is_past_initials(datagram.bytes);
        // An unconfirmed client that got further could finish its handshake without counting against a limit.
        if is_past_initials && !self.paths[0].is_confirmed() {
            return Ok(DatagramFate::Drop(Dropped::UnknownId));
        }
        let is_held = match &mut handshake.stage {
            HandshakeStage::Reading { held } | HandshakeStage::Rereading { held, .. } => {
                let is_held = held.push(datagram);
                if !is_held && has_packet(datagram.bytes, PacketKind::Initial) {
                    return Err(HelloError::TooLarge);
                }
                is_held
            }
            HandshakeStage::Dialing { held, .. } => {
                // An Initial that isn't kept repeats the hello, which is. Early data may have to wait for the answer.
                if held.push(datagram) || !has_packet(datagram.bytes, PacketKind::ZeroRtt) {
                    return Ok(DatagramFate::Dial);
                }
                false
            }
            HandshakeStage::Forwarding { .. } => {
                if is_past_initials {
                    self.phase = SessionPhase::Established;
                }
                return Ok(DatagramFate::Forward);
            }
        };
        Ok(if is_held { DatagramFate::Hold } else { DatagramFate::Drop(Dropped::Overflow) })
    }

    /// Learns the backend's ids from its handshake. Gives the dial and its datagrams, if this is the answer that ends it.
    pub fn on_backend_datagrams(&mut self, datagrams: &[Datagram<'_>]) -> Option<(Box<D>, HeldDatagrams)> {
        let SessionPhase::Handshaking(handshake) = &mut self.phase else { return None };
        let dial = datagrams.first().and_then(|_| handshake.on_answer());
        self.is_changed = true;
        for packet in datagrams.iter().flat_map(|datagram| packets(datagram.bytes)) {
            match (&mut self.phase, packet.kind) {
                (SessionPhase::Handshaking(handshake), PacketKind::Retry) => {
                    handshake.on_retry(packet.source)
                }
                _ => self.add_id(packet.source),
            }
        }
        dial
    }

    /// Drops a path that the backend has ignored, or else an unconfirmed one, or else one that the client has left.
    /// Ids can be read and forged, so a path in use never gives way. Says whether one did.
    pub fn evict_path(&mut self, timeouts: SessionTimeouts, now: Instant) -> bool {
        let others = self.paths.iter().enumerate().skip(1);
        let unneeded = others.filter(|(_, path)| !path.is_confirmed() || path.heard + timeouts.hello <= now);
        let worst = unneeded.min_by_key(|(_, path)| (path.is_answered, path.is_confirmed(), path.heard));
        let Some((at, _)) = worst else { return false };
        self.paths.remove(at);
        self.is_changed = true;
        true
    }

    pub fn deadline(&self, timeouts: SessionTimeouts) -> Instant {
        let paths = self.paths.iter().skip(1).map(|path| path.expiry(timeouts));
        let handshake = self.handshake().map(|_| timeouts.accepted + timeouts.hello);
        paths.chain(handshake).fold(self.idle_deadline(timeouts), Instant::min)
    }

    pub fn on_deadline(&mut self, timeouts: SessionTimeouts, now: Instant) -> SessionStep {
        self.is_changed = true;
        if let Some(handshake) = self.handshake().filter(|_| now >= timeouts.accepted + timeouts.hello) {
            let timed_out = |reason| Err(SessionEnd::silent(Ending::refused(Outcome::HelloTimeout, reason)));
            match handshake.stage {
                HandshakeStage::Reading { .. } | HandshakeStage::Rereading { .. } => {
                    return timed_out("the hello didn't come within helloTimeout");
                }
                HandshakeStage::Dialing { .. } => return Err(SessionEnd::from(DialError::Unreachable)),
                HandshakeStage::Forwarding { .. } if !self.is_confirmed() => {
                    return timed_out("the client never answered the backend, so its address may be forged");
                }
                HandshakeStage::Forwarding { .. } => self.phase = SessionPhase::Established,
            }
        }
        if now >= self.idle_deadline(timeouts) {
            return Err(SessionEnd::silent(Outcome::IdleTimeout));
        }
        let mut is_first = true;
        self.paths.retain(|path| mem::take(&mut is_first) || now < path.expiry(timeouts));
        Ok(())
    }

    /// A session that waits for an endpoint isn't idle, so only the handshake's deadline ends it.
    fn idle_deadline(&self, timeouts: SessionTimeouts) -> Instant {
        if self.dial().is_some() {
            return timeouts.accepted + timeouts.hello;
        }
        self.paths.iter().map(|path| path.active).fold(timeouts.accepted, Instant::max) + timeouts.idle
    }

    fn add_id(&mut self, id: ConnectionId) {
        if !self.ids.contains(&id) {
            if self.ids.len() == MAX_IDS {
                self.ids.remove(1);
            }
            self.ids.push(id);
            self.is_changed = true;
        }
    }
}

/// An address that the client has sent from, and how much it may be sent. `S` is the path's sockets, which it owns and never uses.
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
        let credit = Some(0);
        Self { tuple, heard: now, active: now, credit, is_answered: false, is_origin: false, sockets }
    }

    pub fn is_confirmed(&self) -> bool {
        self.credit.is_none()
    }

    pub fn on_client(&mut self, bytes: usize, now: Instant) {
        self.heard = now;
        self.active = now;
        self.credit = self.credit.map(|credit| credit.saturating_add((AMPLIFICATION * bytes) as u32));
    }

    pub fn on_backend(&mut self, now: Instant) {
        self.active = now;
        self.is_answered = true;
    }

    /// Says how many of the datagrams, from the first on, the client may be sent, and takes them off its credit.
    pub fn spend(&mut self, datagrams: &[Datagram<'_>]) -> usize {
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

fn is_past_initials(datagram: &[u8]) -> bool {
    matches!(Header::of(datagram), Header::Short(_)) || has_packet(datagram, PacketKind::Handshake)
}

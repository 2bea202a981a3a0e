//! One QUIC connection, as far as it can be seen from outside: read, routed, answered, confirmed, and at last idle.

use std::io;
use std::ops::ControlFlow::{Break, Continue};
use std::time::Instant;

use smallvec::{SmallVec, smallvec};

use super::dial::Dial;
use super::directory::Key;
use super::handshake::{Handshake, Held};
use super::path::Path;
use super::routing;
use super::turn::{Context, End, Step, or_refuse};
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::ending::Ending;
use crate::protocol::HelloError;
use crate::protocol::quic::{ConnectionId, Frames, Header, Keys, Kind, Long, packets};
use crate::sys::udp::Datagram;
use crate::telemetry::{Dropped, Outcome};
use crate::upstream::DialError;

/// The first one that the backend gave, and the latest two that the client has used.
const MAX_IDS: usize = 3;

pub struct Session {
    pub info: ConnectionInfo,
    /// The first is where the client was last known to be.
    pub paths: SmallVec<[Path; 1]>,
    pub keys: Keys,
    /// The backend's ids.
    pub ids: SmallVec<[ConnectionId; 1]>,
    pub handshake: Option<Box<Handshake>>,
    /// From the routing until the backend's first datagram.
    pub dial: Option<Box<Dial>>,
    pub is_transparent: bool,
    /// Its keys in the directory, its sockets or its deadline may have changed.
    pub is_changed: bool,
}

impl Session {
    pub fn new(info: ConnectionInfo, path: Path, initial: &Long<'_>, keys: Keys) -> Self {
        Self {
            info,
            paths: smallvec![Path { is_origin: true, ..path }],
            keys,
            ids: SmallVec::new(),
            handshake: Some(Handshake::new(initial.version, initial.source)),
            dial: None,
            is_transparent: false,
            is_changed: true,
        }
    }

    pub fn is_confirmed(&self) -> bool {
        self.paths[0].is_confirmed()
    }

    fn has_endpoint(&self) -> bool {
        self.info.endpoint.is_some()
    }

    /// Whether the bytes begin with one of the backend's ids.
    pub fn knows(&self, bytes: &[u8]) -> bool {
        self.ids.iter().any(|id| bytes.starts_with(id))
    }

    /// Ids change unseen, and a rebinding can only be followed by one that is known.
    pub fn learn(&mut self, bytes: &[u8]) {
        let id = self.ids.first().and_then(|first| ConnectionId::new(bytes.get(..first.len())?));
        if let Some(id) = id.filter(|_| self.is_confirmed()) {
            self.add_id(id);
        }
    }

    pub fn directory_keys(&self) -> SmallVec<[Key; 8]> {
        let mut keys: SmallVec<_> =
            self.ids.iter().filter(|id| !id.is_empty()).map(|id| Key::Id(*id)).collect();
        for path in &self.paths {
            keys.push(Key::Path(path.pair));
            keys.extend(path.is_origin.then_some(Key::Origin(path.pair)));
        }
        if let Some(handshake) = &self.handshake {
            let ids = handshake.retry_ids.iter().chain([&self.keys.id]);
            keys.extend(ids.map(|id| Key::Opening(self.paths[0].pair, *id)));
        }
        keys
    }

    /// The frames of the datagram's Initials, if those are this session's.
    pub fn open(&mut self, initial: &Long<'_>, datagram: &[u8]) -> Option<Frames> {
        if let Some(frames) = self.keys.open(datagram) {
            return Some(frames);
        }
        // After a Retry the client begins again, under the keys of the id that it was given.
        let handshake =
            self.handshake.as_mut().filter(|handshake| handshake.retry_ids.contains(&initial.destination))?;
        let mut keys = Keys::new(initial.destination);
        let frames = keys.open(datagram)?;
        (handshake.stream, handshake.is_reading) = (Default::default(), true);
        handshake.retry_ids.clear();
        (self.keys, self.is_changed) = (keys, true);
        Some(frames)
    }

    /// Takes a datagram whose Initials [`Self::open`] has opened.
    pub fn on_initial(
        &mut self,
        at: usize,
        frames: &Frames,
        datagram: Datagram<'_>,
        cx: &Context<'_>,
    ) -> Step {
        let is_reading = self.handshake.as_ref().is_some_and(|handshake| handshake.is_reading);
        let is_in_order = match &mut self.handshake {
            Some(handshake) if is_reading => {
                or_refuse(handshake.stream.add(frames))?;
                true
            }
            Some(handshake) => handshake.stream.add(frames).is_ok(),
            // There is nothing left to compare a part of the hello with.
            None => frames.crypto().is_ok_and(|crypto| crypto.is_empty()),
        };
        if !is_in_order {
            cx.note_dropped(Dropped::Unreadable, 1);
            return Continue(());
        }
        self.on_client(at, &[datagram], cx)?;
        if is_reading { self.read_hello(cx) } else { Continue(()) }
    }

    /// Takes datagrams from the path `at`. Any Initial among them has been read.
    pub fn on_client(&mut self, at: usize, datagrams: &[Datagram<'_>], cx: &Context<'_>) -> Step {
        let is_return = at > 0 && self.paths[at].is_answered && self.paths[0].heard <= self.paths[at].heard;
        self.paths[at].note_heard(datagrams, cx.now);
        self.info.add_bytes(0, datagrams.iter().map(|datagram| datagram.bytes.len()).sum());
        if self.handshake.is_some() {
            return datagrams.iter().try_for_each(|datagram| self.during_handshake(at, *datagram, cx));
        }
        self.paths[at].send_to_backend(datagrams, cx);
        if is_return {
            self.move_to(at, cx);
        }
        Continue(())
    }

    pub fn on_backend(&mut self, at: usize, datagrams: &[Datagram<'_>], cx: &Context<'_>) {
        if self.handshake.is_some() && !datagrams.is_empty() {
            self.note_answer(datagrams, cx.now);
        }
        let sent = self.paths[at].send_to_client(datagrams, cx);
        self.info.add_bytes(1, sent);
    }

    /// Anyone can forge the message behind such an error, so it ends no session that has been answered.
    pub fn on_backend_error(&mut self, error: &io::Error, cx: &Context<'_>) -> Step {
        let Some((dial, handshake)) = self.dial.as_mut().zip(self.handshake.as_ref()) else {
            cx.note_dropped(Dropped::SendFailed, 1);
            return Continue(());
        };
        self.is_changed = true;
        dial.note_failure(error, &mut self.paths[0], &mut self.info);
        dial.try_next(&handshake.held, &mut self.paths[0], &mut self.info, cx)
    }

    pub fn deadline(&self) -> Instant {
        let paths = self.paths.iter().skip(1).map(|path| self.expiry(path));
        let handshake = self.handshake.as_ref().map(|_| self.handshake_deadline());
        paths
            .chain(handshake)
            .chain(self.dial.as_ref().map(|dial| dial.deadline))
            .fold(self.idle_deadline(), Instant::min)
    }

    pub fn on_deadline(&mut self, cx: &Context<'_>) -> Step {
        self.is_changed = true;
        if let Some(handshake) = self.handshake.as_ref().filter(|_| cx.now >= self.handshake_deadline()) {
            let reason = match &mut self.dial {
                Some(dial) => {
                    dial.note_failure(&io::ErrorKind::TimedOut.into(), &mut self.paths[0], &mut self.info);
                    return Break(End::refusal(DialError::Unreachable));
                }
                None if handshake.is_reading => Some("the hello didn't come within helloTimeout"),
                None if !self.paths[0].is_confirmed() => {
                    Some("the client never answered the backend, so its address may be forged")
                }
                None => None,
            };
            if let Some(reason) = reason {
                return Break(End::silent(Ending::refused(Outcome::HelloTimeout, reason)));
            }
            self.handshake = None;
        }
        if let Some((dial, handshake)) = self.dial.as_mut().zip(self.handshake.as_ref())
            && cx.now >= dial.deadline
        {
            dial.on_deadline(&handshake.held, &mut self.paths[0], &mut self.info, cx)?;
        }
        if cx.now >= self.idle_deadline() {
            return Break(End::silent(Outcome::IdleTimeout));
        }
        for at in (1..self.paths.len()).rev() {
            if cx.now >= self.expiry(&self.paths[at]) {
                self.paths.remove(at);
            }
        }
        Continue(())
    }

    fn during_handshake(&mut self, at: usize, datagram: Datagram<'_>, cx: &Context<'_>) -> Step {
        self.is_changed = true;
        let header = Header::of(datagram.bytes);
        let is_past_initials = matches!(header, Header::Short(_))
            || packets(datagram.bytes).any(|packet| packet.kind == Kind::Handshake);
        // Some backends keep the id that the client chose, which it could repeat without having heard them.
        let is_echo = match &header {
            Header::Short(bytes) => self.knows(bytes),
            Header::Long(Long { destination, .. }) => {
                self.ids.contains(destination) && (is_past_initials || *destination != self.keys.id)
            }
            _ => false,
        };
        if is_echo && !self.is_confirmed() {
            self.confirm(cx)?;
        }
        // Otherwise a client could finish its handshake without ever counting against a limit.
        if is_past_initials && !self.is_confirmed() {
            cx.note_dropped(Dropped::UnknownId, 1);
            return Continue(());
        }
        let has_endpoint = self.has_endpoint();
        if let Some(handshake) =
            self.handshake.as_mut().filter(|handshake| handshake.is_reading || !has_endpoint)
        {
            let is_sent_now = !handshake.is_reading && self.paths[at].upstream.is_some();
            let is_held = handshake.held.push(datagram);
            if !is_held
                && handshake.is_reading
                && packets(datagram.bytes).any(|packet| packet.kind == Kind::Initial)
            {
                return Break(End::refusal(HelloError::TooLarge));
            }
            if !is_sent_now {
                cx.note_dropped(Dropped::Overflow, usize::from(!is_held));
                return Continue(());
            }
        } else if is_past_initials {
            self.handshake = None;
        }
        match self.paths[at].send_to_backend(&[datagram], cx).was_refused {
            true => self.on_backend_error(&io::ErrorKind::ConnectionRefused.into(), cx),
            false => Continue(()),
        }
    }

    fn read_hello(&mut self, cx: &Context<'_>) -> Step {
        let Some(handshake) = &mut self.handshake else { return Continue(()) };
        let Some(hello) = or_refuse(handshake.stream.hello())? else { return Continue(()) };
        handshake.is_reading = false;
        if let Some(routed) = &handshake.hello {
            if *routed != hello {
                return Break(End::refusal(HelloError::Malformed(
                    "after a Retry, the hello names another host or ALPN id",
                )));
            }
            self.paths[0].send_to_backend(&std::mem::take(&mut handshake.held).datagrams(), cx);
            return Continue(());
        }
        let routed = routing::route(&hello, self.paths[0].pair.server, &mut self.info, cx)?;
        handshake.hello = Some(hello);
        self.dial.insert(Dial::new(routed, cx.now)?).try_next(
            &handshake.held,
            &mut self.paths[0],
            &mut self.info,
            cx,
        )
    }

    fn note_answer(&mut self, datagrams: &[Datagram<'_>], now: Instant) {
        self.is_changed = true;
        if let Some((dial, handshake)) = self.dial.take().zip(self.handshake.as_mut()) {
            handshake.held = Held::default();
            self.is_transparent = dial.is_transparent();
            dial.note_answered(&mut self.info, now);
        }
        for packet in datagrams.iter().flat_map(|datagram| packets(datagram.bytes)) {
            match (&mut self.handshake, packet.kind) {
                (Some(handshake), Kind::Retry) => handshake.note_retry(packet.source),
                _ => self.add_id(packet.source),
            }
        }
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

    fn confirm(&mut self, cx: &Context<'_>) -> Step {
        if let Some(hello) = self.handshake.as_ref().and_then(|handshake| handshake.hello.as_ref()) {
            routing::admit(hello, self.paths[0].pair.server, &mut self.info, cx)?;
            self.paths[0].confirm();
        }
        Continue(())
    }

    /// The backend has answered at this path, and the client has sent there twice while silent at the one before.
    fn move_to(&mut self, at: usize, cx: &Context<'_>) {
        if !self.paths[at].is_confirmed() {
            cx.shared.quic.stats.rebindings.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        }
        self.paths[at].confirm();
        self.paths.swap(0, at);
        (self.info.client, self.is_changed) = (self.paths[0].pair.client, true);
    }

    fn handshake_deadline(&self) -> Instant {
        self.info.accepted + self.info.ingress.settings.hello_timeout
    }

    fn idle_deadline(&self) -> Instant {
        if self.dial.is_some() {
            return self.handshake_deadline();
        }
        let active = self.paths.iter().map(|path| path.active).fold(self.info.accepted, Instant::max);
        active + self.info.ingress.settings.quic_idle_timeout
    }

    /// An unconfirmed path on which the backend has spoken may be where a quiet client now is.
    fn expiry(&self, path: &Path) -> Instant {
        let settings = &self.info.ingress.settings;
        path.active + if path.is_answered { settings.quic_idle_timeout } else { settings.hello_timeout }
    }
}

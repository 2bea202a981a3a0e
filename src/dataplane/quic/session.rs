//! One QUIC connection, as far as it can be seen from outside. It does the I/O that its state decides on.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::context::{QuicContext, SessionEnd, SessionStep};
use super::dial::QuicDial;
use super::handshake::HelloProgress;
use super::offloading::{OffloadedSession, QuicOffloading};
use super::routing;
use super::shared::Inbound;
use super::sockets::{BackendSocket, PathSockets};
use super::state::{ClientPath, DatagramFate, MAX_PATHS, SessionPhase, SessionState, SessionTimeouts};
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::ending::Ending;
use crate::protocol::quic::{Frames, is_version_negotiation};
use crate::sys::udp::Datagram;
use crate::telemetry::{Dropped, Outcome, Party};

/// A permit stands for two descriptors, as a TCP connection needs.
const PATHS_BY_PERMIT: usize = 2;

pub struct QuicSession {
    pub info: ConnectionInfo,
    /// `None` without `--offload`, and during the handshake. It is declared, and so dropped, before the sockets in `state`.
    pub offloading: Option<Box<QuicOffloading>>,
    pub state: SessionState<QuicDial, PathSockets>,
}

/// Which of a session's sockets to a backend is meant.
#[derive(Clone, Copy)]
pub enum SocketPlace {
    Path(usize),
    /// The attempt with this index in the dial.
    Attempt(usize),
}

impl QuicSession {
    /// Takes a datagram from the path `at`, with the frames of its Initials.
    pub fn on_initial(
        &mut self,
        at: usize,
        frames: &Frames,
        datagram: Datagram<'_>,
        cx: &QuicContext<'_>,
    ) -> SessionStep {
        if !self.state.add_frames(frames)? {
            cx.note_dropped(Dropped::Unreadable, 1);
            return Ok(());
        }
        self.on_client(at, &[datagram], cx)?;
        let SessionPhase::Handshaking(handshake) = &mut self.state.phase else { return Ok(()) };
        match handshake.read_hello()? {
            HelloProgress::Unchanged => {}
            HelloProgress::Release(held) => {
                self.state.paths[0].sockets.send_to_backend(&held.datagrams(), cx)
            }
            HelloProgress::Route(hello) => {
                let routed = routing::route(&hello, self.state.paths[0].tuple.server, &mut self.info, cx)?;
                let first =
                    handshake.held().and_then(|held| held.0.first()).map_or(&[][..], |first| &first.bytes);
                let dial = QuicDial::new(routed, first, &mut self.info, cx.now)?;
                handshake.start_dial(hello, Box::new(dial));
                self.advance_dial(cx)?;
            }
        }
        Ok(())
    }

    /// Takes datagrams from the path `at`. Any Initial among them has been read.
    pub fn on_client(&mut self, at: usize, datagrams: &[Datagram<'_>], cx: &QuicContext<'_>) -> SessionStep {
        let bytes = datagrams.iter().map(|datagram| datagram.bytes.len()).sum();
        self.info.add_bytes(0, bytes as u64);
        // Whether the client has moved depends on when it was last heard on the first path.
        if at > 0 {
            self.with_offloading(cx, QuicOffloading::count);
        }
        let has_moved = self.state.on_client(at, bytes, cx.now);
        if self.state.handshake().is_some() {
            datagrams.iter().try_for_each(|datagram| self.during_handshake(at, *datagram, cx))?;
            self.release_withheld(at, cx);
            return Ok(());
        }
        self.before_relay(at, Party::Client, datagrams, cx);
        self.state.paths[at].sockets.send_to_backend(datagrams, cx);
        if has_moved {
            self.with_offloading(cx, QuicOffloading::take_back);
            self.info.client = self.state.paths[at].tuple.client;
            if self.state.confirm(at) {
                self.state.paths[0].sockets.enlarge_buffer();
                cx.shared.quic.stats.rebindings.fetch_add(1, Relaxed);
            }
        }
        self.release_withheld(if has_moved { 0 } else { at }, cx);
        Ok(())
    }

    /// The first endpoint to answer ends the dial. The sockets to the others close unread, so the client hears only one.
    pub fn on_backend(
        &mut self,
        from: SocketPlace,
        datagrams: &[Datagram<'_>],
        cx: &QuicContext<'_>,
    ) -> SessionStep {
        let Some(first) = datagrams.first() else { return Ok(()) };
        let lacks_version = !self.state.paths[0].is_answered && is_version_negotiation(first.bytes);
        let at = match (from, self.state.on_backend_datagrams(datagrams)) {
            (SocketPlace::Path(at), _) => at,
            (SocketPlace::Attempt(winner), Some((dial, held))) => {
                self.state.paths[0].sockets.backend = Some(dial.conclude(winner, &held, &mut self.info, cx));
                0
            }
            (SocketPlace::Attempt(_), None) => return Ok(()),
        };
        self.before_relay(at, Party::Backend, datagrams, cx);
        let path = &mut self.state.paths[at];
        path.on_backend(cx.now);
        // A datagram that overtook those that wait would make the backend take them for lost.
        let allowed = if path.sockets.withheld_bytes() == 0 { path.spend(datagrams) } else { 0 };
        self.send_to_client(at, &datagrams[..allowed], cx);
        if allowed < datagrams.len() {
            self.state.paths[at].sockets.withhold(&datagrams[allowed..], cx);
            self.state.is_changed = true;
        }
        // The client's next hello, in another version, is a new connection and gets a new session.
        match lacks_version {
            true => Err(SessionEnd::silent(Ending::from(Outcome::Closed).by(Party::Backend))),
            false => Ok(()),
        }
    }

    /// A socket's error comes from an ICMP message, which anyone can forge, so it ends no session that has been answered.
    pub fn on_backend_error(
        &mut self,
        from: SocketPlace,
        error: &io::Error,
        cx: &QuicContext<'_>,
    ) -> SessionStep {
        let (SocketPlace::Attempt(at), Some((dial, _))) = (from, self.state.dialing()) else {
            cx.note_dropped(Dropped::SendFailed, 1);
            return Ok(());
        };
        dial.note_failure(at, error, &mut self.info);
        self.advance_dial(cx)
    }

    pub fn backend_socket(&self, serial: u32) -> Option<(SocketPlace, &BackendSocket)> {
        let of_paths = self.state.paths.iter().enumerate();
        let of_paths =
            of_paths.filter_map(|(at, path)| Some((SocketPlace::Path(at), path.sockets.backend.as_ref()?)));
        let of_dial = self.state.dial().into_iter().flat_map(QuicDial::sockets).enumerate();
        let mut all = of_paths.chain(of_dial.map(|(at, socket)| (SocketPlace::Attempt(at), socket)));
        all.find(|(_, socket)| socket.serial == Some(serial))
    }

    pub fn each_backend_socket(&mut self, mut visit: impl FnMut(&mut BackendSocket)) {
        self.state.paths.iter_mut().filter_map(|path| path.sockets.backend.as_mut()).for_each(&mut visit);
        if let Some((dial, _)) = self.state.dialing() {
            dial.sockets_mut().for_each(visit);
        }
    }

    pub fn withheld_bytes(&self) -> usize {
        self.state.paths.iter().map(|path| path.sockets.withheld_bytes()).sum()
    }

    pub fn drop_withheld(&mut self) {
        for path in &mut self.state.paths {
            path.sockets.withheld = None;
        }
    }

    /// Gives the session a path for a new address that has sent its id, and says whether it did.
    /// Each of the worker's paths beyond a permit's two holds a clone of `extra`.
    pub fn add_path(
        &mut self,
        Inbound { port, tuple, .. }: Inbound<'_>,
        extra: &Arc<()>,
        cx: &QuicContext<'_>,
    ) -> bool {
        let Some(endpoint) = &self.info.endpoint else { return false };
        if !self.state.is_confirmed()
            || tuple.server != self.state.paths[0].tuple.server
            || !routing::admits_move(tuple.client.ip(), tuple.server, &self.info, cx)
        {
            return false;
        }
        let has_extra = Arc::strong_count(extra) <= cx.shared.capacity.quic_paths_per_worker;
        let is_full = self.state.paths.len() == MAX_PATHS || (self.needs_extra() && !has_extra);
        if is_full && !self.state.evict_path(self.timeouts(), cx.now) {
            return false;
        }
        let source = self.state.paths[0].sockets.is_transparent().then(|| tuple.client.ip());
        let Ok(backend) = BackendSocket::connect(&endpoint.addr, source) else { return false };
        let extra = self.needs_extra().then(|| extra.clone());
        let sockets = PathSockets { extra, ..PathSockets::new(port.clone(), Some(backend)) };
        self.state.paths.push(ClientPath::new(tuple, sockets, cx.now));
        self.state.is_changed = true;
        true
    }

    pub fn deadline(&self) -> Instant {
        let deadline = self.state.deadline(self.timeouts());
        let look = self.offloading.as_ref().and_then(|offloading| offloading.deadline());
        self.state.dial().map(QuicDial::deadline).into_iter().chain(look).fold(deadline, Instant::min)
    }

    pub fn on_deadline(&mut self, cx: &QuicContext<'_>) -> SessionStep {
        self.with_offloading(cx, QuicOffloading::on_deadline);
        let step = self.state.on_deadline(self.timeouts(), cx.now);
        if let (Err(_), Some((dial, _))) = (step, self.state.dialing()) {
            dial.give_up(&mut self.info);
        }
        step.and_then(|()| self.advance_dial(cx))
    }

    /// The lookup that the dial waited for has ended.
    pub fn on_woken(&mut self, cx: &QuicContext<'_>) -> SessionStep {
        self.advance_dial(cx)
    }

    /// Does nothing to a session that the kernel has never been offered.
    pub fn with_offloading(
        &mut self,
        cx: &QuicContext<'_>,
        step: impl FnOnce(&mut QuicOffloading, &mut OffloadedSession<'_>, &QuicContext<'_>),
    ) {
        if let Self { info, state, offloading: Some(offloading) } = self {
            step(offloading, &mut OffloadedSession { info, state }, cx);
        }
    }

    /// Tells offload of datagrams that are about to be relayed on the path `at`.
    fn before_relay(&mut self, at: usize, from: Party, datagrams: &[Datagram<'_>], cx: &QuicContext<'_>) {
        if cx.shared.offload.is_some() && at == 0 && self.state.handshake().is_none() {
            self.offloading.get_or_insert_default();
            self.with_offloading(cx, |offloading, session, cx| {
                offloading.before_relay(from, datagrams, session, cx)
            });
        }
    }

    fn during_handshake(&mut self, at: usize, datagram: Datagram<'_>, cx: &QuicContext<'_>) -> SessionStep {
        if let Some(hello) = self.state.confirmed_by(datagram.bytes) {
            routing::admit(hello, self.state.paths[0].tuple.server, &mut self.info, cx)?;
            self.state.confirm(0);
            self.state.paths[0].sockets.enlarge_buffer();
        }
        match self.state.on_client_datagram(datagram)? {
            DatagramFate::Hold => {}
            DatagramFate::Drop(reason) => cx.note_dropped(reason, 1),
            DatagramFate::Forward => {
                self.before_relay(at, Party::Client, &[datagram], cx);
                self.state.paths[at].sockets.send_to_backend(&[datagram], cx);
            }
            DatagramFate::Dial => {
                if let Some((dial, _)) = self.state.dialing() {
                    dial.forward(datagram, &mut self.info, cx);
                }
                return self.advance_dial(cx);
            }
        }
        Ok(())
    }

    fn advance_dial(&mut self, cx: &QuicContext<'_>) -> SessionStep {
        self.state.is_changed = true;
        let Some((dial, held)) = self.state.dialing() else { return Ok(()) };
        dial.advance(held, &mut self.info, cx)
    }

    /// Sends what waits for the path `at`, as far as its credit now goes.
    fn release_withheld(&mut self, at: usize, cx: &QuicContext<'_>) {
        let path = &mut self.state.paths[at];
        let Some(mut withheld) = path.sockets.withheld.take() else { return };
        let datagrams = withheld.held.datagrams();
        let allowed = path.spend(&datagrams);
        self.send_to_client(at, &datagrams[..allowed], cx);
        withheld.held.0.drain(..allowed);
        self.state.paths[at].sockets.withheld = Some(withheld).filter(|rest| !rest.held.0.is_empty());
        self.state.is_changed = true;
    }

    fn send_to_client(&mut self, at: usize, datagrams: &[Datagram<'_>], cx: &QuicContext<'_>) {
        let path = &self.state.paths[at];
        let sent = path.sockets.port.send(path.tuple, datagrams);
        cx.note_dropped(Dropped::SendFailed, sent.dropped);
        self.info.add_bytes(1, sent.bytes as u64);
    }

    fn needs_extra(&self) -> bool {
        self.state.paths.iter().filter(|path| path.sockets.extra.is_none()).count() >= PATHS_BY_PERMIT
    }

    fn timeouts(&self) -> SessionTimeouts {
        let settings = &self.info.ingress.settings;
        SessionTimeouts {
            accepted: self.info.accepted,
            hello: settings.hello_timeout,
            idle: settings.quic_idle_timeout,
        }
    }
}

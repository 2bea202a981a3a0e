//! One QUIC connection, as far as it can be seen from outside. It does the I/O that its state decides on.

use std::io;
use std::ops::ControlFlow::Continue;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::context::{Context, SessionStep, or_refuse};
use super::dial::QuicDial;
use super::handshake::HelloProgress;
use super::paths::{ClientPath, MAX_PATHS, SessionTimeouts};
use super::routing;
use super::sockets::{BackendSocket, PathSockets};
use super::state::{Disposition, SessionPhase, SessionState};
use super::switchboard::Inbound;
use crate::dataplane::connection_info::ConnectionInfo;
use crate::protocol::quic::Frames;
use crate::sys::udp::Datagram;
use crate::telemetry::Dropped;

/// A permit stands for two descriptors, as a TCP connection needs.
const PATHS_BY_PERMIT: usize = 2;

pub struct QuicSession {
    pub info: ConnectionInfo,
    pub state: SessionState<QuicDial, PathSockets>,
}

impl QuicSession {
    /// Takes a datagram from the path `at`, with the frames of its Initials.
    pub fn on_initial(
        &mut self,
        at: usize,
        frames: &Frames,
        datagram: Datagram<'_>,
        cx: &Context<'_>,
    ) -> SessionStep {
        if !or_refuse(self.state.add_frames(frames))? {
            cx.note_dropped(Dropped::Unreadable, 1);
            return Continue(());
        }
        self.on_client(at, &[datagram], cx)?;
        let SessionPhase::Handshaking(handshake) = &mut self.state.phase else { return Continue(()) };
        match or_refuse(handshake.read_hello())? {
            HelloProgress::Unchanged => {}
            HelloProgress::Release(held) => {
                _ = self.state.paths[0].sockets.send_to_backend(&held.datagrams(), cx)
            }
            HelloProgress::Route(hello) => {
                let routed = routing::route(&hello, self.state.paths[0].tuple.server, &mut self.info, cx)?;
                handshake.start_dial(hello, QuicDial::new(routed, self.info.client.ip(), cx.now)?);
                if let Some((dial, held, sockets)) = self.state.dialing() {
                    dial.try_next(held, sockets, &mut self.info, cx)?;
                }
            }
        }
        Continue(())
    }

    /// Takes datagrams from the path `at`. Any Initial among them has been read.
    pub fn on_client(&mut self, at: usize, datagrams: &[Datagram<'_>], cx: &Context<'_>) -> SessionStep {
        let bytes = datagrams.iter().map(|datagram| datagram.bytes.len()).sum();
        self.info.add_bytes(0, bytes);
        let has_moved = self.state.on_client(at, bytes, cx.now);
        if self.state.handshake().is_some() {
            return datagrams.iter().try_for_each(|datagram| self.during_handshake(at, *datagram, cx));
        }
        self.state.paths[at].sockets.send_to_backend(datagrams, cx);
        if has_moved {
            self.info.client = self.state.paths[at].tuple.client;
            if self.state.confirm(at) {
                self.state.paths[0].sockets.enlarge_buffer();
                cx.shared.quic.stats.rebindings.fetch_add(1, Relaxed);
            }
        }
        Continue(())
    }

    pub fn on_backend(&mut self, at: usize, datagrams: &[Datagram<'_>], cx: &Context<'_>) {
        if let Some(dial) = self.state.on_backend_datagrams(datagrams) {
            dial.note_answered(&mut self.info, cx.now);
        }
        let path = &mut self.state.paths[at];
        let allowed = path.on_backend(datagrams, cx.now);
        let sent = path.sockets.port.send(path.tuple, &datagrams[..allowed]);
        cx.note_dropped(Dropped::Amplification, datagrams.len() - allowed);
        cx.note_dropped(Dropped::SendFailed, sent.dropped);
        self.info.add_bytes(1, sent.bytes);
    }

    /// A socket's error comes from an ICMP message, which anyone can forge, so it ends no session that has been answered.
    pub fn on_backend_error(&mut self, error: &io::Error, cx: &Context<'_>) -> SessionStep {
        let Some((dial, held, sockets)) = self.state.dialing() else {
            cx.note_dropped(Dropped::SendFailed, 1);
            return Continue(());
        };
        dial.note_failure(error, sockets, &mut self.info);
        dial.try_next(held, sockets, &mut self.info, cx)
    }

    /// Gives the session a path for a new address that has sent its id, and says whether it did.
    /// Each of the worker's paths beyond a permit's two holds a clone of `extra`.
    pub fn add_path(
        &mut self,
        Inbound { port, tuple, .. }: Inbound<'_>,
        extra: &Arc<()>,
        cx: &Context<'_>,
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
        let sockets = PathSockets { port: port.clone(), backend: Some(backend), extra };
        self.state.paths.push(ClientPath::new(tuple, sockets, cx.now));
        self.state.is_changed = true;
        true
    }

    pub fn deadline(&self) -> Instant {
        let deadline = self.state.deadline(self.timeouts());
        self.state.dial().map_or(deadline, |dial| deadline.min(dial.deadline))
    }

    pub fn on_deadline(&mut self, cx: &Context<'_>) -> SessionStep {
        let step = self.state.on_deadline(self.timeouts(), cx.now);
        if let Some((dial, held, sockets)) = self.state.dialing() {
            if step.is_break() {
                dial.note_failure(&io::ErrorKind::TimedOut.into(), sockets, &mut self.info);
            } else if cx.now >= dial.deadline {
                return dial.on_deadline(held, sockets, &mut self.info, cx);
            }
        }
        step
    }

    /// The lookup that the dial waited for has ended.
    pub fn on_woken(&mut self, cx: &Context<'_>) -> SessionStep {
        match self.state.dialing() {
            Some((dial, held, sockets)) if dial.endpoint().is_none() => {
                dial.try_next(held, sockets, &mut self.info, cx)
            }
            _ => Continue(()),
        }
    }

    fn during_handshake(&mut self, at: usize, datagram: Datagram<'_>, cx: &Context<'_>) -> SessionStep {
        if let Some(hello) = self.state.confirmed_by(datagram.bytes) {
            routing::admit(hello, self.state.paths[0].tuple.server, &mut self.info, cx)?;
            self.state.confirm(0);
            self.state.paths[0].sockets.enlarge_buffer();
        }
        let is_connected = self.state.paths[at].sockets.backend.is_some();
        match or_refuse(self.state.on_client_datagram(datagram, is_connected))? {
            Disposition::Hold => {}
            Disposition::Drop(reason) => cx.note_dropped(reason, 1),
            Disposition::Forward => {
                if self.state.paths[at].sockets.send_to_backend(&[datagram], cx).was_refused {
                    return self.on_backend_error(&io::ErrorKind::ConnectionRefused.into(), cx);
                }
            }
        }
        Continue(())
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

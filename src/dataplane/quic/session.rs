//! One QUIC connection, as far as it can be seen from outside. It does the I/O that its state decides on.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use socket2::Socket;

use super::context::{QuicContext, SessionEnd, SessionStep, refuse};
use super::handshake::HelloProgress;
use super::ports::UdpListener;
use super::routing;
use super::shared::Inbound;
use super::state::{ClientPath, DatagramFate, MAX_PATHS, SessionPhase, SessionState, SessionTimeouts};
use crate::dataplane::connection_info::ConnectionInfo;
use crate::model::{Address, Shown};
use crate::protocol::quic::Frames;
use crate::sys;
use crate::sys::udp::{self, Datagram, Recipient, SendReport};
use crate::telemetry::log::throttled;
use crate::telemetry::{ConnectResult, Dropped, Outcome};
use crate::upstream::{DialError, EndpointGuard, Failover, NextDial};

/// A permit stands for two descriptors, as a TCP connection needs.
const PATHS_BY_PERMIT: usize = 2;
/// A backend's burst has to fit while the worker serves others. The kernel lowers this to `net.core.rmem_max`.
const BUFFER_BYTES: usize = 2 << 20;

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
                _ = self.state.paths[0].sockets.send_to_backend(&held.datagrams(), cx)
            }
            HelloProgress::Route(hello) => {
                let routed = routing::route(&hello, self.state.paths[0].tuple.server, &mut self.info, cx)?;
                let client = self.info.client.ip();
                let failover = Failover::new(&routed.action.target, routed.allowlist, client, cx.now)?;
                handshake.start_dial(hello, Box::new(QuicDial { failover, attempt: None, deadline: cx.now }));
                self.dial_next(cx)?;
            }
        }
        Ok(())
    }

    /// Takes datagrams from the path `at`. Any Initial among them has been read.
    pub fn on_client(&mut self, at: usize, datagrams: &[Datagram<'_>], cx: &QuicContext<'_>) -> SessionStep {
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
        Ok(())
    }

    pub fn on_backend(&mut self, at: usize, datagrams: &[Datagram<'_>], cx: &QuicContext<'_>) {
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
    pub fn on_backend_error(&mut self, error: &io::Error, cx: &QuicContext<'_>) -> SessionStep {
        let Some((dial, _, sockets)) = self.state.dialing() else {
            cx.note_dropped(Dropped::SendFailed, 1);
            return Ok(());
        };
        dial.note_failure(error, sockets, &mut self.info);
        self.dial_next(cx)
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
        let sockets = PathSockets { port: port.clone(), backend: Some(backend), extra };
        self.state.paths.push(ClientPath::new(tuple, sockets, cx.now));
        self.state.is_changed = true;
        true
    }

    pub fn deadline(&self) -> Instant {
        let deadline = self.state.deadline(self.timeouts());
        self.state.dial().map_or(deadline, |dial| deadline.min(dial.deadline))
    }

    pub fn on_deadline(&mut self, cx: &QuicContext<'_>) -> SessionStep {
        let step = self.state.on_deadline(self.timeouts(), cx.now);
        if let Some((dial, held, sockets)) = self.state.dialing() {
            if step.is_err() {
                dial.note_failure(&io::ErrorKind::TimedOut.into(), sockets, &mut self.info);
            } else if cx.now >= dial.deadline {
                let was_sent = dial.attempt.is_some();
                let silence = io::Error::new(io::ErrorKind::TimedOut, "no answer over QUIC");
                dial.note_failure(&silence, sockets, &mut self.info);
                // The silent endpoint may have acted on early data, and another would do so again.
                if was_sent && held.may_have_early_data() {
                    return Err(SessionEnd::from(DialError::Unreachable));
                }
                return self.dial_next(cx);
            }
        }
        step
    }

    /// The lookup that the dial waited for has ended.
    pub fn on_woken(&mut self, cx: &QuicContext<'_>) -> SessionStep {
        match self.state.dialing() {
            Some((dial, ..)) if dial.attempt.is_none() => self.dial_next(cx),
            _ => Ok(()),
        }
    }

    fn during_handshake(&mut self, at: usize, datagram: Datagram<'_>, cx: &QuicContext<'_>) -> SessionStep {
        if let Some(hello) = self.state.confirmed_by(datagram.bytes) {
            routing::admit(hello, self.state.paths[0].tuple.server, &mut self.info, cx)?;
            self.state.confirm(0);
            self.state.paths[0].sockets.enlarge_buffer();
        }
        let is_connected = self.state.paths[at].sockets.backend.is_some();
        match self.state.on_client_datagram(datagram, is_connected)? {
            DatagramFate::Hold => {}
            DatagramFate::Drop(reason) => cx.note_dropped(reason, 1),
            DatagramFate::Forward => {
                if self.state.paths[at].sockets.send_to_backend(&[datagram], cx).was_refused {
                    return self.on_backend_error(&io::ErrorKind::ConnectionRefused.into(), cx);
                }
            }
        }
        Ok(())
    }

    /// Sends the held datagrams to the next endpoint, if one is known yet.
    fn dial_next(&mut self, cx: &QuicContext<'_>) -> SessionStep {
        let Self { info, state } = self;
        let Some((dial, held, sockets)) = state.dialing() else { return Ok(()) };
        loop {
            dial.demand_quic()?;
            let endpoint = match dial.failover.next(cx.now) {
                NextDial::Try(endpoint) => EndpointGuard::new(endpoint),
                NextDial::Wait { until } => {
                    dial.deadline = until;
                    return Ok(());
                }
                NextDial::GiveUp(error) => return Err(SessionEnd::from(error)),
            };
            dial.demand_quic()?;
            info.dials.note_attempt();
            let settings = dial.failover.settings();
            let deadline = dial.failover.give_up_at().min(cx.now + settings.connect_timeout);
            let connected =
                BackendSocket::connect(&endpoint.addr, settings.transparent.then(|| info.client.ip()));
            dial.attempt = Some((endpoint, cx.now));
            let error = match connected {
                Err(error) if sys::is_shortage(&error) => {
                    throttled!(warn, %error, "out of resources for a QUIC session");
                    return refuse(Outcome::OverLimit, "there is no socket for the session");
                }
                Err(error) => error,
                Ok(socket) => {
                    sockets.backend = Some(socket);
                    let sent = sockets.send_to_backend(&held.datagrams(), cx);
                    match sent.error {
                        _ if sent.was_refused => io::ErrorKind::ConnectionRefused.into(),
                        Some(error) if sent.bytes == 0 => error,
                        _ => {
                            dial.deadline = deadline;
                            return Ok(());
                        }
                    }
                }
            };
            dial.note_failure(&error, sockets, info);
        }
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

/// Sends a first flight to one endpoint after another, until one answers.
///
/// The client's address may be forged, so no failure here makes an endpoint rest.
pub struct QuicDial {
    pub failover: Failover,
    /// The endpoint that has the flight, and since when.
    pub attempt: Option<(EndpointGuard, Instant)>,
    deadline: Instant,
}

impl QuicDial {
    fn note_failure(&mut self, error: &io::Error, sockets: &mut PathSockets, info: &mut ConnectionInfo) {
        let Some((endpoint, _)) = self.attempt.take() else { return };
        sockets.backend = None;
        info.dials.note_failed_connect(&endpoint, error);
        throttled!(warn, deployment_config = %Shown(&endpoint.backend.name), endpoint = %endpoint.addr, %error, "can't connect over QUIC");
        self.failover.pass_over(&endpoint);
    }

    fn note_answered(self, info: &mut ConnectionInfo, now: Instant) {
        if let Some((endpoint, started)) = self.attempt {
            info.dials.note_connected(now - self.failover.started());
            endpoint.backend.add_connect(ConnectResult::Ok, now - started);
            self.failover.note_taken();
            info.endpoint = Some(endpoint);
        }
    }

    /// Refuses a client whose destination takes only TCP. Sending it to another would change the destinations' shares.
    fn demand_quic(&self) -> SessionStep {
        if self.failover.settings().quic {
            return Ok(());
        }
        refuse(Outcome::ConnectFailed, "the destination drawn doesn't have `quic: true`")
    }
}

/// The sockets of one path. Each path has its own to the backend, so the backend sees a new address and validates it.
pub struct PathSockets {
    pub port: Arc<UdpListener>,
    /// `None` while no endpoint has the client's first flight.
    pub backend: Option<BackendSocket>,
    /// Counts the path among the worker's extra ones, for which no permit has set a descriptor aside.
    pub extra: Option<Arc<()>>,
}

pub struct BackendSocket {
    pub socket: Socket,
    pub is_ipv4: bool,
    /// Whether it sends from the client's address.
    pub is_transparent: bool,
    /// Tells this socket's events from those of an earlier one. `None` until it is on the poller.
    pub serial: Option<u32>,
}

impl BackendSocket {
    /// Sends from `source`, if that is given.
    pub fn connect(endpoint: &Address, source: Option<IpAddr>) -> io::Result<Self> {
        let endpoint = endpoint.as_ip().ok_or(io::ErrorKind::Unsupported)?;
        let socket = udp::open(endpoint)?;
        udp::tune(&socket, endpoint.is_ipv6())?;
        if let Some(source) = source {
            sys::bind_transparently(&socket, source)?;
        }
        socket.connect(&endpoint.into())?;
        Ok(Self { socket, is_ipv4: endpoint.is_ipv4(), is_transparent: source.is_some(), serial: None })
    }
}

impl PathSockets {
    pub fn is_transparent(&self) -> bool {
        self.backend.as_ref().is_some_and(|backend| backend.is_transparent)
    }

    /// Only a confirmed path gets the large buffer, so that forged senders can't fill the kernel's memory.
    pub fn enlarge_buffer(&self) {
        if let Some(backend) = &self.backend {
            // If this fails, a burst may lose its end, which the backend sends again.
            let _ = backend.socket.set_recv_buffer_size(BUFFER_BYTES);
        }
    }

    pub fn send_to_backend(&self, datagrams: &[Datagram<'_>], cx: &QuicContext<'_>) -> SendReport {
        let sent = match &self.backend {
            Some(backend) => {
                udp::send(&backend.socket, Recipient::Connected { is_ipv4: backend.is_ipv4 }, datagrams)
            }
            None => SendReport { dropped: datagrams.len(), ..SendReport::default() },
        };
        cx.note_dropped(Dropped::SendFailed, sent.dropped);
        sent
    }
}

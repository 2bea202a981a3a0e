//! Sends a client's first flight to more and more endpoints, until one answers.
//!
//! The client's address may be forged, so no failure here makes an endpoint rest.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::context::{QuicContext, SessionEnd, SessionStep, refuse};
use super::handshake::HeldDatagrams;
use super::sockets::BackendSocket;
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::loops::RelayedFlight;
use crate::model::Shown;
use crate::protocol::quic::{PacketKind, has_packet, packets_of};
use crate::route::Routed;
use crate::sys;
use crate::sys::udp::{Datagram, OwnedDatagram};
use crate::telemetry::log::throttled;
use crate::telemetry::{ConnectResult, Outcome};
use crate::upstream::{DialError, Endpoint, EndpointGuard, Failover, NextDial};

/// Each round doubles the attempts, so the ninth reaches this many. The access log can count no more.
const MAX_ATTEMPTS: usize = 255;
/// The endpoints that were meant for a client have this many rounds, before it is offered to any that wasn't: one of
/// another destination, or one that `sourceHash` ranks lower. An endpoint that is only slow so keeps its clients.
const PATIENT_ROUNDS: u32 = 4;
/// Until this round, a round tries only one endpoint that wasn't meant for the client, which keeps those in their order.
const ORDERLY_ROUNDS: u32 = 8;
/// `helloTimeout` has room for this many rounds: the orderly ones, those that it takes to double up, and a handshake.
const ROUNDS_IN_ALL: u32 = 16;
/// A round that took no time would be due again at once, and its worker would never get past the timer.
const SHORTEST_ROUND: Duration = Duration::from_millis(1);
/// A client's later datagrams go to no more attempts than this, so that they aren't multiplied.
const MAX_COPIES: usize = 4;
/// A session's record lists as many failures as a TCP connection's can.
const FAILURES_LISTED: usize = 32;

pub struct QuicDial {
    failover: Failover,
    /// Whether the rule has one endpoint in all. Otherwise early data waits for the one that answers, since an
    /// endpoint that seems silent may act on it all the same.
    is_sole: bool,
    /// The endpoints that have the flight and may yet answer, oldest first.
    attempts: Vec<Attempt>,
    /// Counts each attempt but the first among the racers of all workers.
    permits: Vec<Arc<()>>,
    /// The endpoint that was chosen last.
    latest: Option<Arc<Endpoint>>,
    /// The number of the current round, from zero, and how many more endpoints it is to try.
    round: u32,
    wanted: usize,
    interval: Duration,
    next_round: Instant,
}

struct Attempt {
    endpoint: EndpointGuard,
    socket: BackendSocket,
    started: Instant,
    round: u32,
    deadline: Instant,
}

impl QuicDial {
    /// `first` is the client's first datagram.
    pub fn new(routed: Routed, first: &[u8], info: &mut ConnectionInfo, now: Instant) -> SessionStep<Self> {
        let target = &routed.action.target;
        info.relayed = RelayedFlight::of_hello(&info.hello, first, target.named_pools().is_some())?;
        let failover = Failover::new(target, routed.allowlist.clone(), &info.caller(&routed), now)?;
        // Sending the client to another destination would change the destinations' shares.
        if !failover.settings().quic {
            return refuse(Outcome::ConnectFailed, "the destination drawn doesn't have `quic: true`");
        }
        let members = failover.pool().members.load();
        let is_sole = target.backends().len() == 1 && members.list.len() == 1 && members.written.len() == 1;
        let interval = (failover.pool().state.race_delay())
            .min(failover.settings().connect_timeout / PATIENT_ROUNDS)
            .min(info.ingress.settings.hello_timeout / ROUNDS_IN_ALL)
            .max(SHORTEST_ROUND);
        Ok(Self {
            failover: failover.with_max_attempts(MAX_ATTEMPTS),
            is_sole,
            attempts: Vec::with_capacity(1),
            permits: Vec::new(),
            latest: None,
            round: 0,
            wanted: 0,
            interval,
            next_round: now,
        })
    }

    pub fn deadline(&self) -> Instant {
        self.attempts.iter().map(|attempt| attempt.deadline).fold(self.next_round, Instant::min)
    }

    pub fn wake_with(&mut self, waker: impl FnOnce() -> Waker) {
        self.failover.wake_with(waker);
    }

    pub fn sockets(&self) -> impl Iterator<Item = &BackendSocket> {
        self.attempts.iter().map(|attempt| &attempt.socket)
    }

    pub fn sockets_mut(&mut self) -> impl Iterator<Item = &mut BackendSocket> {
        self.attempts.iter_mut().map(|attempt| &mut attempt.socket)
    }

    /// The attempt at the rule's only endpoint, if it has only one.
    pub fn sole_attempt(&self) -> Option<(&Endpoint, &BackendSocket)> {
        let attempt = self.attempts.first().filter(|_| self.is_sole)?;
        Some((&attempt.endpoint, &attempt.socket))
    }

    /// Ends the attempts that are late, and starts those that are due. It fails once no endpoint can answer any more.
    pub fn advance(
        &mut self,
        held: &HeldDatagrams,
        info: &mut ConnectionInfo,
        cx: &QuicContext<'_>,
    ) -> SessionStep {
        while let Some(late) = self.attempts.iter().position(|attempt| cx.now >= attempt.deadline) {
            self.note_failure(late, &self.silence(), info);
        }
        if !self.attempts.is_empty() && cx.now >= self.next_round {
            for attempt in self.attempts.iter().filter(|attempt| attempt.round == self.round) {
                attempt.endpoint.look_up_again();
            }
            self.round += 1;
            self.wanted = self.attempts.len();
            self.next_round = cx.now + self.interval;
        }
        while self.attempts.is_empty() {
            if self.is_committed(held) {
                return Err(SessionEnd::from(DialError::Unreachable));
            }
            match self.failover.next(cx.now) {
                NextDial::Try(endpoint) => self.start(endpoint, held, info, cx)?,
                NextDial::Wait { until } => {
                    self.next_round = until;
                    return Ok(());
                }
                NextDial::GiveUp(error) => {
                    info.dials.note_dead_end(self.failover.pool(), error);
                    return Err(SessionEnd::from(error));
                }
            }
            self.next_round = cx.now + self.interval;
        }
        while self.wanted > 0 && !self.is_committed(held) {
            // Without a descriptor to spare, a racer takes the place of an attempt that has had its time.
            let has_spare = Arc::strong_count(&cx.shared.quic.racers) <= cx.shared.capacity.quic_racers;
            let has_room = has_spare || self.round >= self.attempts[0].round + PATIENT_ROUNDS;
            let Some(racer) = has_room.then(|| self.next_racer(cx.now)).flatten() else { break };
            let before = self.attempts.len();
            if self.start(racer, held, info, cx).is_err() {
                break;
            }
            if !has_spare && self.attempts.len() > before {
                self.overtake(0, info);
            }
        }
        self.wanted = 0;
        Ok(())
    }

    /// Sends on a datagram that has come since the attempts began.
    pub fn forward(&mut self, datagram: Datagram<'_>, info: &mut ConnectionInfo, cx: &QuicContext<'_>) {
        let Some(offer) = self.offer(datagram) else { return };
        for at in (0..self.attempts.len().min(MAX_COPIES)).rev() {
            if self.attempts[at].socket.send(&[offer.as_datagram()], cx).was_refused {
                self.note_failure(at, &io::ErrorKind::ConnectionRefused.into(), info);
            }
        }
    }

    /// Ends an attempt. The next [`Self::advance`] starts another in its place.
    pub fn note_failure(&mut self, at: usize, error: &io::Error, info: &mut ConnectionInfo) {
        report(&self.remove(at).endpoint, error, info);
        self.wanted += 1;
    }

    /// The session's time is up.
    pub fn give_up(&mut self, info: &mut ConnectionInfo) {
        while !self.attempts.is_empty() {
            self.note_failure(0, &self.silence(), info);
        }
    }

    /// Gives the socket of the attempt that has been answered, and sends it the early data that has waited.
    pub fn conclude(
        mut self,
        winner: usize,
        held: &HeldDatagrams,
        info: &mut ConnectionInfo,
        cx: &QuicContext<'_>,
    ) -> BackendSocket {
        let Attempt { endpoint, socket, started, round, .. } = self.remove(winner);
        // Only an endpoint that had the flight for longer than the winner has shown anything.
        while self.attempts.first().is_some_and(|attempt| attempt.round < round) {
            self.overtake(0, info);
        }
        info.dials.note_connected(cx.now - self.failover.started());
        endpoint.backend.add_connect(ConnectResult::Ok, cx.now - started);
        self.failover.return_to(&endpoint);
        self.failover.note_taken();
        info.endpoint = Some(endpoint);
        for OwnedDatagram { bytes, ecn } in held.0.iter().filter(|_| !self.is_sole) {
            let early = packets_of(bytes, PacketKind::ZeroRtt);
            if !early.is_empty() {
                socket.send(&[Datagram { bytes: &early, ecn: *ecn }], cx);
            }
        }
        socket
    }

    /// An endpoint to join those that haven't answered yet.
    fn next_racer(&mut self, now: Instant) -> Option<Arc<Endpoint>> {
        if now >= self.failover.give_up_at() {
            return None;
        }
        if let Some(racer) = self.failover.next_racer(&[self.latest.as_ref()?]) {
            return Some(racer);
        }
        if self.round < PATIENT_ROUNDS {
            return None;
        }
        if self.round < ORDERLY_ROUNDS {
            self.wanted = 1;
        }
        if let NextDial::Try(endpoint) = self.failover.next(now) { Some(endpoint) } else { None }
    }

    /// Sends the endpoint the flight. An error is the gateway's own, and an endpoint's failure only adds no attempt.
    fn start(
        &mut self,
        endpoint: Arc<Endpoint>,
        held: &HeldDatagrams,
        info: &mut ConnectionInfo,
        cx: &QuicContext<'_>,
    ) -> SessionStep {
        self.is_sole &= self.latest.is_none();
        let settings = self.failover.settings();
        let deadline = self.failover.give_up_at().min(cx.now + settings.connect_timeout);
        let source = settings.transparent.then(|| info.client.ip());
        let opened = settings.quic.then(|| self.open(&endpoint, source, held, cx));
        if let Some(Err(error)) = &opened
            && sys::is_shortage(error)
        {
            throttled!(warn, %error, "out of resources for a QUIC session");
            return refuse(Outcome::OverLimit, "there is no socket for the session");
        }
        self.failover.pass_over(&endpoint);
        self.latest = Some(endpoint.clone());
        // A destination that takes only TCP is passed over.
        let Some(opened) = opened else { return Ok(()) };
        info.dials.note_attempt();
        match opened {
            Ok(socket) => {
                if !self.attempts.is_empty() {
                    self.permits.push(cx.shared.quic.racers.clone());
                }
                let endpoint = EndpointGuard::new(endpoint);
                self.attempts.push(Attempt {
                    endpoint,
                    socket,
                    started: cx.now,
                    round: self.round,
                    deadline,
                });
                self.wanted = self.wanted.saturating_sub(1);
            }
            Err(error) => report(&endpoint, &error, info),
        }
        Ok(())
    }

    fn open(
        &self,
        endpoint: &Endpoint,
        source: Option<IpAddr>,
        held: &HeldDatagrams,
        cx: &QuicContext<'_>,
    ) -> io::Result<BackendSocket> {
        let socket = BackendSocket::connect(&endpoint.addr, source)?;
        let offers: Vec<_> = held.0.iter().filter_map(|held| self.offer(held.as_datagram())).collect();
        let sent = socket.send(&Vec::from_iter(offers.iter().map(OwnedDatagram::as_datagram)), cx);
        match sent.error {
            _ if sent.was_refused => Err(io::ErrorKind::ConnectionRefused.into()),
            Some(error) if sent.bytes == 0 => Err(error),
            _ => Ok(socket),
        }
    }

    /// What an endpoint gets of a datagram before it has answered.
    fn offer(&self, datagram: Datagram<'_>) -> Option<OwnedDatagram> {
        if self.is_sole || !has_packet(datagram.bytes, PacketKind::ZeroRtt) {
            return Some(datagram.into());
        }
        let mut initials = packets_of(datagram.bytes, PacketKind::Initial);
        (!initials.is_empty()).then(|| {
            // A server takes an Initial only in a datagram of full size, and ignores a tail of zeros.
            initials.resize(datagram.bytes.len(), 0);
            OwnedDatagram { bytes: initials.into(), ecn: datagram.ecn }
        })
    }

    /// Whether the sole endpoint has been sent early data, which no endpoint that turns up later may then get.
    fn is_committed(&self, held: &HeldDatagrams) -> bool {
        self.is_sole
            && self.latest.is_some()
            && held.0.iter().any(|held| has_packet(&held.bytes, PacketKind::ZeroRtt))
    }

    fn silence(&self) -> io::Error {
        match self.failover.settings().transparent {
            true => self.failover.timeout_error(),
            false => io::Error::new(io::ErrorKind::TimedOut, "no answer over QUIC"),
        }
    }

    fn overtake(&mut self, at: usize, info: &mut ConnectionInfo) {
        let error = io::Error::new(io::ErrorKind::TimedOut, "no answer over QUIC yet, so another was tried");
        report(&self.remove(at).endpoint, &error, info);
    }

    fn remove(&mut self, at: usize) -> Attempt {
        self.permits.pop();
        self.attempts.remove(at)
    }
}

fn report(endpoint: &Endpoint, error: &io::Error, info: &mut ConnectionInfo) {
    endpoint.look_up_again();
    info.dials.note_failed_connect(endpoint, error);
    info.dials.keep_latest(FAILURES_LISTED);
    throttled!(warn, deployment_config = %Shown(&endpoint.backend.name), endpoint = %endpoint.addr, %error, "can't connect over QUIC");
}

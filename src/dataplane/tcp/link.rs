//! A connection that has its backend, and whose bytes the relay or the kernel forwards.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::context::{Cause, Next, TcpContext, TcpStep};
use super::dial::{Connected, Dial};
use super::relay::{Relay, RelaySocket};
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::ending::Ending;
use crate::dataplane::handover::saved::{SavedFlow, SavedOffloading};
use crate::dataplane::offload::{Offer, Offload, OffloadStatus, OffloadedFlow};
use crate::net::idle::{IdleClock, KEEPALIVE_AFTER, KEEPALIVE_INTERVAL, KEEPALIVE_PROBES};
use crate::protocol::Protocol;
use crate::sys::task::instant_at;
use crate::telemetry::{OffloadResult, Outcome, Party};

/// An endpoint that is silent for longer is left to the relay, whose sockets find dead peers themselves.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// The old process's programs forward for a moment after an upgrade, and this process sees nothing of that.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(30);
/// An endpoint may send this much before its client's first byte. After more, the gateway's socket has promised it a
/// larger window than the programs allow for.
const MAX_GREETING: u64 = 16 * 1024;

pub struct Link {
    /// It is declared, and so dropped, before `forwarder`: an offloaded flow has to be there to correct the socket's last reset.
    pub backend: RelaySocket,
    pub forwarder: Forwarder,
    /// Kept until the endpoint's first byte, so that a hello which the endpoint closes on can go to another.
    pub dial: Option<Box<Dial>>,
    /// Kept until the first byte of a client that was dialled for before it had spoken.
    offer: Option<Box<Offer>>,
}

pub enum Forwarder {
    Relay(Relay),
    Kernel(Offloading),
}

pub enum LinkProgress {
    Pending(Next),
    DialAgain(Box<Dial>),
}

impl Link {
    pub fn new(backend: RelaySocket, forwarder: Forwarder) -> Self {
        Self { backend, forwarder, dial: None, offer: None }
    }

    pub fn start(client: &RelaySocket, connected: Connected, idle: IdleClock, now: Instant) -> Self {
        let Connected { backend, sent, unsent, mut offer, quota } = connected;
        let flow =
            offer.take_if(|offer| !offer.awaits_arming()).and_then(|it| it.conclude(unsent.is_empty()));
        let forwarder = match flow {
            Some(flow) => {
                Forwarder::Kernel(Offloading::start(flow, [client, &backend], [sent, 0], idle, now))
            }
            None => Forwarder::Relay(Relay::new(unsent, sent, idle, now).with_quota(quota)),
        };
        Self { offer, ..Self::new(backend, forwarder) }
    }

    /// If the client has been silent, gives its first bytes once they have come. The endpoint hasn't had them yet.
    pub fn read_first(&mut self, client: &mut RelaySocket, cx: &mut TcpContext<'_>) -> Option<Bytes> {
        let Forwarder::Relay(relay) = &mut self.forwarder else { return None };
        relay.read_first(client, &mut cx.scratch.buffer)
    }

    /// Treats the bytes of [`Self::read_first`] as a hello: the kernel may take over at the endpoint's answer to them.
    pub fn offer_after_first(&mut self, client: &RelaySocket, cx: &mut TcpContext<'_>) {
        let Self { backend, forwarder, offer, .. } = self;
        let (Some(mut offer), Forwarder::Relay(relay)) = (offer.take(), &mut *forwarder) else { return };
        if !relay.owes_client_nothing() || client.state.is_readable() || !backend.is_quiet() {
            return offer.withdraw(OffloadResult::EarlyData);
        }
        // From here on nothing may be read, or the relay could hold a byte at the switch.
        offer.arm(&backend.socket, relay.taken_from_client() as usize);
        if !offer.is_armed() {
            return offer.withdraw(OffloadResult::Full);
        }
        let idle = relay.send_first_and_retire(client, backend, cx);
        if let Some((flow, idle)) = offer.conclude(idle.is_some()).zip(idle) {
            let offloading = Offloading::start(flow, [client, backend], relay.delivered(), idle, cx.now);
            *forwarder = Forwarder::Kernel(offloading);
        }
    }

    /// Makes it final whether the kernel has the connection. If that hasn't been decided, `reason` is why not.
    pub fn decide_offload(&mut self, reason: OffloadResult, info: &mut ConnectionInfo, now: Instant) {
        if let Some(offer) = self.offer.take() {
            offer.withdraw(reason);
        }
        if let Forwarder::Kernel(offloading) = &self.forwarder {
            offloading.flow.decline(reason);
            self.follow_offload(info, now);
        }
    }

    pub fn advance(
        &mut self,
        client: &mut RelaySocket,
        info: &mut ConnectionInfo,
        cx: &mut TcpContext<'_>,
    ) -> TcpStep<LinkProgress> {
        // Only a hello is ever sent twice, or is owed an answer.
        self.dial.take_if(|_| info.protocol != Protocol::Tls);
        let progress = self.forward(client, info, cx);
        if let (Some(dial), Some(endpoint)) = (&mut self.dial, &info.endpoint) {
            let has_left = progress.is_err() || client.state.is_closing();
            dial.failover.note_silence(endpoint, &info.hello, has_left, cx.now);
        }
        progress
    }

    fn forward(
        &mut self,
        client: &mut RelaySocket,
        info: &mut ConnectionInfo,
        cx: &mut TcpContext<'_>,
    ) -> TcpStep<LinkProgress> {
        let Self { backend, forwarder, dial, offer } = self;
        match forwarder {
            Forwarder::Relay(relay) => {
                // After a client's FIN, to close is the right answer.
                let is_unexpected_end = || backend.has_only_its_end() && !client.state.is_closing();
                if let Some(mut dial) = dial.take_if(|_| is_unexpected_end()) {
                    let client_is_waiting =
                        dial.has_all_of(relay.taken_from_client()) && !client.state.is_readable();
                    if relay.is_unanswered() && dial.note_unanswered(info, backend, client_is_waiting, cx.now)
                    {
                        info.endpoint = None;
                        client.finish_on_close();
                        backend.finish_on_close();
                        return Ok(LinkProgress::DialAgain(dial));
                    }
                }
                let next = relay.run(client, backend, cx);
                info.count_bytes(relay.delivered());
                if let Some(dial) = dial.take_if(|_| relay.delivered()[1] > 0) {
                    dial.note_answered(info);
                }
                if let Some(offer) = offer.take_if(|_| relay.delivered()[1] > MAX_GREETING) {
                    offer.withdraw(OffloadResult::EarlyData);
                }
                if let Some(offer) = offer.take_if(|_| next.is_err()) {
                    offer.withdraw(OffloadResult::Unanswered);
                }
                next.map(LinkProgress::Pending)
            }
            Forwarder::Kernel(offloading) => {
                let progress = offloading.advance(client, backend, cx.now);
                self.follow_offload(info, cx.now);
                let mut event = TcpContext { scratch: cx.scratch, cause: Cause::Event, now: cx.now };
                match self.forwarder {
                    Forwarder::Kernel(_) => progress.map(|()| LinkProgress::Pending(Next::Wait)),
                    Forwarder::Relay(_) => self.forward(client, info, &mut event),
                }
            }
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        let own = match &self.forwarder {
            Forwarder::Relay(relay) => relay.deadline(),
            Forwarder::Kernel(offloading) => Some(offloading.deadline()),
        };
        own.into_iter().chain(self.dial.as_ref().and_then(|dial| dial.failover.answer_due())).min()
    }

    /// Counts a flow that has been switched, and gives one that has been declined to the relay.
    fn follow_offload(&mut self, info: &mut ConnectionInfo, now: Instant) {
        if let Forwarder::Kernel(offloading) = &self.forwarder
            && let OffloadStatus::Declined(reason) = offloading.count(info)
        {
            self.forwarder = Forwarder::Relay(offloading.give_up(reason, now));
        }
        if let Some(dial) = self.dial.take_if(|_| info.is_offloaded) {
            dial.note_answered(info);
        }
    }
}

/// A connection that the kernel may take over, or has. The worker moves none of its bytes, and only keeps its clocks.
pub struct Offloading {
    pub flow: OffloadedFlow,
    /// The bytes that the endpoint, and the client, had before the switch.
    sent: [u64; 2],
    idle: IdleClock,
    moved: KernelTime,
    /// The client's, and the backend's.
    keepalives: [Keepalive; 2],
    /// The host's firewall sees none of the flow. If it forgot the sockets, it would drop their resets after a kill.
    remind_at: Instant,
    looked_at: Instant,
    wait: Wait,
}

#[derive(Clone, Copy)]
enum Wait {
    Answer { until: Instant },
    CatchUp { until: Instant },
    Nothing,
}

/// A time that the programs write.
#[derive(Clone, Copy)]
struct KernelTime(u64);

/// Keepalive for one end, which a socket that sees no packets can't do.
#[derive(Clone, Copy)]
struct Keepalive {
    heard: KernelTime,
    probe_at: Instant,
    unanswered: u32,
}

impl Offloading {
    fn start(
        flow: OffloadedFlow,
        sockets: [&RelaySocket; 2],
        sent: [u64; 2],
        idle: IdleClock,
        now: Instant,
    ) -> Self {
        // After a switch, a FIN from either socket would be wrong, even if the process is killed.
        sockets.into_iter().for_each(RelaySocket::reset_on_close);
        Self::new(flow, sent, idle, Wait::Answer { until: now + ANSWER_TIMEOUT }, now)
    }

    fn new(flow: OffloadedFlow, sent: [u64; 2], idle: IdleClock, wait: Wait, now: Instant) -> Self {
        let keepalive = Keepalive { heard: KernelTime(0), probe_at: now + KEEPALIVE_AFTER, unanswered: 0 };
        Self {
            flow,
            sent,
            idle,
            moved: KernelTime(0),
            keepalives: [keepalive; 2],
            remind_at: now + KEEPALIVE_AFTER,
            looked_at: now,
            wait,
        }
    }

    /// Declines the flow if the relay has work to do on it. Gives the ending when a switched flow is over.
    fn advance(&mut self, client: &mut RelaySocket, backend: &mut RelaySocket, now: Instant) -> TcpStep<()> {
        if let Wait::Answer { until } = self.wait
            && self.flow.status() == OffloadStatus::Undecided
        {
            if client.has_input() {
                self.flow.decline(OffloadResult::EarlyData);
            } else if backend.has_only_its_end() || now >= until || self.idle.has_expired(now, || None) {
                self.flow.decline(OffloadResult::Unanswered);
            } else if backend.has_input() {
                self.flow.decline(OffloadResult::Unseen);
            }
        }
        if self.flow.status() != OffloadStatus::Switched {
            self.looked_at = now;
            return Ok(());
        }
        if matches!(self.wait, Wait::CatchUp { until } if now < until) {
            return Ok(());
        }
        // The programs reset a socket to say that its flow has ended. Anything else that breaks one ends the flow.
        let peers = [(Party::Client, &*client), (Party::Backend, &*backend)];
        let broken = peers.into_iter().find(|(_, peer)| peer.state.is_broken());
        if let Some((outcome, by)) = self.flow.end().or(broken.map(|(party, _)| (Outcome::Reset, party))) {
            return Err(Ending::from(outcome).by(by));
        }
        self.wait = Wait::Nothing;
        self.read_clocks(now);
        if self.idle.has_expired(now, || None) {
            return Err(Outcome::IdleTimeout.into());
        }
        if now >= self.remind_at {
            peers.iter().for_each(|(_, peer)| self.flow.offload.kernel.remind_firewall(&peer.socket));
            self.remind_at = now + KEEPALIVE_AFTER;
        }
        // An end that has sent or taken a doubtful reset answers a probe with a true one. An end that is being probed
        // already keeps its pace, or a burst of forged resets would use up its probes.
        let is_doubted = self.flow.take_doubt();
        for (side, keepalive) in self.keepalives.iter_mut().enumerate() {
            if now >= keepalive.probe_at || (is_doubted && keepalive.unanswered == 0) {
                if keepalive.unanswered == KEEPALIVE_PROBES {
                    return Err(Ending::from(Outcome::Reset).by(peers[side].0));
                }
                self.flow.probe(side);
                keepalive.probe_at = now + KEEPALIVE_INTERVAL;
                keepalive.unanswered += 1;
            }
        }
        Ok(())
    }

    fn deadline(&self) -> Instant {
        let look = match self.wait {
            Wait::CatchUp { until } => return until,
            Wait::Answer { until } => until,
            Wait::Nothing => self.keepalives.iter().map(|it| it.probe_at).fold(self.remind_at, Instant::min),
        };
        self.idle.deadline().map_or(look, |idle| idle.min(look))
    }

    /// Counts a flow that has been switched, and its bytes.
    pub fn count(&self, info: &mut ConnectionInfo) -> OffloadStatus {
        let status = self.flow.status();
        let is_switched = status == OffloadStatus::Switched;
        let [from_client, to_client] = if is_switched { self.flow.bytes() } else { [0; 2] };
        info.count_bytes([self.sent[0] + from_client, self.sent[1] + to_client]);
        if is_switched && !std::mem::replace(&mut info.is_offloaded, true) {
            self.flow.offload.count(OffloadResult::Offloaded);
        }
        status
    }

    /// Gives the relay that takes the place of a declined flow.
    fn give_up(&self, reason: OffloadResult, now: Instant) -> Relay {
        self.flow.offload.count(reason);
        let (idle_timeout, idle_for) = self.idle.reading(now);
        let idle = IdleClock::resume(idle_timeout, idle_for, now);
        Relay::new(Bytes::new(), self.sent[0], idle, now).after_greeting(self.sent[1])
    }

    /// The flow must have been switched.
    pub fn save(&mut self, now: Instant) -> SavedOffloading {
        self.read_clocks(now);
        let (idle_timeout, idle_for) = self.idle.reading(now);
        let [sent, greeting] = self.sent;
        let greeting = Some(greeting).filter(|len| *len > 0);
        SavedOffloading { flow: self.flow.save(), sent, greeting, idle_timeout, idle_for }
    }

    pub fn resume(saved: SavedOffloading, offload: &Arc<Offload>, saved_at: Instant) -> Option<Self> {
        let idle = IdleClock::resume(saved.idle_timeout, saved.idle_for, saved_at);
        let wait = Wait::CatchUp { until: Instant::now() + CATCH_UP_TIMEOUT };
        let sent = [saved.sent, saved.greeting.unwrap_or(0)];
        Some(Self::new(OffloadedFlow::resume(offload, &saved.flow)?, sent, idle, wait, saved_at))
    }

    /// Whether the old process has yet to say how far the flow has got.
    pub fn awaits_catch_up(&self) -> bool {
        matches!(self.wait, Wait::CatchUp { .. })
    }

    /// Takes in what the old process's programs have seen since [`Self::save`], if that process has said.
    pub fn catch_up(&mut self, saved: Option<&SavedFlow>, now: Instant) {
        if saved.is_none_or(|saved| self.flow.catch_up(saved)) {
            self.idle.touch(now);
            // While this process's numbers were old, it may have let a true end pass for a stray one.
            let probe_now = |at| Keepalive { heard: KernelTime(at), probe_at: now, unanswered: 0 };
            self.keepalives = self.flow.heard_at().map(probe_now);
        }
        self.wait = Wait::Nothing;
    }

    fn read_clocks(&mut self, now: Instant) {
        let since = std::mem::replace(&mut self.looked_at, now);
        if let Some(at) = self.moved.follow(self.flow.moved_at(), since, now) {
            self.idle.touch(at);
        }
        for (keepalive, heard_at) in self.keepalives.iter_mut().zip(self.flow.heard_at()) {
            if let Some(at) = keepalive.heard.follow(heard_at, since, now) {
                keepalive.probe_at = at + KEEPALIVE_AFTER;
                keepalive.unanswered = 0;
            }
        }
    }
}

impl KernelTime {
    /// When the time was written, if it has changed. That was after the last look, whatever a time namespace makes of it.
    fn follow(&mut self, nanoseconds: u64, last_look: Instant, now: Instant) -> Option<Instant> {
        if std::mem::replace(&mut self.0, nanoseconds) == nanoseconds {
            return None;
        }
        let at = instant_at(Duration::from_nanos(nanoseconds));
        Some(at.map_or(last_look, |at| at.max(last_look)).min(now))
    }
}

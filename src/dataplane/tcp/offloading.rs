//! A connection that the kernel may take over, or has. The worker moves none of its bytes, and only keeps its clocks.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rustix::time::{ClockId, clock_gettime};

use super::relay::{Peer, Relay};
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::ending::Ending;
use crate::dataplane::handover::saved::{SavedFlow, SavedOffloading};
use crate::dataplane::offload::{Flow, Offload, Status};
use crate::net::idle::{IdleClock, KEEPALIVE_AFTER, KEEPALIVE_INTERVAL, KEEPALIVE_PROBES};
use crate::telemetry::{OffloadResult, Outcome, Party};

/// A switch wakes nobody, so the worker looks this often until there has been one.
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// An endpoint that is silent for longer is left to the relay, whose sockets find dead peers themselves.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// The old process's programs forward for a moment after an upgrade, and this process sees nothing of that.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Offloading {
    pub flow: Flow,
    /// The bytes that the endpoint had before the switch.
    sent: u64,
    idle: IdleClock,
    moved: KernelTime,
    /// The client's, and the backend's.
    keepalives: [Keepalive; 2],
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
#[derive(Clone, Copy, Default)]
struct KernelTime(u64);

/// Keepalive for one end, which a socket that sees no packets can't do.
#[derive(Clone, Copy)]
struct Keepalive {
    heard: KernelTime,
    probe_at: Instant,
    unanswered: u32,
}

impl Offloading {
    pub fn new(flow: Flow, peers: [&Peer; 2], sent: u64, idle: IdleClock, now: Instant) -> Self {
        // After a switch, a FIN from either socket would be wrong, even if the process is killed.
        peers.into_iter().for_each(Peer::reset_on_close);
        Self::with(flow, sent, idle, Wait::Answer { until: now + ANSWER_TIMEOUT }, now)
    }

    fn with(flow: Flow, sent: u64, idle: IdleClock, wait: Wait, now: Instant) -> Self {
        let keepalive =
            Keepalive { heard: KernelTime::default(), probe_at: now + KEEPALIVE_AFTER, unanswered: 0 };
        Self {
            flow,
            sent,
            idle,
            moved: KernelTime::default(),
            keepalives: [keepalive; 2],
            looked_at: now,
            wait,
        }
    }

    /// Declines the flow if the relay has work to do on it. Breaks when a switched flow is over.
    pub fn advance(&mut self, client: &mut Peer, backend: &mut Peer, now: Instant) -> ControlFlow<Ending> {
        if let Wait::Answer { until } = self.wait
            && self.flow.status() == Status::Undecided
        {
            if client.has_input() {
                self.flow.decline(OffloadResult::EarlyData);
            } else if backend.has_only_its_end() || now >= until || self.idle.has_expired(now, || None) {
                self.flow.decline(OffloadResult::Unanswered);
            } else if backend.has_input() {
                self.flow.decline(OffloadResult::Unseen);
            }
        }
        if self.flow.status() != Status::Switched {
            self.looked_at = now;
            return Continue(());
        }
        if matches!(self.wait, Wait::CatchUp { until } if now < until) {
            return Continue(());
        }
        // The programs reset a socket to say that its flow has ended. Anything else that breaks one ends the flow.
        let broken = [(Party::Client, &client), (Party::Backend, &backend)]
            .into_iter()
            .find(|(_, peer)| peer.is_broken());
        if let Some((outcome, by)) = self.flow.end().or(broken.map(|(party, _)| (Outcome::Reset, party))) {
            return Break(Ending::from(outcome).by(by));
        }
        self.wait = Wait::Nothing;
        self.read_clocks(now);
        if self.idle.has_expired(now, || None) {
            return Break(Outcome::IdleTimeout.into());
        }
        for (keepalive, (party, peer)) in
            self.keepalives.iter_mut().zip([(Party::Client, client), (Party::Backend, backend)])
        {
            if now >= keepalive.probe_at {
                if keepalive.unanswered == KEEPALIVE_PROBES {
                    return Break(Ending::from(Outcome::Reset).by(party));
                }
                self.flow.probe(peer.socket());
                keepalive.probe_at = now + KEEPALIVE_INTERVAL;
                keepalive.unanswered += 1;
            }
        }
        Continue(())
    }

    pub fn deadline(&self) -> Instant {
        let look = match self.wait {
            Wait::CatchUp { until } => return until,
            Wait::Answer { .. } => self.looked_at + LOOK_EVERY,
            Wait::Nothing => self.keepalives[0].probe_at.min(self.keepalives[1].probe_at),
        };
        self.idle.deadline().map_or(look, |idle| idle.min(look))
    }

    /// Counts a flow that has been switched, and its bytes.
    pub fn count(&self, info: &mut ConnectionInfo) -> Status {
        let status = self.flow.status();
        let [from_client, to_client] = if status == Status::Switched { self.flow.bytes() } else { [0; 2] };
        info.count_bytes([self.sent + from_client, to_client]);
        if status == Status::Switched && !std::mem::replace(&mut info.is_offloaded, true) {
            self.flow.count(OffloadResult::Offloaded);
        }
        status
    }

    /// Gives the relay that takes the place of a declined flow.
    pub fn give_up(&self, reason: OffloadResult, peers: [&Peer; 2], now: Instant) -> Relay {
        self.flow.count(reason);
        for peer in peers {
            let _ = peer.socket().set_linger(None);
        }
        let (idle_timeout, idle_for) = self.idle.reading(now);
        Relay::new(Bytes::new(), self.sent, IdleClock::resume(idle_timeout, idle_for, now), now)
    }

    /// The flow must have been switched.
    pub fn save(&mut self, now: Instant) -> SavedOffloading {
        self.read_clocks(now);
        let (idle_timeout, idle_for) = self.idle.reading(now);
        SavedOffloading { flow: self.flow.save(), sent: self.sent, idle_timeout, idle_for }
    }

    pub fn resume(saved: SavedOffloading, offload: &Arc<Offload>, saved_at: Instant) -> Option<Self> {
        let idle = IdleClock::resume(saved.idle_timeout, saved.idle_for, saved_at);
        let wait = Wait::CatchUp { until: Instant::now() + CATCH_UP_TIMEOUT };
        Some(Self::with(Flow::resume(offload, &saved.flow)?, saved.sent, idle, wait, saved_at))
    }

    /// Takes in what the old process's programs have seen since [`Self::save`].
    pub fn catch_up(&mut self, saved: &SavedFlow, now: Instant) {
        if self.flow.catch_up(saved) {
            self.idle.touch(now);
            // While this process's numbers were old, it may have let a true end pass for a stray one.
            self.keepalives = self.flow.heard_at().map(|at| Keepalive {
                heard: KernelTime(at),
                probe_at: now,
                unanswered: 0,
            });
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
        let uptime = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
        let at = Instant::now().checked_sub(uptime.saturating_sub(Duration::from_nanos(nanoseconds)));
        Some(at.map_or(last_look, |at| at.max(last_look)).min(now))
    }
}

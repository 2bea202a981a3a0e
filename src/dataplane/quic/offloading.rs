//! When the kernel forwards a session's datagrams, and how what it has forwarded comes into the session's counts.
//!
//! Only the path where the client was last known to be is offloaded.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::context::QuicContext;
use super::dial::QuicDial;
use super::shared::LookupKey;
use super::sockets::PathSockets;
use super::state::{ClientPath, SessionState};
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::offload::{QuicEnd, QuicFlow, QuicFlowStatus};
use crate::model::unmapped;
use crate::protocol::quic::Header;
use crate::sys::task::instant_at;
use crate::sys::udp::Datagram;
use crate::telemetry::{Party, QuicOffloadResult};

/// A flow that the programs can't see gives its slot back after this long. It allows for a slow round trip.
const FIRST_LOOK: Duration = Duration::from_secs(1);
/// The host's firewall is reminded of a flow this often, which is well within conntrack's 30 s for UDP. A new route is
/// noticed as soon, a flow that has been quiet for as long is closed, and a session that was declined is tried again.
const LOOK_EVERY: Duration = Duration::from_secs(5);

/// One session's dealings with the kernel.
#[derive(Default)]
pub struct QuicOffloading {
    stage: OffloadStage,
    /// The results that the session has been counted for, by their discriminants.
    counted: [bool; QuicOffloadResult::ALL.len()],
}

#[derive(Default)]
enum OffloadStage {
    /// The next datagram that is relayed opens a flow.
    #[default]
    Ready,
    Declined {
        retry_at: Instant,
    },
    Open(Box<OpenFlow>),
}

struct OpenFlow {
    flow: QuicFlow,
    opened: Instant,
    counted_at: Instant,
    look_at: Instant,
    /// How often the relay has carried short headers of the client's, and of the backend's, for the programs to see.
    relayed: [u8; 2],
}

/// The parts of a session that offload reads and brings up to date.
pub struct OffloadedSession<'a> {
    pub info: &'a mut ConnectionInfo,
    pub state: &'a mut SessionState<QuicDial, PathSockets>,
}

impl QuicOffloading {
    /// Goes on from the results that the process before an upgrade has counted.
    pub fn resume(results: &[QuicOffloadResult]) -> Self {
        let counted = QuicOffloadResult::ALL.map(|result| results.contains(&result));
        Self { stage: OffloadStage::Ready, counted }
    }

    pub fn results(&self) -> Vec<QuicOffloadResult> {
        QuicOffloadResult::ALL.into_iter().filter(|result| self.has_had(*result)).collect()
    }

    pub fn has_had(&self, result: QuicOffloadResult) -> bool {
        self.counted[result as usize]
    }

    pub fn deadline(&self) -> Option<Instant> {
        if let OffloadStage::Open(open) = &self.stage { Some(open.look_at) } else { None }
    }

    /// Comes before the relay sends datagrams of an established session's first path, so that the programs see them go.
    pub fn before_relay(
        &mut self,
        from: Party,
        datagrams: &[Datagram<'_>],
        session: &mut OffloadedSession<'_>,
        cx: &QuicContext<'_>,
    ) {
        match &mut self.stage {
            OffloadStage::Declined { retry_at } if cx.now < *retry_at => {}
            OffloadStage::Declined { .. } | OffloadStage::Ready => self.open(session, cx),
            OffloadStage::Open(open) => match open.flow.status() {
                QuicFlowStatus::Forwarding => open.flow.set_ids(&session.state.ids),
                QuicFlowStatus::Watching => {
                    open.flow.set_ids(&session.state.ids);
                    // What is read in the wake-up that opened the flow came in before the programs looked for it.
                    let counts = cx.now > open.opened && datagrams.first().is_some_and(has_short_header);
                    let relayed = &mut open.relayed[usize::from(from == Party::Backend)];
                    *relayed = relayed.saturating_add(counts.into());
                }
                // A route that keeps changing costs one flow for each look, and not one for each datagram.
                QuicFlowStatus::Rerouted => {}
                QuicFlowStatus::Shared => self.look(session, cx),
            },
        }
    }

    /// Brings the session's bytes, its clocks and its `offloaded` up to date.
    pub fn count(&mut self, session: &mut OffloadedSession<'_>, cx: &QuicContext<'_>) {
        let OffloadStage::Open(open) = &mut self.stage else { return };
        let last_count = std::mem::replace(&mut open.counted_at, cx.now);
        add_bytes(session.info, open.flow.take_bytes());
        let path = &mut session.state.paths[0];
        let [client, backend] =
            open.flow.take_times().map(|time| time.map(|time| heard_at(time, last_count, cx.now)));
        path.heard = client.into_iter().fold(path.heard, Instant::max);
        path.active = client.into_iter().chain(backend).fold(path.active, Instant::max);
        let status = open.flow.status();
        if open.flow.is_seen() {
            self.note(QuicOffloadResult::Offloaded, cx);
        }
        match status {
            QuicFlowStatus::Watching => {}
            QuicFlowStatus::Forwarding => session.info.is_offloaded = true,
            QuicFlowStatus::Rerouted => session.info.is_offloaded = false,
            QuicFlowStatus::Shared => {
                session.info.is_offloaded = false;
                self.note(QuicOffloadResult::Shared, cx);
            }
        }
    }

    pub fn on_deadline(&mut self, session: &mut OffloadedSession<'_>, cx: &QuicContext<'_>) {
        match self.deadline() {
            Some(due) if due <= cx.now => self.look(session, cx),
            _ => self.count(session, cx),
        }
    }

    /// Gives the session back to the relay, until its next datagram opens another flow.
    pub fn take_back(&mut self, session: &mut OffloadedSession<'_>, cx: &QuicContext<'_>) {
        // A firewall that has lost the session would keep the backend's next datagram from the relay.
        if let OffloadStage::Open(open) = &self.stage
            && open.flow.is_seen()
        {
            send_probes(&session.state.paths[0], cx);
        }
        self.close(session, cx);
        session.info.is_offloaded = false;
    }

    /// Counts the last of the flow, if there is one, and takes it out of the kernel.
    pub fn close(&mut self, session: &mut OffloadedSession<'_>, cx: &QuicContext<'_>) {
        self.count(session, cx);
        if let OffloadStage::Open(open) = std::mem::take(&mut self.stage) {
            add_bytes(session.info, open.flow.close());
        }
    }

    fn open(&mut self, session: &mut OffloadedSession<'_>, cx: &QuicContext<'_>) {
        let Some(offload) = &cx.shared.offload else { return };
        let path = &session.state.paths[0];
        let is_alone = || cx.shared.quic.directory.find(LookupKey::Path(path.tuple)).len() <= 1;
        match ends_of(path).and_then(|ends| offload.quic.open(ends, &session.state.ids, is_alone)) {
            Ok(flow) => {
                let opened = Instant::now();
                let open = OpenFlow {
                    flow,
                    opened,
                    counted_at: opened,
                    look_at: opened + FIRST_LOOK,
                    relayed: [0; 2],
                };
                self.stage = OffloadStage::Open(open.into());
                session.state.is_changed = true;
            }
            Err(reason) => self.decline(reason, session, cx),
        }
    }

    /// Keeps the flow until the next look, or closes it.
    fn look(&mut self, session: &mut OffloadedSession<'_>, cx: &QuicContext<'_>) {
        self.count(session, cx);
        let OffloadStage::Open(open) = &mut self.stage else { return };
        open.look_at = cx.now + LOOK_EVERY;
        let path = &session.state.paths[0];
        match open.flow.status() {
            QuicFlowStatus::Shared => self.decline(QuicOffloadResult::Shared, session, cx),
            QuicFlowStatus::Rerouted => self.take_back(session, cx),
            // The first read after the opening may also be of datagrams that came in before it.
            QuicFlowStatus::Watching if open.relayed.iter().all(|reads| *reads > 1) => {
                self.decline(QuicOffloadResult::Unseen, session, cx);
            }
            // A session outlasts its connection by the whole idle timeout, and would keep its slot from a live one.
            _ if cx.now >= path.active + LOOK_EVERY => self.close(session, cx),
            QuicFlowStatus::Watching => {}
            QuicFlowStatus::Forwarding => {
                if !open.flow.probe(|| send_probes(path, cx)) {
                    self.close(session, cx);
                    session.info.is_offloaded = false;
                }
            }
        }
    }

    fn decline(
        &mut self,
        reason: QuicOffloadResult,
        session: &mut OffloadedSession<'_>,
        cx: &QuicContext<'_>,
    ) {
        self.take_back(session, cx);
        self.note(reason, cx);
        self.stage = OffloadStage::Declined { retry_at: cx.now + LOOK_EVERY };
    }

    fn note(&mut self, result: QuicOffloadResult, cx: &QuicContext<'_>) {
        if !std::mem::replace(&mut self.counted[result as usize], true) {
            cx.shared.quic.stats.offload[result as usize].fetch_add(1, Relaxed);
        }
    }
}

/// The client and the backend, unless their addresses alone show that the programs can't forward between them.
fn ends_of(path: &ClientPath<PathSockets>) -> Result<[QuicEnd; 2], QuicOffloadResult> {
    let read = || {
        let socket = &path.sockets.backend.as_ref()?.socket;
        let backend = QuicEnd {
            remote: unmapped(socket.peer_addr().ok()?.as_socket()?),
            local: unmapped(socket.local_addr().ok()?.as_socket()?),
            socket: socket.cookie().ok()?,
        };
        let socket = path.sockets.port.socket.cookie().ok()?;
        Some([QuicEnd { remote: path.tuple.client, local: path.tuple.server, socket }, backend])
    };
    // The programs know no scopes, so they would take the same link-local address on two links for one.
    let is_scoped = |address| matches!(address, SocketAddr::V6(address) if address.scope_id() != 0);
    let is_hidden = |end: &QuicEnd| end.remote.ip().is_loopback() || is_scoped(end.remote);
    let ends = read().filter(|ends| !ends.iter().any(is_hidden)).ok_or(QuicOffloadResult::Unseen)?;
    if ends[0].remote.is_ipv4() == ends[1].remote.is_ipv4() {
        Ok(ends)
    } else {
        Err(QuicOffloadResult::Family)
    }
}

/// Has both sockets send an empty datagram. It passes the host's firewall and routing, and then the programs discard it.
fn send_probes(path: &ClientPath<PathSockets>, cx: &QuicContext<'_>) {
    path.sockets.port.reply(path.tuple, &[]);
    if let Some(backend) = &path.sockets.backend {
        backend.probe(cx);
    }
}

fn has_short_header(datagram: &Datagram<'_>) -> bool {
    matches!(Header::of(datagram.bytes), Header::Short(_))
}

fn add_bytes(info: &mut ConnectionInfo, bytes: [u64; 2]) {
    for (direction, bytes) in bytes.into_iter().enumerate().filter(|(_, bytes)| *bytes > 0) {
        info.add_bytes(direction, bytes);
    }
}

/// When the programs wrote a time that is new since `last_count`. If it seems older, a time namespace has shifted it,
/// and the session must not look quiet for that.
fn heard_at(time: Duration, last_count: Instant, now: Instant) -> Instant {
    instant_at(time).filter(|at| *at >= last_count).unwrap_or(now)
}

#[cfg(test)]
mod tests {
    use rustix::time::{ClockId, clock_gettime};

    use super::*;

    #[test]
    fn a_time_that_a_namespace_has_shifted_counts_as_now() {
        let last_count = Instant::now();
        let time = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap();
        let now = Instant::now() + LOOK_EVERY;
        assert!(heard_at(time + FIRST_LOOK, last_count, now) < now);
        assert_eq!(heard_at(time / 2, last_count, now), now);
    }
}

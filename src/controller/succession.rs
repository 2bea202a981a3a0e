//! Both sides of an upgrade, step by step. `dataplane/handover/format.rs` draws the exchange. All of this blocks.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::gateway::Gateway;
use crate::dataplane::Frozen;
use crate::dataplane::handover::{Ack, Arrival, Arrivals, Channel, FORMAT, Message, SavedState, Successor};

/// The new process gets this long to start, which is enough to load the largest configuration on a slow machine.
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// Traffic stands still during the transfer, so a new process that stalls in it is soon given up.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a new process waits for first DNS answers that it couldn't inherit. The rest of `START_TIMEOUT` is for its load.
const WARM_UP: Duration = Duration::from_secs(40);

/// The old process's side. After an error it serves on.
pub fn hand_over(gateway: &Gateway, mut successor: Successor) -> io::Result<()> {
    offer(gateway, &mut successor.channel).map_err(|error| successor.give_up(error))
}

fn offer(gateway: &Gateway, channel: &mut Channel) -> io::Result<()> {
    channel.set_timeout(START_TIMEOUT)?;
    if channel.receive_ack()? != Ack::Accept as u8 {
        return Err(no_common_format());
    }
    channel.send(&Message::Answers(gateway.upstreams.answers()), &[])?;
    channel.expect(Ack::Ready)?;
    channel.set_timeout(TRANSFER_TIMEOUT)?;
    let started = Instant::now();
    gateway.dataplane.hand_over(channel, |channel, mut frozen| {
        channel.send(&Message::State(save(gateway, &mut frozen).into()), &[])?;
        channel.expect(Ack::Received)?;
        channel.set_timeout(START_TIMEOUT)?;
        channel.send(&Message::Commit, &[])?;
        let connections = frozen.connections;
        if let Err(error) = channel.expect(Ack::Serving) {
            tracing::error!(
                connections,
                "the new process failed after it had taken the connections; resetting them"
            );
            frozen.cut();
            return Err(error);
        }
        if let Some(offload) = gateway.dataplane.offload() {
            offload.detach();
        }
        let flows = frozen.release();
        if !flows.is_empty() {
            let _ = channel.send(&Message::Flows(flows), &[]);
        }
        tracing::info!(connections, millis = started.elapsed().as_millis(), "handed over");
        Ok(())
    })
}

fn save(gateway: &Gateway, frozen: &mut Frozen) -> SavedState {
    SavedState {
        stats: gateway.stats.save(),
        health: gateway.upstreams.save(),
        table: gateway.dataplane.table().save(),
        refused: std::mem::take(&mut frozen.refused),
        last_id: frozen.last_id,
    }
}

/// The old process, as the new one sees it.
pub struct Predecessor {
    channel: Channel,
    has_offloaded: bool,
}

impl Predecessor {
    /// Must come before the first load, which starts from the old process's DNS answers.
    pub fn greet(gateway: &Gateway, mut channel: Channel) -> io::Result<Self> {
        let is_offered = channel.has_message()
            && matches!(channel.receive()?.0, Message::Offer { formats } if formats.contains(&FORMAT));
        if !is_offered {
            return Err(no_common_format());
        }
        channel.ack(Ack::Accept)?;
        let Message::Answers(answers) = channel.receive()?.0 else { return Err(out_of_turn()) };
        gateway.upstreams.inherit(answers);
        Ok(Self { channel, has_offloaded: false })
    }

    /// Returns when this process accepts, and has any connections. After an error it has touched none.
    pub fn take_over(&mut self, gateway: &Gateway) -> io::Result<()> {
        let Gateway { dataplane, upstreams, stats, .. } = gateway;
        upstreams.wait_for_first_lookups(WARM_UP);
        let (arrivals, state) = self.receive(gateway)?;
        stats.restore(&state.stats);
        stats.upgrades_ok.fetch_add(1, Relaxed);
        upstreams.restore(state.health);
        dataplane.table().restore(state.table);
        dataplane.adopt(arrivals, state.refused, state.last_id, stats, upstreams);
        dataplane.start_accepting();
        Ok(())
    }

    /// Lets the old process go.
    pub fn release(mut self, gateway: Arc<Gateway>) {
        let _ = self.channel.ack(Ack::Serving);
        if self.has_offloaded {
            tokio::task::spawn_blocking(move || match self.channel.receive() {
                Ok((Message::Flows(flows), _)) => gateway.dataplane.catch_up(flows),
                _ => tracing::warn!("the old process didn't say how far its offloaded connections had got"),
            });
        }
    }

    /// Receives everything up to the commit.
    fn receive(&mut self, gateway: &Gateway) -> io::Result<(Arrivals, SavedState)> {
        self.channel.ack(Ack::Ready)?;
        let mut arrivals = Arrivals::default();
        let state = loop {
            match self.channel.receive()? {
                (Message::State(state), _) => break *state,
                (Message::Connections(connections), sockets) => {
                    let more = Arrival::of(connections, sockets, |saved| saved.socket_count())?;
                    arrivals.connections.extend(more);
                }
                (Message::Sessions(sessions), sockets) => {
                    arrivals.sessions.extend(Arrival::of(sessions, sockets, |saved| saved.socket_count())?);
                }
                _ => return Err(out_of_turn()),
            }
        };
        let offloaded =
            arrivals.connections.iter().filter(|arrival| arrival.saved.record.0.offloaded).count();
        if offloaded > gateway.dataplane.offload().map_or(0, |offload| offload.occupancy().1) {
            return Err(io::Error::other(format!("there is no room for {offloaded} offloaded connections")));
        }
        self.has_offloaded = offloaded > 0;
        self.channel.ack(Ack::Received)?;
        let Message::Commit = self.channel.receive()?.0 else { return Err(out_of_turn()) };
        Ok((arrivals, state))
    }
}

fn no_common_format() -> io::Error {
    io::Error::other(
        "the two versions have no hand-over format in common, so restart the gateway to change between them",
    )
}

fn out_of_turn() -> io::Error {
    io::Error::other("the old process sent a message out of turn")
}

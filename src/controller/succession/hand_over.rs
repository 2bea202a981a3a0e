//! The old process's side of an upgrade. All of it blocks.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{STALL_TIMEOUT, no_common_format};
use crate::controller::gateway::{Gateway, UpgradeState};
use crate::dataplane::Frozen;
use crate::dataplane::handover::{Ack, Channel, Format, Message, SavedState, Successor};

/// The new process gets this long to start, which is enough to load the largest configuration on a slow machine.
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// The new process is silent while it prepares the connections, which mustn't look like a stall however many there are.
const TIME_PER_CONNECTION: Duration = Duration::from_micros(20);

/// After an error the new process has ended, and this one serves on.
pub fn hand_over(gateway: &Arc<Gateway>, mut successor: Successor) -> io::Result<()> {
    offer(gateway, &mut successor.channel).map_err(|error| successor.give_up(error))
}

fn offer(gateway: &Arc<Gateway>, channel: &mut Channel) -> io::Result<()> {
    channel.set_patience(START_TIMEOUT)?;
    let format = Format::numbered(channel.receive_ack()?).ok_or_else(no_common_format)?;
    channel.send(&Message::Answers(gateway.upstreams.answers()), &[])?;
    channel.expect(Ack::Ready)?;
    channel.set_patience(STALL_TIMEOUT)?;
    gateway.set_upgrade(UpgradeState::Moving);
    let started = Instant::now();
    gateway.dataplane.hand_over(channel, |channel, mut frozen| {
        channel.send(&Message::State(save(gateway, &mut frozen).into()), &[])?;
        let connections = frozen.connections;
        channel
            .set_patience(STALL_TIMEOUT + TIME_PER_CONNECTION * connections.try_into().unwrap_or(u32::MAX))?;
        channel.expect(Ack::Received)?;
        channel.send(&Message::Commit, &[])?;
        if let Err(error) = channel.expect_last(Ack::Serving) {
            if format == Format::StartsAtCommit {
                tracing::error!(
                    connections,
                    "the new process failed after it had taken the connections; resetting them"
                );
                frozen.cut();
            }
            return Err(error);
        }
        if let Some(offload) = gateway.dataplane.offload() {
            offload.stand_down();
        }
        // The connections are the new process's, whether or not it hears this.
        let _ = channel.send(&Message::Flows(frozen.release()), &[]);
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

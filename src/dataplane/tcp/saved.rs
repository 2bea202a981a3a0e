//! How far a TCP connection has got, as that passes to the next process in an upgrade.

use std::io;
use std::time::Instant;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use socket2::Socket;

use super::connection::{Connection, Phase};
use super::offloading::{Offloading, SavedOffloading};
use super::preread::Preread;
use super::relay::{Peer, Relay, SavedRelay, SocketState};
use super::reply::Reply;
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::ending::Ending;
use crate::dataplane::listen;
use crate::dataplane::offload::SavedFlow;
use crate::dataplane::shared::Shared;
use crate::model::address::ListenAddr;
use crate::telemetry::{Outcome, Party};

/// Its sockets go with it: the client's, and for a relay the backend's after that.
#[derive(Serialize, Deserialize)]
pub struct SavedPhase {
    client: SocketState,
    step: Step,
}

#[derive(Serialize, Deserialize)]
enum Step {
    Preread(Preread),
    /// No endpoint has had a byte of it, so the next process routes and dials it anew.
    Dialing(Preread),
    Replying {
        #[serde(with = "crate::model::base64")]
        unsent: Bytes,
        outcome: Outcome,
        reason: Option<String>,
    },
    Relaying {
        relay: SavedRelay,
        backend: SocketState,
    },
    Offloaded(Box<SavedOffloading>),
}

impl SavedPhase {
    pub fn socket_count(&self) -> usize {
        if matches!(self.step, Step::Relaying { .. } | Step::Offloaded(_)) { 2 } else { 1 }
    }

    pub fn is_dialing(&self) -> bool {
        matches!(self.step, Step::Dialing(_))
    }

    /// Whether the client is yet to be named by its proxy.
    pub fn is_anonymous(&self) -> bool {
        matches!(&self.step, Step::Preread(preread) if preread.is_anonymous())
    }
}

impl Connection {
    /// It does no I/O on its sockets, and can go on here afterwards.
    pub fn save(&mut self, now: Instant) -> io::Result<SavedPhase> {
        let step = match (&mut self.phase, &self.dial) {
            (Phase::Preread(preread), _) => Step::Preread(preread.restarted()),
            (Phase::Dialing, dial) => {
                let flight =
                    dial.as_ref().ok_or(io::ErrorKind::NotConnected)?.first_flight(self.info.protocol);
                // Without an address, its ingress is found by name.
                let listener =
                    listen::local_addr(self.client.socket()).map_or(ListenAddr::Every(0), ListenAddr::One);
                Step::Dialing(Preread::again(listener, flight))
            }
            (Phase::Replying(Reply { unsent, ending, .. }), _) => Step::Replying {
                unsent: unsent.clone(),
                outcome: ending.outcome,
                reason: ending.reason.map(str::to_owned),
            },
            (Phase::Relaying(relay, backend), _) => {
                Step::Relaying { relay: relay.save(now)?, backend: backend.state() }
            }
            (Phase::Offloading(_, offloading), _) => Step::Offloaded(offloading.save(now).into()),
        };
        Ok(SavedPhase { client: self.client.state(), step })
    }

    /// Those that go with [`Self::save`].
    pub fn sockets(&self) -> impl Iterator<Item = &Socket> {
        let backend = match &self.phase {
            Phase::Relaying(_, backend) | Phase::Offloading(backend, _) => Some(backend),
            _ => None,
        };
        std::iter::once(&self.client).chain(backend).map(Peer::socket)
    }

    pub fn saved_flow(&self) -> Option<SavedFlow> {
        if let Phase::Offloading(_, offloading) = &self.phase { Some(offloading.flow.save()) } else { None }
    }

    pub fn catch_up(&mut self, flow: &SavedFlow, now: Instant) {
        if let Phase::Offloading(_, offloading) = &mut self.phase {
            offloading.catch_up(flow, now);
        }
    }

    /// `None` if `sockets` are too few, or the kernel has no room for its flow.
    pub fn resume(
        SavedPhase { client, step }: SavedPhase,
        sockets: &mut impl Iterator<Item = Socket>,
        info: ConnectionInfo,
        shared: &Shared,
        saved_at: Instant,
    ) -> Option<Self> {
        let client = Peer::resume(sockets.next()?, client);
        let phase = match step {
            Step::Preread(preread) | Step::Dialing(preread) => Phase::Preread(preread),
            Step::Replying { unsent, outcome, reason } => {
                // Reasons are constants otherwise. These few are leaked once in a process's life.
                let ending =
                    Ending { outcome, by: Party::Gateway, reason: reason.map(|reason| &*reason.leak()) };
                Phase::Replying(Reply::new(unsent.into(), ending, Instant::now()))
            }
            Step::Relaying { relay, backend } => {
                Phase::Relaying(Relay::resume(relay, saved_at), Peer::resume(sockets.next()?, backend))
            }
            Step::Offloaded(saved) => {
                let backend = Peer::new(sockets.next()?);
                Phase::Offloading(backend, Offloading::resume(*saved, shared.offload.as_ref()?, saved_at)?)
            }
        };
        Some(Self { client, phase, dial: None, info })
    }
}

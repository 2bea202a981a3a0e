//! Converts a TCP connection to and from its hand-over message.

use std::io;
use std::time::Instant;

use socket2::Socket;

use super::connection::{Connection, TcpPhase};
use super::link::{Forwarder, Link};
use super::offloading::Offloading;
use super::preread::Preread;
use super::relay::{Peer, Relay};
use super::reply::LocalReply;
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::ending::Ending;
use crate::dataplane::handover::saved::{
    SavedConnection, SavedFlow, SavedListener, SavedPhase, SavedPreread, SavedTcp,
};
use crate::dataplane::listen;
use crate::dataplane::shared::Shared;
use crate::model::address::ListenAddr;
use crate::telemetry::{OffloadResult, Party};

impl Connection {
    /// Does no I/O on the sockets, so the connection can go on here if the upgrade fails.
    pub fn save(&mut self, now: Instant) -> io::Result<SavedConnection> {
        self.decide_offload(OffloadResult::Upgrade, now);
        let step = match &mut self.phase {
            TcpPhase::Preread(Preread { listener, flight, is_probe }) => {
                let listener = match *listener {
                    ListenAddr::Every(port) => SavedListener::Every(port),
                    ListenAddr::One(addr) => SavedListener::One(addr),
                };
                SavedPhase::Preread(SavedPreread { listener, flight: flight.save(), is_probe: *is_probe })
            }
            TcpPhase::Dialing(dial) => SavedPhase::Dialing(SavedPreread {
                // Without an address, the next process finds the ingress by its name.
                listener: listen::local_addr(self.client.socket())
                    .map_or(SavedListener::Every(0), SavedListener::One),
                flight: dial.first_flight(self.info.protocol).save(),
                is_probe: false,
            }),
            TcpPhase::Replying(LocalReply { unsent, ending, .. }) => SavedPhase::Replying {
                unsent: unsent.clone(),
                outcome: ending.outcome,
                reason: ending.reason.map(str::to_owned),
            },
            TcpPhase::Linked(Link { backend, forwarder: Forwarder::Relay(relay), .. }) => {
                SavedPhase::Relaying { relay: relay.save(now)?, backend: backend.state().into() }
            }
            TcpPhase::Linked(Link { forwarder: Forwarder::Kernel(offloading), .. }) => {
                SavedPhase::Offloaded(offloading.save(now).into())
            }
        };
        Ok(SavedConnection {
            record: self.info.record(now).into(),
            server: self.info.server.as_deref().copied(),
            tcp: SavedTcp { client: self.client.state().into(), step },
        })
    }

    /// The sockets that go with [`Self::save`].
    pub fn sockets(&self) -> impl Iterator<Item = &Socket> {
        let backend = if let TcpPhase::Linked(link) = &self.phase { Some(&link.backend) } else { None };
        std::iter::once(&self.client).chain(backend).map(Peer::socket)
    }

    pub fn saved_flow(&mut self) -> Option<SavedFlow> {
        self.phase.offloading().map(|offloading| offloading.flow.save())
    }

    pub fn catch_up(&mut self, flow: &SavedFlow, now: Instant) {
        if let Some(offloading) = self.phase.offloading() {
            offloading.catch_up(flow, now);
        }
    }

    /// `None` if `sockets` are too few, or the kernel has no room for the flow.
    pub fn resume(
        SavedTcp { client, step }: SavedTcp,
        sockets: Vec<Socket>,
        info: ConnectionInfo,
        shared: &Shared,
        saved_at: Instant,
    ) -> Option<Self> {
        let mut sockets = sockets.into_iter();
        let client = Peer::resume(sockets.next()?, client.into());
        let phase = match step {
            SavedPhase::Preread(saved) | SavedPhase::Dialing(saved) => {
                let listener = match saved.listener {
                    SavedListener::Every(port) => ListenAddr::Every(port),
                    SavedListener::One(addr) => ListenAddr::One(addr),
                };
                TcpPhase::Preread(Preread { listener, flight: saved.flight.into(), is_probe: saved.is_probe })
            }
            SavedPhase::Replying { unsent, outcome, reason } => {
                // Reasons are constants otherwise. These few are leaked once in a process's life.
                let ending =
                    Ending { outcome, by: Party::Gateway, reason: reason.map(|reason| &*reason.leak()) };
                TcpPhase::Replying(LocalReply::new(unsent.into(), ending, Instant::now()))
            }
            SavedPhase::Relaying { relay, backend } => {
                let backend = Peer::resume(sockets.next()?, backend.into());
                TcpPhase::Linked(Link::new(backend, Forwarder::Relay(Relay::resume(relay, saved_at))))
            }
            SavedPhase::Offloaded(saved) => {
                let backend = Peer::new(sockets.next()?);
                let offloading = Offloading::resume(*saved, shared.offload.as_ref()?, saved_at)?;
                TcpPhase::Linked(Link::new(backend, Forwarder::Kernel(offloading)))
            }
        };
        Some(Self { client, phase, info })
    }
}

//! A session, as it passes to the next process in an upgrade.

use std::ops::ControlFlow::Continue;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use socket2::Socket;

use super::directory::Pair;
use super::handshake::Handshake;
use super::path::{Path, Upstream};
use super::ports::Port;
use super::session::Session;
use super::sessions::Sessions;
use super::turn::Context;
use crate::dataplane::connection_info::ConnectionInfo;
use crate::model::address::ListenAddr;
use crate::protocol::quic::{ConnectionId, Keys};
use crate::telemetry::Record;

/// The socket of each path goes with it.
#[derive(Serialize, Deserialize)]
pub struct SavedSession {
    pub record: Record,
    paths: Vec<SavedPath>,
    keys: Keys,
    ids: Vec<ConnectionId>,
    handshake: Option<Box<Handshake>>,
    is_transparent: bool,
}

#[derive(Serialize, Deserialize)]
struct SavedPath {
    pair: Pair,
    /// Ports are inherited under their numbers.
    port: RawFd,
    silent_for: Duration,
    idle_for: Duration,
    credit: Option<u32>,
    is_answered: bool,
    is_origin: bool,
}

impl SavedSession {
    pub fn socket_count(&self) -> usize {
        self.paths.len()
    }

    pub fn is_confirmed(&self) -> bool {
        self.paths.first().is_some_and(|path| path.credit.is_none())
    }

    /// The worker that its datagrams come to.
    pub fn worker(&self, ports: &[Arc<Port>]) -> usize {
        self.paths.first().and_then(|path| path.port(ports)).map_or(0, |port| port.worker)
    }
}

impl SavedPath {
    fn port<'a>(&self, ports: &'a [Arc<Port>]) -> Option<&'a Arc<Port>> {
        let serving = ports.iter().filter(|port| port.addr.covers(ListenAddr::One(self.pair.server)));
        serving.max_by_key(|port| port.socket.as_raw_fd() == self.port)
    }
}

impl Sessions {
    /// Leaves out those whose hello has gone to no backend yet. Their clients send it again, to the next process.
    pub fn save(&self, now: Instant) -> impl Iterator<Item = (SavedSession, Vec<BorrowedFd<'_>>)> {
        self.all().filter(|session| session.paths[0].upstream.is_some()).map(move |session| {
            let (paths, sockets) = session
                .paths
                .iter()
                .filter_map(|path| {
                    let saved = SavedPath {
                        pair: path.pair,
                        port: path.port.socket.as_raw_fd(),
                        silent_for: now - path.heard,
                        idle_for: now - path.active,
                        credit: path.credit,
                        is_answered: path.is_answered,
                        is_origin: path.is_origin,
                    };
                    Some((saved, path.upstream.as_ref()?.socket.as_fd()))
                })
                .unzip();
            let mut saved = SavedSession {
                record: session.info.record(now),
                paths,
                keys: session.keys,
                ids: session.ids.to_vec(),
                handshake: session.handshake.clone(),
                is_transparent: session.is_transparent,
            };
            // A backend takes the rest of a handshake only from where it began, so this attempt has to be the last.
            if let Some((dial, handshake)) = session.dial.as_ref().zip(saved.handshake.as_mut()) {
                saved.record.deployment_config =
                    dial.endpoint().map(|endpoint| endpoint.backend.name.clone());
                saved.record.endpoint = dial.endpoint().map(|endpoint| endpoint.addr);
                (saved.is_transparent, handshake.held) = (dial.is_transparent(), Default::default());
            }
            (saved, sockets)
        })
    }

    /// A session whose port this process doesn't have is lost.
    pub fn resume(
        &mut self,
        SavedSession { paths, keys, ids, handshake, is_transparent, .. }: SavedSession,
        sockets: Vec<Socket>,
        info: ConnectionInfo,
        ports: &[Arc<Port>],
        cx: &mut Context<'_>,
    ) {
        let is_ipv4 = info.endpoint.as_ref().is_some_and(|endpoint| endpoint.addr.is_ipv4());
        let ago = |time| cx.now.checked_sub(time).unwrap_or(cx.now);
        let resume = |(saved, socket): (SavedPath, Socket)| {
            Some(Path {
                pair: saved.pair,
                port: saved.port(ports)?.clone(),
                upstream: Some(Upstream { socket, is_ipv4, serial: None }),
                heard: ago(saved.silent_for),
                active: ago(saved.idle_for),
                credit: saved.credit,
                is_answered: saved.is_answered,
                is_origin: saved.is_origin,
                spare: None,
            })
        };
        let paths: smallvec::SmallVec<_> = paths.into_iter().zip(sockets).map_while(resume).collect();
        if !paths.is_empty() {
            let ids = ids.into_iter().collect();
            let session =
                Session { info, paths, keys, ids, handshake, dial: None, is_transparent, is_changed: true };
            let at = self.insert(session);
            self.run(at, cx, |_, _| Continue(()));
        }
    }
}

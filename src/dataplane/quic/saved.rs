//! A session, as it passes to the next process in an upgrade. The types here are part of format 1, which
//! `sessions-1.json` records, and the live ones are converted to and from them.

use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use socket2::Socket;

use super::context::QuicContext;
use super::handshake::{HandshakeStage, HeldDatagrams, QuicHandshake};
use super::offloading::QuicOffloading;
use super::ports::{FourTuple, UdpListener};
use super::session::QuicSession;
use super::sessions::Sessions;
use super::sockets::{BackendSocket, PathSockets};
use super::state::{ClientPath, SessionPhase, SessionState};
use crate::dataplane::connection_info::ConnectionInfo;
use crate::dataplane::handover::SavedRecord;
use crate::model::{Hostname, ListenAddr};
use crate::protocol::quic::{ConnectionId, CryptoStream, InitialKeys, QuicVersion};
use crate::protocol::{AlpnList, Hello};
use crate::sys::udp::OwnedDatagram;
use crate::telemetry::QuicOffloadResult;

/// Each path's socket to the backend is sent with it.
#[derive(Serialize, Deserialize)]
pub struct SavedSession {
    pub record: SavedRecord,
    paths: Vec<SavedPath>,
    keys: SavedKeys,
    ids: Vec<Vec<u8>>,
    handshake: Option<SavedHandshake>,
    is_transparent: bool,
    /// What `snigate_quic_offload_total` has counted the session for. The session itself crosses as a relayed one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    offload_results: Vec<QuicOffloadResult>,
}

#[derive(Serialize, Deserialize)]
struct SavedPath {
    pair: SavedTuple,
    /// The listening socket's descriptor, which the next process inherits under the same number.
    port: RawFd,
    silent_for: Duration,
    idle_for: Duration,
    credit: Option<u32>,
    is_answered: bool,
    is_origin: bool,
}

#[derive(Serialize, Deserialize)]
struct SavedTuple {
    client: SocketAddr,
    server: SocketAddr,
}

#[derive(Serialize, Deserialize)]
struct SavedKeys {
    id: Vec<u8>,
    next_number: u32,
}

#[derive(Serialize, Deserialize)]
struct SavedHandshake {
    version: SavedVersion,
    client_id: Vec<u8>,
    stream: SavedCrypto,
    hello: Option<SavedQuicHello>,
    is_reading: bool,
    retry_ids: Vec<Vec<u8>>,
    /// Each datagram has its ECN bits.
    held: Vec<(Box<[u8]>, u8)>,
}

#[derive(Serialize, Deserialize)]
enum SavedVersion {
    V1,
    V2,
}

#[derive(Serialize, Deserialize)]
struct SavedCrypto {
    #[serde(with = "crate::model::base64")]
    bytes: Vec<u8>,
    ranges: Vec<Range<usize>>,
}

#[derive(Serialize, Deserialize)]
struct SavedQuicHello {
    name: Option<Hostname>,
    alpn: AlpnList,
}

impl Sessions {
    /// Leaves out the sessions whose endpoint is still open to choice. Their clients have heard nothing, and no endpoint
    /// has their early data. They send their hellos again, to the next process.
    ///
    /// Each session is taken back from the kernel as its turn comes, so that its counts are whole. Whichever process
    /// relays it next offloads it again.
    pub fn save(
        &mut self,
        cx: &QuicContext<'_>,
    ) -> impl Iterator<Item = (SavedSession, Vec<BorrowedFd<'_>>)> {
        self.all_mut().filter_map(move |session| {
            session.with_offloading(cx, QuicOffloading::take_back);
            let QuicSession { info, state, offloading } = &*session;
            let now = cx.now;
            let mut record = info.record(now);
            let backends: Vec<&BackendSocket> = match state.dial() {
                Some(dial) => {
                    let (endpoint, socket) = dial.sole_attempt()?;
                    record.deployment_config = Some(endpoint.backend.name.clone());
                    record.endpoint = Some(endpoint.addr.clone());
                    vec![socket]
                }
                None => {
                    state.paths.iter().map(|path| path.sockets.backend.as_ref()).collect::<Option<_>>()?
                }
            };
            let is_transparent = backends[0].is_transparent;
            let sockets = backends.into_iter().map(|backend| backend.socket.as_fd()).collect();
            let port = |sockets: &PathSockets| sockets.port.socket.as_raw_fd();
            let saved = SavedSession::new(SavedRecord(record), state, is_transparent, port, now);
            let offload_results = offloading.as_deref().map(QuicOffloading::results).unwrap_or_default();
            Some((SavedSession { offload_results, ..saved }, sockets))
        })
    }

    /// A session whose port this process doesn't have is lost.
    pub fn resume(
        &mut self,
        saved: SavedSession,
        sockets: Vec<Socket>,
        info: ConnectionInfo,
        ports: &[Arc<UdpListener>],
        cx: &mut QuicContext<'_>,
    ) {
        let is_ipv4 = info.endpoint.as_ref().is_some_and(|endpoint| endpoint.addr.is_ipv4());
        let sockets = saved.paths.iter().zip(sockets).map_while(|(path, socket)| {
            let backend =
                BackendSocket { socket, is_ipv4, is_transparent: saved.is_transparent, serial: None };
            Some(PathSockets::new(path.port(ports)?.clone(), Some(backend)))
        });
        if let Some(state) = saved.restore(sockets, cx.now) {
            let results = &saved.offload_results;
            let offloading = (!results.is_empty()).then(|| QuicOffloading::resume(results).into());
            let at = self.insert(QuicSession { info, state, offloading });
            self.run(at, cx, |_, _| Ok(()));
        }
    }
}

impl SavedSession {
    pub fn socket_count(&self) -> usize {
        self.paths.len()
    }

    pub fn is_confirmed(&self) -> bool {
        self.paths.first().is_some_and(|path| path.credit.is_none())
    }

    /// The worker that the session's datagrams come to.
    pub fn worker(&self, ports: &[Arc<UdpListener>]) -> usize {
        self.paths.first().and_then(|path| path.port(ports)).map_or(0, |port| port.worker)
    }

    pub(super) fn new<D, S>(
        record: SavedRecord,
        state: &SessionState<D, S>,
        is_transparent: bool,
        port: impl Fn(&S) -> RawFd,
        now: Instant,
    ) -> Self {
        let save_path = |path: &ClientPath<S>| SavedPath {
            pair: SavedTuple { client: path.tuple.client, server: path.tuple.server },
            port: port(&path.sockets),
            silent_for: now - path.heard,
            idle_for: now - path.active,
            credit: path.credit,
            is_answered: path.is_answered,
            is_origin: path.is_origin,
        };
        Self {
            record,
            paths: state.paths.iter().map(save_path).collect(),
            keys: SavedKeys { id: state.keys.id.to_vec(), next_number: state.keys.next_number },
            ids: state.ids.iter().map(|id| id.to_vec()).collect(),
            handshake: state.handshake().map(SavedHandshake::new),
            is_transparent,
            offload_results: Vec::new(),
        }
    }

    /// The state, with as many paths as there are `sockets`. `None` if there are none, or the message makes no sense.
    pub(super) fn restore<D, S>(
        &self,
        sockets: impl Iterator<Item = S>,
        now: Instant,
    ) -> Option<SessionState<D, S>> {
        let ago = |time| now.checked_sub(time).unwrap_or(now);
        let restore_path = |(saved, sockets): (&SavedPath, S)| ClientPath {
            tuple: FourTuple { client: saved.pair.client, server: saved.pair.server },
            heard: ago(saved.silent_for),
            active: ago(saved.idle_for),
            credit: saved.credit,
            is_answered: saved.is_answered,
            is_origin: saved.is_origin,
            sockets,
        };
        let state = SessionState {
            phase: match &self.handshake {
                Some(handshake) => SessionPhase::Handshaking(Box::new(handshake.restore()?)),
                None => SessionPhase::Established,
            },
            paths: self.paths.iter().zip(sockets).map(restore_path).collect(),
            keys: InitialKeys { id: ConnectionId::new(&self.keys.id)?, next_number: self.keys.next_number },
            ids: self.ids.iter().map(|id| ConnectionId::new(id)).collect::<Option<_>>()?,
            is_changed: true,
        };
        (!state.paths.is_empty()).then_some(state)
    }
}

impl SavedPath {
    fn port<'a>(&self, ports: &'a [Arc<UdpListener>]) -> Option<&'a Arc<UdpListener>> {
        let serving = ports.iter().filter(|port| port.addr.covers(ListenAddr::One(self.pair.server)));
        serving.max_by_key(|port| port.socket.as_raw_fd() == self.port)
    }
}

impl SavedHandshake {
    /// A dial is saved as though its endpoint had answered, since a backend takes the rest of a handshake only from
    /// the socket where it began.
    fn new<D>(handshake: &QuicHandshake<D>) -> Self {
        let held = match &handshake.stage {
            HandshakeStage::Reading { held } | HandshakeStage::Rereading { held, .. } => &held.0[..],
            HandshakeStage::Dialing { .. } | HandshakeStage::Forwarding { .. } => &[],
        };
        let (bytes, ranges) = handshake.stream.as_parts();
        Self {
            version: match handshake.version {
                QuicVersion::V1 => SavedVersion::V1,
                QuicVersion::V2 => SavedVersion::V2,
            },
            client_id: handshake.client_id.to_vec(),
            stream: SavedCrypto { bytes: bytes.to_vec(), ranges: ranges.to_vec() },
            hello: handshake.hello().cloned().map(|Hello { name, alpn }| SavedQuicHello { name, alpn }),
            is_reading: handshake.is_reading(),
            retry_ids: handshake.retry_ids().iter().map(|id| id.to_vec()).collect(),
            held: held.iter().map(|held| (held.bytes.clone(), held.ecn)).collect(),
        }
    }

    fn restore<D>(&self) -> Option<QuicHandshake<D>> {
        let hello =
            self.hello.as_ref().map(|hello| Hello { name: hello.name.clone(), alpn: hello.alpn.clone() })?;
        let retry_ids = self.retry_ids.iter().map(|id| ConnectionId::new(id)).collect::<Option<_>>()?;
        let held = self.held.iter().cloned().map(|(bytes, ecn)| OwnedDatagram { bytes, ecn });
        Some(QuicHandshake {
            version: match self.version {
                SavedVersion::V1 => QuicVersion::V1,
                SavedVersion::V2 => QuicVersion::V2,
            },
            client_id: ConnectionId::new(&self.client_id)?,
            stream: CryptoStream::from_parts(&self.stream.bytes, &self.stream.ranges)?,
            stage: match self.is_reading {
                true => HandshakeStage::Rereading { hello, retry_ids, held: HeldDatagrams(held.collect()) },
                false => HandshakeStage::Forwarding { hello, retry_ids },
            },
        })
    }
}

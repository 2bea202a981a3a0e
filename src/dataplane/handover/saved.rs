//! A TCP connection as it passes to the next process in an upgrade.
//!
//! These types are the wire format, and nothing else. Each live type converts to and from them, and so is free to change.

use std::borrow::Cow;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::{Address, Hostname};
use crate::protocol::{AlpnList, Protocol, SavedFlight};
use crate::telemetry::{DialFailure, Outcome, Party, Record};

/// Its sockets go with it: the client's, and then the backend's if it has one.
#[derive(Serialize, Deserialize)]
pub struct SavedConnection {
    pub record: SavedRecord,
    /// What the client connected to, if a PROXY header said.
    pub server: Option<SocketAddr>,
    pub tcp: SavedTcp,
}

#[derive(Serialize, Deserialize)]
pub struct SavedTcp {
    pub client: SavedSocket,
    pub step: SavedPhase,
    /// Whether the client's cancel requests go to its endpoint. If this is left out, its ingress's `postgres` decides.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub is_postgres: Option<bool>,
}

#[derive(Serialize, Deserialize)]
pub enum SavedPhase {
    Preread(SavedPreread),
    /// No endpoint has had a byte of the connection, so the next process routes and dials it anew.
    Dialing(SavedPreread),
    Replying {
        #[serde(with = "crate::model::base64")]
        unsent: Bytes,
        outcome: Outcome,
        reason: Option<String>,
    },
    Relaying {
        relay: SavedRelay,
        backend: SavedSocket,
    },
    Offloaded(Box<SavedOffloading>),
}

impl SavedConnection {
    pub fn socket_count(&self) -> usize {
        if matches!(self.tcp.step, SavedPhase::Relaying { .. } | SavedPhase::Offloaded(_)) { 2 } else { 1 }
    }
}

/// What the next process's own poller can't tell it of a socket.
#[derive(Serialize, Deserialize)]
pub struct SavedSocket {
    pub condition: SavedCondition,
    pub write_half: SavedWriteHalf,
}

#[derive(Serialize, Deserialize)]
pub enum SavedCondition {
    Open,
    Closing,
    Broken,
    ErrorTaken,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub enum SavedWriteHalf {
    Open,
    Shut,
}

#[derive(Serialize, Deserialize)]
pub struct SavedPreread {
    pub listener: SavedListener,
    pub flight: SavedFlight,
    pub is_probe: bool,
}

#[derive(Serialize, Deserialize)]
pub enum SavedListener {
    Every(u16),
    One(SocketAddr),
}

#[derive(Serialize, Deserialize)]
pub struct SavedRelay {
    pub inbound: SavedDirection,
    pub outbound: SavedDirection,
    pub idle_timeout: Duration,
    pub idle_for: Duration,
    pub has_keepalive: bool,
    /// Set if the backend may have only this many more of the client's bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quota: Option<u64>,
    /// The client has sent more than that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_quota_exceeded: bool,
    pub first_to_close: Option<Party>,
    pub first_to_break: Option<Party>,
}

#[derive(Serialize, Deserialize)]
pub struct SavedDirection {
    #[serde(with = "crate::model::base64")]
    pub held: Bytes,
    pub end: Option<SavedEnd>,
    pub lost: u32,
    pub delivered: u64,
}

#[derive(Serialize, Deserialize)]
pub enum SavedEnd {
    Fin,
    Reset,
}

#[derive(Serialize, Deserialize)]
pub struct SavedOffloading {
    pub flow: SavedFlow,
    pub sent: u64,
    /// How many bytes the client had before the switch, if any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub greeting: Option<u64>,
    pub idle_timeout: Duration,
    pub idle_for: Duration,
}

/// A flow that the kernel forwards. `offload/bpf/flow.h` explains its numbers.
#[derive(Serialize, Deserialize)]
pub struct SavedFlow {
    /// The client's, and the backend's.
    pub sides: [SavedSide; 2],
    pub first_to_close: Option<Party>,
    pub first_to_break: Option<Party>,
    pub has_ended: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SavedSide {
    pub ends: SavedAddresses,
    pub terms: SavedTerms,
    pub stream: SavedStream,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SavedAddresses {
    pub remote: SocketAddr,
    pub local: SocketAddr,
}

/// What was fixed when the kernel took the flow over.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct SavedTerms {
    pub ifindex: u32,
    pub seq_base: u32,
    pub ack_base: u32,
    pub clock_shift: u32,
    pub own_scale: u32,
    pub gateway_scale: u32,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct SavedStream {
    pub window: u32,
    pub timestamp: u32,
    pub sent: u64,
    pub acked: u64,
    pub fin: u64,
    pub claimed: u64,
}

/// A connection's record. Its fields are listed apart from the access log's, so that the log can change.
#[derive(Clone, Serialize, Deserialize)]
pub struct SavedRecord(#[serde(with = "RecordFields")] pub Record);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Record", rename_all = "camelCase")]
struct RecordFields {
    time: Timestamp,
    id: u64,
    client: SocketAddr,
    ingress: Arc<str>,
    protocol: Protocol,
    sni: Option<Hostname>,
    alpn: AlpnList,
    route: Option<Arc<str>>,
    rule: Option<usize>,
    deployment_config: Option<Arc<str>>,
    endpoint: Option<Address>,
    outcome: Option<Outcome>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<Cow<'static, str>>,
    ended_by: Option<Party>,
    attempts: u8,
    connect_ms: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Arc<str>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    failures: Vec<DialFailure>,
    offloaded: bool,
    bytes_in: u64,
    bytes_out: u64,
    duration_ms: u64,
}

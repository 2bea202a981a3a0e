//! A connection's record as it passes to the next process, kept apart from the access log's so that the log can change.

use std::borrow::Cow;
use std::net::SocketAddr;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::address::Address;
use crate::model::hostname::Hostname;
use crate::protocol::{AlpnList, Protocol};
use crate::telemetry::{DialFailure, Outcome, Party, Record};

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SavedRecord {
    pub time: Timestamp,
    pub id: u64,
    pub client: SocketAddr,
    pub ingress: Arc<str>,
    pub protocol: Protocol,
    pub sni: Option<Hostname>,
    pub alpn: AlpnList,
    pub route: Option<Arc<str>>,
    pub rule: Option<usize>,
    pub deployment_config: Option<Arc<str>>,
    pub endpoint: Option<Address>,
    pub outcome: Option<Outcome>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Cow<'static, str>>,
    pub ended_by: Option<Party>,
    pub attempts: u8,
    pub connect_ms: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Arc<str>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    failures: Vec<SavedDialFailure>,
    pub offloaded: bool,
    pub bytes_in: u64,
    pub bytes_out: u64,
    pub duration_ms: u64,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SavedDialFailure {
    deployment_config: Arc<str>,
    endpoint: Option<Address>,
    error: Arc<str>,
}

impl From<Record> for SavedRecord {
    fn from(record: Record) -> Self {
        let failure = |DialFailure { deployment_config, endpoint, error }| SavedDialFailure {
            deployment_config,
            endpoint,
            error,
        };
        Self {
            time: record.time,
            id: record.id,
            client: record.client,
            ingress: record.ingress,
            protocol: record.protocol,
            sni: record.sni,
            alpn: record.alpn,
            route: record.route,
            rule: record.rule,
            deployment_config: record.deployment_config,
            endpoint: record.endpoint,
            outcome: record.outcome,
            reason: record.reason,
            ended_by: record.ended_by,
            attempts: record.attempts,
            connect_ms: record.connect_ms,
            error: record.error,
            failures: record.failures.into_iter().map(failure).collect(),
            offloaded: record.offloaded,
            bytes_in: record.bytes_in,
            bytes_out: record.bytes_out,
            duration_ms: record.duration_ms,
        }
    }
}

impl From<SavedRecord> for Record {
    fn from(saved: SavedRecord) -> Self {
        let failure = |SavedDialFailure { deployment_config, endpoint, error }| DialFailure {
            deployment_config,
            endpoint,
            error,
        };
        Self {
            time: saved.time,
            id: saved.id,
            client: saved.client,
            ingress: saved.ingress,
            protocol: saved.protocol,
            sni: saved.sni,
            alpn: saved.alpn,
            route: saved.route,
            rule: saved.rule,
            deployment_config: saved.deployment_config,
            endpoint: saved.endpoint,
            outcome: saved.outcome,
            reason: saved.reason,
            ended_by: saved.ended_by,
            attempts: saved.attempts,
            connect_ms: saved.connect_ms,
            error: saved.error,
            failures: saved.failures.into_iter().map(failure).collect(),
            offloaded: saved.offloaded,
            bytes_in: saved.bytes_in,
            bytes_out: saved.bytes_out,
            duration_ms: saved.duration_ms,
        }
    }
}

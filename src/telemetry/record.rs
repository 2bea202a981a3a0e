//! Connections, as the access log, `/connections` and `/status` show them.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::labels::{Outcome, Party};
use crate::model::{Address, Hostname};
use crate::protocol::{AlpnList, Protocol};

const KEPT_REFUSALS: usize = 50;

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    /// When the connection was accepted.
    pub time: Timestamp,
    pub id: u64,
    pub client: SocketAddr,
    pub ingress: Arc<str>,
    pub protocol: Protocol,
    /// For plain HTTP, its Host.
    pub sni: Option<Hostname>,
    pub alpn: AlpnList,
    pub route: Option<Arc<str>>,
    pub rule: Option<usize>,
    /// If no endpoint took the connection, this and `endpoint` name the last that was tried.
    pub deployment_config: Option<Arc<str>>,
    pub endpoint: Option<Address>,
    /// `None` while it is open.
    pub outcome: Option<Outcome>,
    /// Why the gateway refused it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Cow<'static, str>>,
    /// `None` while it is open.
    pub ended_by: Option<Party>,
    /// How many connects were begun.
    pub attempts: u8,
    /// From the choice of a rule until an endpoint took the connection.
    pub connect_ms: Option<u32>,
    /// The last of `failures`, unless a later attempt worked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub failures: Vec<DialFailure>,
    /// Whether the kernel forwards it.
    pub offloaded: bool,
    pub bytes_in: u64,
    pub bytes_out: u64,
    pub duration_ms: u64,
}

/// An endpoint that was tried in vain, or a backend that had none to try. A hand-over carries these keys too.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DialFailure {
    pub deployment_config: Arc<str>,
    pub endpoint: Option<Address>,
    pub error: Arc<str>,
}

/// The latest refused connections, oldest first, kept so that a flood of one kind doesn't push out the others.
#[derive(Default)]
pub struct Refusals(VecDeque<Record>);

impl Refusals {
    /// When full, drops the oldest record of the commonest outcome, preferring one with the new record's name.
    pub fn push(&mut self, new: Record) {
        if self.0.len() == KEPT_REFUSALS {
            let kind = |record: &Record| record.outcome.map_or(0, |outcome| outcome as usize);
            let mut counts = [0; Outcome::ALL.len()];
            for record in self.0.iter().chain([&new]) {
                counts[kind(record)] += 1;
            }
            let most = counts.iter().max().copied();
            let is_common = |record: &Record| Some(counts[kind(record)]) == most;
            let repeated = self.0.iter().position(|record| is_common(record) && record.sni == new.sni);
            self.0.remove(repeated.or_else(|| self.0.iter().position(is_common)).unwrap_or(0));
        }
        self.0.push_back(new);
    }

    pub fn newest_first(&self) -> Vec<Record> {
        self.0.iter().rev().cloned().collect()
    }
}

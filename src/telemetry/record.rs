//! One connection, as the access log, `/connections` and `/status` show it.

use std::net::SocketAddr;
use std::sync::Arc;

use jiff::Timestamp;
use serde::Serialize;

use super::outcome::Outcome;
use crate::model::hostname::Hostname;
use crate::protocol::AlpnList;

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    /// When it was accepted.
    pub time: Timestamp,
    pub id: u64,
    pub client: SocketAddr,
    pub ingress: Arc<str>,
    pub sni: Option<Hostname>,
    pub alpn: AlpnList,
    pub route: Option<Arc<str>>,
    pub rule: Option<usize>,
    pub deployment_config: Option<Arc<str>>,
    pub endpoint: Option<SocketAddr>,
    /// `None` while it is open.
    pub outcome: Option<Outcome>,
    /// Why the gateway refused it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<&'static str>,
    pub bytes_in: u64,
    pub bytes_out: u64,
    pub duration_ms: u64,
}

//! An ingress, and the guards that it or a rule has.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::words::{Name, strings, word};
use crate::model::{self, Networks, duration};

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ingress {
    pub name: Arc<str>,
    kind: String,
    listen: Vec<String>,
    http_listen: Vec<String>,
    hello_timeout: String,
    after_silence: Option<String>,
    idle_timeout: String,
    on_no_match: String,
    #[serde(flatten)]
    pub guards: Guards,
    accept_proxy_protocol: Vec<String>,
    postgres: bool,
    #[serde(default)]
    quic: bool,
    quic_idle_timeout: Option<String>,
    pub fences: Vec<Name>,
}

impl Ingress {
    pub fn new(ingress: &model::Ingress) -> Self {
        let model::Ingress {
            id,
            hello_timeout,
            after_silence,
            idle_timeout,
            on_no_match,
            guards,
            proxy_peers,
            postgres,
            quic,
            quic_idle_timeout,
            fences,
            ..
        } = ingress;
        Self {
            name: id.label().clone(),
            kind: id.kind().to_string(),
            listen: ingress.addresses(model::ListenProtocol::Tls).map(|addr| addr.to_string()).collect(),
            http_listen: ingress
                .addresses(model::ListenProtocol::Http)
                .map(|addr| addr.to_string())
                .collect(),
            hello_timeout: duration::format(*hello_timeout),
            after_silence: after_silence.map(duration::format),
            idle_timeout: duration::format(*idle_timeout),
            on_no_match: word(on_no_match),
            guards: Guards::new(guards),
            accept_proxy_protocol: strings(proxy_peers.as_slice()),
            postgres: *postgres,
            quic: *quic,
            quic_idle_timeout: quic.then(|| duration::format(*quic_idle_timeout)),
            fences: fences.iter().cloned().map(Name).collect(),
        }
    }
}

/// With whole lists.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Guards {
    allow: Option<Vec<String>>,
    deny: Vec<String>,
    max_connections: Option<usize>,
    max_connections_per_client: Option<usize>,
    max_rate_per_client: Option<u32>,
}

impl Guards {
    pub fn new(guards: &model::Guards) -> Self {
        let model::Guards { allow, deny, max_connections, max_connections_per_client, max_rate_per_client } =
            guards;
        Self {
            allow: allow.as_ref().map(Networks::as_slice).map(strings),
            deny: strings(deny.as_slice()),
            max_connections: *max_connections,
            max_connections_per_client: *max_connections_per_client,
            max_rate_per_client: *max_rate_per_client,
        }
    }
}

//! Listeners, and whom they admit.

use std::collections::HashSet;
use std::time::Duration;

use super::address::ListenAddr;
use super::guards::{Guards, Networks};
use super::hostname::NamePattern;
use super::id::ObjectId;

#[derive(Clone, Debug, PartialEq)]
pub struct Ingress {
    pub id: ObjectId,
    pub listen: Vec<ListenAddr>,
    /// For plain HTTP.
    pub http_listen: Vec<ListenAddr>,
    pub hello_timeout: Duration,
    /// A client that says nothing for this long goes to the `nonTls` route.
    pub after_silence: Option<Duration>,
    /// For rules that set none. Zero is never.
    pub idle_timeout: Duration,
    pub on_no_match: OnNoMatch,
    pub guards: Guards,
    /// Peers that must send a PROXY header, and are believed.
    pub proxy_peers: Networks,
    pub postgres: bool,
    /// Whether `listen` is bound for UDP too.
    pub quic: bool,
    pub quic_idle_timeout: Duration,
    /// Names that no less specific route may take, even where no route has them: a Gateway's listeners.
    pub fences: HashSet<NamePattern>,
}

impl Ingress {
    pub fn public(id: ObjectId, listen: Vec<ListenAddr>) -> Self {
        Self {
            id,
            listen,
            hello_timeout: Duration::from_secs(10),
            idle_timeout: Duration::from_secs(3600),
            on_no_match: OnNoMatch::Alert,
            guards: Guards::default(),
            proxy_peers: Networks::default(),
            http_listen: Vec::new(),
            after_silence: None,
            postgres: false,
            quic: false,
            quic_idle_timeout: Duration::from_secs(120),
            fences: HashSet::new(),
        }
    }

    /// For TLS, and then for plain HTTP.
    pub fn addresses(&self) -> impl Iterator<Item = ListenAddr> {
        self.listen.iter().chain(&self.http_listen).copied()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnNoMatch {
    Alert,
    Close,
}

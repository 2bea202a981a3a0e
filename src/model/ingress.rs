//! Ingresses: their listeners, and whom they admit.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::address::ListenAddr;
use super::guards::{Guards, Networks};
use super::hostname::NamePattern;
use super::id::ObjectId;
use super::opening::OtherMatch;

#[derive(Clone, Debug, PartialEq)]
pub struct Ingress {
    pub id: ObjectId,
    /// What logs, metrics and `/status` call the ingress.
    pub label: Arc<str>,
    pub listeners: Vec<Listener>,
    pub hello_timeout: Duration,
    /// Its one rule takes every connection at once, so its listeners read no hello.
    pub forwards: bool,
    /// The entries of its `nonTls` that have `afterSilence`.
    pub silent_entries: Vec<Arc<OtherMatch>>,
    /// For rules that set none. Zero is never.
    pub idle_timeout: Duration,
    pub on_no_match: OnNoMatch,
    pub guards: Guards,
    /// Peers that must send a PROXY header, and are believed.
    pub proxy_peers: Networks,
    pub postgres: bool,
    pub quic_idle_timeout: Duration,
    /// Names that no less specific route may take, even where no route has them: those of a Gateway's listeners, and
    /// those of a skipped file.
    pub fences: HashSet<NamePattern>,
    /// No wildcard takes a name, because a skipped file may guard any.
    pub exact_names_only: bool,
}

/// An address, and what clients speak to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listener {
    pub addr: ListenAddr,
    pub protocol: ListenProtocol,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListenProtocol {
    /// TLS over TCP, and whatever else the ingress lets share that port or forwards.
    Tls,
    Http,
    Quic,
}

impl Ingress {
    /// With every default, and a TLS listener at each address.
    pub fn public(id: ObjectId, listen: Vec<ListenAddr>) -> Self {
        let listener = |addr| Listener { addr, protocol: ListenProtocol::Tls };
        Self {
            label: id.full_name().clone(),
            id,
            listeners: listen.into_iter().map(listener).collect(),
            hello_timeout: Duration::from_secs(10),
            idle_timeout: Duration::from_secs(3600),
            on_no_match: OnNoMatch::Alert,
            guards: Guards::default(),
            proxy_peers: Networks::default(),
            forwards: false,
            silent_entries: Vec::new(),
            postgres: false,
            quic_idle_timeout: Duration::from_secs(120),
            fences: HashSet::new(),
            exact_names_only: false,
        }
    }

    /// Takes QUIC at the addresses where it takes TLS.
    pub fn add_quic(&mut self) {
        let quic =
            self.addresses(ListenProtocol::Tls).map(|addr| Listener { addr, protocol: ListenProtocol::Quic });
        self.listeners.extend(quic.collect::<Vec<_>>());
    }

    pub fn takes(&self, protocol: ListenProtocol) -> bool {
        self.addresses(protocol).next().is_some()
    }

    /// How long the client may say nothing before it counts as one of another protocol.
    pub fn after_silence(&self, client: IpAddr) -> Option<Duration> {
        let holds =
            |entry: &&Arc<OtherMatch>| entry.clients.as_ref().is_none_or(|named| named.allows(client));
        self.silent_entries.iter().filter(holds).filter_map(|entry| entry.after_silence).min()
    }

    /// Whether it has `listen: []`, so that no hello ever comes to it.
    pub fn is_http_only(&self) -> bool {
        self.takes(ListenProtocol::Http) && !self.takes(ListenProtocol::Tls)
    }

    /// The places of the ingresses that are meant where none is named: those that take hellos, or else those for plain HTTP.
    pub fn implied_among(all: &[Self]) -> Vec<usize> {
        let has_tls = all.iter().any(|each| !each.forwards && !each.is_http_only());
        (0..all.len()).filter(|at| !(all[*at].forwards || (has_tls && all[*at].is_http_only()))).collect()
    }

    pub fn addresses(&self, protocol: ListenProtocol) -> impl Iterator<Item = ListenAddr> {
        let listeners = self.listeners.iter().filter(move |listener| listener.protocol == protocol);
        listeners.map(|listener| listener.addr)
    }

    /// Whether the clients of `other` can certainly connect to this ingress too, going by IP addresses alone.
    pub fn is_reachable_from(&self, other: &Self) -> bool {
        other.listeners.iter().map(|theirs| theirs.addr.ip()).all(|theirs| {
            theirs.is_some_and(|ip| ip.is_loopback())
                || self.listeners.iter().any(|own| own.addr.ip().is_none_or(|ip| Some(ip) == theirs))
        })
    }

    pub fn tcp_addresses(&self) -> impl Iterator<Item = ListenAddr> {
        self.tcp_listeners().map(|listener| listener.addr)
    }

    /// What the clients of a TCP socket speak. A socket that has outlived a move may be wider than any listener.
    pub fn protocol_at(&self, socket: ListenAddr) -> ListenProtocol {
        let covering = self.tcp_listeners().find(|listener| listener.addr.covers(socket));
        let listener =
            covering.or_else(|| self.tcp_listeners().find(|listener| listener.addr.overlaps(socket)));
        listener.map_or(ListenProtocol::Tls, |listener| listener.protocol)
    }

    fn tcp_listeners(&self) -> impl Iterator<Item = &Listener> {
        self.listeners.iter().filter(|listener| listener.protocol != ListenProtocol::Quic)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnNoMatch {
    Alert,
    Close,
}

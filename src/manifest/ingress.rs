//! The `PublicIngress` and `PrivateIngress` manifests, which are listeners.

use super::field::{Field, Map, Placed};
use super::guards::{self, GUARDS, read_networks};
use super::limits::{MAX_EXTRA_ALPN, MAX_NON_TLS};
use super::metadata::{Metadata, PLATFORM_FIELDS};
use super::non_tls::{FORWARD, NON_TLS, OwnRule, report_refusals_that_silence_evades};
use super::shape::Length::{Any, AtMost};
use super::shape::{Boolean, Duration, List, Object, OneOf, PositiveDuration, Text};
use super::table::{FieldTable, fields};
use super::yaml::Value;
use crate::model::{Ingress, Kind, ListenAddr, ListenProtocol, Listener, Networks, ObjectId, OnNoMatch};

/// The fields that say how to read a connection's first bytes.
const NEED_READING: [&str; 7] =
    ["httpListen", "nonTls", "postgres", "quic", "quicIdleTimeout", "extraAlpn", "onNoMatch"];
/// The fields that add to what the addresses of `listen` take.
const NEED_LISTEN: [&str; 3] = ["nonTls", "postgres", "quic"];
const LISTEN_HELP: &str = "list an address such as \":8443\", or remove `listen` to use `--listen`";

fields! {
    pub static SPEC = FieldTable { includes: &[&GUARDS], ignores: PLATFORM_FIELDS, ..FieldTable::new("ingress") };
    struct IngressFields {
        /// Addresses such as ":8443". Beside httpListen, [] opens no TLS port. Default: --listen.
        listen "listen": List(&Text, Any).not_null()
            .synonyms(&["bind", "address", "addresses", "port", "ports", "listeners", "listenAddress", "entryPoints"]),
        /// From the accept to a whole hello. Default: 10s.
        hello_timeout "helloTimeout": PositiveDuration
            .synonyms(&["handshakeTimeout", "prereadTimeout", "inspectDelay"]),
        /// For rules that set none. Default: 1h.
        idle_timeout "idleTimeout": Duration
            .synonyms(&["timeout", "timeoutClient", "timeoutServer", "timeoutTunnel", "proxyTimeout"]),
        /// More ALPN ids that routes may match.
        extra_alpn "extraAlpn": List(&Text, AtMost(MAX_EXTRA_ALPN, "list only those that routes match"))
            .synonyms(&["alpnProtocols"]),
        /// What a hello that no route takes gets. Default: alert.
        on_no_match "onNoMatch": OneOf<OnNoMatch>(&[("alert", OnNoMatch::Alert), ("close", OnNoMatch::Close)]),
        /// Peers that must send a PROXY header.
        proxy_peers "acceptProxyProtocol": List(&Text, Any).synonyms(&[
            "proxyProtocol", "acceptProxy", "useProxyProtocol", "trustedIPs", "trustedProxies", "setRealIPFrom"
        ]),
        /// Also takes PostgreSQL's SSLRequest.
        postgres "postgres": Boolean,
        /// Addresses for plain HTTP, which is redirected to HTTPS or passed on by a rule's httpPort or http.
        http_listen "httpListen": List(&Text, Any).synonyms(&["http", "redirect", "sslRedirect", "httpsRedirect", "redirectHttp"]),
        /// Where connections go whose first bytes aren't TLS. The first entry that takes them wins.
        non_tls "nonTls": List(&Object(&NON_TLS), AtMost(MAX_NON_TLS, "give some protocols a port of their own"))
            .synonyms(&["ssh", "fallback", "protocols"]),
        /// Sends every connection there at once, as plain TCP. The ingress then takes no routes.
        forward "forward": Object(&FORWARD).not_null().synonyms(&["tcp", "plainTcp", "proxyPass", "defaultBackend"]),
        /// Also takes QUIC, over UDP at the same addresses. Default: false.
        quic "quic": Boolean.synonyms(&["http3", "h3", "udp"]),
        /// Ends a QUIC session that has been silent for this long. Default: 2m.
        quic_idle_timeout "quicIdleTimeout": PositiveDuration.synonyms(&["udpTimeout", "udpIdleTimeout"]),
    }
}

pub struct IngressManifest {
    pub metadata: Metadata,
    pub spec: IngressSpec,
}

pub struct IngressSpec {
    /// It has no listeners: those are checked against the other ingresses' first.
    pub settings: Ingress,
    /// For TLS and for plain HTTP.
    pub listeners: Vec<Placed<Listener>>,
    pub quic: bool,
    pub extra_alpn: Vec<String>,
    /// The entries of `nonTls`, or the one of `forward`.
    pub rules: Vec<OwnRule>,
}

impl IngressManifest {
    pub fn read(map: Map<'_>, metadata: Metadata, default_listen: &[ListenAddr]) -> Self {
        let mut spec = IngressSpec::read(map, metadata.id.clone());
        if metadata.id.kind() == Kind::PrivateIngress {
            spec.settings.guards.allow.get_or_insert_with(Networks::private);
        }
        if map.written("listen").is_none() {
            // `--listen` may be systemd's sockets, of which one may be meant for plain HTTP.
            let is_http = |addr: &ListenAddr| spec.listeners.iter().any(|http| http.value.addr == *addr);
            let has_other = !default_listen.iter().all(is_http);
            let tls = default_listen.iter().filter(|addr| !has_other || !is_http(addr));
            let tls = tls.map(|&addr| metadata.place.hold(Listener { addr, protocol: ListenProtocol::Tls }));
            spec.listeners.splice(..0, tls.collect::<Vec<_>>());
        }
        Self { metadata, spec }
    }
}

impl IngressSpec {
    pub fn read(map: Map<'_>, id: ObjectId) -> Self {
        let spec = IngressFields::read(map);
        let defaults = Ingress::public(id, Vec::new());
        let hello_timeout = spec.hello_timeout.value().unwrap_or(defaults.hello_timeout);
        let mut rules: Vec<_> =
            spec.non_tls.items().filter_map(|item| OwnRule::read_non_tls(item, hello_timeout)).collect();
        let is_set = |field: &Field<'_>| !matches!(field.value(), Value::Bool(false));
        if let Some(listen) = spec.listen.field().filter(|listen| listen.items().next().is_none()) {
            if listen.is_null() || spec.http_listen.items().next().is_none() {
                let help =
                    format!("{LISTEN_HELP}; for plain HTTP alone, write `listen: []` beside `httpListen`");
                listen.error("`listen` is empty", help);
            } else {
                for field in NEED_LISTEN.iter().filter_map(|key| map.get(key)).filter(is_set) {
                    let message = format!("`listen: []` opens no TLS port, so `{}` can't apply", field.key);
                    field.at_key().error(message, "remove it, or list an address in `listen`");
                }
            }
        }
        if let Some(forward) = spec.forward.map() {
            rules = vec![OwnRule::read_forward(forward)];
            for field in NEED_READING.iter().filter_map(|key| map.get(key)).filter(is_set) {
                let message =
                    format!("`forward` reads nothing of a connection, so `{}` can't apply", field.key);
                field.at_key().error(message, "remove it, or give it an ingress of its own");
            }
        }
        if let Some(field) = spec.non_tls.field() {
            report_refusals_that_silence_evades(field, &rules);
        }
        let entries = rules.iter().filter_map(|rule| rule.opening.clone());
        let settings = Ingress {
            hello_timeout,
            forwards: spec.forward.field().is_some(),
            silent_entries: entries.filter(|entry| entry.after_silence.is_some()).collect(),
            idle_timeout: spec.idle_timeout.value().unwrap_or(defaults.idle_timeout),
            on_no_match: spec.on_no_match.value().unwrap_or(defaults.on_no_match),
            guards: guards::read(map),
            proxy_peers: read_networks(spec.proxy_peers.items()),
            postgres: spec.postgres.value().unwrap_or(defaults.postgres),
            quic_idle_timeout: spec.quic_idle_timeout.value().unwrap_or(defaults.quic_idle_timeout),
            ..defaults
        };

        let quic = spec.quic.value().unwrap_or(false);
        if let Some(field) = spec.quic_idle_timeout.field().filter(|_| !quic) {
            field.warn("`quicIdleTimeout` has no effect without `quic`", "add `quic: true`");
        }
        if let Some(field) = spec.quic.field().filter(|_| quic && !settings.proxy_peers.is_empty()) {
            field.warn(
                "QUIC from the peers in `acceptProxyProtocol` is refused, because it can't carry their header",
                "have the balancer keep the clients' own addresses for UDP",
            );
        }

        let tls = spec.listen.items().map(|item| (item, ListenProtocol::Tls));
        let http = spec.http_listen.items().map(|item| (item, ListenProtocol::Http));
        let listener = |(item, protocol): (Field<'_>, _)| {
            Some(item.placed(Listener { addr: read_listen(item)?, protocol }))
        };
        let listeners = tls.chain(http).filter_map(listener).collect();
        let extra_alpn = spec.extra_alpn.items().filter_map(read_alpn_id).collect();
        Self { settings, listeners, quic, extra_alpn, rules }
    }
}

fn read_listen(field: Field<'_>) -> Option<ListenAddr> {
    if let Value::Integer(port) = field.value() {
        let help = format!("write \":{port}\" for every address, or \"127.0.0.1:{port}\"");
        return field.refuse(format!("`{port}` is a port, not an address"), help);
    }
    field.parse("an address to listen on", str::parse)
}

fn read_alpn_id(field: Field<'_>) -> Option<String> {
    match field.text()?.trim() {
        id if (1..=255).contains(&id.len()) => Some(id.to_owned()),
        _ => field.invalid("an ALPN id", "an id has from 1 to 255 bytes"),
    }
}

//! The `PublicIngress` and `PrivateIngress` manifests, which are listeners.

use std::time;

use super::field::{Field, Map, Placed};
use super::guards::{self, GUARDS, RATE_SYNONYMS, read_networks};
use super::limits::MAX_EXTRA_ALPN;
pub use super::metadata::Exposure;
use super::metadata::{ENVELOPE, Metadata};
use super::platform::{self, PLATFORM_FIELDS};
use super::shape::Length::{Any, AtMost, NonEmpty};
use super::shape::{Boolean, Choice, Duration, Integer, List, Name, Object, PositiveDuration, Text};
use super::table::{Table, fields};
use super::tls_route::Destination;
use super::yaml::{Place, Value};
use crate::manifest::diagnostic::Diagnostic;
use crate::model::address::ListenAddr;
use crate::model::{self, Kind, Networks, ObjectId, OnNoMatch, Role};

const LISTEN_HELP: &str = "list an address such as \":8443\", or remove `listen` to use `--listen`";

fields! {
    pub static MANIFEST = Table::new("ingressManifest", PLATFORM_FIELDS).including(&[&ENVELOPE]);
    struct ManifestFields {
        spec "spec": Object(&SPEC),
    }
}

fields! {
    pub static SPEC = Table::new("ingress", PLATFORM_FIELDS).including(&[&GUARDS]);
    struct SpecFields {
        /// Addresses such as ":8443". Default: --listen.
        listen "listen": List(&Text, NonEmpty(LISTEN_HELP)).not_null()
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
        on_no_match "onNoMatch": Choice<OnNoMatch>(&[("alert", OnNoMatch::Alert), ("close", OnNoMatch::Close)]),
        /// Peers that must send a PROXY header.
        proxy_peers "acceptProxyProtocol": List(&Text, Any).synonyms(&[
            "proxyProtocol", "acceptProxy", "useProxyProtocol", "trustedIPs", "trustedProxies", "setRealIPFrom"
        ]),
        /// Also takes PostgreSQL's SSLRequest.
        postgres "postgres": Boolean,
        /// New connections a second from one client, with a burst of one second's worth.
        max_rate "maxRatePerClient": Integer(1, u32::MAX).added_later().synonyms(RATE_SYNONYMS),
        /// Addresses for plain HTTP, which is redirected to HTTPS or passed to a rule's httpPort.
        http_listen "httpListen": List(&Text, Any).added_later().synonyms(&["http", "redirect", "sslRedirect", "httpsRedirect", "redirectHttp"]),
        /// Where connections go whose first bytes aren't TLS.
        non_tls "nonTls": Object(&NON_TLS).added_later().synonyms(&["ssh", "fallback", "plainTcp"]),
        /// Also takes QUIC, over UDP at the same addresses. Default: false.
        quic "quic": Boolean.added_later().synonyms(&["http3", "h3", "udp"]),
        /// Ends a QUIC session that has been silent for this long. Default: 2m.
        quic_idle_timeout "quicIdleTimeout": PositiveDuration.added_later().synonyms(&["udpTimeout", "udpIdleTimeout"]),
    }
}

fields! {
    static NON_TLS = Table::strict("nonTls", &MANIFEST);
    struct NonTlsFields {
        /// The backend's name.
        deployment "deploymentConfig": Name.required("name the DeploymentConfig that takes what isn't TLS"),
        /// Dials the backend's hosts at this port.
        port "port": Integer(1, 65535),
        /// Also takes clients that say nothing for this long.
        after_silence "afterSilence": PositiveDuration,
    }
}

pub struct Ingress {
    pub metadata: Metadata,
    pub exposure: Exposure,
    pub settings: model::Ingress,
    /// Where each address is written; the manifest's name for those of `--listen`.
    pub listen_places: Vec<Place>,
    pub extra_alpn: Vec<String>,
    /// These two get into `settings` once they have been checked against the other manifests.
    pub http_listen: Vec<Placed<ListenAddr>>,
    pub non_tls: Option<NonTls>,
    /// Where `maxRatePerClient` is written wrongly.
    pub rate_mistake: Option<Place>,
}

pub struct NonTls {
    /// That of the route which it makes.
    pub id: ObjectId,
    pub destination: Destination,
    pub after_silence: Option<time::Duration>,
}

impl Ingress {
    pub fn read(
        manifest: Map<'_>,
        metadata: Option<Metadata>,
        exposure: Exposure,
        default_listen: &[ListenAddr],
    ) -> Option<Self> {
        let map = platform::spec(manifest, &ManifestFields::read(manifest).spec);
        let spec = SpecFields::read(map);
        let metadata = metadata?;
        let http_listen: Vec<_> =
            spec.http_listen.items().filter_map(|item| Some(item.placed(read_listen(item)?))).collect();
        let (listen, listen_places) = match spec.listen.field() {
            Some(_) => {
                spec.listen.items().filter_map(|item| Some((read_listen(item)?, item.place()))).unzip()
            }
            None => {
                for_tls(default_listen, &http_listen).map(|addr| (addr, metadata.name.place.clone())).unzip()
            }
        };
        let mut guards = guards::read(map, spec.max_rate.value());
        if exposure == Exposure::Private {
            guards.allow.get_or_insert_with(Networks::private);
        }
        let rate_mistake = spec.max_rate.attempt(&SPEC).filter(|_| guards.max_rate_per_client.is_none());
        let defaults = model::Ingress::public(metadata.id.clone(), listen);
        let settings = model::Ingress {
            hello_timeout: spec.hello_timeout.value().unwrap_or(defaults.hello_timeout),
            idle_timeout: spec.idle_timeout.value().unwrap_or(defaults.idle_timeout),
            on_no_match: spec.on_no_match.value().unwrap_or(defaults.on_no_match),
            guards,
            proxy_peers: read_networks(spec.proxy_peers.items()),
            postgres: spec.postgres.value().unwrap_or(defaults.postgres),
            quic: spec.quic.value().unwrap_or(defaults.quic),
            quic_idle_timeout: spec.quic_idle_timeout.value().unwrap_or(defaults.quic_idle_timeout),
            ..defaults
        };
        if let Some(field) = spec.quic_idle_timeout.field().filter(|_| !settings.quic) {
            field.report(Diagnostic::warning(
                "`quicIdleTimeout` has no effect without `quic`",
                "add `quic: true`",
            ));
        }
        if let Some(field) =
            spec.quic.field().filter(|_| settings.quic && !settings.proxy_peers.as_slice().is_empty())
        {
            field.report(Diagnostic::warning(
                "QUIC from the peers in `acceptProxyProtocol` is refused, because it can't carry their header",
                "have the balancer keep the clients' own addresses for UDP",
            ));
        }
        let extra_alpn = spec.extra_alpn.items().filter_map(read_alpn_id).collect();
        let non_tls = spec.non_tls.map().and_then(|map| read_non_tls(map, &settings));
        Some(Self {
            metadata,
            exposure,
            settings,
            listen_places,
            extra_alpn,
            http_listen,
            non_tls,
            rate_mistake,
        })
    }
}

/// `--listen` may be systemd's sockets, of which one may be meant for plain HTTP.
fn for_tls(listen: &[ListenAddr], http: &[Placed<ListenAddr>]) -> impl Iterator<Item = ListenAddr> {
    let is_http = |addr: &ListenAddr| http.iter().any(|http| http.value == *addr);
    let has_other = !listen.iter().all(is_http);
    listen.iter().copied().filter(move |addr| !has_other || !is_http(addr))
}

/// Any mistake in it leaves all of it out, since what is left might lead elsewhere than was meant.
fn read_non_tls(map: Map<'_>, ingress: &model::Ingress) -> Option<NonTls> {
    let hello_timeout = ingress.hello_timeout;
    let fields = NonTlsFields::read(map);
    let (deployment, port, after_silence) =
        (fields.deployment.placed(), fields.port.placed(), fields.after_silence.value());
    if NON_TLS.unknown_fields(map).next().is_some() || port.is_some() != fields.port.field().is_some() {
        return None;
    }
    if let Some(field) = fields.after_silence.field().filter(|_| after_silence > Some(hello_timeout)) {
        field.report(Diagnostic::warning(
            "an `afterSilence` beyond `helloTimeout` counts as `helloTimeout`",
            "write a shorter time, or raise `helloTimeout`",
        ));
    }
    let port = port.map(|Placed { value, place }| Placed { value: value as u16, place });
    let destination = Destination { deployment: deployment?, port, weight: 100, role: Role::Primary };
    let id =
        ObjectId::new(Kind::NonTls, ingress.id.scope().clone(), &format!("{}:nonTls", ingress.id.name()));
    Some(NonTls { id, destination, after_silence: after_silence.map(|silence| silence.min(hello_timeout)) })
}

fn read_listen(field: Field<'_>) -> Option<ListenAddr> {
    if let Value::Integer(port) = field.value() {
        field.error(
            format!("`{port}` is a port, not an address"),
            format!("write \":{port}\" for every address, or \"127.0.0.1:{port}\""),
        );
        return None;
    }
    field.parse("an address to listen on", str::parse)
}

fn read_alpn_id(field: Field<'_>) -> Option<String> {
    let text = field.text()?;
    match text.trim() {
        id if (1..=255).contains(&id.len()) => Some(id.to_owned()),
        _ => field.invalid("an ALPN id", "an id has from 1 to 255 bytes"),
    }
}

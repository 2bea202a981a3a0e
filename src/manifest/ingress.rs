//! The `PublicIngress` and `PrivateIngress` manifests, which are listeners.

use std::net::IpAddr;

use ipnet::IpNet;

use super::field::{Field, Map};
use super::limits::MAX_EXTRA_ALPN;
pub use super::metadata::Exposure;
use super::metadata::{ENVELOPE, Metadata};
use super::platform::{self, PLATFORM_FIELDS};
use super::shape::Length::{Any, AtMost, NonEmpty};
use super::shape::{Boolean, Choice, Duration, Integer, List, Object, PositiveDuration, Text};
use super::table::{Table, fields};
use super::yaml::{Place, Value};
use crate::manifest::diagnostic::Diagnostic;
use crate::model::address::ListenAddr;
use crate::model::{self, Networks, OnNoMatch};

const LISTEN_HELP: &str = "list an address such as \":8443\", or remove `listen` to use `--listen`";
const ALLOW_HELP: &str = "an empty list would admit nobody; list a network, or remove `allow`";

fields! {
    pub static MANIFEST = Table::new("ingressManifest", PLATFORM_FIELDS).including(&[&ENVELOPE]);
    struct ManifestFields {
        spec "spec": Object(&SPEC),
    }
}

fields! {
    static SPEC = Table::new("ingress", PLATFORM_FIELDS);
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
        /// Client IPs or CIDRs to admit.
        allow "allow": List(&Text, NonEmpty(ALLOW_HELP)).not_null().synonyms(&[
            "allowlist", "whitelist", "ipAllowList", "ipWhiteList", "sourceRange", "sourceRanges",
            "loadBalancerSourceRanges", "whitelistSourceRange", "allowlistSourceRange", "allowedIPs", "allowIPs",
            "allowedCIDRs", "allowedNetworks", "allowedSources", "allowFrom", "cidrs", "acl"
        ]),
        /// Client IPs or CIDRs to refuse; wins over allow.
        deny "deny": List(&Text, Any).synonyms(&[
            "denylist", "blacklist", "blocklist", "block", "denied", "ipDenyList", "denylistSourceRange",
            "deniedIPs", "denyIPs", "blockedIPs", "denyFrom"
        ]),
        /// Peers that must send a PROXY header.
        proxy_peers "acceptProxyProtocol": List(&Text, Any).synonyms(&[
            "proxyProtocol", "acceptProxy", "useProxyProtocol", "trustedIPs", "trustedProxies", "setRealIPFrom"
        ]),
        /// Default: what the file limit allows.
        max_connections "maxConnections": Integer(1, u32::MAX)
            .synonyms(&["maxconn", "maxConns", "connectionLimit", "maxClients"]),
        /// An IPv6 client is its /64.
        max_connections_per_client "maxConnectionsPerClient": Integer(1, u32::MAX)
            .synonyms(&["limitConn", "limitConnections", "maxConnectionsPerIP", "inFlightConn"]),
        /// Also takes PostgreSQL's SSLRequest.
        postgres "postgres": Boolean,
    }
}

pub struct Ingress {
    pub metadata: Metadata,
    pub exposure: Exposure,
    pub settings: model::Ingress,
    /// Where each address is written; the manifest's name for those of `--listen`.
    pub listen_places: Vec<Place>,
    pub extra_alpn: Vec<String>,
}

impl Ingress {
    pub fn read(
        manifest: Map<'_>,
        metadata: Option<Metadata>,
        exposure: Exposure,
        default_listen: &[ListenAddr],
    ) -> Option<Self> {
        let spec = SpecFields::read(platform::spec(manifest, &ManifestFields::read(manifest).spec));
        let metadata = metadata?;
        let (listen, listen_places) = match spec.listen.field() {
            Some(_) => {
                spec.listen.items().filter_map(|item| Some((read_listen(item)?, item.place()))).unzip()
            }
            None => default_listen.iter().map(|addr| (*addr, metadata.name.place.clone())).unzip(),
        };
        let allow = match spec.allow.field() {
            Some(_) => Some(read_networks(spec.allow.items())),
            None => (exposure == Exposure::Private).then(Networks::private),
        };
        let defaults = model::Ingress::public(metadata.id.clone(), listen);
        let settings = model::Ingress {
            hello_timeout: spec.hello_timeout.value().unwrap_or(defaults.hello_timeout),
            idle_timeout: spec.idle_timeout.value().unwrap_or(defaults.idle_timeout),
            on_no_match: spec.on_no_match.value().unwrap_or(defaults.on_no_match),
            allow,
            deny: read_networks(spec.deny.items()),
            proxy_peers: read_networks(spec.proxy_peers.items()),
            max_connections: spec.max_connections.value().map(|limit| limit as usize),
            max_connections_per_client: spec.max_connections_per_client.value().map(|limit| limit as usize),
            postgres: spec.postgres.value().unwrap_or(defaults.postgres),
            ..defaults
        };
        let extra_alpn = spec.extra_alpn.items().filter_map(read_alpn_id).collect();
        Some(Self { metadata, exposure, settings, listen_places, extra_alpn })
    }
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

fn read_networks<'a>(items: impl Iterator<Item = Field<'a>>) -> Networks {
    let read = |item: Field<'_>| {
        let text = item.text()?;
        let Ok(network) =
            text.trim().parse::<IpNet>().or_else(|_| text.trim().parse::<IpAddr>().map(IpNet::from))
        else {
            let help = "write it as in `192.0.2.7`, `10.0.0.0/8` or `\"2001:db8::/32\"`";
            return item.invalid("an IP address or a CIDR", help);
        };
        if network != network.trunc() {
            let message = format!("`{network}` means all of `{}`", network.trunc());
            item.report(Diagnostic::warning(
                message,
                format!("write that, or `{}` for the one address", network.addr()),
            ));
        }
        // Clients are unmapped before they are judged, so a mapped network has to be too.
        match (network.addr().to_canonical(), network.prefix_len().checked_sub(96)) {
            (ip @ IpAddr::V4(_), Some(prefix)) => IpNet::new(ip, prefix).ok(),
            _ => Some(network),
        }
    };
    Networks::new(items.filter_map(read).collect())
}

fn read_alpn_id(field: Field<'_>) -> Option<String> {
    let text = field.text()?;
    match text.trim() {
        id if (1..=255).contains(&id.len()) => Some(id.to_owned()),
        _ => field.invalid("an ALPN id", "an id has from 1 to 255 bytes"),
    }
}

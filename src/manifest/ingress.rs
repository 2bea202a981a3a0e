//! The `PublicIngress` and `PrivateIngress` manifests, which are listeners.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;

use super::field::{Field, Map};
use super::limits::MAX_EXTRA_ALPN;
use super::metadata::Metadata;
use super::yaml::{Place, Value};
use crate::manifest::diagnostic::Diagnostic;
use crate::model::address::ListenAddr;
use crate::model::{self, Networks, OnNoMatch};

pub const FIELDS: &[&str] = &[
    "listen",
    "helloTimeout",
    "idleTimeout",
    "extraAlpn",
    "onNoMatch",
    "allow",
    "deny",
    "acceptProxyProtocol",
    "maxConnections",
    "maxConnectionsPerClient",
    "postgres",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exposure {
    Public,
    Private,
}

impl fmt::Display for Exposure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Public => "PublicIngress",
            Self::Private => "PrivateIngress",
        })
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
        metadata: Metadata,
        exposure: Exposure,
        spec: Option<Map<'_>>,
        default_listen: &[ListenAddr],
    ) -> Self {
        let get = |key| spec.and_then(|spec| spec.get(key));
        let (listen, listen_places) = match spec.and_then(|spec| spec.written("listen")) {
            Some(field) => field
                .non_empty_items("list an address such as \":8443\", or remove `listen` to use `--listen`")
                .filter_map(|item| Some((read_listen(item)?, item.place())))
                .unzip(),
            None => default_listen.iter().map(|addr| (*addr, metadata.name.place.clone())).unzip(),
        };
        let private = exposure == Exposure::Private;
        let defaults = model::Ingress::public(metadata.id.clone(), listen);
        let on_no_match = [("alert", OnNoMatch::Alert), ("close", OnNoMatch::Close)];
        let allow = spec.and_then(|spec| spec.written("allow"));
        let allow = allow.map(|field| {
            field.non_empty_items("an empty list would admit nobody; list a network, or remove `allow`")
        });
        let networks = |key| read_networks(get(key).into_iter().flat_map(Field::items));
        let limit = |key| get(key).and_then(|field| field.integer(1..=u32::MAX)).map(|limit| limit as usize);
        let settings = model::Ingress {
            hello_timeout: get("helloTimeout")
                .and_then(Field::positive_duration)
                .unwrap_or(defaults.hello_timeout),
            idle_timeout: get("idleTimeout").and_then(Field::duration).unwrap_or(defaults.idle_timeout),
            on_no_match: get("onNoMatch")
                .and_then(|field| field.one_of(&on_no_match))
                .unwrap_or(defaults.on_no_match),
            allow: allow.map(read_networks).or_else(|| private.then(Networks::private)),
            deny: networks("deny"),
            proxy_peers: networks("acceptProxyProtocol"),
            max_connections: limit("maxConnections"),
            max_connections_per_client: limit("maxConnectionsPerClient"),
            postgres: get("postgres").and_then(Field::boolean).unwrap_or(defaults.postgres),
            ..defaults
        };
        let extra_alpn = get("extraAlpn").map(read_extra_alpn).unwrap_or_default();
        Self { metadata, exposure, settings, listen_places, extra_alpn }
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
        let network = item.parse("an IP address or a CIDR", |text| {
            let network = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
            network.map_err(|_| "write it as in `192.0.2.7`, `10.0.0.0/8` or `\"2001:db8::/32\"`")
        })?;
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

fn read_extra_alpn(field: Field<'_>) -> Vec<String> {
    if let Some(item) = field.items().nth(MAX_EXTRA_ALPN) {
        let message = format!("`extraAlpn` has more than the limit of {MAX_EXTRA_ALPN} ids");
        item.error(message, "list only those that routes match");
    }
    field.items().take(MAX_EXTRA_ALPN).filter_map(read_alpn_id).collect()
}

fn read_alpn_id(field: Field<'_>) -> Option<String> {
    field.parse("an ALPN id", |id| match id.len() {
        1..=255 => Ok(id.to_owned()),
        _ => Err("an id has from 1 to 255 bytes"),
    })
}

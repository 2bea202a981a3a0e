//! The five guards, which stand on an ingress, in a rule's action and in `nonTls`.

use ipnet::IpNet;

use super::field::{Field, Map};
use super::shape::Length::{Any, NonEmpty};
use super::shape::{Integer, List, Rate, Text};
use super::table::{FieldSlot, FieldTable, fields};
use crate::model::{ClientSet, Guards, Networks, parse_network};

const ALLOW_HELP: &str = "an empty list would admit nobody; list a network, or remove `allow`";
const DENY_ALL_HELP: &str = "remove `deny`: `allow` already refuses every client that it doesn't list";

fields! {
    pub static GUARDS = FieldTable::new("guards");
    struct GuardFields {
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
        /// Open at once. A rule's limit is held against all of its route's connections.
        max_connections "maxConnections": Integer(1, u32::MAX)
            .synonyms(&["maxconn", "maxConns", "connectionLimit", "maxClients"]),
        /// Open at once from one client. An IPv6 client is its /64.
        max_connections_per_client "maxConnectionsPerClient": Integer(1, u32::MAX)
            .synonyms(&["limitConn", "limitConnections", "maxConnectionsPerIP", "inFlightConn"]),
        /// New connections a second from one client, with a burst of one second's worth. A file may also have a count over a duration, as in 400/10s.
        max_rate_per_client "maxRatePerClient": Rate
            .synonyms(&["rate", "rateLimit", "limitReq", "limitRps", "maxRate", "maxConnRate", "connectionRate"]),
    }
}

pub fn read(map: Map<'_>) -> Guards {
    let fields = GuardFields::read(map);
    // A misnamed guard refuses the load. Reading it lets that refusal say which name is still open.
    let networks = |slot: &FieldSlot<'_, List>| match slot.field() {
        Some(field)
            if field.as_str() == Some("all") && field.key == "deny" && fields.allow.field().is_some() =>
        {
            field.invalid("a network", DENY_ALL_HELP)
        }
        Some(_) => Some(read_networks(slot.items())),
        None => map
            .fields()
            .find(|field| field.key != slot.key.name && GUARDS.is_meant_by(&slot.key, field.key))
            .map(|field| Networks::new(networks_in(field))),
    };
    let guards = Guards {
        allow: networks(&fields.allow),
        deny: networks(&fields.deny).unwrap_or_default(),
        max_connections: fields.max_connections.value().map(|limit| limit as usize),
        max_connections_per_client: fields.max_connections_per_client.value().map(|limit| limit as usize),
        max_rate_per_client: fields.max_rate_per_client.value(),
    };
    let has_allowed = || guards.allow.as_ref().is_some_and(|allow| !ClientSet::of(allow).is_empty());
    if let Some(deny) = fields.deny.field()
        && has_allowed()
        && ClientSet::admitted_by([&guards]).is_empty()
    {
        deny.at_key()
            .warn("`deny` wins over `allow` and covers all of it, so no client is served", DENY_ALL_HELP);
    }
    guards
}

pub fn read_networks<'a>(items: impl Iterator<Item = Field<'a>>) -> Networks {
    // A network with host bits is an error. It is kept, so that the refusal can say which name is still open.
    let read =
        |item: Field<'_>| item.parse("a network", parse_network).or_else(|| item.as_str()?.parse().ok());
    Networks::new(items.filter_map(read).collect())
}

/// The items of a field that are networks. Nothing is reported.
pub fn networks_in(field: Field<'_>) -> Vec<IpNet> {
    let texts = field.items().filter_map(Field::as_str).flat_map(|text| text.split([',', ' ']));
    texts.filter_map(|text| text.parse().ok().or_else(|| parse_network(text).ok())).collect()
}

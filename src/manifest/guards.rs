//! The five guards, which stand on an ingress and in a rule's action.

use std::net::IpAddr;

use ipnet::IpNet;

use super::field::{Field, Map};
use super::shape::Length::{Any, NonEmpty};
use super::shape::{Integer, List, Text};
use super::table::{Table, Unknown, fields};
use crate::manifest::diagnostic::Diagnostic;
use crate::model::{Guards, Networks};

const ALLOW_HELP: &str = "an empty list would admit nobody; list a network, or remove `allow`";

/// The one guard that the first release's ingresses lacked, and so is declared by each table that includes the others.
pub const RATE_SYNONYMS: &[&str] =
    &["rate", "rateLimit", "limitReq", "limitRps", "maxRate", "maxConnRate", "connectionRate"];

fields! {
    pub static GUARDS = Table::new("guards", Unknown::Free);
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
    }
}

pub fn read(map: Map<'_>, max_rate_per_client: Option<u32>) -> Guards {
    let fields = GuardFields::read(map);
    Guards {
        allow: fields.allow.field().map(|_| read_networks(fields.allow.items())),
        deny: read_networks(fields.deny.items()),
        max_connections: fields.max_connections.value().map(|limit| limit as usize),
        max_connections_per_client: fields.max_connections_per_client.value().map(|limit| limit as usize),
        max_rate_per_client,
    }
}

pub fn read_networks<'a>(items: impl Iterator<Item = Field<'a>>) -> Networks {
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

//! The rules that an ingress has itself: the entries of `nonTls`, and `forward`.

use std::sync::Arc;
use std::time::Duration;

use super::action::{DESTINATIONS, DestinationSpec, HANDLING, WrittenAction};
use super::field::{Field, Map};
use super::guards::{GUARDS, read_networks};
use super::shape::Length::NonEmpty;
use super::shape::{List, Name, OneOf, Port, PositiveDuration, Text};
use super::table::{FieldTable, fields};
use super::yaml::Place;
use crate::model::{ClientSet, KnownProtocol, OtherMatch, Signature};
use crate::protocol::OtherProtocol;

const TARGET_HELP: &str = "name the DeploymentConfig that takes the connections";
const CLIENT_HELP: &str = "list a network, or remove `client` to take every client";
const TARGET_KEYS: &[&str] = &["deploymentConfig", "destinations", "refuse"];
const PROTOCOLS: [(&str, KnownProtocol); 5] = [
    ("ssh", KnownProtocol::Ssh),
    ("http", KnownProtocol::Http),
    ("openvpn", KnownProtocol::OpenVpn),
    ("socks5", KnownProtocol::Socks5),
    ("rdp", KnownProtocol::Rdp),
];

pub static FORWARD: FieldTable = FieldTable {
    includes: &[&GUARDS, &DESTINATIONS, &HANDLING, &SOLE_DESTINATION],
    needs_one_of: TARGET_KEYS,
    ..FieldTable::new("forward")
};

fields! {
    pub static NON_TLS = FieldTable {
        includes: &[&GUARDS, &DESTINATIONS, &HANDLING, &SOLE_DESTINATION],
        needs_one_of: TARGET_KEYS,
        ..FieldTable::new("nonTls")
    };
    struct NonTlsFields {
        /// Takes the clients of this protocol. Default: all that no earlier entry takes.
        protocol "protocol": OneOf<KnownProtocol>(&PROTOCOLS).not_null(),
        /// Takes the clients whose first bytes are this text, or hex: and these bytes.
        starts_with "startsWith": Text.not_null().synonyms(&["prefix", "payload", "banner", "regexPatterns"]),
        /// Also takes clients that say nothing for this long.
        after_silence "afterSilence": PositiveDuration,
        /// Holds for these client IPs or CIDRs. Other clients go on to the next entry.
        client "client": List(&Text, NonEmpty(CLIENT_HELP)).not_null()
            .synonyms(&["src", "source", "from", "clientIP", "remoteAddr", "remoteIP", "geo"]),
    }

    static SOLE_DESTINATION = FieldTable::new("soleDestination");
    struct SoleDestinationFields {
        /// The backend's name, in place of destinations.
        deployment "deploymentConfig": Name.not_null(),
        /// Dials the backend's hosts at this port.
        port "port": Port,
    }
}

pub struct OwnRule {
    pub place: Place,
    /// `None` for `forward`.
    pub opening: Option<Arc<OtherMatch>>,
    pub action: WrittenAction,
}

impl OwnRule {
    pub fn read_forward(map: Map<'_>) -> Self {
        let fields = SoleDestinationFields::read(map);
        let mut action = WrittenAction::read(map);
        action.refuse_beside(map, &["deploymentConfig", "port"]);
        if map.written("destinations").is_some() {
            for field in fields.deployment.written().into_iter().chain(fields.port.written()) {
                let message = format!("`{}` can't stand beside `destinations`", field.key);
                field.at_key().error(message, "write it in an item of `destinations`");
            }
            action = action.with_destinations(map, TARGET_HELP);
        } else if !action.spec.refuse && fields.deployment.require(TARGET_HELP).is_some() {
            let name = fields.deployment.placed();
            action.destinations.extend(name.map(|name| DestinationSpec::new(name, fields.port.placed())));
        }
        Self { place: fields.deployment.field().unwrap_or(map.field).place(), opening: None, action }
    }

    pub fn read_non_tls(field: Field<'_>, hello_timeout: Duration) -> Option<Self> {
        let map = field.map()?;
        let rule = Self::read_forward(map);
        let fields = NonTlsFields::read(map);
        let after_silence = fields.after_silence.value();
        if let Some(field) = fields.after_silence.field().filter(|_| after_silence > Some(hello_timeout)) {
            field.warn(
                "an `afterSilence` beyond `helloTimeout` counts as `helloTimeout`",
                "write a shorter time, or raise `helloTimeout`",
            );
        }
        let clients = fields.client.field().map(|_| read_networks(fields.client.items()).into());
        let signature = match (fields.protocol.field(), fields.starts_with.field()) {
            (Some(_), Some(second)) => {
                let message = "an entry has `protocol` or `startsWith`, and not both";
                return second.at_key().refuse(message, "give each an entry of its own");
            }
            (Some(_), None) => Signature::Protocol(fields.protocol.value()?),
            (None, Some(field)) => read_prefix(field)?,
            (None, None) => Signature::Rest,
        };
        let after_silence = after_silence.map(|silence| silence.min(hello_timeout));
        Some(Self { opening: Some(OtherMatch { signature, after_silence, clients }.into()), ..rule })
    }
}

/// Silence goes to the entry that waits least, wherever it stands. So a client that one entry refuses could reach a later
/// one by saying nothing.
pub fn report_refusals_that_silence_evades(non_tls: Field<'_>, rules: &[OwnRule]) {
    for (at, refusal) in rules.iter().enumerate().filter(|(_, rule)| rule.action.spec.refuse) {
        let Some(own) = &refusal.opening else { continue };
        let Some(refused) = own.clients.as_deref().map(ClientSet::allowed_by) else { continue };
        let is_evasion = |later: &Arc<OtherMatch>| {
            let has_refused = |named| !ClientSet::allowed_by(named).intersection(&refused).is_empty();
            own.signature.covers(&later.signature)
                && !own.keeps_its_clients_from(later)
                && later.clients.as_deref().is_none_or(has_refused)
        };
        let mut serving = rules.iter().enumerate().skip(at + 1).filter(|(_, rule)| !rule.action.spec.refuse);
        if let Some((later, _)) = serving.find(|(_, rule)| rule.opening.as_ref().is_some_and(is_evasion)) {
            non_tls.error(
                format!("a client that entry {at} of `nonTls` refuses can still reach entry {later}, by saying nothing"),
                format!("give entry {at} the same `afterSilence`"),
            );
        }
    }
}

/// Spaces at either end count, as in `"GET "`.
fn read_prefix(field: Field<'_>) -> Option<Signature> {
    // YAML has read `0x16` and `010` as numbers by now, and their spelling is lost.
    let Some(text) = field.as_str() else {
        return field.mismatch("text", "quote it, or write `hex:` and its bytes");
    };
    let signature = match text.parse() {
        Ok(prefix) => Signature::StartsWith(prefix),
        Err(help) => return field.invalid("the start of a connection", help),
    };
    if signature.prefix().is_some_and(OtherProtocol::is_ruled_out) {
        let message =
            "a connection that starts so is taken for TLS or a PROXY header, and never goes to `nonTls`";
        return field
            .refuse(message, "route TLS with a TlsRoute, and take PROXY headers with `acceptProxyProtocol`");
    }
    Some(signature)
}

//! The `TlsRoute` manifest.

use std::collections::HashSet;
use std::sync::Arc;

use super::field::{Field, Map, Placed};
use super::guards::{self, GUARDS};
use super::metadata::Metadata;
use super::shape::Length::NonEmpty;
use super::shape::{Boolean, Duration, Integer, List, Name, Object, Port, Text};
use super::table::{FieldSlot, FieldTable, fields};
use super::yaml::Place;
use crate::model::{ActionSpec, Match, NamePattern, Role};

const DEFAULT_WEIGHT: u32 = 100;

const RULES_HELP: &str = "a route needs at least one rule, with `matches` and an `action`";
const MATCHES_HELP: &str = "add a match; to take every connection, write `matches: [{sniHost: [\"*\"]}]`";
const ACTION_HELP: &str = "add a destination, as in `action: {destinations: [{deploymentConfig: shop}]}`";
const CONDITION_HELP: &str = "list at least one value, or remove the condition";

fields! {
    pub static SPEC = FieldTable { ignores: &["target"], ..FieldTable::new("tlsRoute") };
    struct TlsRouteFields {
        /// Free text, which the page shows.
        description "description": Text,
        /// The first rule that holds wins.
        rules "rules": List(&Object(&RULE), NonEmpty(RULES_HELP)).required(RULES_HELP),
    }

    static RULE = FieldTable::new("rule");
    struct RuleFields {
        /// The rule holds if any match does.
        matches "matches": List(&Object(&MATCH), NonEmpty(MATCHES_HELP)).required(MATCHES_HELP),
        action "action": Object(&ACTION).required(ACTION_HELP),
    }

    pub static MATCH = FieldTable { non_empty: true, ..FieldTable::new("match") };
    struct MatchFields {
        /// Names, "*.example.com" or "*".
        sni_host "sniHost": List(&Text, NonEmpty(CONDITION_HELP)).not_null()
            .synonyms(&["sni", "sniHosts", "hostSNI", "hosts", "hostnames", "serverNames"]),
        /// Takes hellos without a name.
        no_sni "noSni": Boolean.not_null(),
        /// Holds if the client offers any of these, such as h2 or http/1.1.
        alpn "alpn": List(&Text, NonEmpty(CONDITION_HELP)).not_null(),
    }

    pub static ACTION = FieldTable { includes: &[&GUARDS], ..FieldTable::new("action") };
    struct ActionFields {
        /// One is drawn by weight.
        destinations "destinations": List(&Object(&DESTINATION), NonEmpty(ACTION_HELP)).required(ACTION_HELP),
        /// Resets a connection that moves no byte for this long; 0s is never.
        idle_timeout "idleTimeout": Duration,
        /// Passes plain HTTP for the rule's names to its destinations at this port.
        http_port "httpPort": Port,
    }

    static DESTINATION = FieldTable::new("destination");
    struct DestinationFields {
        /// The backend's name.
        deployment "deploymentConfig": Name.required("name the DeploymentConfig that takes the connections"),
        /// Dials the backend's hosts at this port.
        port "port": Integer(0, 65535),
        /// Its share is its weight over the sum. 0 means 100.
        weight "weight": Integer(0, 100),
        /// It gets no new connection, and its open ones go on.
        drain "drain": Boolean.not_null().synonyms(&["down", "disabled", "draining"]),
        /// It gets connections only while no other destination has an endpoint that works.
        standby "standby": Boolean.not_null().synonyms(&["backup", "failover", "fallback"]),
    }
}

pub struct TlsRouteManifest {
    pub metadata: Metadata,
    pub description: Option<Arc<str>>,
    pub rules: Vec<RuleSpec>,
}

pub struct RuleSpec {
    pub place: Place,
    pub matches: Vec<MatchSpec>,
    /// The matches without their places. Every table shares these, so that a reload copies no names.
    pub lowered: Arc<[Match]>,
    pub destinations: Vec<DestinationSpec>,
    pub action: ActionSpec,
    /// Where `httpPort` is written.
    pub http_place: Option<Place>,
}

impl RuleSpec {
    pub fn new(place: Place, matches: Vec<MatchSpec>, destinations: Vec<DestinationSpec>) -> Self {
        let lower = |MatchSpec { names, alpn }: &MatchSpec| Match {
            names: names.iter().map(|name| name.value.clone()).collect(),
            alpn: alpn.iter().map(|id| id.value.clone()).collect(),
        };
        let lowered = matches.iter().map(lower).collect();
        Self { place, matches, lowered, destinations, action: ActionSpec::default(), http_place: None }
    }
}

pub struct MatchSpec {
    pub names: Vec<Placed<NamePattern>>,
    pub alpn: Vec<Placed<Arc<str>>>,
}

pub struct DestinationSpec {
    pub deployment: Placed<String>,
    pub port: Option<Placed<u16>>,
    pub weight: u32,
    /// Where its weight is written as 0, which means 100, although it isn't drained.
    pub zero_weight: Option<Place>,
    pub role: Role,
}

impl DestinationSpec {
    pub fn new(deployment: Placed<String>, port: Option<Placed<u16>>) -> Self {
        Self { deployment, port, weight: DEFAULT_WEIGHT, zero_weight: None, role: Role::Primary }
    }
}

impl TlsRouteManifest {
    /// A route with errors keeps the rules that can be read, so that their references are checked too.
    pub fn read(spec: Option<Map<'_>>, metadata: Option<Metadata>) -> Option<Self> {
        let spec = spec.map(TlsRouteFields::read);
        // What isn't text is no error, and isn't shown.
        let description = spec.as_ref().and_then(|spec| spec.description.field()?.as_str()).map(Arc::from);
        let rules = spec.into_iter().flat_map(|spec| spec.rules.items()).filter_map(read_rule).collect();
        Some(Self { metadata: metadata?, description, rules })
    }
}

fn read_rule(field: Field<'_>) -> Option<RuleSpec> {
    let rule = field.map()?;
    let fields = RuleFields::read(rule);
    let matches = fields.matches.items().filter_map(read_match).collect();
    let Some(map) = fields.action.map() else {
        return Some(RuleSpec::new(field.place(), matches, Vec::new()));
    };

    let action = ActionFields::read(map);
    let destinations: Vec<_> = action.destinations.items().filter_map(read_destination).collect();
    if !destinations.is_empty() && destinations.iter().all(|to| to.role == Role::Drained) {
        map.field.at_key().warn(
            "every destination of this rule is drained, so its new connections are refused",
            "add a destination, or take `drain` off one",
        );
    }
    let mut spec = read_action(map);
    // A guard beside `action` refuses the load. Reading it lets that refusal say which name is still open.
    spec.guards = spec.guards.or_else(|| guards::read(rule).shared());
    Some(RuleSpec {
        action: spec,
        http_place: action.http_port.field().map(Field::place),
        ..RuleSpec::new(field.place(), matches, destinations)
    })
}

/// Every field but `destinations`.
pub fn read_action(map: Map<'_>) -> ActionSpec {
    let fields = ActionFields::read(map);
    ActionSpec {
        guards: guards::read(map).shared(),
        idle_timeout: fields.idle_timeout.value(),
        http_port: fields.http_port.value(),
    }
}

/// A match with any fault gives `None`: what is left of it would be wider, and clash with others.
fn read_match(field: Field<'_>) -> Option<MatchSpec> {
    let map = field.map()?;
    let fields = MatchFields::read(map);
    let hosts = condition(&fields.sni_host, |item| item.parse("a host name", NamePattern::parse));
    let alpn = condition(&fields.alpn, |item| item.name().map(Arc::from));
    let no_sni = match fields.no_sni.field() {
        Some(flag) => fields.no_sni.value()?.then_some(flag),
        None => None,
    };
    let (hosts, mut alpn) = hosts.zip(alpn).filter(|_| MATCH.unknown_fields(map).next().is_none())?;
    let mut seen = HashSet::new();
    alpn.retain(|id| seen.insert(Arc::clone(&id.value)));
    let names = match no_sni {
        Some(flag) if !hosts.is_empty() => {
            return flag.refuse("`noSni` and `sniHost` can never both hold", "give each a match of its own");
        }
        Some(flag) => vec![flag.placed(NamePattern::NoSni)],
        None if !hosts.is_empty() => hosts,
        None if !alpn.is_empty() => vec![field.placed(NamePattern::Any)],
        None => {
            let help = "add `sniHost`, `alpn` or `noSni`; to take everything, write `sniHost: [\"*\"]`";
            return field.refuse("this match has no condition", help);
        }
    };
    Some(MatchSpec { names, alpn })
}

/// The values of a condition: none where it isn't written, and `None` where it is wrong.
fn condition<T>(slot: &FieldSlot<'_, List>, read: impl Fn(Field<'_>) -> Option<T>) -> Option<Vec<Placed<T>>> {
    let Some(field) = slot.field() else { return Some(Vec::new()) };
    let values: Vec<_> = slot.items().filter_map(|item| item.read_placed(&read)).collect();
    (!values.is_empty() && values.len() == field.items().count()).then_some(values)
}

fn read_destination(field: Field<'_>) -> Option<DestinationSpec> {
    let fields = DestinationFields::read(field.map()?);
    let port = fields.port.field().zip(fields.port.value()).map(|(field, port)| field.placed(port as u16));
    let weight = fields.weight.value();
    let role = match (fields.drain.value(), fields.standby.value()) {
        (Some(true), _) => Role::Drained,
        (_, Some(true)) => Role::Standby,
        _ => Role::Primary,
    };
    let zero_weight = fields.weight.field().filter(|_| weight == Some(0) && role != Role::Drained);
    if let Some(field) = zero_weight {
        field.warn(
            "a weight of 0 means 100, not \"no traffic\"",
            "to send it no new connection, write `drain: true` or remove the destination; otherwise write 100",
        );
    }
    Some(DestinationSpec {
        zero_weight: zero_weight.map(Field::place),
        deployment: fields.deployment.placed()?,
        port: port.filter(|port| port.value != 0),
        weight: weight.filter(|weight| *weight != 0).unwrap_or(DEFAULT_WEIGHT),
        role,
    })
}

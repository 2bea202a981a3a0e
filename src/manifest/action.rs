//! An action: what a rule, an entry of `nonTls` or of a HostMap, or a `forward` does with a connection.

use std::sync::Arc;

use smallvec::SmallVec;
use smol_str::SmolStr;

use super::deployment::PROXY_VERSIONS;
use super::field::{Field, Map, Placed};
use super::guards::{self, GUARDS};
use super::shape::Length::NonEmpty;
use super::shape::{Boolean, Duration, Integer, List, Name, Object, OneOf, Port, Text};
use super::table::{FieldTable, fields};
use super::yaml::Place;
use crate::model::{ActionSpec, HttpSettings, ProxyVersion, Role};
use crate::protocol::http::is_plain_path;

const DEFAULT_WEIGHT: u32 = 100;

pub const ACTION_HELP: &str = "add a destination, as in `action: {destinations: [{deploymentConfig: shop}]}`";
const PATHS_HELP: &str = "list a prefix, or remove `paths` to pass every request";

pub static ACTION: FieldTable = FieldTable {
    includes: &[&GUARDS, &DESTINATIONS, &HANDLING, &PLAIN_HTTP],
    needs_one_of: &["destinations", "refuse"],
    ..FieldTable::new("action")
};

fields! {
    pub static DESTINATIONS = FieldTable::new("destinations");
    struct DestinationsFields {
        /// One is drawn by weight.
        destinations "destinations": List(&Object(&DESTINATION), NonEmpty(ACTION_HELP)).not_null(),
    }

    pub static HANDLING = FieldTable::new("handling");
    struct HandlingFields {
        /// Denies every client, in place of destinations, so that no wider match takes them.
        refuse "refuse": Boolean.not_null().synonyms(&["reject", "drop", "blackhole"]),
        /// Resets a connection that moves no byte for this long; 0s is never.
        idle_timeout "idleTimeout": Duration,
    }

    pub static PLAIN_HTTP = FieldTable::new("plainHttp");
    struct PlainHttpFields {
        /// Passes plain HTTP for the rule's names to its destinations at this port.
        http_port "httpPort": Port,
        /// Where plain HTTP for the rule's names goes, and which of it.
        http "http": Object(&HTTP).not_null(),
    }

    static HTTP = FieldTable { includes: &[&DESTINATIONS], ..FieldTable::new("http") };
    struct HttpFields {
        /// Prefixes such as /.well-known/acme-challenge/. Other requests get the redirect.
        paths "paths": List(&Text, NonEmpty(PATHS_HELP)).not_null()
            .synonyms(&["prefix", "prefixes", "pathPrefix", "pathBeg", "location", "locations"]),
        /// Default: the backend's.
        proxy_protocol "proxyProtocol": OneOf<Option<ProxyVersion>>(&PROXY_VERSIONS),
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

/// An action whose destinations are still names.
pub struct WrittenAction {
    pub spec: Arc<ActionSpec>,
    pub destinations: DestinationSpecs,
    pub http: Option<Box<WrittenHttp>>,
}

impl Default for WrittenAction {
    fn default() -> Self {
        Self { spec: ActionSpec::default().shared(), destinations: SmallVec::new(), http: None }
    }
}

pub struct WrittenHttp {
    /// Where `httpPort` or `http` is written.
    pub place: Place,
    /// It is empty where `httpPort` says where the requests go.
    pub destinations: DestinationSpecs,
}

/// Most actions have one.
pub type DestinationSpecs = SmallVec<[DestinationSpec; 1]>;

pub struct DestinationSpec {
    pub deployment: Placed<SmolStr>,
    pub port: Option<Box<Placed<u16>>>,
    pub weight: u32,
    /// Where its weight is written as 0, which means 100, although it isn't drained.
    pub zero_weight: Option<Box<Place>>,
    pub role: Role,
}

impl DestinationSpec {
    pub fn new(deployment: Placed<String>, port: Option<Placed<u16>>) -> Self {
        let deployment = Placed { value: deployment.value.into(), place: deployment.place };
        Self {
            deployment,
            port: port.map(Box::new),
            weight: DEFAULT_WEIGHT,
            zero_weight: None,
            role: Role::Primary,
        }
    }
}

impl WrittenAction {
    /// The guards, `refuse` and `idleTimeout`, which every kind of action has.
    pub fn read(map: Map<'_>) -> Self {
        let fields = HandlingFields::read(map);
        let spec = ActionSpec {
            guards: guards::read(map).shared(),
            idle_timeout: fields.idle_timeout.value(),
            refuse: fields.refuse.value().unwrap_or(false),
            ..ActionSpec::default()
        };
        if let Some(allow) = map.written("allow").filter(|_| spec.refuse) {
            let help = "to keep a name for some clients, write `allow` with destinations; to refuse only some, write `client` in the match";
            allow.at_key().error("`refuse` denies every client, so `allow` can let none in", help);
        }
        Self { spec: spec.shared(), ..Self::default() }
    }

    /// Adds `destinations`, which it must have unless it refuses. `help` goes with the error if they are missing.
    pub fn with_destinations(mut self, map: Map<'_>, help: &str) -> Self {
        self.refuse_beside(map, &["destinations"]);
        if !self.spec.refuse && map.require("destinations", help).is_some() {
            self.destinations = read_destinations(map);
        }
        self
    }

    /// Adds `httpPort` and `http`.
    pub fn with_http(mut self, map: Map<'_>) -> Self {
        self.refuse_beside(map, &["httpPort", "http"]);
        let PlainHttpFields { http_port, http } = PlainHttpFields::read(map);
        let mut spec = ActionSpec { http_port: http_port.value(), ..ActionSpec::clone(&self.spec) };
        let mut destinations = SmallVec::new();
        if let Some(http) = http.map() {
            match (http_port.field(), http.written("destinations")) {
                (Some(_), Some(second)) => second.at_key().error(
                    "both `httpPort` and `http.destinations` say where plain HTTP goes",
                    "remove one of them",
                ),
                (None, None) => http.field.error(
                    "`http` doesn't say where plain HTTP goes",
                    "add `destinations` to it, or `httpPort: 80` beside it for the rule's own destinations",
                ),
                _ => destinations = read_destinations(http),
            }
            let fields = HttpFields::read(http);
            let paths = fields.paths.items().filter_map(read_path).collect();
            let proxy_protocol = fields.proxy_protocol.value();
            spec.http = Some(HttpSettings { paths, proxy_protocol, tls_ports: Vec::new() }.into());
        }
        self.spec = spec.shared();
        let written = http_port.field().or(http.field());
        self.http = written.map(|field| WrittenHttp { place: field.place(), destinations }.into());
        self
    }

    /// If it refuses, reports each of `keys` that `map` has.
    pub fn refuse_beside(&self, map: Map<'_>, keys: &[&str]) {
        for field in keys.iter().filter(|_| self.spec.refuse).filter_map(|key| map.written(key)) {
            let message = format!("`refuse` denies every client, so `{}` can't stand beside it", field.key);
            field.at_key().error(message, "remove one of them");
        }
    }

    /// Those for TLS, and then those for plain HTTP.
    pub fn all_destinations(&self) -> impl Iterator<Item = &DestinationSpec> {
        self.destinations.iter().chain(self.http.iter().flat_map(|http| &http.destinations))
    }

    /// Whether some of it keeps clients out, or limits them.
    pub fn has_guards(&self) -> bool {
        self.spec.guards.is_some() || self.spec.refuse
    }
}

fn read_destinations(map: Map<'_>) -> DestinationSpecs {
    let all: DestinationSpecs =
        DestinationsFields::read(map).destinations.items().filter_map(read_destination).collect();
    if !all.is_empty() && all.iter().all(|to| to.role == Role::Drained) {
        map.field.at_key().warn(
            "every destination of this rule is drained, so its new connections are refused",
            "add a destination, or take `drain` off one",
        );
    }
    all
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
        zero_weight: zero_weight.map(|field| field.place().into()),
        weight: weight.filter(|weight| *weight != 0).unwrap_or(DEFAULT_WEIGHT),
        role,
        ..DestinationSpec::new(fields.deployment.placed()?, port.filter(|port| port.value != 0))
    })
}

fn read_path(field: Field<'_>) -> Option<Box<str>> {
    let is_literal = |byte: u8| byte.is_ascii_graphic() && !b"?*".contains(&byte);
    match field.text()?.trim() {
        path if path.starts_with('/') && path.bytes().all(is_literal) && is_plain_path(path) => Some(path.into()),
        _ => field.invalid(
            "the start of a path",
            "write it as in `/.well-known/acme-challenge/`: in ASCII, and without `*`, a query, a dot segment, a backslash or an encoded dot or slash",
        ),
    }
}

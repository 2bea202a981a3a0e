//! The `HostMap` manifest. Each of its entries stands for a TlsRoute with one rule, and for a DeploymentConfig.

use std::sync::Arc;

use foldhash::HashMap;

use super::action::{DestinationSpec, HANDLING, PLAIN_HTTP, WrittenAction};
use super::deployment::{self, DeploymentConfig};
use super::field::{Field, Map, Placed};
use super::guards::GUARDS;
use super::metadata::{Metadata, PARENT};
use super::shape::{Keyed, Text};
use super::table::{FieldTable, fields};
use super::tls_route::{MatchSpec, RuleSpec, TlsRouteManifest, glob_help, looks_like_pattern};
use super::yaml::Value;
use crate::model::{Kind, NameError, NamePattern, ObjectId, Shown, fold};

const HOSTS_HELP: &str = "add a line for each name, as in `hosts: {shop.example.com: \"10.0.0.5:8443\"}`";
const ENDPOINTS_HELP: &str = "give the name an address, as in `10.0.0.5:8443`, or write `{refuse: true}`";

static ENTRY: FieldTable = FieldTable {
    includes: &[&deployment::SPEC, &GUARDS, &HANDLING, &PLAIN_HTTP],
    needs_one_of: &["endpoints", "refuse"],
    ..FieldTable::new("host")
};

fields! {
    pub static SPEC = FieldTable::new("hostMap");
    struct HostMapFields {
        /// Free text, which the page shows.
        description "description": Text,
        /// For each name or wildcard: its endpoints, or a map with the fields of an action and of a DeploymentConfig.
        hosts "hosts": Keyed(&ENTRY).required(HOSTS_HELP),
    }
}

/// What a name's line stands for. A name that is refused has no backend.
pub struct HostEntry {
    pub route: TlsRouteManifest,
    pub deployment: Option<DeploymentConfig>,
}

impl HostEntry {
    /// `metadata` is the route's. The backend has its name and its scope.
    pub fn new(
        metadata: Metadata,
        name: Placed<NamePattern>,
        mut action: WrittenAction,
        deployment: impl FnOnce(Metadata) -> DeploymentConfig,
    ) -> Self {
        let Metadata { id, place, .. } = &metadata;
        let backend = ObjectId::new(Kind::DeploymentConfig, id.scope().clone(), id.name());
        let deployment = (!action.spec.refuse).then(|| deployment(Metadata::new(backend, place.clone())));
        let destination = |_| DestinationSpec::new(place.hold(id.name().to_owned()), None);
        action.destinations = deployment.iter().map(destination).collect();
        let rules = [RuleSpec::new(name.place.clone(), vec![MatchSpec::of_name(name)], action)].into();
        Self { route: TlsRouteManifest { metadata, description: None, rules, host_map: None }, deployment }
    }
}

/// The entries that can be read.
pub fn read<'a>(spec: Map<'a>, metadata: &Arc<Metadata>) -> Vec<HostEntry> {
    let fields = HostMapFields::read(spec);
    let description = fields.description.field().and_then(Field::as_str).map(Arc::from);
    let mut spellings = HashMap::default();
    let read_entry = |field: Field<'a>| {
        let name = read_name(field)?;
        match spellings.insert(name.value.clone(), field.key) {
            // The very same key has been reported with the file's other duplicates.
            Some(key) if key == field.key => return None,
            Some(key) => {
                let message = format!("`{}` is in this map already, as `{}`", Shown(field.key), Shown(key));
                let help = "remove one of them; to split its traffic, list both addresses";
                return field.at_key().refuse(message, help);
            }
            None => {}
        }
        let label = format!("{}:{}", metadata.id.name(), name.value);
        let id = ObjectId::new(Kind::TlsRoute, metadata.id.scope().clone(), &label);
        let of_route = Metadata { id, place: name.place.clone(), parent: metadata.parent.clone() };
        let mut entry = match field.as_map() {
            Some(map) => {
                let action = WrittenAction::read(map).with_http(map);
                action.refuse_beside(map, &Vec::from_iter(deployment::SPEC.keys()));
                if !action.spec.refuse {
                    map.require("endpoints", ENDPOINTS_HELP)?;
                }
                HostEntry::new(of_route, name, action, |metadata| DeploymentConfig::read(map, metadata))
            }
            None if is_no_address(field) => {
                return field.at_key().refuse(format!("`{}` has no endpoint", name.value), ENDPOINTS_HELP);
            }
            None => HostEntry::new(of_route, name, WrittenAction::default(), |metadata| {
                DeploymentConfig::read_endpoints(field, metadata)
            }),
        };
        entry.route.description = description.clone().map(Box::new);
        entry.route.host_map = Some(metadata.clone());
        Some(entry)
    };
    fields.hosts.entries(HOSTS_HELP).filter_map(read_entry).collect()
}

/// `true` and `refuse` would pass for DNS names, and a port alone is no address either.
fn is_no_address(field: Field<'_>) -> bool {
    match field.value() {
        Value::Bool(_) | Value::Integer(_) => true,
        Value::Text(word) => ["refuse", "reject", "deny", "drop"].contains(&word.as_str()),
        _ => field.items().next().is_none(),
    }
}

fn read_name(field: Field<'_>) -> Option<Placed<NamePattern>> {
    let key = field.key.trim();
    let help = match NamePattern::parse(key) {
        Ok(_) if let Some(home) = home_of_field(key) => {
            format!(
                "the field belongs {home}, so check the indentation; for a host of this name, write `{key}.`"
            )
        }
        Ok(_) if ["default", "_"].contains(&key) => {
            format!("for every other name, write `\"*\"`; for a host of this name, write `{key}.`")
        }
        Ok(name) => return Some(field.at_key().placed(name)),
        Err(_) if looks_like_pattern(key) => "a pattern needs a TlsRoute with `sniRegex`".to_owned(),
        Err(NameError::PartialWildcard) => glob_help(key, " in a TlsRoute"),
        Err(NameError::Several) => "give each name a line of its own".to_owned(),
        Err(error) => error.to_string(),
    };
    field.at_key().refuse(format!("`{}` in `hosts` is not a host name", Shown(field.key)), help)
}

/// Where a key belongs that is one of our fields. Taken for a host, `allow: 10.0.0.5` would load and guard nothing.
fn home_of_field(key: &str) -> Option<&'static str> {
    let is_like_a_guard = |key| {
        let word = fold(key);
        GUARDS.meant_by(key).is_some()
            && (word.ends_with("list") || ["allow", "deny"].iter().any(|it| word.contains(it)))
    };
    match key {
        key if key.contains('.') => None,
        key if PARENT.keys().any(|parent| parent == key) => Some("under `metadata`"),
        key if ENTRY.keys().any(|own| own == key) || is_like_a_guard(key) => Some("under one name"),
        _ => None,
    }
}

//! The `HostMap` manifest. Each of its entries stands for a TlsRoute with one rule, and for a DeploymentConfig.

use foldhash::HashSet;

use super::action::{DestinationSpec, HANDLING, PLAIN_HTTP, WrittenAction};
use super::deployment::{self, DeploymentConfig};
use super::field::{Field, Map, Placed};
use super::guards::GUARDS;
use super::metadata::Metadata;
use super::shape::{Keyed, Text};
use super::table::{FieldTable, fields};
use super::tls_route::{MatchSpec, RuleSpec, TlsRouteManifest, glob_help};
use crate::model::{Kind, NameError, NamePattern, ObjectId, Shown};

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
        let Metadata { id, name: label, .. } = &metadata;
        let id = ObjectId::new(Kind::DeploymentConfig, id.scope().clone(), &label.value);
        let deployment =
            (!action.spec.refuse).then(|| deployment(Metadata { id, name: label.clone(), parent: None }));
        action.destinations = deployment.iter().map(|_| DestinationSpec::new(label.clone(), None)).collect();
        let rules = vec![RuleSpec::new(name.place.clone(), vec![MatchSpec::of_name(name)], action)];
        Self { route: TlsRouteManifest { metadata, description: None, rules }, deployment }
    }
}

/// The entries that can be read.
pub fn read(spec: Map<'_>, metadata: &Metadata) -> Vec<HostEntry> {
    let fields = HostMapFields::read(spec);
    let description = fields.description.field().and_then(Field::as_str).map(std::sync::Arc::from);
    let mut seen = HashSet::default();
    let read_entry = |field: Field<'_>| {
        let name = read_name(field)?;
        if !seen.insert(name.value.clone()) {
            let message = format!("`{}` is in this map already, in another spelling", name.value);
            return field
                .at_key()
                .refuse(message, "remove one of them; to split its traffic, list both addresses");
        }
        let label = name.place.hold(format!("{}:{}", metadata.name.value, name.value));
        let id = ObjectId::new(Kind::TlsRoute, metadata.id.scope().clone(), &label.value);
        let of_route = Metadata { id, name: label, parent: metadata.parent.clone() };
        let mut entry = match field.as_map() {
            Some(map) => {
                let action = WrittenAction::read(map).with_http(map);
                action.refuse_beside(map, &Vec::from_iter(deployment::SPEC.keys()));
                if !action.spec.refuse {
                    map.require("endpoints", ENDPOINTS_HELP)?;
                }
                HostEntry::new(of_route, name, action, |metadata| DeploymentConfig::read(map, metadata))
            }
            None if field.items().next().is_none() => {
                return field.at_key().refuse(format!("`{}` has no endpoint", name.value), ENDPOINTS_HELP);
            }
            None => HostEntry::new(of_route, name, WrittenAction::default(), |metadata| {
                DeploymentConfig::read_endpoints(field, metadata)
            }),
        };
        entry.route.description.clone_from(&description);
        Some(entry)
    };
    fields.hosts.entries(HOSTS_HELP).filter_map(read_entry).collect()
}

fn read_name(field: Field<'_>) -> Option<Placed<NamePattern>> {
    let help = match NamePattern::parse(field.key.trim()) {
        Ok(name) => return Some(field.at_key().placed(name)),
        Err(_) if field.key.starts_with(['~', '^']) => {
            "a pattern needs a TlsRoute with `sniRegex`".to_owned()
        }
        Err(NameError::PartialWildcard) => format!("{}, in a TlsRoute", glob_help(field.key)),
        Err(NameError::Several) => "give each name a line of its own".to_owned(),
        Err(error) => error.to_string(),
    };
    field.at_key().refuse(format!("`{}` in `hosts` is not a host name", Shown(field.key)), help)
}

//! The kinds of manifest that snigate reads, and their JSON Schema for editors.

use serde_json::{Map, Value, json};

use super::metadata::{ENVELOPE, PLATFORM_FIELDS};
use super::shape::{Object, Unused};
use super::table::{Dialect, Entry, FieldTable, Key};
use super::{deployment, domain, host_map, ingress, tls_route};
use crate::model::{Kind, near_miss};

pub const LOWOPS: &str = "lowops.manifests.v1";
const SNIGATE: &str = "snigate.io/v1alpha1";
const NETWORKS: &str = "networks.blanketops.dev/v1alpha1";

/// Real kinds that lie within two letters of one of ours.
const LOOKALIKE_KINDS: [&str; 5] = ["TcpRoute", "TCPRoute", "Role", "Router", "HostPath"];

pub static KINDS: [KindInfo; 7] = [
    KindInfo { kind: Kind::TlsRoute, name: "TlsRoute", table: &TLS_ROUTE },
    KindInfo { kind: Kind::DeploymentConfig, name: "DeploymentConfig", table: &DEPLOYMENT },
    KindInfo { kind: Kind::HostMap, name: "HostMap", table: &HOST_MAP },
    KindInfo { kind: Kind::PublicIngress, name: "PublicIngress", table: &INGRESS },
    KindInfo { kind: Kind::PrivateIngress, name: "PrivateIngress", table: &INGRESS },
    KindInfo { kind: Kind::Route, name: "Route", table: &ROUTE },
    KindInfo { kind: Kind::Domain, name: "Domain", table: &DOMAIN },
];

const SPEC: Key = Key::new("spec");
const RULES_SPEC: Key = SPEC.required("add `spec` with a list of `rules`");
const HOSTS_SPEC: Key = SPEC.required("add `spec` with a map of `hosts`");
const CONTRACT_SPEC: Key = SPEC.required(domain::CONTRACT_HELP);

static TLS_ROUTE: FieldTable = manifest(&[Entry::new(RULES_SPEC, &Object(&tls_route::SPEC))], &["target"]);
static DEPLOYMENT: FieldTable = manifest(&[Entry::new(SPEC, &Object(&deployment::SPEC))], PLATFORM_FIELDS);
static HOST_MAP: FieldTable = manifest(&[Entry::new(HOSTS_SPEC, &Object(&host_map::SPEC))], &[]);
static INGRESS: FieldTable = manifest(&[Entry::new(SPEC, &Object(&ingress::SPEC))], PLATFORM_FIELDS);
static ROUTE: FieldTable = manifest(&[Entry::new(CONTRACT_SPEC, &Object(&domain::ROUTE_SPEC))], &["status"]);
static DOMAIN: FieldTable =
    manifest(&[Entry::new(CONTRACT_SPEC, &Object(&domain::DOMAIN_SPEC))], &["status"]);
/// The keys that every kind has, for judging a manifest that names no kind.
pub static ANY_MANIFEST: FieldTable = manifest(&[Entry::new(SPEC, &Unused)], &[]);

pub struct KindInfo {
    pub kind: Kind,
    pub name: &'static str,
    /// The fields at the top of its manifests. The table's one entry of its own is `spec`.
    pub table: &'static FieldTable,
}

impl KindInfo {
    pub fn api_version(&self) -> &'static str {
        match self.kind {
            Kind::Route | Kind::Domain => NETWORKS,
            Kind::HostMap => SNIGATE,
            _ => LOWOPS,
        }
    }

    pub fn is_ingress(&self) -> bool {
        matches!(self.kind, Kind::PublicIngress | Kind::PrivateIngress)
    }

    /// What a hint calls it.
    pub fn noun(&self) -> String {
        if self.is_ingress() { "an ingress".to_owned() } else { format!("a {}", self.name) }
    }

    /// Whether its `metadata` may name the ingress that serves it.
    pub fn has_parent(&self) -> bool {
        matches!(self.kind, Kind::TlsRoute | Kind::HostMap | Kind::Route | Kind::Domain)
    }
}

/// The kind of ours that `name` is, or looks like a slip for.
pub fn meant(name: &str) -> Option<&'static KindInfo> {
    let named = |name: &str| KINDS.iter().find(|kind| kind.name == name);
    let slip =
        || near_miss(name, KINDS.iter().map(|kind| kind.name)).filter(|_| !LOOKALIKE_KINDS.contains(&name));
    named(name).or_else(|| named(slip()?))
}

pub fn json_schema() -> Value {
    let mut definitions = Map::new();
    for kind in &KINDS {
        define_children(kind.table, &mut definitions);
    }
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "snigate manifest",
        "type": "object",
        "required": ["kind"],
        "properties": {"kind": {"type": "string", "examples": KINDS.each_ref().map(|kind| kind.name)}},
        "allOf": KINDS.each_ref().map(condition),
        "definitions": definitions,
    })
}

const fn manifest(spec: &'static [Entry; 1], ignores: &'static [&'static str]) -> FieldTable {
    static INCLUDES: [&FieldTable; 1] = [&ENVELOPE];
    FieldTable { entries: spec, includes: &INCLUDES, ignores, ..FieldTable::new("manifest") }
}

/// Applies a kind's fields to the manifests of that kind, so that those of other kinds pass.
fn condition(kind: &KindInfo) -> Value {
    let mut manifest = kind.table.schema(Dialect::File);
    manifest["properties"]["apiVersion"] = json!({"const": kind.api_version()});
    json!({"if": {"properties": {"kind": {"const": kind.name}}, "required": ["kind"]}, "then": manifest})
}

fn define_children(table: &FieldTable, definitions: &mut Map<String, Value>) {
    for child in table.all_entries().filter_map(|entry| entry.shape.table()) {
        let schema = child.schema(Dialect::File);
        let earlier = definitions.insert(child.name.to_owned(), schema.clone());
        debug_assert!(earlier.is_none_or(|earlier| earlier == schema), "two tables are named {}", child.name);
        define_children(child, definitions);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys(table: &FieldTable) -> Vec<&'static str> {
        let below = table.all_entries().filter_map(|entry| entry.shape.table()).flat_map(keys);
        table.keys().chain(below).collect()
    }

    #[test]
    fn every_reference_has_its_definition() {
        let schema = json_schema();
        let text = schema.to_string();
        let names: Vec<_> =
            text.split("#/definitions/").skip(1).filter_map(|rest| rest.split('"').next()).collect();
        assert!(names.contains(&"healthCheck"));
        for name in names {
            assert!(schema["definitions"][name].is_object(), "{name}");
        }
    }

    #[test]
    fn the_fuzzers_seed_has_every_field() {
        let seed = include_str!("../../fuzz/every-field.yaml");
        for key in KINDS.iter().flat_map(|kind| keys(kind.table)) {
            assert!(seed.contains(&format!("{key}:")), "add `{key}` to fuzz/every-field.yaml");
        }
    }
}

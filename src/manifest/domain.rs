//! The `Domain` and `Route` manifests.

use std::time::Duration;

use super::field::{Field, Map, Placed};
use super::metadata::Metadata;
use crate::manifest::diagnostic::Diagnostic;
use crate::model::hostname::Hostname;
use crate::model::{ObjectName, RouteContract, Strategy, parse_fqdn};

pub const DOMAIN_FIELDS: &[&str] = &["host", "routeRef", "tlsStrategy", "mtls", "renewBefore"];
pub const ROUTE_FIELDS: &[&str] = &["host", "serviceUnitRef", "enabled", "tlsEnabled", "path", "runtime"];

pub struct Domain {
    pub metadata: Metadata,
    pub name: ObjectName,
    pub host: Hostname,
    pub route: Placed<String>,
    pub strategy: Strategy,
    pub renew_before: Option<Duration>,
    pub mtls: bool,
}

pub struct Route {
    pub metadata: Metadata,
    pub name: ObjectName,
    pub workload: Placed<String>,
    pub contract: RouteContract,
}

impl Domain {
    /// Unknown fields are errors: a misspelt `enforced` would leave a host open.
    pub fn read(manifest: Map<'_>, metadata: Option<Metadata>) -> Option<Self> {
        let name = object_name(manifest);
        let contract = contract(manifest, DOMAIN_FIELDS)?;
        contract.only(DOMAIN_FIELDS, &[("enforced", "under `mtls`"), ("name", "under `routeRef`")]);
        let host = host(contract);
        let route = reference(contract, "routeRef", "the Route that owns this Domain");
        let strategies = [("platform", Strategy::Platform), ("custom", Strategy::Custom)];
        let strategy = contract
            .require("tlsStrategy", "add `tlsStrategy: platform` or `tlsStrategy: custom`")
            .and_then(|field| field.one_of(&strategies));
        let renew_before = contract.get("renewBefore").and_then(|field| {
            if strategy == Some(Strategy::Platform) {
                let message = "`renewBefore` is ignored: the platform's certificate has its own schedule";
                field.report_key(Diagnostic::warning(message, "remove it, or use `tlsStrategy: custom`"));
            }
            field.positive_duration()
        });
        let mtls = contract.get("mtls").and_then(Field::map).and_then(|mtls| {
            mtls.only(&["enforced"], &[]);
            mtls.written("enforced")?.boolean()
        });
        Some(Self {
            metadata: metadata?,
            name: name?,
            host: host?,
            route: route?,
            strategy: strategy?,
            renew_before,
            mtls: mtls.unwrap_or(false),
        })
    }
}

impl Route {
    pub fn read(manifest: Map<'_>, metadata: Option<Metadata>) -> Option<Self> {
        let name = object_name(manifest);
        let contract = contract(manifest, ROUTE_FIELDS)?;
        contract.refuse_near_misses(ROUTE_FIELDS);
        let (host, workload) =
            (host(contract), reference(contract, "serviceUnitRef", "the DeploymentConfig of the workload"));
        let [enabled, tls_enabled] =
            ["enabled", "tlsEnabled"].map(|key| contract.get(key).and_then(Field::boolean).unwrap_or(true));
        let path = contract.get("path").and_then(Field::text).unwrap_or_default().into_owned();
        Some(Self {
            metadata: metadata?,
            name: name?,
            workload: workload?,
            contract: RouteContract { host: host?, enabled, tls_enabled, path },
        })
    }
}

fn contract<'a>(manifest: Map<'a>, fields: &[&'static str]) -> Option<Map<'a>> {
    let homes: Vec<_> = fields
        .iter()
        .map(|field| (*field, "under `spec.contract`"))
        .chain([("contract", "under `spec`")])
        .collect();
    manifest.only(&["apiVersion", "kind", "metadata", "spec", "status"], &homes);
    let help = "the fields go under `spec.contract`";
    let spec = manifest.require("spec", help)?.map()?;
    spec.only(&["contract"], &homes);
    spec.require("contract", help)?.map()
}

fn host(contract: Map<'_>) -> Option<Hostname> {
    contract
        .require("host", "add it, as in `host: api.example.com`")?
        .parse("a fully qualified domain name", parse_fqdn)
}

fn reference(contract: Map<'_>, key: &str, what: &str) -> Option<Placed<String>> {
    let help = format!("name {what}, as in `{key}: {{name: api}}`");
    let map = contract.require(key, &help)?.map()?;
    map.only(&["name"], &[]);
    let field = map.require("name", &help)?;
    Some(field.placed(field.name()?))
}

/// What is missing or no text here has been reported with the rest of the metadata.
fn object_name(manifest: Map<'_>) -> Option<ObjectName> {
    let metadata = manifest.get("metadata")?.map()?;
    let checked = |key, check: fn(&str) -> Result<(), _>| {
        let field = metadata.get(key)?;
        let text = field.text()?;
        field.parse("a valid Kubernetes name", |_| check(&text)).map(|()| text)
    };
    let (name, namespace) =
        (checked("name", ObjectName::check_name), checked("namespace", ObjectName::check_namespace));
    ObjectName::new(namespace.as_deref().unwrap_or(crate::model::DEFAULT_NAMESPACE), &name?).ok()
}

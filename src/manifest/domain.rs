//! The `Domain` and `Route` manifests.

use std::fmt::Display;
use std::time::Duration;

use super::field::{Map, Placed};
use super::metadata::Metadata;
use super::shape::{Boolean, Fqdn, Name, Object, OneOf, PositiveDuration, Text, Unused};
use super::table::{Entry, FieldSlot, FieldTable, Key, fields};
use crate::model::{DEFAULT_NAMESPACE, Hostname, ObjectName, RouteContract, Strategy};

pub(super) const CONTRACT_HELP: &str = "the fields go under `spec.contract`";
const HOST_HELP: &str = "add it, as in `host: api.example.com`";
const STRATEGIES: [(&str, Strategy); 2] = [("platform", Strategy::Platform), ("custom", Strategy::Custom)];

const CONTRACT: Key = Key::new("contract").required(CONTRACT_HELP);
pub static DOMAIN_SPEC: FieldTable =
    FieldTable { entries: &[Entry::new(CONTRACT, &Object(&DOMAIN))], ..FieldTable::new("domainSpec") };
pub static ROUTE_SPEC: FieldTable =
    FieldTable { entries: &[Entry::new(CONTRACT, &Object(&ROUTE))], ..FieldTable::new("routeSpec") };

fields! {
    static DOMAIN = FieldTable::new("domain");
    struct DomainFields {
        /// The fully qualified name that gets a certificate and a mapping.
        host "host": Fqdn.required(HOST_HELP),
        /// The Route, or else the TLSRoute, in this namespace that owns the Domain.
        route "routeRef": Object(&REFERENCE)
            .required("name the Route that owns this Domain, as in `routeRef: {name: api}`"),
        /// Whether it shares the platform's wildcard certificate, or gets its own.
        strategy "tlsStrategy": OneOf<Strategy>(&STRATEGIES)
            .required("add `tlsStrategy: platform` or `tlsStrategy: custom`"),
        mtls "mtls": Object(&MTLS),
        /// How long before expiry a custom certificate is renewed, such as 720h.
        renew_before "renewBefore": PositiveDuration,
    }

    static MTLS = FieldTable::new("mtls");
    struct MtlsFields {
        /// Traffic goes only to endpoints that demand a client certificate.
        enforced "enforced": Boolean.not_null(),
    }

    static ROUTE = FieldTable::new("route");
    struct RouteFields {
        /// The host that the Route exposes.
        host "host": Fqdn.required(HOST_HELP),
        /// The DeploymentConfig or, in a cluster, the Service in this namespace, reached at its port named
        /// https or tls, else its first.
        workload "serviceUnitRef": Object(&REFERENCE)
            .required("name the DeploymentConfig of the workload, as in `serviceUnitRef: {name: api}`"),
        /// True unless set.
        enabled "enabled": Boolean,
        /// True unless set.
        tls_enabled "tlsEnabled": Boolean,
        /// Only / can be honoured.
        path "path": Text,
        /// Ignored.
        _runtime "runtime": Unused,
    }

    static REFERENCE = FieldTable::new("reference");
    struct ReferenceFields {
        name "name": Name.required("add it, as in `{name: api}`"),
    }
}

pub struct DomainManifest {
    pub metadata: Metadata,
    pub name: ObjectName,
    pub host: Hostname,
    pub route: Placed<String>,
    pub strategy: Strategy,
    pub renew_before: Option<Duration>,
    pub mtls: bool,
}

pub struct RouteManifest {
    pub metadata: Metadata,
    pub name: ObjectName,
    pub workload: Placed<String>,
    pub contract: RouteContract,
}

impl DomainManifest {
    pub fn read(manifest: Map<'_>, spec: Option<Map<'_>>, metadata: Option<Metadata>) -> Option<Self> {
        let name = object_name(manifest);
        let fields = DomainFields::read(CONTRACT.field(spec?)?.map()?);
        let host = fields.host.value();
        let route = reference(&fields.route);
        let strategy = fields.strategy.value();
        if let (Some(Strategy::Platform), Some(field)) = (strategy, fields.renew_before.field()) {
            let message = "`renewBefore` is ignored: the platform's certificate has its own schedule";
            field.at_key().warn(message, "remove it, or use `tlsStrategy: custom`");
        }
        let renew_before = fields.renew_before.value();
        let mtls = fields.mtls.map().and_then(|mtls| MtlsFields::read(mtls).enforced.value());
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

impl RouteManifest {
    pub fn read(manifest: Map<'_>, spec: Option<Map<'_>>, metadata: Option<Metadata>) -> Option<Self> {
        let name = object_name(manifest);
        let fields = RouteFields::read(CONTRACT.field(spec?)?.map()?);
        let host = fields.host.value();
        let workload = reference(&fields.workload);
        let enabled = fields.enabled.value().unwrap_or(true);
        let tls_enabled = fields.tls_enabled.value().unwrap_or(true);
        let path = fields.path.value().unwrap_or_default();
        let contract = RouteContract { host: host?, enabled, tls_enabled, path };
        Some(Self { metadata: metadata?, name: name?, workload: workload?, contract })
    }
}

fn reference(slot: &FieldSlot<'_, Object>) -> Option<Placed<String>> {
    ReferenceFields::read(slot.map()?).name.placed()
}

/// The name and namespace, which must be valid in Kubernetes. [`Metadata::read`] reports a missing name.
fn object_name(manifest: Map<'_>) -> Option<ObjectName> {
    let metadata = manifest.map_at("metadata")?;
    let name = checked(metadata, "name", ObjectName::check_name);
    let namespace = checked(metadata, "namespace", ObjectName::check_namespace);
    ObjectName::new(namespace.as_deref().unwrap_or(DEFAULT_NAMESPACE), &name?).ok()
}

fn checked<E: Display>(metadata: Map<'_>, key: &str, check: fn(&str) -> Result<(), E>) -> Option<String> {
    let field = metadata.get(key)?;
    let text = field.text()?;
    field.parse("a valid Kubernetes name", |_| check(&text)).map(|()| text.into_owned())
}

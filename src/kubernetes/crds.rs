//! `Route` and `Domain` as custom resources, and their definitions, generated from these types.
//!
//! They are read leniently, since a cluster may have other definitions of them that validate less.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::objects::Kind;
use crate::domain::Status;

const FQDN: &str =
    r"^([a-zA-Z0-9]([-a-zA-Z0-9]{0,61}[a-zA-Z0-9])?\.)+[a-zA-Z]([-a-zA-Z0-9]{0,61}[a-zA-Z0-9])?\.?$";
const DURATION: &str = r"^(([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|µs|ms|s|m|h))*$";

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Route {
    pub spec: Spec<RouteContract>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Domain {
    pub spec: Spec<DomainContract>,
    /// The one part of its status that bears on routing.
    pub status: Mirrored,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Mirrored {
    pub contract: Granted,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Granted {
    pub claimed_host: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
pub struct Spec<T> {
    pub contract: T,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RouteContract {
    /// The host that the Route exposes.
    #[schemars(pattern(FQDN), length(max = 253))]
    pub host: String,
    /// The Service in this namespace, reached at its port named https or tls, else its first.
    pub service_unit_ref: Reference,
    /// True unless set.
    pub enabled: Option<bool>,
    /// True unless set.
    pub tls_enabled: Option<bool>,
    /// Only / can be honoured.
    pub path: Option<String>,
    /// Ignored.
    pub runtime: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DomainContract {
    /// The fully qualified name that gets a certificate and a mapping.
    #[schemars(pattern(FQDN), length(max = 253))]
    pub host: String,
    /// The Route, or else the TLSRoute, in this namespace that owns the Domain.
    pub route_ref: Reference,
    /// Whether it shares the platform's wildcard certificate, or gets its own.
    #[schemars(extend("enum" = ["platform", "custom"]))]
    pub tls_strategy: String,
    pub mtls: Option<Mtls>,
    /// How long before expiry a custom certificate is renewed, such as 720h.
    #[schemars(pattern(DURATION))]
    pub renew_before: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
pub struct Reference {
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
pub struct Mtls {
    /// Traffic goes only to endpoints that demand a client certificate.
    pub enforced: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
pub struct DomainStatus<'a> {
    #[serde(flatten)]
    pub status: &'a Status,
    /// The same again, since other definitions of Domain keep only this and the conditions.
    pub contract: &'a Status,
}

/// Both definitions, as YAML.
pub fn definitions() -> String {
    let column = |name, kind, path| json!({"name": name, "type": kind, "jsonPath": path});
    let (host, age) = (
        column("Host", "string", ".spec.contract.host"),
        column("Age", "date", ".metadata.creationTimestamp"),
    );
    let route = definition::<Route>(
        schema::<Spec<RouteContract>>(),
        json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true}),
        json!([host, column("Service", "string", ".spec.contract.serviceUnitRef.name"), age]),
    );
    let mut message = column("Message", "string", ".status.message");
    message["priority"] = 1.into();
    let domain = definition::<Domain>(
        schema::<Spec<DomainContract>>(),
        schema::<DomainStatus<'_>>(),
        json!([
            host,
            column("Phase", "string", ".status.phase"),
            column("Expires", "string", ".status.expiresAt"),
            message,
            age
        ]),
    );
    let documents = [route, domain].map(|definition| crate::manifest::to_yaml(&definition));
    format!("# Printed by `snigate crds`.\n{}", documents.join("---\n"))
}

fn schema<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::openapi3()
        .with(|settings| (settings.inline_subschemas, settings.meta_schema) = (true, None));
    let mut schema = settings.into_generator().into_root_schema_for::<T>().to_value();
    strip(&mut schema);
    schema
}

/// Drops the Rust types' names, and defaults, which the API server would write into objects.
fn strip(schema: &mut Value) {
    if let Some(keywords) = schema.as_object_mut() {
        keywords.retain(|keyword, _| keyword != "title" && keyword != "default");
        keywords.values_mut().for_each(strip);
    }
}

fn definition<K: Kind>(spec: Value, status: Value, columns: Value) -> Value {
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{}.{}", K::PLURAL, K::GROUP)},
        "spec": {
            "group": K::GROUP,
            "names": {"kind": K::KIND, "plural": K::PLURAL},
            "scope": "Namespaced",
            "versions": [{
                "name": K::VERSION,
                "served": true,
                "storage": true,
                "subresources": {"status": {}},
                "additionalPrinterColumns": columns,
                "schema": {"openAPIV3Schema": {"type": "object", "required": ["spec"], "properties": {"spec": spec, "status": status}}},
            }],
        },
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_shipped_definitions_are_those_of_the_types() {
        assert!(
            super::definitions() == include_str!("../../deploy/kubernetes/crds.yaml"),
            "run `snigate crds` into that file"
        );
    }
}

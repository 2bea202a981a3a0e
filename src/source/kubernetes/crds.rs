//! `Route` and `Domain` as custom resources, and the definitions of those and of the policies.
//!
//! A `spec` has the schema of the manifest of the same kind. A test holds these types to its fields.
//!
//! Objects are read leniently, since a cluster may have other definitions of them that validate less.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::names::{GATEWAY_GROUP, NETWORKS_GROUP};
use super::objects::{BackendPolicy, KubeKind, ListenerPolicy, Policy, RoutePolicy, kinds};
use crate::domain::Status;
use crate::manifest::domain::{DOMAIN_SPEC, ROUTE_SPEC};
use crate::manifest::policy::PolicyPart;
use crate::manifest::table::Dialect;

kinds! {
    KubeRoute: NETWORKS_GROUP, "Route", "routes", VERSIONS: &[&str] = &["v1alpha1"], KEEPS_STATUS: bool = true;
    KubeDomain: NETWORKS_GROUP, "Domain", "domains", VERSIONS: &[&str] = &["v1alpha1"], KEEPS_STATUS: bool = true;
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct KubeRoute {
    pub spec: ContractSpec<KubeRouteContract>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct KubeDomain {
    pub spec: ContractSpec<KubeDomainContract>,
    /// The one part of a Domain's status that bears on routing.
    pub status: StoredStatus,
}

impl KubeDomain {
    pub fn is_enforced(&self) -> bool {
        self.spec.contract.mtls.as_ref().is_some_and(|mtls| mtls.enforced == Some(true))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct StoredStatus {
    pub contract: StoredContract,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StoredContract {
    pub claimed_host: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(JsonSchema))]
pub struct ContractSpec<T> {
    pub contract: T,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct KubeRouteContract {
    pub host: String,
    pub service_unit_ref: LocalRef,
    pub enabled: Option<bool>,
    pub tls_enabled: Option<bool>,
    pub path: Option<String>,
    pub runtime: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct KubeDomainContract {
    pub host: String,
    pub route_ref: LocalRef,
    pub tls_strategy: String,
    pub mtls: Option<Mtls>,
    pub renew_before: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(JsonSchema))]
pub struct LocalRef {
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(JsonSchema))]
pub struct Mtls {
    pub enforced: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
pub struct DomainStatus<'a> {
    #[serde(flatten)]
    pub status: &'a Status,
    /// The same again, since other definitions of Domain keep only this and the conditions.
    pub contract: &'a Status,
}

/// The three policies' definitions, as YAML.
pub fn policy_definitions() -> String {
    let documents = [
        policy::<ListenerPolicy>(GATEWAY_GROUP, "Gateway"),
        policy::<RoutePolicy>(GATEWAY_GROUP, "TLSRoute"),
        policy::<BackendPolicy>("", "Service"),
    ];
    format!(
        "# Printed by `snigate crds --policies`.\n{}",
        documents.map(|it| crate::manifest::to_yaml(&it)).join("---\n")
    )
}

fn policy<K: Policy>(group: &str, target: &str) -> Value {
    let mut spec = K::Spec::schema();
    let name = json!({"type": "string", "minLength": 1, "maxLength": 253});
    let only = |value| json!({"type": "string", "enum": [value], "default": value});
    spec["required"] = json!(["targetRefs"]);
    spec["properties"]["targetRefs"] = json!({
        "type": "array", "minItems": 1, "maxItems": 16,
        "items": {
            "type": "object",
            "required": ["name"],
            "properties": {"group": only(group), "kind": only(target), "name": name, "sectionName": name},
        },
    });
    // The server would drop a misspelt guard, and leave its target open. This way the gateway sees it.
    spec["x-kubernetes-preserve-unknown-fields"] = true.into();
    let column = |name, path| json!({"name": name, "type": "string", "jsonPath": path});
    let mut definition = definition::<K>(
        spec,
        json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true}),
        json!([
            column("Target", ".spec.targetRefs[0].name"),
            column("Status", ".status.ancestors[0].conditions[0].reason"),
            {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
        ]),
    );
    definition["metadata"]["labels"] = json!({"gateway.networking.k8s.io/policy": "Direct"});
    definition
}

/// The definitions of Route and Domain, as YAML.
pub fn definitions() -> String {
    let column = |name, kind, path| json!({"name": name, "type": kind, "jsonPath": path});
    let host = column("Host", "string", ".spec.contract.host");
    let age = column("Age", "date", ".metadata.creationTimestamp");
    let route = definition::<KubeRoute>(
        ROUTE_SPEC.schema(Dialect::Crd),
        json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true}),
        json!([host, column("Service", "string", ".spec.contract.serviceUnitRef.name"), age]),
    );
    let mut message = column("Message", "string", ".status.message");
    message["priority"] = 1.into();
    let domain = definition::<KubeDomain>(
        DOMAIN_SPEC.schema(Dialect::Crd),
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
        .with(|settings| settings.inline_subschemas = true)
        .with(|settings| settings.meta_schema = None);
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

fn definition<K: KubeKind>(spec: Value, status: Value, columns: Value) -> Value {
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{}.{}", K::PLURAL, K::GROUP)},
        "spec": {
            "group": K::GROUP,
            "names": {"kind": K::KIND, "plural": K::PLURAL},
            "scope": "Namespaced",
            "versions": [{
                "name": K::VERSIONS[0],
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
    use super::*;

    /// Each field's name and type, and which are required.
    fn outline(schema: &Value) -> Value {
        let properties = schema["properties"].as_object().into_iter().flatten();
        let fields: Value = properties.map(|(key, property)| (key.clone(), outline(property))).collect();
        json!({"type": schema["type"], "required": schema["required"], "fields": fields})
    }

    #[test]
    fn the_types_have_the_fields_of_the_manifests() {
        assert_eq!(
            outline(&schema::<ContractSpec<KubeRouteContract>>()),
            outline(&ROUTE_SPEC.schema(Dialect::Crd))
        );
        assert_eq!(
            outline(&schema::<ContractSpec<KubeDomainContract>>()),
            outline(&DOMAIN_SPEC.schema(Dialect::Crd))
        );
    }

    #[test]
    fn the_shipped_definitions_are_the_generated_ones() {
        assert!(
            definitions() == include_str!("../../../deploy/kubernetes/crds.yaml"),
            "run `snigate crds` into that file"
        );
        assert!(
            policy_definitions() == include_str!("../../../deploy/helm/snigate/crds/policies.yaml"),
            "run `snigate crds --policies` into that file"
        );
    }
}

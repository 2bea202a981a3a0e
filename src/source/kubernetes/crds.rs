//! The definitions of Route, Domain and the policies as custom resources.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::Serialize;
use serde_json::{Value, json};

use super::objects::{
    BackendPolicy, GATEWAY_GROUP, KubeDomain, KubeKind, KubeRoute, ListenerPolicy, Policy, RoutePolicy,
};
use crate::domain::Status;
use crate::manifest::domain::{DOMAIN_SPEC, ROUTE_SPEC};
use crate::manifest::policy::PolicyPart;
use crate::manifest::table::Dialect;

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
        policy::<ListenerPolicy>(GATEWAY_GROUP),
        policy::<RoutePolicy>(GATEWAY_GROUP),
        policy::<BackendPolicy>(""),
    ];
    printed("snigate crds --policies", &documents)
}

fn policy<K: Policy>(group: &str) -> Value {
    let mut spec = K::Spec::schema();
    let name = json!({"type": "string", "minLength": 1, "maxLength": 253});
    let one_of = |values: &[&str]| json!({"type": "string", "enum": values, "default": values[0]});
    spec["required"] = json!(["targetRefs"]);
    spec["properties"]["targetRefs"] = json!({
        "type": "array", "minItems": 1, "maxItems": 16,
        "items": {
            "type": "object",
            "required": ["name"],
            "properties": {"group": one_of(&[group]), "kind": one_of(K::TARGETS), "name": name, "sectionName": name},
        },
    });
    let target = column("Target", "string", ".spec.targetRefs[0].name");
    let status = column("Status", "string", ".status.ancestors[0].conditions[0].reason");
    let mut definition = definition::<K>(spec, None, vec![target, status]);
    definition["metadata"]["labels"] = json!({"gateway.networking.k8s.io/policy": "Direct"});
    definition
}

/// The definitions of Route and Domain, as YAML.
pub fn definitions() -> String {
    let host = column("Host", "string", ".spec.contract.host");
    let service = column("Service", "string", ".spec.contract.serviceUnitRef.name");
    let route = definition::<KubeRoute>(ROUTE_SPEC.schema(Dialect::Crd), None, vec![host.clone(), service]);
    let phase = column("Phase", "string", ".status.phase");
    let expires = column("Expires", "string", ".status.expiresAt");
    let mut message = column("Message", "string", ".status.message");
    message["priority"] = 1.into();
    let status = Some(schema::<DomainStatus<'_>>());
    let columns = vec![host, phase, expires, message];
    let domain = definition::<KubeDomain>(DOMAIN_SPEC.schema(Dialect::Crd), status, columns);
    printed("snigate crds", &[route, domain])
}

fn printed(command: &str, definitions: &[Value]) -> String {
    let documents: Vec<_> = definitions.iter().map(crate::manifest::to_yaml).collect();
    format!("# Printed by `{command}`.\n{}", documents.join("---\n"))
}

fn column(name: &str, kind: &str, path: &str) -> Value {
    json!({"name": name, "type": kind, "jsonPath": path})
}

fn schema<T: JsonSchema>() -> Value {
    let mut settings = SchemaSettings::openapi3();
    settings.inline_subschemas = true;
    settings.meta_schema = None;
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

/// A `status` without a schema may hold anything.
fn definition<K: KubeKind>(spec: Value, status: Option<Value>, mut columns: Vec<Value>) -> Value {
    let status = status.unwrap_or(json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true}));
    columns.push(column("Age", "date", ".metadata.creationTimestamp"));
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
    use crate::source::kubernetes::objects::{ContractSpec, KubeDomainContract, KubeRouteContract};

    /// Each field's name and type, and which are required.
    fn outline(schema: &Value) -> Value {
        let properties = schema["properties"].as_object().into_iter().flatten();
        let fields: Value = properties.map(|(key, property)| (key.clone(), outline(property))).collect();
        json!({"type": schema["type"], "required": schema["required"], "fields": fields})
    }

    #[test]
    fn the_types_have_the_fields_of_the_manifests() {
        let route = schema::<ContractSpec<KubeRouteContract>>();
        assert_eq!(outline(&route), outline(&ROUTE_SPEC.schema(Dialect::Crd)));
        let domain = schema::<ContractSpec<KubeDomainContract>>();
        assert_eq!(outline(&domain), outline(&DOMAIN_SPEC.schema(Dialect::Crd)));
    }

    #[test]
    fn the_shipped_definitions_are_the_generated_ones() {
        let shipped = include_str!("../../../deploy/kubernetes/crds.yaml");
        assert!(definitions() == shipped, "run `snigate crds` into that file");
        let shipped = include_str!("../../../deploy/helm/snigate/crds/policies.yaml");
        assert!(policy_definitions() == shipped, "run `snigate crds --policies` into that file");
    }
}

//! The fields of Kubernetes policies. Each kind has those of one part of a manifest, and is read by that part's reader.

use std::cell::RefCell;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use super::action::{ACTION, WrittenAction};
use super::deployment::{self, read_backend};
use super::diagnostic::{Diagnostic, Findings};
use super::field::{Field, Map, suggestion};
use super::guards::GUARDS;
use super::ingress::{self, IngressSpec};
use super::limits::MAX_FINDINGS;
use super::non_tls::OwnRule;
use super::table::{Dialect, FieldTable};
use super::unknown::refuse_unknown;
use super::yaml::{Document, Node};
use crate::model::{Backend, Host, Kind, Networks, ObjectId, Shown};

pub type Fields = serde_json::Map<String, Value>;

/// Where traffic comes from and goes is for the target to say. A TLSRoute can't match by ALPN.
const WITHHELD: [&str; 8] =
    ["listen", "forward", "endpoints", "ports", "reach", "nameservers", "destinations", "extraAlpn"];

/// The fields that settle which address a client is judged by, at the gateway or at the backend.
const CLIENT_ADDRESS: [&str; 3] = ["acceptProxyProtocol", "proxyProtocol", "transparent"];
/// The fields in and below `nonTls` that guard nothing.
const NON_TLS_ROUTING: [&str; 9] = [
    "protocol",
    "startsWith",
    "afterSilence",
    "deploymentConfig",
    "port",
    "destinations",
    "weight",
    "drain",
    "standby",
];
/// Without this, the API server drops a misspelt guard and leaves its target open. With it, the gateway sees the slip.
const KEEPS_UNKNOWN: &str = "x-kubernetes-preserve-unknown-fields";

/// What the fields of one kind of policy come to. Any id in it is a placeholder for the target's.
pub trait PolicyPart: Sized {
    fn table() -> &'static FieldTable;

    fn from_map(map: Map<'_>) -> Self;

    /// Gives the part with its warnings, or else the first error.
    fn from_fields(fields: &Fields) -> Result<(Self, Vec<String>), String> {
        if let Some(key) = fields.keys().find(|key| !is_known::<Self>(key)) {
            return Err(format!(
                "a policy of this kind has no field `{}`; {}",
                Shown(key),
                suggestion(key, keys::<Self>())
            ));
        }
        let document = Document::detached(Path::new("policy").into());
        let tree = Node::from_json(&Value::Object(fields.clone()));
        let findings = RefCell::new(Findings::up_to(MAX_FINDINGS));
        let map = Field::root(&document, &tree, &findings).as_map().ok_or("a policy's fields are a map")?;
        refuse_unknown(map, Self::table(), Self::table());
        let part = Self::from_map(map);

        let found = findings.into_inner().finish(None);
        let in_words = |found: &Diagnostic| format!("{}; {}", found.message, found.help);
        match found.iter().find(|found| found.is_error()) {
            Some(error) => Err(in_words(error)),
            None => Ok((part, found.iter().map(in_words).collect())),
        }
    }

    fn schema() -> Value {
        let mut schema = Self::table().schema(Dialect::Crd);
        if let Some(properties) = schema["properties"].as_object_mut() {
            properties.retain(|key, _| !WITHHELD.contains(&key.as_str()));
            if is_known::<Self>("allow") {
                properties.values_mut().for_each(keep_unknown_fields);
            }
            properties.get_mut("nonTls").into_iter().for_each(allow_sole_entry);
        }
        schema[KEEPS_UNKNOWN] = true.into();
        schema
    }

    /// Whether going without this field could let a client in. Where there can be guards, an unknown field may have
    /// been meant as one.
    fn is_guard(key: &str, value: &Value) -> bool {
        let has_guards = is_known::<Self>("allow");
        match key {
            _ if !is_known::<Self>(key) => has_guards,
            "nonTls" => !only_routes(value),
            "refuse" => *value != false,
            // It may confine requests to `paths`, or settle the client's address.
            "http" => true,
            _ => CLIENT_ADDRESS.contains(&key) || GUARDS.keys().any(|guard| guard == key),
        }
    }
}

/// Marks every map in a field's schema.
fn keep_unknown_fields(schema: &mut Value) {
    if let Some(properties) = schema.get_mut("properties").and_then(Value::as_object_mut) {
        properties.values_mut().for_each(keep_unknown_fields);
        schema[KEEPS_UNKNOWN] = true.into();
    }
    schema.get_mut("items").into_iter().for_each(keep_unknown_fields);
}

/// Lets one map stand for a list of one. A CRD's field has one type or none, and then `items` judges a list and
/// `properties` a map.
fn allow_sole_entry(list: &mut Value) {
    list["properties"] = list["items"]["properties"].clone();
    list[KEEPS_UNKNOWN] = true.into();
    if let Some(keywords) = list.as_object_mut() {
        keywords.remove("type");
    }
}

fn only_routes(non_tls: &Value) -> bool {
    match non_tls {
        Value::Array(items) => items.iter().all(only_routes),
        Value::Object(fields) => {
            fields.iter().all(|(key, value)| NON_TLS_ROUTING.contains(&key.as_str()) && only_routes(value))
        }
        _ => true,
    }
}

fn keys<T: PolicyPart>() -> impl Iterator<Item = &'static str> + Clone {
    T::table().keys().filter(|key| !WITHHELD.contains(key))
}

fn is_known<T: PolicyPart>(key: &str) -> bool {
    key.starts_with("x-") || keys::<T>().any(|known| known == key)
}

impl PolicyPart for IngressSpec {
    fn table() -> &'static FieldTable {
        &ingress::SPEC
    }

    fn from_map(map: Map<'_>) -> Self {
        let spec = Self::read(map, ObjectId::unscoped(Kind::GatewayListener, "policy"));
        if let Some(field) = map.get("nonTls") {
            report_shadowed_entries(field, &spec.rules);
        }
        spec
    }
}

/// The guards of an entry mean nothing if an earlier one takes its clients.
fn report_shadowed_entries(non_tls: Field<'_>, entries: &[OwnRule]) {
    for (at, entry) in entries.iter().enumerate() {
        let Some(opening) = &entry.opening else { continue };
        let mut earlier = entries[..at].iter().filter_map(|earlier| earlier.opening.as_ref());
        let has_its_clients =
            |named: &Arc<Networks>| opening.clients.as_ref().is_some_and(|own| named.covers(own));
        let Some(taker) = earlier.position(|earlier| {
            earlier.signature.covers(&opening.signature)
                && earlier.clients.as_ref().is_none_or(has_its_clients)
        }) else {
            continue;
        };
        let message = format!("entry {taker} of `nonTls` takes the clients of entry {at}");
        let help = "put the narrower entry first, or remove one";
        if entry.action.has_guards() || opening.clients.is_some() {
            non_tls.error(message + ", whose guards would keep nobody out", help);
        } else if opening.after_silence.is_none() {
            non_tls.warn(&message, help);
        }
    }
}

impl PolicyPart for WrittenAction {
    fn table() -> &'static FieldTable {
        &ACTION
    }

    fn from_map(map: Map<'_>) -> Self {
        Self::read(map).with_http(map)
    }
}

impl PolicyPart for Backend {
    fn table() -> &'static FieldTable {
        &deployment::SPEC
    }

    fn from_map(map: Map<'_>) -> Self {
        // A Service's endpoints are Pods' addresses.
        read_backend(map, ObjectId::unscoped(Kind::Service, "policy"), |entry| {
            matches!(entry.host, Host::Ip(_))
        })
    }
}

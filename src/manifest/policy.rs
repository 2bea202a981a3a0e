//! The fields of Kubernetes policies. Each kind has those of one part of a manifest, and is read by that part's reader.

use std::cell::RefCell;
use std::path::Path;

use serde_json::Value;

use super::action::{ACTION, WrittenAction};
use super::deployment::{self, read_backend};
use super::diagnostic::{Diagnostic, Findings};
use super::field::{Field, Map, suggestion};
use super::guards::GUARDS;
use super::ingress::{self, IngressSpec};
use super::limits::MAX_FINDINGS;
use super::table::{Dialect, FieldTable};
use super::unknown::refuse_unknown;
use super::yaml::{Document, Node};
use crate::model::{ActionSpec, Backend, Host, Kind, ObjectId, Shown};

pub type Fields = serde_json::Map<String, Value>;

/// Where traffic comes from and goes is for the target to say. A TLSRoute can't match by ALPN.
const WITHHELD: [&str; 8] =
    ["listen", "forward", "endpoints", "ports", "reach", "nameservers", "destinations", "extraAlpn"];

/// The fields that settle which address a client is judged by, at the gateway or at the backend.
const CLIENT_ADDRESS: [&str; 3] = ["acceptProxyProtocol", "proxyProtocol", "transparent"];
/// The fields of `nonTls` that guard nothing.
const NON_TLS_TARGET: [&str; 3] = ["deploymentConfig", "port", "afterSilence"];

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
        }
        schema
    }

    /// Whether going without this field could let a client in. Where there can be guards, an unknown field may have
    /// been meant as one.
    fn is_guard(key: &str, value: &Value) -> bool {
        let has_guards = is_known::<Self>("allow");
        match (key, value) {
            _ if !is_known::<Self>(key) => has_guards,
            ("nonTls", Value::Object(inner)) => {
                inner.keys().any(|key| !NON_TLS_TARGET.contains(&key.as_str()))
            }
            _ => CLIENT_ADDRESS.contains(&key) || GUARDS.keys().any(|guard| guard == key),
        }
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
        Self::read(map, ObjectId::unscoped(Kind::GatewayListener, "policy"))
    }
}

impl PolicyPart for ActionSpec {
    fn table() -> &'static FieldTable {
        &ACTION
    }

    fn from_map(map: Map<'_>) -> Self {
        if let Some(field) = map.map_at("http").and_then(|http| http.written("destinations")) {
            field.error("a policy can't name `http.destinations`", "write `httpPort`");
        }
        WrittenAction::read(map).with_http(map).spec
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

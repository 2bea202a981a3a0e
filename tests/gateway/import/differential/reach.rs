//! An import keeps the default `reach`, which refuses the loopback addresses that the mocks have.

use serde::Deserialize;
use serde_json::{Value, json};

/// The manifests, with loopback in the reach of each backend by name.
pub fn with_loopback(manifests: &str) -> String {
    let documents = serde_yaml::Deserializer::from_str(manifests).map(|it| Value::deserialize(it).unwrap());
    let widened = documents.filter(Value::is_object).map(|mut manifest| {
        match manifest["spec"].get_mut("hosts").and_then(Value::as_object_mut) {
            Some(hosts) => hosts.values_mut().for_each(widen),
            None => widen(&mut manifest["spec"]),
        }
        format!("---\n{}", serde_yaml::to_string(&manifest).unwrap())
    });
    widened.collect()
}

/// `backend` is a manifest's `spec`, or an entry of a HostMap in any of its forms.
fn widen(backend: &mut Value) {
    let endpoints = if backend.is_object() { &backend["endpoints"] } else { &*backend };
    if !endpoints.to_string().contains('$') {
        return;
    }
    if !backend.is_object() {
        *backend = json!({"endpoints": backend.take()});
    }
    backend["reach"] = json!(["127.0.0.0/8"]);
}

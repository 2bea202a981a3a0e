//! The annotation by which an object stays closed until it has a policy.

use kube::api::ObjectMeta;

use crate::model::text::{Shown, near_miss};

const ANNOTATION: &str = "snigate.io/requires-policy";

/// Why the object needs a policy, if it does. A slip in the name or the value counts as `"true"`, and so does a label.
pub fn policy_demand(metadata: &ObjectMeta) -> Option<String> {
    let annotations = metadata.annotations.iter().flatten().map(|entry| ("annotation", entry));
    let labels = metadata.labels.iter().flatten().map(|entry| ("label", entry));
    annotations.chain(labels).find_map(|(place, (key, value))| match (place, key.as_str(), value.as_str()) {
        ("annotation", ANNOTATION, "false") => None,
        ("annotation", ANNOTATION, "true") => Some(format!("it has the annotation {ANNOTATION}")),
        _ => resembles(key).then(|| {
            format!(
                "its {place} `{key}: {}` is taken for the annotation `{ANNOTATION}: \"true\"`",
                Shown(value)
            )
        }),
    })
}

/// The same name under another program's prefix is that program's.
fn resembles(key: &str) -> bool {
    let (prefix, name) = key.rsplit_once('/').unwrap_or(("snigate", key));
    let is_ours = prefix.split('.').any(|label| near_miss(label, ["snigate"]).is_some());
    near_miss(key, [ANNOTATION]).is_some() || (is_ours && near_miss(name, ["requires-policy"]).is_some())
}

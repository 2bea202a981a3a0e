//! A DeploymentConfig or an ingress may share its manifest with a platform, which has fields of its own.

use super::field::{Field, Map};
use super::shape::Object;
use super::table::{Slot, Unknown};
use crate::manifest::diagnostic::Diagnostic;
use crate::model::text::near_miss;

/// Platform fields that restrict access, which someone might think that snigate enforces.
const ACCESS_CONTROLS: [&str; 2] = ["iapPermissions", "authorizedProjects"];

/// The known platform fields don't get the warning for an unknown one.
pub const PLATFORM_FIELDS: Unknown = Unknown::Ignored {
    expected: &[
        "container",
        "scaling",
        "health",
        "version",
        "region",
        "domain",
        "description",
        ACCESS_CONTROLS[0],
        ACCESS_CONTROLS[1],
    ],
};

/// The manifest's `spec`, which is empty if it has none. Its fields are refused outside it.
pub fn spec<'a>(manifest: Map<'a>, slot: &Slot<'a, Object>) -> Map<'a> {
    // A label's value is text, so a list or a map there is one of our fields gone astray.
    let labels = manifest.map_at("metadata").into_iter().flat_map(Map::fields);
    for field in manifest.fields().chain(labels.filter(|label| label.is_collection())) {
        if let Some(meant) = near_miss(field.key, slot.shape.0.strict_keys()) {
            field.unknown(format!("`{meant}` belongs under `spec`; check the indentation"));
        }
    }
    let spec = slot.field().and_then(Field::map).unwrap_or(manifest.emptied());
    for field in manifest.fields().chain(spec.fields()).filter(|field| ACCESS_CONTROLS.contains(&field.key)) {
        let message = format!("`{}` is not enforced: snigate never sees inside a connection", field.key);
        let help = "restrict clients at the backend, or by address on the ingress";
        field.report_key(Diagnostic::warning(message, help));
    }
    spec
}

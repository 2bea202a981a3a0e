//! Refuses the keys that snigate doesn't read, and says what their author may have meant. A key that is passed over
//! in silence could be a guard.

use super::field::{Field, Map, suggestion};
use super::guards::{GUARDS, networks_in};
use super::kinds::{KINDS, KindInfo};
use super::metadata::{PARENT, PARENT_HELP, labels, looks_like_parent};
use super::table::{FieldTable, Key};
use super::yaml::Value;
use crate::model::{Rate, Shown, fold, near_miss};

/// Platform fields that restrict access, which somebody might think that snigate enforces.
const ACCESS_CONTROLS: [&str; 2] = ["iapPermissions", "authorizedProjects"];
/// A hint lists a table's keys only if they are this few.
const KEYS_LISTED: usize = 6;

pub fn refuse_unknown_in_manifest(manifest: Map<'_>, kind: &KindInfo) {
    refuse_unknown(manifest, kind.table, kind.table);
    let spec = kind.table.entries.iter().filter_map(|entry| entry.shape.table()).flat_map(FieldTable::keys);
    // An ingress loads without a `spec`, and so without the guards of one that is indented too far.
    if manifest.get("spec").is_none() {
        let is_ours = |field: Field<'_>| spec.clone().any(|key| key == field.key);
        let nested = manifest.field.descendants().into_iter().filter(|field| field.key == "spec");
        for field in nested.filter(|field| field.children().any(is_ours)) {
            field.unknown(|| "`spec` belongs beside `metadata`; check the indentation".to_owned());
        }
    }
    // A near miss of a parent is an error already.
    let labels = manifest.map_at("metadata").into_iter().flat_map(labels);
    for label in labels.filter(|label| PARENT.near_miss(label.key).is_none()) {
        // A label's value is text, so a list or a map there is one of our fields gone astray.
        let is_meant = |key: &&str| {
            *key == label.key || (label.is_collection() && near_miss(label.key, [*key]).is_some())
        };
        match spec.clone().find(is_meant).filter(|_| !kind.has_parent()) {
            Some(key) => label.unknown(|| format!("`{key}` belongs under `spec`; check the indentation")),
            None => refuse_strays([label].into_iter().chain(label.descendants()), kind.table),
        }
    }
    for key in PARENT.keys().filter(|_| !kind.has_parent()) {
        if let Some(parent) = manifest.map_at("metadata").and_then(|metadata| metadata.written(key)) {
            parent.at_key().error(format!("a {} has no `{key}`", kind.name), PARENT_HELP);
        }
    }
}

/// Checks `map` and all maps below it. `root` is the table of the whole manifest.
pub fn refuse_unknown(map: Map<'_>, table: &FieldTable, root: &FieldTable) {
    for field in table.unknown_fields(map) {
        let key = field.key;
        if ACCESS_CONTROLS.contains(&key) {
            field.at_key().error(
                format!("`{key}` can't be enforced: snigate never sees inside a connection"),
                format!(
                    "write `allow` to restrict clients by address, or `x-{key}` if the backend enforces it"
                ),
            );
        } else if !table.is_open {
            field.unknown(|| advice(key, table, root));
        }
    }
    for field in map.fields().filter(|field| table.ignores.contains(&field.key)) {
        refuse_strays(field.children(), root);
    }
    for entry in table.all_entries() {
        let Some((below, field)) = entry.shape.table().zip(map.written(entry.key.name)) else { continue };
        for item in entry.shape.values(field).into_iter().filter_map(Field::as_map) {
            refuse_unknown(item, below, root);
        }
    }
}

/// Finds a guard or a parent that a slip of indentation has put where any key is allowed.
fn refuse_strays<'a>(fields: impl Iterator<Item = Field<'a>>, root: &FieldTable) {
    for field in fields {
        let is_guard = match GUARDS.meant_by(field.key) {
            // A platform may have its own use for a word such as `cidrs`.
            Some(guard @ ("allow" | "deny")) => {
                (fold(field.key).contains(guard)
                    || field.key.ends_with("list")
                    || near_miss(field.key, [guard]).is_some())
                    && !networks_in(field).is_empty()
            }
            Some(limit) => {
                let is_rate = field.as_str().is_some_and(|text| text.parse::<Rate>().is_ok());
                limit == field.key && (is_rate || matches!(field.value(), Value::Integer(_)))
            }
            None => match field.key {
                "client" => field.is_collection() && !networks_in(field).is_empty(),
                "sniHost" | "sniRegex" => field.is_collection(),
                "refuse" => matches!(field.value(), Value::Bool(true)),
                _ => false,
            },
        };
        if is_guard {
            let message = format!("`{}` guards nothing here", Shown(field.key));
            field.at_key().error(message, advice(field.key, root, root));
        } else if let Some(meant) = PARENT.near_miss(field.key) {
            field.unknown(|| format!("`{meant}` belongs directly under `metadata`, beside `name`"));
        }
    }
}

fn advice_in_host_map(key: &str) -> Option<&'static str> {
    match key {
        "port" => Some("write the port in the endpoint, as in `10.0.0.5:8443`"),
        "deploymentConfig" | "destinations" => {
            Some("an entry has `endpoints` of its own; to name a DeploymentConfig, write a TlsRoute")
        }
        _ if key.contains(['.', '*']) => {
            Some("a name belongs directly under `hosts`, in line with the others; check the indentation")
        }
        _ => None,
    }
}

/// What to write in place of an unknown key of `table`'s map. It names only fields that some table has.
fn advice(key: &str, table: &FieldTable, root: &FieldTable) -> String {
    let word = fold(key);
    let is_same = |other: &str| other.eq_ignore_ascii_case(&word);
    let is_synonym = |key: &Key| key.synonyms.iter().copied().any(is_same);
    let is_meant = |key: &Key| is_same(key.name) || is_synonym(key);
    let verb = |meant| if is_same(meant) { format!("`{meant}` belongs") } else { format!("write `{meant}`") };

    if let Some(advice) = advice_in_host_map(key).filter(|_| root.find(&|key| key.name == "hosts").is_some())
    {
        return advice.to_owned();
    }
    // A synonym of this map's comes first: `timeout` on a backend is its own field before it is a health check's.
    if let Some(meant) = table.all_entries().find(|entry| is_meant(&entry.key)) {
        return format!("did you mean `{}`?", meant.key.name);
    }
    // The ingress's `acceptProxyProtocol`, or the one under `http`, would do something else.
    if is_same("proxyProtocol") && table.keys().any(|key| ["destinations", "deploymentConfig"].contains(&key))
    {
        return "`proxyProtocol` belongs under `spec` in the DeploymentConfig".to_owned();
    }
    if let Some(home) = table.find(&|key| is_same(key.name)).or_else(|| root.find(&|key| is_same(key.name))) {
        return format!("`{}` belongs {home}; check the indentation", home.key);
    }
    if let Some(meant) = table.near_miss(key) {
        return format!("did you mean `{meant}`?");
    }
    if let Some(home) = root.find(&is_synonym) {
        return format!("{} {home}", verb(home.key));
    }
    let homes: Vec<_> =
        KINDS.iter().filter_map(|other| Some((other.table.find(&is_meant)?, other.noun()))).collect();
    if let Some((first, _)) = homes.first() {
        let same_field = homes.iter().filter(|(home, _)| home.key == first.key);
        let mut places: Vec<_> = same_field.map(|(home, noun)| format!("{home} in {noun}")).collect();
        places.dedup();
        return format!("{} {}", verb(first.key), places.join(", or "));
    }
    if let Some(home) = root.find(&|known| near_miss(key, [known.name]).is_some()) {
        return format!("`{}` belongs {home}; check the spelling and the indentation", home.key);
    }
    if looks_like_parent(key) {
        return PARENT_HELP.to_owned();
    }
    let known = match table.keys().count() {
        ..=KEYS_LISTED => suggestion(key, table.keys()),
        _ => "`snigate schema` lists the fields".to_owned(),
    };
    format!("{known}; remove it, or write `x-{}` if it is for another program", Shown(key))
}

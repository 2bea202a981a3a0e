//! What identifies a manifest: its kind, its name, its scope, and the ingress that it names as parent.

use std::fmt;

use super::field::{Field, Map, Placed};
use super::shape::{Name, Object, Text};
use super::table::{Entry, Key, Table, Unknown, fields};
use super::yaml::Value;
use crate::manifest::diagnostic::Diagnostic;
use crate::model::text::{Shown, near_miss};
use crate::model::{Kind, ObjectId, Scope};

const NAME_HELP: &str = "add it, as in `metadata: {name: shop}`";

fields! {
    pub static ENVELOPE = Table::new("envelope", Unknown::Free);
    struct Envelope {
        api_version "apiVersion": Text.required("add the kind's own"),
        kind "kind": Name
            .required("add one such as `kind: TlsRoute`; if this is no manifest, move the file out of the folder"),
        metadata "metadata": Object(&METADATA).required(NAME_HELP),
    }
}

fields! {
    static METADATA = Table::new("metadata", Unknown::Free).including(&[&SCOPE, &PARENT]);
    struct MetadataFields {
        name "name": Name.required(NAME_HELP),
    }
}

fields! {
    pub static PARENT = Table::new("parent", Unknown::Free);
    struct ParentFields {
        /// The PublicIngress that serves this route.
        public "public-ingress": Name.not_null(),
        /// The PrivateIngress that serves this route.
        private "private-ingress": Name.not_null(),
    }
}

static SCOPE: Table = Table { entries: &SCOPE_ENTRIES, ..Table::new("scope", Unknown::Free) };

static SCOPE_ENTRIES: [Entry; Scope::KEYS.len()] = {
    let entry = Entry { key: Key::new(""), doc: "Part of the manifest's scope.", shape: &Name };
    let mut entries = [entry; Scope::KEYS.len()];
    let mut at = 0;
    while at < entries.len() {
        entries[at].key = Key::new(Scope::KEYS[at]);
        at += 1;
    }
    entries
};

pub struct Metadata {
    pub name: Placed<String>,
    pub id: ObjectId,
    pub parent: Option<(Exposure, Placed<String>)>,
}

/// Which of the two kinds an ingress is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exposure {
    Public,
    Private,
}

impl Exposure {
    /// The key of `metadata` that names an ingress of this kind.
    pub fn parent_key(self) -> &'static str {
        match self {
            Self::Public => "public-ingress",
            Self::Private => "private-ingress",
        }
    }
}

impl fmt::Display for Exposure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Public => "PublicIngress",
            Self::Private => "PrivateIngress",
        })
    }
}

impl Metadata {
    pub fn read(map: Map<'_>, kind: Kind) -> Option<Self> {
        refuse_nested(map);
        check_labels(map);
        let values = Scope::KEYS.map(|key| map.get(key).and_then(Field::text));
        let scope = Scope::new(values.each_ref().map(Option::as_deref));
        let parent = read_parent(map);

        let fields = MetadataFields::read(map);
        if fields.name.written().is_none()
            && let Some(slip) = map.fields().find(|field| near_miss(field.key, ["name"]).is_some())
        {
            slip.unknown("did you mean `name`?".to_owned());
        }
        let name = fields.name.placed()?;
        Some(Self { id: ObjectId::new(kind, scope, &name.value), name, parent })
    }
}

/// The keys of `metadata` that snigate doesn't read.
pub fn labels(metadata: Map<'_>) -> impl Iterator<Item = Field<'_>> {
    METADATA.unknown_fields(metadata)
}

fn read_parent(metadata: Map<'_>) -> Option<(Exposure, Placed<String>)> {
    let ParentFields { public, private } = ParentFields::read(metadata);
    match (public.field(), private.field()) {
        (None, _) => Some((Exposure::Private, private.placed()?)),
        (Some(_), second) => {
            if let Some(second) = second {
                let help = "keep either `public-ingress` or `private-ingress`";
                second.error("a route is served on one ingress only", help);
            }
            Some((Exposure::Public, public.placed()?))
        }
    }
}

/// Labels are free, but a misspelt parent would make a private route public.
fn check_labels(metadata: Map<'_>) {
    for label in labels(metadata) {
        if let Some(meant) = PARENT.near_miss(label.key) {
            label.unknown(format!("did you mean `{meant}`?"));
        } else if let Some(meant) = near_miss(label.key, Scope::KEYS) {
            let message = format!("`{}` is only a label, and doesn't set the scope", Shown(label.key));
            label.report_key(Diagnostic::warning(message, format!("did you mean `{meant}`?")));
        }
    }
}

/// Refuses a `spec` or a parent that is indented one level too deep, and so would pass for a label.
fn refuse_nested(metadata: Map<'_>) {
    for label in metadata.fields().filter(|label| matches!(label.value(), Value::Map(_))) {
        if label.key == "spec" {
            label.unknown("`spec` belongs beside `metadata`; check the indentation".to_owned());
        }
        for field in label.map().into_iter().flat_map(Map::fields) {
            if let Some(meant) = near_miss(field.key, PARENT.keys()) {
                field.unknown(format!("`{meant}` belongs directly under `metadata`, beside `name`"));
            }
        }
    }
}

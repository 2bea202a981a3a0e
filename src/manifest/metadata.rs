//! What identifies a manifest: its kind, its name, its scope, and the ingress that it names as parent.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use super::field::{Field, Map, Placed, suggestion};
use super::shape::{Name, Object, Text};
use super::table::{Entry, FieldTable, Key, fields};
use super::yaml::{Place, Value};
use crate::model::{Kind, ObjectId, Scope, Shown, fold, near_miss};

/// A DeploymentConfig or an ingress may share its manifest with a platform, whose fields these are.
pub const PLATFORM_FIELDS: &[&str] =
    &["container", "scaling", "health", "version", "region", "domain", "description", "target", "status"];
pub const PARENT_HELP: &str =
    "a route names its ingress in its own `metadata`, with `public-ingress: NAME` or `private-ingress: NAME`";
/// A key with one of these in it may be meant to name a parent, as `ingressClassName` and `parentRefs` are.
const PARENT_WORDS: [&str; 5] = ["ingress", "parent", "gateway", "listener", "entrypoint"];
const NAME_HELP: &str = "add it, as in `metadata: {name: shop}`";

fields! {
    pub static ENVELOPE = FieldTable::new("envelope");
    struct Envelope {
        api_version "apiVersion": Text.required("add the kind's own"),
        kind "kind": Name
            .required("add one such as `kind: TlsRoute`; if this is no manifest, move the file out of the folder"),
        metadata "metadata": Object(&METADATA).required(NAME_HELP),
    }

    static METADATA = FieldTable { is_open: true, includes: &[&SCOPE, &PARENT], ..FieldTable::new("metadata") };
    struct MetadataFields {
        name "name": Name.required(NAME_HELP),
    }

    pub static PARENT = FieldTable::new("parent");
    struct ParentFields {
        /// The PublicIngress that serves this route.
        public "public-ingress": Name.not_null(),
        /// The PrivateIngress that serves this route.
        private "private-ingress": Name.not_null(),
    }
}

static SCOPE: FieldTable = FieldTable { entries: &SCOPE_ENTRIES, ..FieldTable::new("scope") };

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
    pub id: ObjectId,
    /// Where its name is written.
    pub place: Place,
    pub parent: Option<Arc<Parent>>,
}

/// The ingress that a manifest names.
pub struct Parent {
    pub exposure: Exposure,
    pub name: Placed<String>,
}

/// A label such as `ingress: office`. It is an error if its value names an ingress, which only all files can tell.
pub struct ParentLabel {
    pub key: Placed<String>,
    pub value: String,
    /// The kind of the manifest that has it.
    pub on: Kind,
}

/// Which of the two kinds an ingress is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exposure {
    Public,
    Private,
}

impl Exposure {
    pub fn of(ingress: &ObjectId) -> Self {
        if ingress.kind() == Kind::PrivateIngress { Self::Private } else { Self::Public }
    }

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
        write!(f, "{self:?}Ingress")
    }
}

/// `--scope KEY=VALUE`.
#[derive(Clone, Debug)]
pub struct ScopeFilter {
    /// The key's index in [`Scope::KEYS`].
    key: usize,
    value: String,
}

impl ScopeFilter {
    /// Whether manifests of this scope are read. Several filters on one key admit any of their values.
    pub(super) fn admit(filters: &[Self], scope: &Scope) -> bool {
        filters.iter().all(|Self { key, .. }| {
            let admits = |value| filters.iter().any(|filter| filter.key == *key && filter.value == value);
            scope.values()[*key].is_none_or(admits)
        })
    }
}

impl fmt::Display for ScopeFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", Scope::KEYS[self.key], self.value)
    }
}

impl FromStr for ScopeFilter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (key, value) = text.split_once('=').ok_or("write KEY=VALUE, as in `environment=prod`")?;
        let unknown =
            || format!("`{}` is not a scope key; {}", Shown(key), suggestion(key, Scope::KEYS.into_iter()));
        let key = Scope::KEYS.iter().position(|known| *known == key).ok_or_else(unknown)?;
        Ok(Self { key, value: value.to_owned() })
    }
}

impl Metadata {
    pub fn new(id: ObjectId, place: Place) -> Self {
        Self { id, place, parent: None }
    }

    pub fn read(map: Map<'_>, kind: Kind) -> Option<Self> {
        check_labels(map);
        let values = Scope::KEYS.map(|key| map.get(key).and_then(Field::text));
        let scope = Scope::new(values.each_ref().map(Option::as_deref));
        let parent = read_parent(map).map(Arc::new);

        let fields = MetadataFields::read(map);
        if fields.name.written().is_none()
            && let Some(slip) = map.fields().find(|field| near_miss(field.key, ["name"]).is_some())
        {
            slip.unknown(|| "did you mean `name`?".to_owned());
        }
        let name = fields.name.placed()?;
        Some(Self { id: ObjectId::new(kind, scope, &name.value), place: name.place, parent })
    }

    /// Adds those of `map`, which this was read from.
    pub fn find_parent_labels(&self, map: Map<'_>, found: &mut Vec<ParentLabel>) {
        for label in labels(map) {
            self.find_parent_labels_in(label, None, found);
        }
    }

    /// `under` is the nearest key above `field` that looks like a parent, as in `parentRefs: [{name: office}]`.
    fn find_parent_labels_in<'a>(
        &self,
        field: Field<'a>,
        under: Option<Field<'a>>,
        found: &mut Vec<ParentLabel>,
    ) {
        // A parent's own key, or a near miss of it, is an error already.
        if PARENT.near_miss(field.key).is_some() {
            return;
        }
        let label = if looks_like_parent(field.key) { Some(field) } else { under };
        for item in field.items() {
            for child in item.children() {
                self.find_parent_labels_in(child, label, found);
            }
            // A label that repeats the real parent loses nothing.
            if let (Value::Text(_) | Value::Integer(_), Some(label)) = (item.value(), label)
                && let Some(value) = item.text()
                && self.parent.as_ref().is_none_or(|parent| parent.name.value != value)
            {
                let key = label.at_key().placed(Shown(label.key).to_string());
                found.push(ParentLabel { key, value: value.into_owned(), on: self.id.kind() });
            }
        }
    }
}

pub fn looks_like_parent(key: &str) -> bool {
    let word = fold(key);
    !key.starts_with("x-")
        && (PARENT_WORDS.iter().any(|parent| word.contains(parent)) || near_miss(key, PARENT_WORDS).is_some())
}

/// The keys of `metadata` that snigate doesn't read.
pub fn labels(metadata: Map<'_>) -> impl Iterator<Item = Field<'_>> {
    METADATA.unknown_fields(metadata)
}

fn read_parent(metadata: Map<'_>) -> Option<Parent> {
    let ParentFields { public, private } = ParentFields::read(metadata);
    if public.field().is_none() {
        return Some(Parent { exposure: Exposure::Private, name: private.placed()? });
    }
    if let Some(second) = private.field() {
        second.error(
            "a route is served on one ingress only",
            "keep either `public-ingress` or `private-ingress`",
        );
    }
    Some(Parent { exposure: Exposure::Public, name: public.placed()? })
}

/// Labels are free. But a misspelt parent would make a private route public, and a misspelt scope would load a
/// manifest where `--scope` should leave it out.
fn check_labels(metadata: Map<'_>) {
    for label in labels(metadata) {
        if let Some(meant) = PARENT.near_miss(label.key) {
            label.unknown(|| format!("did you mean `{meant}`?"));
        } else if let Some(meant) = near_miss(label.key, Scope::KEYS) {
            let key = Shown(label.key);
            let help = format!("did you mean `{meant}`? If it is a label, write `x-{key}`");
            label.at_key().error(format!("`{key}` doesn't set the scope"), help);
        }
    }
}

//! The one description of a manifest's fields.
//!
//! A [`FieldTable`] lists the fields of one map. The reader's known keys, near misses and hints, the JSON
//! Schema and the CRDs all come from it. To add a field, add an entry to a [`fields!`] block and use it.

use serde_json::{Value, json};

use super::field::{Field, Map};
use crate::model::{fold, near_miss};

/// Declares static [`FieldTable`]s, and for each a struct with a [`FieldSlot`] for each of its entries.
///
/// An entry is `rust_name "key": Shape(arguments)`, then any methods of [`Key`]. Its doc comment is its
/// description in the schemas. An entry that nothing reads doesn't compile, unless its name starts
/// with `_` to say that it is ignored on purpose.
macro_rules! fields {
    ($(
        $vis:vis static $table:ident = $options:expr;
        struct $fields:ident {
            $(
                $(#[doc = $doc:literal])*
                $name:ident $key:literal: $shape:ident $(<$value:ty>)? $(($($argument:expr),*))?
                    $(.$method:ident($($setting:expr),*))*,
            )*
        }
    )*) => {$(
        $vis static $table: $crate::manifest::table::FieldTable = $crate::manifest::table::FieldTable {
            entries: &[$($crate::manifest::table::Entry {
                key: $crate::manifest::table::Key::new($key)$(.$method($($setting),*))*,
                doc: concat!($($doc),*),
                shape: &$shape$(($($argument),*))?,
            }),*],
            ..$options
        };

        #[deny(dead_code)]
        $vis struct $fields<'a> {
            $(pub $name: $crate::manifest::table::FieldSlot<'a, $shape$(<$value>)?>,)*
        }

        impl<'a> $fields<'a> {
            /// Finds the fields in `map`.
            $vis fn read(map: $crate::manifest::field::Map<'a>) -> Self {
                Self {
                    $($name: $crate::manifest::table::FieldSlot {
                        map,
                        key: $crate::manifest::table::Key::new($key)$(.$method($($setting),*))*,
                        shape: const { $shape$(($($argument),*))? },
                    },)*
                }
            }
        }
    )*};
}
pub(super) use fields;

/// The fields of one map.
pub struct FieldTable {
    /// Its name among the JSON Schema's definitions.
    pub name: &'static str,
    pub entries: &'static [Entry],
    /// Tables whose fields stand in the same map, and are read by themselves.
    pub includes: &'static [&'static FieldTable],
    /// Keys that are allowed, and never read.
    pub ignores: &'static [&'static str],
    /// Whether any key is allowed. Otherwise one that the table doesn't list is an error, unless it starts with `x-`.
    pub is_open: bool,
    /// Whether the schema asks for at least one field.
    pub non_empty: bool,
    /// Keys of which the schema for files asks for at least one.
    pub needs_one_of: &'static [&'static str],
}

#[derive(Clone, Copy)]
pub struct Entry {
    pub key: Key,
    pub doc: &'static str,
    pub shape: &'static dyn Shape,
}

#[derive(Clone, Copy)]
pub struct Key {
    pub name: &'static str,
    presence: KeyPresence,
    /// What other proxies call it. These are never read: they only get a hint.
    pub synonyms: &'static [&'static str],
}

#[derive(Clone, Copy)]
enum KeyPresence {
    Optional,
    NotNull,
    Required { help: &'static str },
}

/// A field of one manifest, which may not be written there.
pub struct FieldSlot<'a, S> {
    pub(super) map: Map<'a>,
    pub(super) key: Key,
    pub(super) shape: S,
}

/// What a field's value looks like.
pub trait Shape: Sync {
    fn schema(&self, dialect: Dialect) -> Value;

    /// The table of the value, or of its items.
    fn table(&self) -> Option<&'static FieldTable> {
        None
    }

    fn is_list(&self) -> bool {
        false
    }

    /// The values in `field` that may be maps with the fields of [`Self::table`].
    fn values<'a>(&self, field: Field<'a>) -> Vec<Field<'a>> {
        field.items().collect()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    /// JSON Schema, for files. It allows their shorthands, such as a quoted number.
    File,
    /// A CRD's structural schema, which has one type for each field and no references.
    #[cfg_attr(not(feature = "kubernetes"), allow(dead_code))]
    Crd,
}

impl FieldTable {
    pub const fn new(name: &'static str) -> Self {
        Self {
            name,
            entries: &[],
            includes: &[],
            ignores: &[],
            is_open: false,
            non_empty: false,
            needs_one_of: &[],
        }
    }

    /// Its own entries, after those that it includes.
    pub fn all_entries(&self) -> impl Iterator<Item = &'static Entry> + Clone + use<> {
        self.includes.iter().flat_map(|table| table.entries).chain(self.entries)
    }

    pub fn keys(&self) -> impl Iterator<Item = &'static str> + Clone + use<> {
        self.all_entries().map(|entry| entry.key.name)
    }

    pub fn unknown_fields<'a>(&self, map: Map<'a>) -> impl Iterator<Item = Field<'a>> {
        let is_known = |key: &str| self.keys().any(|known| known == key) || self.ignores.contains(&key);
        map.fields().filter(move |field| !is_known(field.key) && !field.key.starts_with("x-"))
    }

    /// The field that an unknown key looks like a slip for.
    pub fn near_miss(&self, key: &str) -> Option<&'static str> {
        // `{allow:10.0.0.1}` is all one key.
        near_miss(key, self.keys()).or_else(|| near_miss(key.split_once(':')?.0, self.keys()))
    }

    /// The field that `key` is, or is a slip for, or is another proxy's word for.
    pub fn meant_by(&self, key: &str) -> Option<&'static str> {
        let word = fold(key);
        let has_synonym =
            |entry: &&Entry| entry.key.synonyms.iter().any(|synonym| synonym.eq_ignore_ascii_case(&word));
        let meant = self.all_entries().find(has_synonym).map(|entry| entry.key.name);
        meant.or_else(|| near_miss(key, self.keys())).filter(|_| !key.starts_with("x-"))
    }

    /// The same for one field. It is quick to say no, since it is asked of the fields of every action.
    pub fn is_meant_by(&self, field: &Key, key: &str) -> bool {
        let word = fold(key);
        let is_synonym = field.synonyms.iter().any(|synonym| synonym.eq_ignore_ascii_case(&word));
        (is_synonym || near_miss(key, [field.name]).is_some()) && self.meant_by(key) == Some(field.name)
    }

    /// The first field that is `wanted`, in this table or else in one below it.
    pub fn find(&self, wanted: &impl Fn(&Key) -> bool) -> Option<Home> {
        if let Some(entry) = self.all_entries().find(|entry| wanted(&entry.key)) {
            return Some(Home { key: entry.key.name, above: Vec::new() });
        }
        self.all_entries().find_map(|entry| {
            let mut home = entry.shape.table()?.find(wanted)?;
            home.above.push(entry);
            Some(home)
        })
    }

    pub fn schema(&self, dialect: Dialect) -> Value {
        let mut schema = json!({"type": "object", "properties": {}});
        let mut required = Vec::new();
        for Entry { key, doc, shape } in self.all_entries() {
            let mut property = shape.schema(dialect);
            if !doc.is_empty() {
                property["description"] = doc.trim().into();
            }
            if matches!(key.presence, KeyPresence::Required { .. }) {
                required.push(key.name);
            } else if dialect == Dialect::Crd {
                property["nullable"] = true.into();
            }
            schema["properties"][key.name] = property;
        }
        if !required.is_empty() {
            schema["required"] = required.into();
        }
        if dialect == Dialect::File && !self.needs_one_of.is_empty() {
            schema["anyOf"] = self.needs_one_of.iter().map(|key| json!({"required": [key]})).collect();
        }
        if self.non_empty {
            schema["minProperties"] = 1.into();
        }
        // A CRD may not say so beside `properties`; the API server prunes unknown fields itself.
        if !self.is_open && dialect == Dialect::File {
            for key in self.ignores {
                schema["properties"][key] = json!({"description": "Ignored."});
            }
            schema["patternProperties"] = json!({"^x-": {}});
            schema["additionalProperties"] = false.into();
        }
        schema
    }
}

/// Where a field stands. It displays as "under `spec.contract`" or "in an item of `rules`".
pub struct Home {
    pub key: &'static str,
    /// The entries that lead to it, innermost first.
    above: Vec<&'static Entry>,
}

impl std::fmt::Display for Home {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let maps = self.above.iter().take_while(|entry| !entry.shape.is_list());
        let mut path: Vec<_> = maps.map(|entry| entry.key.name).collect();
        path.reverse();
        match self.above.first() {
            None => f.write_str("at the top of the manifest"),
            Some(list) if path.is_empty() => write!(f, "in an item of `{}`", list.key.name),
            Some(_) => write!(f, "under `{}`", path.join(".")),
        }
    }
}

impl Entry {
    /// One without a description, for a table that needs no [`fields!`] block.
    pub const fn new(key: Key, shape: &'static dyn Shape) -> Self {
        Self { key, doc: "", shape }
    }
}

impl Key {
    /// An optional key. Written without a value, it counts as left out.
    pub const fn new(name: &'static str) -> Self {
        Self { name, presence: KeyPresence::Optional, synonyms: &[] }
    }

    /// It may be left out, but written without a value it is an error.
    pub const fn not_null(self) -> Self {
        Self { presence: KeyPresence::NotNull, ..self }
    }

    /// `help` goes with the error where it is missing.
    pub const fn required(self, help: &'static str) -> Self {
        Self { presence: KeyPresence::Required { help }, ..self }
    }

    pub const fn synonyms(self, synonyms: &'static [&'static str]) -> Self {
        Self { synonyms, ..self }
    }

    /// Its field in `map`, if it is given. A required one that is missing is reported.
    pub fn field(self, map: Map<'_>) -> Option<Field<'_>> {
        match self.presence {
            KeyPresence::Optional => map.get(self.name),
            KeyPresence::NotNull => map.written(self.name),
            KeyPresence::Required { help } => map.require(self.name, help),
        }
    }
}

impl<'a, S> FieldSlot<'a, S> {
    pub fn field(&self) -> Option<Field<'a>> {
        self.key.field(self.map)
    }

    /// The field if its key is there, even with no value. Nothing is reported.
    pub fn written(&self) -> Option<Field<'a>> {
        self.map.written(self.key.name)
    }

    /// For a required field whose help depends on the manifest.
    pub fn require(&self, help: &str) -> Option<Field<'a>> {
        self.map.require(self.key.name, help)
    }
}

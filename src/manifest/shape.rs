//! The shapes of fields' values. Each says how it is read, and what its schema is.
//!
//! A `fields!` entry names its shape as a type and as a value, so each [`Scalar`] is both.

#![allow(non_upper_case_globals)]

use std::time;

use serde_json::json;

use super::field::{Field, Map, Placed, suggestion};
use super::table::Dialect::{self, Crd, File};
use super::table::{FieldSlot, FieldTable, Shape};
use super::yaml::Value;
use crate::model::{self, Hostname, Shown, duration, parse_fqdn, parse_port};

type Schema = serde_json::Value;

const FQDN_PATTERN: &str =
    r"^([a-zA-Z0-9]([-a-zA-Z0-9]{0,61}[a-zA-Z0-9])?\.)+[a-zA-Z]([-a-zA-Z0-9]{0,61}[a-zA-Z0-9])?\.?$";
const FILE_DURATION_PATTERN: &str = r"^(|0|\+?(([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$";
const CRD_DURATION_PATTERN: &str = r"^(([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|µs|ms|s|m|h))*$";
const DIGITS_PATTERN: &str = "^[0-9]+$";
const RATE_PATTERN: &str = r"^[0-9]+(/(([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)?$";
/// The longest DNS name, and the longest name of a Kubernetes object.
const MAX_NAME_LENGTH: usize = 253;

/// A shape that is read as one value. A wrong one is reported, and gives `None`.
pub struct Scalar<T> {
    schema: fn(Dialect) -> Schema,
    read: fn(Field<'_>) -> Option<T>,
}

impl<T> Shape for Scalar<T> {
    fn schema(&self, dialect: Dialect) -> Schema {
        (self.schema)(dialect)
    }
}

impl<T> FieldSlot<'_, Scalar<T>> {
    pub fn value(&self) -> Option<T> {
        self.field().and_then(self.shape.read)
    }

    pub fn placed(&self) -> Option<Placed<T>> {
        self.field()?.read_placed(self.shape.read)
    }
}

/// A value that is accepted and never looked at. A CRD needs a type, and takes text.
pub type Unused = Scalar<()>;
pub const Unused: Unused =
    Scalar { schema: |dialect| if dialect == Crd { Text.schema(Crd) } else { json!({}) }, read: |_| None };

pub type Text = Scalar<String>;
pub const Text: Text =
    Scalar { schema: |_| json!({"type": "string"}), read: |field| field.text().map(String::from) };

/// Text that names something, and so can't be empty.
pub type Name = Scalar<String>;
pub const Name: Name = Scalar {
    schema: |dialect| match dialect {
        File => json!({"type": ["string", "integer"]}),
        Crd => json!({"type": "string", "minLength": 1, "maxLength": MAX_NAME_LENGTH}),
    },
    read: |field| field.name(),
};

pub type Fqdn = Scalar<Hostname>;
pub const Fqdn: Fqdn = Scalar {
    schema: |dialect| match dialect {
        // A file may have the name in Unicode.
        File => Text.schema(File),
        Crd => json!({"type": "string", "pattern": FQDN_PATTERN, "maxLength": MAX_NAME_LENGTH}),
    },
    read: |field| field.parse("a fully qualified domain name", parse_fqdn),
};

pub type Boolean = Scalar<bool>;
pub const Boolean: Boolean = Scalar {
    schema: |_| json!({"type": "boolean"}),
    // YAML 1.1, which many tools still write, has more words for true and false.
    read: |field| match field.text()?.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => Some(true),
        "false" | "no" | "off" => Some(false),
        _ => field.invalid("true or false", "write `true` or `false`"),
    },
};

/// A port from 1 to 65535.
pub type Port = Scalar<u16>;
pub const Port: Port = Scalar {
    schema: |dialect| Integer(1, u16::MAX.into()).schema(dialect),
    read: |field| Integer(1, u16::MAX.into()).read(field)?.try_into().ok(),
};

/// A duration as Go writes it. Empty text means the default, and gives `None` without an error.
pub type Duration = Scalar<time::Duration>;
pub const Duration: Duration = Scalar {
    schema: |dialect| match dialect {
        // Zero is the one number that needs no unit.
        File => {
            json!({"type": ["string", "integer"], "minimum": 0, "maximum": 0, "pattern": FILE_DURATION_PATTERN})
        }
        Crd => json!({"type": "string", "pattern": CRD_DURATION_PATTERN}),
    },
    read: |field| match field.value() {
        Value::Text(text) if text.is_empty() => None,
        Value::Float(number) => field.mismatch("a duration", &format!("add a unit, as in `{number}s`")),
        _ => field.parse("a duration", duration::parse),
    },
};

/// A duration that is more than zero.
pub type PositiveDuration = Scalar<time::Duration>;
pub const PositiveDuration: PositiveDuration = Scalar {
    schema: Duration.schema,
    read: |field| {
        let help = "write a time such as `5s`, or remove it for the default";
        match (Duration.read)(field)? {
            time::Duration::ZERO => field.refuse(format!("`{}` must be more than zero", field.key), help),
            duration => Some(duration),
        }
    },
};

/// A count in a second, or a count over a duration.
pub type Rate = Scalar<model::Rate>;
pub const Rate: Rate = Scalar {
    schema: |dialect| match dialect {
        File => json!({"type": ["integer", "string"], "minimum": 1, "pattern": RATE_PATTERN}),
        // The field is released as an integer, and a CRD's field has one type.
        Crd => Integer(1, u32::MAX).schema(Crd),
    },
    read: |field| match field.as_str() {
        Some(text) if text.contains('/') => field.parse("a whole number over a duration", str::parse),
        _ => Integer(1, u32::MAX).read(field).map(model::Rate::per_second),
    },
};

/// A map of port to label, read as its ports.
pub type PortLabels = Scalar<Vec<u16>>;
pub const PortLabels: PortLabels = Scalar {
    schema: |dialect| match dialect {
        File => json!({"type": "object", "propertyNames": {"pattern": DIGITS_PATTERN}}),
        Crd => json!({"type": "object", "additionalProperties": Text.schema(Crd)}),
    },
    read: |field| {
        let help = "write each port as a key with a label, as in `ports: {8443: tls}`";
        let Some(map) = field.as_map() else {
            return field.refuse(format!("`{}` must be a map of port to label", field.key), help);
        };
        let port = |entry: Field<'_>| {
            let Ok(port) = parse_port(entry.key) else {
                let message = format!("`{}` is not a port from 1 to 65535", Shown(entry.key));
                return entry.at_key().refuse(message, help);
            };
            if entry.is_collection() {
                entry.at_key().error(format!("port {port} has more than a label"), help);
            }
            Some(port)
        };
        Some(map.fields().filter_map(port).collect())
    },
};

/// A whole number from the first bound to the second.
pub struct Integer(pub u32, pub u32);

impl Shape for Integer {
    fn schema(&self, dialect: Dialect) -> Schema {
        let Self(min, max) = *self;
        let mut schema = match dialect {
            File => json!({"type": ["integer", "string"], "pattern": DIGITS_PATTERN}),
            Crd => json!({"type": "integer"}),
        };
        schema["minimum"] = min.into();
        if max < u32::MAX {
            schema["maximum"] = max.into();
        }
        schema
    }
}

impl Integer {
    fn read(&self, field: Field<'_>) -> Option<u32> {
        let Self(min, max) = *self;
        let help = || format!("write a whole number from {min} to {max}");
        let number = match field.value() {
            Value::Integer(number) => *number,
            Value::Float(number) if number.fract() == 0.0 => *number as i128,
            Value::Text(text) => {
                text.trim().parse().ok().or_else(|| field.invalid("a whole number", help()))?
            }
            _ => return field.mismatch("a whole number", &help()),
        };
        let within = u32::try_from(number).ok().filter(|number| (min..=max).contains(number));
        within.or_else(|| field.refuse(format!("`{}` is out of range: {number}", Shown(field.key)), help()))
    }
}

impl FieldSlot<'_, Integer> {
    pub fn value(&self) -> Option<u32> {
        self.shape.read(self.field()?)
    }
}

/// One of these words, each with what it stands for.
pub struct OneOf<T: 'static>(pub &'static [(&'static str, T)]);

impl<T: Sync> Shape for OneOf<T> {
    fn schema(&self, _: Dialect) -> Schema {
        json!({"type": "string", "enum": self.0.iter().map(|(word, _)| word).collect::<Vec<_>>()})
    }
}

impl<T: Copy> FieldSlot<'_, OneOf<T>> {
    pub fn value(&self) -> Option<T> {
        let field = self.field()?;
        let text = field.text()?;
        let choices = self.shape.0.iter();
        match choices.clone().find(|(word, _)| *word == text.trim()) {
            Some((_, value)) => Some(*value),
            None => field.invalid("a known value", suggestion(text.trim(), choices.map(|(word, _)| *word))),
        }
    }
}

/// A map with the fields of a table.
pub struct Object(pub &'static FieldTable);

impl Shape for Object {
    fn schema(&self, dialect: Dialect) -> Schema {
        match dialect {
            File => json!({"$ref": format!("#/definitions/{}", self.0.name)}),
            Crd => self.0.schema(dialect),
        }
    }

    fn table(&self) -> Option<&'static FieldTable> {
        Some(self.0)
    }
}

impl<'a> FieldSlot<'a, Object> {
    pub fn map(&self) -> Option<Map<'a>> {
        self.field()?.map()
    }
}

/// A map whose keys its author chooses. Each value is text, a list of text, or a map with the fields of a table.
pub struct Keyed(pub &'static FieldTable);

impl Shape for Keyed {
    fn schema(&self, dialect: Dialect) -> Schema {
        let forms = [List(&Text, Length::NonEmpty("")).schema(dialect), Object(self.0).schema(dialect)];
        json!({"type": "object", "minProperties": 1, "additionalProperties": {"anyOf": forms}})
    }

    fn table(&self) -> Option<&'static FieldTable> {
        Some(self.0)
    }

    fn is_list(&self) -> bool {
        true
    }

    fn values<'a>(&self, field: Field<'a>) -> Vec<Field<'a>> {
        field.children().collect()
    }
}

impl<'a> FieldSlot<'a, Keyed> {
    /// A map without entries is reported, with `help`.
    pub fn entries(&self, help: &str) -> impl Iterator<Item = Field<'a>> + use<'a> {
        let map = self.field().and_then(Field::map);
        if let Some(Map { field, .. }) = map.filter(|map| map.fields().next().is_none()) {
            field.error(format!("`{}` is empty", field.key), help);
        }
        map.into_iter().flat_map(Map::fields)
    }
}

/// A list of one shape. In a file, one value stands for a list of one.
pub struct List(pub &'static dyn Shape, pub Length);

/// How long a list may be. The text is the help where it isn't.
#[derive(Clone, Copy)]
pub enum Length {
    Any,
    NonEmpty(&'static str),
    AtMost(usize, &'static str),
}

impl Shape for List {
    fn schema(&self, dialect: Dialect) -> Schema {
        let item = self.0.schema(dialect);
        let mut list = json!({"type": "array", "items": item});
        match self.1 {
            Length::Any => {}
            Length::NonEmpty(_) => list["minItems"] = 1.into(),
            Length::AtMost(max, _) => list["maxItems"] = max.into(),
        }
        if dialect == File { json!({"anyOf": [list, item]}) } else { list }
    }

    fn table(&self) -> Option<&'static FieldTable> {
        self.0.table()
    }

    fn is_list(&self) -> bool {
        true
    }
}

impl<'a> FieldSlot<'a, List> {
    /// The items, of which there are none if the list is left out. A wrong length is reported.
    pub fn items(&self) -> impl Iterator<Item = Field<'a>> + use<'a> {
        let field = self.field();
        let mut room = usize::MAX;
        match (field, self.shape.1) {
            (Some(field), Length::NonEmpty(help)) if field.items().next().is_none() => {
                field.error(format!("`{}` is empty", field.key), help);
            }
            (Some(field), Length::AtMost(max, help)) => {
                room = max;
                if let Some(item) = field.items().nth(max) {
                    item.error(format!("`{}` has more than the limit of {max} items", field.key), help);
                }
            }
            _ => {}
        }
        field.into_iter().flat_map(Field::items).take(room)
    }
}

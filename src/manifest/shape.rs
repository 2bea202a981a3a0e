//! The shapes of fields' values. Each says how it is read, and what its schema is.

use std::time;

use serde_json::json;

use super::field::{Field, Map, Placed, suggestion};
use super::table::{Dialect, Scalar, Shape, Slot, Table};
use super::yaml::Value;
use crate::manifest::diagnostic::Diagnostic;
use crate::model::address::parse_port;
use crate::model::hostname::Hostname;
use crate::model::text::Shown;
use crate::model::{duration, parse_fqdn};

type Schema = serde_json::Value;

const FQDN_PATTERN: &str =
    r"^([a-zA-Z0-9]([-a-zA-Z0-9]{0,61}[a-zA-Z0-9])?\.)+[a-zA-Z]([-a-zA-Z0-9]{0,61}[a-zA-Z0-9])?\.?$";
const FILE_DURATION_PATTERN: &str = r"^(|0|\+?(([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h))+)$";
const CRD_DURATION_PATTERN: &str = r"^(([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|µs|ms|s|m|h))*$";
const DIGITS_PATTERN: &str = "^[0-9]+$";
/// The longest DNS name, and the longest name of a Kubernetes object.
const MAX_NAME_LENGTH: usize = 253;

impl<S: Scalar> Slot<'_, S> {
    pub fn value(&self) -> Option<S::Value> {
        self.shape.read(self.field()?)
    }

    pub fn placed(&self) -> Option<Placed<S::Value>> {
        let field = self.field()?;
        Some(field.placed(self.shape.read(field)?))
    }
}

/// A value that is accepted and never looked at. A CRD needs a type, and takes text.
pub struct Unused;

impl Shape for Unused {
    fn schema(&self, dialect: Dialect) -> Schema {
        match dialect {
            Dialect::File => json!({}),
            Dialect::Crd => Text.schema(dialect),
        }
    }
}

pub struct Text;

impl Shape for Text {
    fn schema(&self, _: Dialect) -> Schema {
        json!({"type": "string"})
    }
}

impl Scalar for Text {
    type Value = String;

    fn read(&self, field: Field<'_>) -> Option<String> {
        field.text().map(String::from)
    }
}

/// Text that names something, and so can't be empty.
pub struct Name;

impl Shape for Name {
    fn schema(&self, dialect: Dialect) -> Schema {
        match dialect {
            Dialect::File => json!({"type": ["string", "integer"]}),
            Dialect::Crd => json!({"type": "string", "minLength": 1, "maxLength": MAX_NAME_LENGTH}),
        }
    }
}

impl Scalar for Name {
    type Value = String;

    fn read(&self, field: Field<'_>) -> Option<String> {
        field.name()
    }
}

pub struct Fqdn;

impl Shape for Fqdn {
    fn schema(&self, dialect: Dialect) -> Schema {
        match dialect {
            // A file may have the name in Unicode.
            Dialect::File => Text.schema(dialect),
            Dialect::Crd => json!({"type": "string", "pattern": FQDN_PATTERN, "maxLength": MAX_NAME_LENGTH}),
        }
    }
}

impl Scalar for Fqdn {
    type Value = Hostname;

    fn read(&self, field: Field<'_>) -> Option<Hostname> {
        field.parse("a fully qualified domain name", parse_fqdn)
    }
}

pub struct Boolean;

impl Shape for Boolean {
    fn schema(&self, _: Dialect) -> Schema {
        json!({"type": "boolean"})
    }
}

impl Scalar for Boolean {
    type Value = bool;

    fn read(&self, field: Field<'_>) -> Option<bool> {
        // YAML 1.1, which many tools still write, has more words for these.
        match field.text()?.trim().to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" => Some(true),
            "false" | "no" | "off" => Some(false),
            _ => field.invalid("true or false", "write `true` or `false`"),
        }
    }
}

/// A whole number from the first bound to the second.
pub struct Integer(pub u32, pub u32);

impl Shape for Integer {
    fn schema(&self, dialect: Dialect) -> Schema {
        let Self(min, max) = *self;
        let mut schema = match dialect {
            Dialect::File => json!({"type": ["integer", "string"], "pattern": DIGITS_PATTERN}),
            Dialect::Crd => json!({"type": "integer"}),
        };
        schema["minimum"] = min.into();
        if max < u32::MAX {
            schema["maximum"] = max.into();
        }
        schema
    }
}

impl Scalar for Integer {
    type Value = u32;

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
        if within.is_none() {
            field.error(format!("`{}` is out of range: {number}", Shown(field.key)), help());
        }
        within
    }
}

/// A port from 1 to 65535.
pub struct Port;

impl Shape for Port {
    fn schema(&self, dialect: Dialect) -> Schema {
        Integer(1, u16::MAX.into()).schema(dialect)
    }
}

impl Scalar for Port {
    type Value = u16;

    fn read(&self, field: Field<'_>) -> Option<u16> {
        Integer(1, u16::MAX.into()).read(field)?.try_into().ok()
    }
}

/// A duration as Go writes it. Empty text means the default, and gives `None` without an error.
pub struct Duration;

impl Shape for Duration {
    fn schema(&self, dialect: Dialect) -> Schema {
        match dialect {
            // Zero is the one number that needs no unit.
            Dialect::File => {
                json!({"type": ["string", "integer"], "minimum": 0, "maximum": 0, "pattern": FILE_DURATION_PATTERN})
            }
            Dialect::Crd => json!({"type": "string", "pattern": CRD_DURATION_PATTERN}),
        }
    }
}

impl Scalar for Duration {
    type Value = time::Duration;

    fn read(&self, field: Field<'_>) -> Option<time::Duration> {
        match field.value() {
            Value::Text(text) if text.is_empty() => None,
            Value::Float(number) => field.mismatch("a duration", &format!("add a unit, as in `{number}s`")),
            _ => field.parse("a duration", duration::parse),
        }
    }
}

/// A [`Duration`] that is more than zero.
pub struct PositiveDuration;

impl Shape for PositiveDuration {
    fn schema(&self, dialect: Dialect) -> Schema {
        Duration.schema(dialect)
    }
}

impl Scalar for PositiveDuration {
    type Value = time::Duration;

    fn read(&self, field: Field<'_>) -> Option<time::Duration> {
        let duration = Duration.read(field)?;
        if duration.is_zero() {
            field.error(
                format!("`{}` must be more than zero", field.key),
                "write a time such as `5s`, or remove it for the default",
            );
            return None;
        }
        Some(duration)
    }
}

/// One of these words, each with what it stands for.
pub struct Choice<T: 'static>(pub &'static [(&'static str, T)]);

impl<T> Choice<T> {
    fn words(&self) -> impl Iterator<Item = &'static str> + Clone {
        self.0.iter().map(|(word, _)| *word)
    }
}

impl<T: Sync> Shape for Choice<T> {
    fn schema(&self, _: Dialect) -> Schema {
        json!({"type": "string", "enum": self.words().collect::<Vec<_>>()})
    }
}

impl<T: Copy> Scalar for Choice<T> {
    type Value = T;

    fn read(&self, field: Field<'_>) -> Option<T> {
        let text = field.text()?;
        match self.0.iter().find(|(word, _)| *word == text.trim()) {
            Some((_, value)) => Some(*value),
            None => field.invalid("a known value", suggestion(text.trim(), self.words())),
        }
    }
}

/// A map of port to label, read as its ports.
pub struct PortLabels;

impl Shape for PortLabels {
    fn schema(&self, dialect: Dialect) -> Schema {
        match dialect {
            Dialect::File => json!({"type": "object", "propertyNames": {"pattern": DIGITS_PATTERN}}),
            Dialect::Crd => json!({"type": "object", "additionalProperties": Text.schema(dialect)}),
        }
    }
}

impl Scalar for PortLabels {
    type Value = Vec<u16>;

    fn read(&self, field: Field<'_>) -> Option<Vec<u16>> {
        let help = "write each port as a key with a label, as in `ports: {8443: tls}`";
        if !matches!(field.value(), Value::Map(_)) {
            field.error(format!("`{}` must be a map of port to label", field.key), help);
            return None;
        }
        let mut ports = Vec::new();
        for entry in field.map()?.fields() {
            let Ok(port) = parse_port(entry.key) else {
                let message = format!("`{}` is not a port from 1 to 65535", Shown(entry.key));
                entry.report_key(Diagnostic::error(message, help));
                continue;
            };
            if entry.is_collection() {
                entry.report_key(Diagnostic::error(format!("port {port} has more than a label"), help));
            }
            ports.push(port);
        }
        Some(ports)
    }
}

/// A map with the fields of a table.
pub struct Object(pub &'static Table);

impl Shape for Object {
    fn schema(&self, dialect: Dialect) -> Schema {
        match dialect {
            Dialect::File => json!({"$ref": format!("#/definitions/{}", self.0.name)}),
            Dialect::Crd => self.0.schema(dialect),
        }
    }

    fn table(&self) -> Option<&'static Table> {
        Some(self.0)
    }
}

impl<'a> Slot<'a, Object> {
    pub fn map(&self) -> Option<Map<'a>> {
        self.field()?.map()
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
        match dialect {
            Dialect::File => json!({"anyOf": [list, item]}),
            Dialect::Crd => list,
        }
    }

    fn table(&self) -> Option<&'static Table> {
        self.0.table()
    }

    fn is_list(&self) -> bool {
        true
    }
}

impl<'a> Slot<'a, List> {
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

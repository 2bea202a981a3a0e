//! How the model's values are spelt in a view.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value, json};

use crate::model::{NamePattern, NameRegex};

/// A list of networks may have thousands.
const ITEMS_IN_A_FIELD: usize = 20;

/// A value that is serialised as a manifest spells it.
#[derive(Clone, PartialEq)]
pub struct Spelt<T>(pub T);

impl<T: Display> Serialize for Spelt<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Spelt<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map(Self).map_err(D::Error::custom)
    }
}

pub fn spelt<T: Copy>(items: &[T]) -> Vec<Spelt<T>> {
    items.iter().copied().map(Spelt).collect()
}

impl Serialize for NamePattern {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for NamePattern {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        match name.strip_prefix('~') {
            Some(pattern) => NameRegex::parse(pattern).map(Self::Regex).map_err(D::Error::custom),
            None if name.starts_with('(') => Ok(Self::NoSni),
            None => Self::parse(&name).map_err(D::Error::custom),
        }
    }
}

pub fn sorted<'a>(names: impl IntoIterator<Item = &'a NamePattern>) -> Vec<NamePattern> {
    let mut names: Vec<_> = names.into_iter().cloned().collect();
    names.sort_by_cached_key(ToString::to_string);
    names
}

/// Serialises as the list that the function gives, and holds only one item at a time.
pub struct LazyList<F>(pub F);

impl<F: Fn() -> I, I: Iterator<Item: Serialize>> Serialize for LazyList<F> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0())
    }
}

pub fn strings(items: impl IntoIterator<Item: ToString>) -> Vec<String> {
    items.into_iter().map(|item| item.to_string()).collect()
}

/// A manifest spells each choice as its variant is named, with a small first letter.
pub fn word(choice: &impl Debug) -> String {
    let mut word = format!("{choice:?}");
    word[..1].make_ascii_lowercase();
    word
}

pub fn percent(share: f64) -> String {
    format!("{}%", (share * 1000.0).round() / 10.0)
}

/// The first `most` of the items, and then how many more there are.
pub fn abridged<T: From<String>>(items: impl ExactSizeIterator<Item = T>, most: usize) -> Vec<T> {
    let more = (items.len() > most).then(|| format!("and {} more", items.len() - most).into());
    items.take(most).chain(more).collect()
}

/// A view for people: without the fields that aren't set, and with long lists cut.
pub fn set_fields<T: Serialize + Default + PartialEq>(view: &T) -> Map<String, Value> {
    // Most rules set nothing, and `/status` asks for each of them.
    if *view == T::default() {
        return Map::new();
    }
    let Value::Object(mut fields) = json!(view) else { return Map::new() };
    fields.retain(|field, value| match value {
        Value::Array(items) => {
            *items = abridged(items.drain(..), ITEMS_IN_A_FIELD);
            // An empty `allow` admits nobody.
            !items.is_empty() || field == "allow"
        }
        _ => !matches!(value, Value::Null | Value::Bool(false)),
    });
    fields
}

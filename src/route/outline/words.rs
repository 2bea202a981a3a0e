//! Values as a manifest spells them.

use serde::{Deserialize, Serialize};

use crate::model::hostname::{NameError, NamePattern};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Name(pub NamePattern);

impl From<Name> for String {
    fn from(name: Name) -> Self {
        name.0.to_string()
    }
}

impl TryFrom<String> for Name {
    type Error = NameError;

    fn try_from(text: String) -> Result<Self, NameError> {
        if text.starts_with('(') { Ok(Self(NamePattern::NoSni)) } else { NamePattern::parse(&text).map(Self) }
    }
}

pub fn strings(items: &[impl ToString]) -> Vec<String> {
    items.iter().map(ToString::to_string).collect()
}

/// A manifest spells each choice as its variant is named, with a small first letter.
pub fn word(choice: &impl std::fmt::Debug) -> String {
    let mut word = format!("{choice:?}");
    word[..1].make_ascii_lowercase();
    word
}

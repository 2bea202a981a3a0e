//! Patterns for the SPIFFE ids in clients' certificates.

use std::str::FromStr;

/// A SPIFFE id to admit. With a trailing `*` it is a prefix.
#[derive(Clone, Debug)]
pub struct IdentityPattern(String);

impl IdentityPattern {
    pub fn covers(&self, id: &str) -> bool {
        self.0.strip_suffix('*').map_or(self.0 == id, |start| id.starts_with(start))
    }
}

impl FromStr for IdentityPattern {
    type Err = InvalidIdentity;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let start = text.strip_suffix('*').unwrap_or(text);
        let valid = text == "*" || (start.starts_with("spiffe://") && !start.contains('*'));
        valid.then(|| Self(text.to_owned())).ok_or(InvalidIdentity)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("write an id such as spiffe://cluster.local/ns/dev/sa/billing, which may end in `*`")]
pub struct InvalidIdentity;

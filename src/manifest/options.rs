//! What the command line says about reading manifests.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use super::field::suggestion;
use super::file::ManifestFile;
use crate::model::Scope;
use crate::model::address::ListenAddr;
use crate::model::text::Shown;

#[derive(Clone, Default)]
pub struct Options {
    /// The addresses of ingresses that name none.
    pub listen: Vec<ListenAddr>,
    pub scope: Vec<ScopeFilter>,
    /// What `--route` stands for.
    pub routes: Option<Arc<ManifestFile>>,
}

/// `--scope KEY=VALUE`.
#[derive(Clone, Debug)]
pub struct ScopeFilter {
    /// The key's index in [`Scope::KEYS`].
    key: usize,
    value: String,
}

#[derive(Debug, thiserror::Error)]
pub enum ScopeFilterError {
    #[error("write KEY=VALUE, as in `environment=prod`")]
    NoValue,
    #[error("`{}` is not a scope key; {}", Shown(.0), suggestion(.0, Scope::KEYS.into_iter()))]
    UnknownKey(String),
}

impl Options {
    /// Whether manifests of this scope are read. Several filters on one key admit any of their values.
    pub(super) fn admits(&self, scope: &Scope) -> bool {
        self.scope.iter().all(|ScopeFilter { key, .. }| {
            let admits = |value| self.scope.iter().any(|filter| filter.key == *key && filter.value == value);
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
    type Err = ScopeFilterError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (key, value) = text.split_once('=').ok_or(ScopeFilterError::NoValue)?;
        match Scope::KEYS.iter().position(|known| *known == key) {
            Some(key) => Ok(Self { key, value: value.to_owned() }),
            None => Err(ScopeFilterError::UnknownKey(key.to_owned())),
        }
    }
}

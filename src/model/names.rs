//! The names that a Domain may have, and ask a certificate for.

use std::fmt;
use std::str::FromStr;

use crate::model::hostname::{Hostname, NameError};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ObjectNameError {
    #[error("use up to 63 lower-case letters, digits and `-`, with a letter or digit at each end")]
    Namespace,
    #[error("use up to 253 lower-case letters, digits, `-` and `.`, with a letter or digit at each end")]
    Name,
    #[error("write NAMESPACE/NAME, as in `dev/billing`")]
    NoSlash,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FqdnError {
    #[error("it must be one host, not a wildcard")]
    Wildcard,
    #[error(transparent)]
    Hostname(#[from] NameError),
    #[error("write a full name of letters, digits and hyphens, as in `api.example.com`")]
    NotCertifiable,
}

/// A namespace and a name that Kubernetes would allow, so that both are safe in a path.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize)]
pub struct ObjectName {
    namespace: String,
    name: String,
}

impl ObjectName {
    pub fn new(namespace: &str, name: &str) -> Result<Self, ObjectNameError> {
        Self::check_namespace(namespace).and(Self::check_name(name))?;
        Ok(Self { namespace: namespace.to_owned(), name: name.to_owned() })
    }

    pub fn check_namespace(namespace: &str) -> Result<(), ObjectNameError> {
        let valid = namespace.len() <= 63 && is_label(namespace);
        valid.then_some(()).ok_or(ObjectNameError::Namespace)
    }

    pub fn check_name(name: &str) -> Result<(), ObjectNameError> {
        let valid = name.len() <= 253 && name.split('.').all(is_label);
        valid.then_some(()).ok_or(ObjectNameError::Name)
    }

    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    pub fn name(&self) -> &str {
        &self.name
    }
}

impl FromStr for ObjectName {
    type Err = ObjectNameError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (namespace, name) = text.split_once('/').ok_or(ObjectNameError::NoSlash)?;
        Self::new(namespace, name)
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

fn is_label(label: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    !label.is_empty() && label.bytes().all(allowed) && !label.starts_with('-') && !label.ends_with('-')
}

/// A name that a CA would certify: two or more labels of letters, digits and hyphens.
pub fn parse_fqdn(text: &str) -> Result<Hostname, FqdnError> {
    if text.contains('*') {
        return Err(FqdnError::Wildcard);
    }
    let host = Hostname::parse(text)?;
    let labels: Vec<&str> = host.as_str().split('.').collect();
    let is_address = labels.last().is_some_and(|last| last.bytes().all(|byte| byte.is_ascii_digit()));
    if labels.len() < 2
        || is_address
        || host.as_str().len() > 253
        || !labels.iter().all(|label| label.len() <= 63 && is_label(label))
    {
        return Err(FqdnError::NotCertifiable);
    }
    Ok(host)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_can_leave_a_folder() {
        assert!("dev/api.v2".parse::<ObjectName>().is_ok());
        for text in
            ["dev/..", "../x", "dev/a/b", "dev/.a", "dev/", "/a", "Dev/a", "a.b/c", "dev/a\0", "dev/-a"]
        {
            assert!(text.parse::<ObjectName>().is_err(), "{text}");
        }
    }

    #[test]
    fn only_certifiable_names_are_fqdns() {
        assert_eq!(parse_fqdn("App.Client-A.co.za.").unwrap().as_str(), "app.client-a.co.za");
        for text in [
            "localhost",
            "*.a.test",
            "10.0.0.1",
            "a_b.test",
            "-a.test",
            "a.test:1",
            &format!("{}.test", "a".repeat(64)),
        ] {
            assert!(parse_fqdn(text).is_err(), "{text}");
        }
    }
}

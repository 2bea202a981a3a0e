//! Domains: hosts whose certificate and mapping the gateway looks after.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::backend::Destination;
use super::builder::{ActionSpec, RouteBuilder};
use super::hostname::{Hostname, NameError, NamePattern};
use super::id::ObjectId;
use super::ingress::Ingress;
use super::route::{Match, Route, Section};

/// What a Domain asks for.
#[derive(Clone, Debug, PartialEq)]
pub struct Domain {
    pub name: ObjectName,
    pub host: Hostname,
    pub strategy: Strategy,
    pub renew_before: Option<Duration>,
    pub mtls: bool,
}

impl Domain {
    /// Stands in for one that can't be read whole, and keeps its host from being served unchecked.
    pub fn placeholder(name: ObjectName, host: Hostname, mtls: bool) -> Self {
        Self { name, host, strategy: Strategy::Custom, renew_before: None, mtls }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strategy {
    Platform,
    Custom,
}

/// A Domain with what decides whether it gets its host.
#[derive(Clone, Debug, PartialEq)]
pub struct DeclaredDomain {
    pub domain: Domain,
    pub owner: Owner,
    /// Only Kubernetes knows this.
    pub created: Option<Timestamp>,
    /// Its host was granted to it before, which beats age.
    pub on_record: bool,
}

impl DeclaredDomain {
    /// The routes that serve its host once it is mapped, if its owner is a Route.
    pub fn routes(&self, all: &[Ingress]) -> Vec<Arc<Route>> {
        let Owner::Route { id, ingresses, destination, .. } = &self.owner else { return Vec::new() };
        let matches = Match::of_names(vec![NamePattern::Exact(self.domain.host.clone())]);
        let route = |(at, section): &(usize, Option<Arc<Section>>)| {
            let builder = RouteBuilder::new(id.clone(), all, *at).within(section.as_ref());
            builder.tls(matches.clone(), vec![destination.clone()], &ActionSpec::default()).finish()
        };
        ingresses.iter().map(route).collect()
    }
}

/// What a Domain's `routeRef` leads to.
#[derive(Clone, Debug, PartialEq)]
pub enum Owner {
    /// Gone or disabled.
    Absent(Reason),
    Unusable(Reason),
    Route {
        id: ObjectId,
        /// The place of each, with the settings of the Gateway's listener there, if it has any.
        ingresses: Vec<(usize, Option<Arc<Section>>)>,
        destination: Destination,
        tls_enabled: bool,
    },
    TlsRoute(ObjectId),
}

/// Whether a Domain has its host.
#[derive(Clone, Debug, PartialEq)]
pub enum Claim {
    Mapped {
        tls_enabled: bool,
    },
    /// Its owner is gone or disabled. With `keeps_host`, no other Domain may have the host meanwhile.
    Waiting {
        why: Reason,
        keeps_host: bool,
    },
    Refused {
        why: Reason,
        keeps_host: bool,
    },
}

impl Claim {
    pub fn has_host(&self) -> bool {
        match self {
            Self::Mapped { .. } => true,
            Self::Waiting { keeps_host, .. } | Self::Refused { keeps_host, .. } => *keeps_host,
        }
    }
}

/// Why a Domain isn't mapped, and what to do about it.
#[derive(Clone, Debug, PartialEq)]
pub struct Reason {
    pub cause: String,
    pub help: String,
}

impl Reason {
    pub fn new(cause: impl Into<String>, help: impl Into<String>) -> Self {
        Self { cause: cause.into(), help: help.into() }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.cause, self.help)
    }
}

/// What a Route says, from a file or from Kubernetes.
pub struct RouteContract {
    pub host: Hostname,
    pub enabled: bool,
    pub tls_enabled: bool,
    pub path: String,
}

impl RouteContract {
    /// Why it can't own a Domain for `host`, if it can't. `route` is its name.
    pub fn objection(&self, route: &str, host: &Hostname) -> Option<Owner> {
        let reason = |cause: &str, help| Reason::new(format!("its Route `{route}` {cause}"), help);
        if !self.enabled {
            Some(Owner::Absent(reason("is disabled", "set `enabled: true`, or remove the Domain")))
        } else if self.host != *host {
            Some(Owner::Unusable(reason(
                &format!("has another host, {}", self.host),
                "make the two the same",
            )))
        } else if !matches!(self.path.as_str(), "" | "/") {
            Some(Owner::Unusable(reason(
                "has a path, which a gateway that never decrypts can't see",
                "use `path: /`",
            )))
        } else {
            None
        }
    }
}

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

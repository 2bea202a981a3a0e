//! Routes, their rules, and what a rule asks of a hello.

use std::sync::Arc;
use std::time::Duration;

use super::backend::Destination;
use super::guards::Guards;
use super::hostname::NamePattern;
use super::id::ObjectId;

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub id: ObjectId,
    /// Its place in the list of ingresses.
    pub ingress: usize,
    pub rules: Vec<Rule>,
    pub description: Option<Arc<str>>,
}

impl Route {
    pub fn new(id: ObjectId, ingress: usize, rules: Vec<Rule>) -> Self {
        Self { id, ingress, rules, description: None }
    }

    pub fn names(&self) -> impl Iterator<Item = &NamePattern> {
        self.rules.iter().flat_map(|rule| rule.matches.iter()).flat_map(|condition| &condition.names)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    /// Its place among the rules as they were written, from 0.
    pub number: usize,
    /// The rule holds if any of these does.
    pub matches: Arc<[Match]>,
    pub destinations: Vec<Destination>,
    /// Zero is never.
    pub idle_timeout: Duration,
    pub guards: Option<Arc<Guards>>,
    /// The destinations again, at `httpPort`. Without any, plain HTTP is redirected.
    pub http: Vec<Destination>,
    pub section: Option<Arc<Section>>,
}

/// One listener of a Gateway, which shares its port with others. Its guards apply once the name has picked it.
#[derive(Debug, PartialEq)]
pub struct Section {
    pub id: ObjectId,
    /// The limits among these are held against the connections of all its routes together.
    pub guards: Arc<Guards>,
    pub idle_timeout: Option<Duration>,
}

impl Rule {
    /// The first of its route, without guards.
    pub fn new(matches: Arc<[Match]>, destinations: Vec<Destination>, idle_timeout: Duration) -> Self {
        Self { number: 0, matches, destinations, idle_timeout, guards: None, http: Vec::new(), section: None }
    }

    /// The rule behind a listener, whose `allow` and `deny` join its own.
    pub fn within(mut self, section: Option<&Arc<Section>>) -> Self {
        let Some(section) = section else { return self };
        if section.guards.is_restricted() {
            self.guards = Some(
                self.guards.as_deref().cloned().unwrap_or_default().restricted_by(&section.guards).into(),
            );
        }
        let idle_timeout = section.idle_timeout.unwrap_or(self.idle_timeout);
        Self { idle_timeout, section: Some(section.clone()), ..self }
    }

    pub fn http_port(&self) -> Option<u16> {
        self.http.first()?.http_port
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Match {
    pub names: Vec<NamePattern>,
    /// The client must offer one of these, unless there are none.
    pub alpn: Vec<Arc<str>>,
}

impl Match {
    /// In words, for one of its names.
    pub fn describe(&self, name: &NamePattern) -> String {
        if self.alpn.is_empty() {
            name.to_string()
        } else {
            format!("{name} with ALPN {}", self.alpn.join(" or "))
        }
    }
}

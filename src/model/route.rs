//! Routes, their rules, and what a rule asks of a hello.

use std::sync::Arc;
use std::time::Duration;

use super::backend::Destination;
use super::hostname::NamePattern;
use super::id::ObjectId;

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub id: ObjectId,
    /// Its place in the list of ingresses.
    pub ingress: usize,
    pub rules: Vec<Rule>,
}

impl Route {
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

//! Finds the rules that match given hosts, in one pass over the routes however many hosts there are.

use std::collections::HashMap;

use super::index::Choice;
use crate::model::Route;
use crate::model::hostname::{Hostname, NamePattern};

pub struct RulesByHost(HashMap<NamePattern, Vec<Choice>>);

impl RulesByHost {
    pub fn new<'a>(routes: &[Route], hosts: impl Iterator<Item = &'a Hostname>) -> Self {
        let mut rules: HashMap<_, _> =
            hosts.flat_map(covering).map(|pattern| (pattern, Vec::new())).collect();
        if rules.is_empty() {
            return Self(rules);
        }
        for (route, Route { rules: written, .. }) in routes.iter().enumerate() {
            for (rule, written) in written.iter().enumerate() {
                for pattern in written.hello_matches().iter().flat_map(|condition| &condition.names) {
                    if let Some(found) = rules.get_mut(pattern) {
                        found.push(Choice { route, rule });
                    }
                }
            }
        }
        Self(rules)
    }

    /// Each rule that holds for one of the hosts with some ALPN id or other, most specific pattern first.
    pub fn matching(&self, host: &Hostname) -> impl Iterator<Item = (&NamePattern, Choice)> {
        let found = covering(host).into_iter().filter_map(|pattern| self.0.get_key_value(&pattern));
        found.flat_map(|(pattern, rules)| rules.iter().map(move |choice| (pattern, *choice)))
    }
}

fn covering(host: &Hostname) -> Vec<NamePattern> {
    NamePattern::Exact(host.clone()).with_wider().collect()
}

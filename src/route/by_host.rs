//! Finds the rules that bear on the hosts of Domains.

use std::sync::Arc;

use foldhash::HashMap;

use super::buckets::Choice;
use crate::model::{Hostname, NamePattern, NameRegexSet, Route};

/// The rules of every ingress that match given hosts, found in one pass over the routes however many hosts there are.
#[derive(Default)]
pub struct RulesByHost {
    by_name: HashMap<NamePattern, Vec<Choice>>,
    by_regex: Vec<(NamePattern, Choice)>,
    set: NameRegexSet,
}

impl RulesByHost {
    pub fn new<'a>(routes: &[Arc<Route>], hosts: impl Iterator<Item = &'a Hostname>) -> Self {
        let by_name = hosts.flat_map(covering).map(|pattern| (pattern, Vec::new())).collect();
        let mut found = Self { by_name, ..Self::default() };
        if found.by_name.is_empty() {
            return found;
        }
        let mut regexes = Vec::new();
        for (route, rules) in routes.iter().map(|route| &route.rules).enumerate() {
            for (rule, written) in rules.iter().enumerate() {
                for pattern in written.hello_matches().iter().flat_map(|condition| &condition.names) {
                    if let NamePattern::Regex(regex) = pattern {
                        regexes.push(regex);
                        found.by_regex.push((pattern.clone(), Choice { route, rule }));
                    } else if let Some(choices) = found.by_name.get_mut(pattern) {
                        choices.push(Choice { route, rule });
                    }
                }
            }
        }
        Self { set: NameRegexSet::new(regexes), ..found }
    }

    /// Each rule that holds for one of the hosts with some ALPN id and client or other, most specific pattern first.
    pub fn matching(&self, host: &Hostname) -> impl Iterator<Item = (&NamePattern, Choice)> {
        let of = |patterns: Vec<NamePattern>| {
            let found = patterns.into_iter().filter_map(|pattern| self.by_name.get_key_value(&pattern));
            found.flat_map(|(pattern, rules)| rules.iter().map(move |choice| (pattern, *choice)))
        };
        let mut by_name = covering(host);
        let any = by_name.split_off(by_name.len() - 1);
        let by_regex = self.set.matching(host.as_str()).into_iter().map(|at| &self.by_regex[at]);
        of(by_name).chain(by_regex.map(|(pattern, choice)| (pattern, *choice))).chain(of(any))
    }
}

/// The host and its wildcards. The last is `*`.
fn covering(host: &Hostname) -> Vec<NamePattern> {
    NamePattern::Exact(host.clone()).with_wider().collect()
}

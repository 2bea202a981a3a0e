//! The rules that come closest to a hello that no rule takes.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::hostname::NamePattern;
use crate::model::text::Shown;
use crate::model::{Match, Routing};
use crate::protocol::Hello;

const NEAREST_SHOWN: usize = 5;

#[derive(Serialize, Deserialize)]
pub struct NearMiss {
    pub route: Arc<str>,
    pub rule: usize,
    pub reason: String,
}

pub fn nearest(routing: &Routing, ingress: usize, hello: &Hello) -> Vec<NearMiss> {
    let mut misses = Vec::new();
    for route in &routing.routes {
        for rule in &route.rules {
            let matches = rule.hello_matches().iter();
            let patterns =
                matches.flat_map(|condition| condition.names.iter().map(move |name| (condition, name)));
            let closest = patterns
                .map(|(condition, pattern)| (distance(pattern, hello), condition, pattern))
                .min_by_key(|(distance, ..)| *distance);
            match closest {
                Some((distance, condition, pattern)) if route.ingress == ingress || distance == 0 => {
                    misses.push((distance, route, rule.number, condition, pattern));
                }
                _ => {}
            }
        }
    }
    misses.sort_by_key(|(distance, ..)| *distance);
    misses
        .into_iter()
        .take(NEAREST_SHOWN)
        .map(|(_, route, rule, condition, pattern)| NearMiss {
            route: route.label.clone(),
            rule,
            reason: match route.ingress == ingress {
                true => reason(condition, pattern, hello),
                false => format!(
                    "it has this name, but is served on ingress {}",
                    Shown(&routing.ingresses[route.ingress].label)
                ),
            },
        })
        .collect()
}

/// Roughly how many letters would have to change for the pattern to cover the name.
fn distance(pattern: &NamePattern, hello: &Hello) -> usize {
    match (pattern, &hello.name) {
        _ if pattern.matches(hello.name.as_ref()) => 0,
        (NamePattern::Exact(exact), Some(name)) => strsim::levenshtein(exact.as_str(), name.as_str()),
        (NamePattern::Below(parent), Some(name)) => {
            let above = name.parents().next().unwrap_or_default();
            let as_apex = 1 + strsim::levenshtein(parent.as_str(), name.as_str());
            as_apex.min(strsim::levenshtein(parent.as_str(), above))
        }
        _ => usize::MAX,
    }
}

fn reason(condition: &Match, pattern: &NamePattern, hello: &Hello) -> String {
    match (pattern, &hello.name) {
        _ if pattern.matches(hello.name.as_ref()) => {
            format!(
                "{pattern} matches, but the client must offer ALPN {}",
                Shown(&condition.alpn.join(" or "))
            )
        }
        (NamePattern::Below(parent), Some(name)) if parent == name => {
            format!("{pattern} covers the names below {parent}, not {parent} itself")
        }
        (NamePattern::NoSni, _) => "it takes only hellos without a name".to_owned(),
        (_, None) => format!("it wants the name {pattern}, and the hello has none"),
        (_, Some(_)) => format!("it wants the name {pattern}"),
    }
}
